"""Probes of the fused layers, and of the collectives between ranks."""

import math

from torch import Tensor

from mmserve.backends.probes.inputs import ProbeInputs

ROWS = 9
EPS = 1e-6


def rms_norm(inputs: ProbeInputs) -> list[Tensor]:
    width = inputs.shapes.width
    norm = inputs.backend.rms_norm(inputs.on_host(width), EPS)
    head_norm = inputs.backend.rms_norm(inputs.on_host(inputs.cache_shape.head_dim), EPS)
    x = inputs.random(ROWS, width)
    residual = inputs.random(ROWS, width)
    return [norm(x)[0], *norm(x, residual), head_norm(inputs.qkv(ROWS)[:, 1:])[0]]


def layer_norm(inputs: ProbeInputs) -> list[Tensor]:
    width = math.prod(inputs.shapes.vision_heads or [inputs.shapes.width])
    norm = inputs.backend.layer_norm(inputs.on_host(width), inputs.on_host(width), EPS)
    return list(norm(inputs.random(ROWS, width), inputs.random(ROWS, width)))


def swiglu(inputs: ProbeInputs) -> list[Tensor]:
    return [inputs.backend.swiglu(inputs.random(ROWS, 2 * inputs.shapes.mlp_width))]


def gelu(inputs: ProbeInputs) -> list[Tensor]:
    x = inputs.random(ROWS, inputs.shapes.width)
    return [inputs.backend.activation("gelu")(x), inputs.backend.activation("quick_gelu")(x)]


def rotary(inputs: ProbeInputs) -> list[Tensor]:
    head_dim = inputs.cache_shape.head_dim
    _, vision_head_dim = inputs.shapes.vision_heads or (0, head_dim)
    rotate = inputs.backend.rotation(inputs.angles(ROWS, head_dim))
    rotate_vision = inputs.backend.rotation(inputs.angles(ROWS, vision_head_dim))
    return [rotate(inputs.qkv(ROWS)[:, 1:]), rotate_vision(inputs.random(ROWS, 3, vision_head_dim)[:, 1:])]


def matmul_all_reduce(inputs: ProbeInputs) -> list[Tensor]:
    backend = inputs.backend
    columns = inputs.num_ranks * inputs.shapes.mlp_width
    linear = backend.summing_linear(inputs.shard(inputs.on_host(inputs.shapes.width, columns) / 64))
    xs = [backend.place(inputs.shard(inputs.on_host(rows, columns))) for rows in (1, 150)]
    return [linear(x, False) for x in xs]


def collectives(inputs: ProbeInputs) -> list[Tensor]:
    """Captures a decode step's all-reduce and all-gather, and replays them on new inputs."""
    backend = inputs.backend
    width = inputs.shapes.width
    columns = inputs.num_ranks * 64
    backend.new_cache(inputs.cache_shape, 1)  # this also renews the graphs' memory pool
    linear = backend.summing_linear(inputs.shard(inputs.on_host(width, columns)))
    xs = [inputs.shard(inputs.on_host(3, columns)) for _ in range(3)]
    x = backend.place(xs[0])
    total = inputs.random(3, width)
    joined = inputs.random(3, columns)

    def step() -> None:
        total.copy_(linear(x, True))
        joined.copy_(backend.group.join_columns(x))

    replay = backend.capture(step, attends=False)
    outputs = []
    for values in xs[1:]:
        x.copy_(backend.place(values))
        replay([])
        backend.record_event().synchronize()
        outputs += [total.clone(), joined.clone()]
    return outputs
