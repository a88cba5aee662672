"""A small workload for each operation. A back end's results must agree with the portable back end's."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from mmserve.backends.base import Backend
from mmserve.backends.cache import AttentionBatch, CacheShape
from mmserve.backends.rungs import Operation

NUM_LAYERS = 2  # with two, a length update that reaches only the first layer is noticed
NUM_BLOCKS = 5
# The first row starts in the cache's last block, which a padding slot of -1 would overwrite if it wrapped
# round. The third row is padding.
BLOCK_TABLE = [[4, 1], [2, 0], [0, 0]]
BETWEEN_RANKS = (Operation.COLLECTIVES, Operation.MATMUL_ALL_REDUCE)


@dataclass(frozen=True)
class ModelShapes:
    cache: CacheShape
    width: int
    mlp_width: int
    vision_heads: tuple[int, int] | None  # (number of heads, head_dim)


class Probes:
    def __init__(self, backend: Backend, shapes: ModelShapes, checked: Backend) -> None:
        """Runs on `backend`, which is either the one being `checked` or its reference.

        Both get the same inputs, rounded to the checked back end's dtype. Each result is [rows, ...].
        """
        self._backend = backend
        self._shapes = shapes
        self._rounded_to = checked.dtype
        self._num_ranks = checked.group.size
        self._generator = torch.Generator().manual_seed(0)
        model = shapes.cache
        self._shape = CacheShape(NUM_LAYERS, model.num_heads, model.num_kv_heads, model.head_dim)
        self.by_operation: dict[str, Callable[[], list[Tensor]]] = {
            Operation.RMS_NORM: self._rms_norm,
            Operation.LAYER_NORM: self._layer_norm,
            Operation.SWIGLU: lambda: [backend.swiglu(self._input(9, 2 * shapes.mlp_width))],
            Operation.GELU: self._gelu,
            Operation.ROTARY: self._rotary,
            Operation.KV_WRITE: self._kv_write,
            Operation.VISION_ATTENTION: self._vision_attention,
            Operation.PREFILL_ATTENTION: self._prefill,
            Operation.DECODE_ATTENTION: lambda: self._decode(width=1) + self._decode(width=4),
            Operation.COLLECTIVES: self._collectives,
            Operation.MATMUL_ALL_REDUCE: self._matmul_all_reduce,
        }

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._rounded_to)

    def _input(self, *shape: int) -> Tensor:
        return self._backend.place(self._random(*shape))

    def _qkv(self, num_tokens: int) -> Tensor:
        shape = self._shape
        return self._input(num_tokens, shape.num_heads + 2 * shape.num_kv_heads, shape.head_dim)

    def _angles(self, num_tokens: int) -> Tensor:
        return self._backend.upload(self._random(num_tokens, self._shape.head_dim // 2).float())

    def _integers(self, values: list[int] | list[list[int]]) -> Tensor:
        return self._backend.upload(torch.tensor(values, dtype=torch.int32))

    def _rms_norm(self) -> list[Tensor]:
        width = self._shapes.width
        head_dim = self._shape.head_dim
        norm, head_norm = (self._backend.rms_norm(self._random(size), 1e-6) for size in (width, head_dim))
        x = self._input(9, width)
        residual = self._input(9, width)
        return [norm(x)[0], *norm(x, residual), head_norm(self._qkv(9)[:, 1:])[0]]

    def _layer_norm(self) -> list[Tensor]:
        width = math.prod(self._shapes.vision_heads or [self._shapes.width])
        norm = self._backend.layer_norm(self._random(width), self._random(width), 1e-6)
        return list(norm(self._input(9, width), self._input(9, width)))

    def _gelu(self) -> list[Tensor]:
        x = self._input(9, self._shapes.width)
        return [self._backend.activation("gelu")(x), self._backend.activation("quick_gelu")(x)]

    def _rotary(self) -> list[Tensor]:
        rotate = self._backend.rotation(self._angles(9))
        _, vision_head_dim = self._shapes.vision_heads or (0, self._shape.head_dim)
        vision_angles = self._backend.upload(self._random(9, vision_head_dim // 2).float())
        vision = self._backend.rotation(vision_angles)(self._input(9, 3, vision_head_dim)[:, 1:])
        return [rotate(self._qkv(9)[:, 1:]), vision]

    def _kv_write(self) -> list[Tensor]:
        cache = self._backend.new_cache(self._shape, NUM_BLOCKS)
        kv_heads = self._shape.num_kv_heads
        size = cache.block_size
        write = cache.writer(self._integers([2 * size - 1, 2 * size, size + 3, self._backend.padding_slot]))
        write(1, self._input(4, kv_heads, self._shape.head_dim), self._qkv(4)[:, -kv_heads:])
        return [half[1:] for half in (*cache.keys, *cache.values)]

    def _vision_attention(self) -> list[Tensor]:
        if not self._shapes.vision_heads:
            return []
        heads, head_dim = self._shapes.vision_heads
        lengths = [4, 150, 150, 37]
        q, k, v = self._input(sum(lengths), 3, heads, head_dim).unbind(1)
        return [self._backend.segment_attention(q, k, v, lengths, head_dim**-0.5)]

    def _shard(self, x: Tensor, dim: int) -> Tensor:
        """This rank's part of `x`. The reference has one rank, so it gets all of it."""
        return x.chunk(self._backend.group.size, dim)[self._backend.group.rank]

    def _matmul_all_reduce(self) -> list[Tensor]:
        inputs = self._num_ranks * self._shapes.mlp_width
        linear = self._backend.summing_linear(self._shard(self._random(self._shapes.width, inputs) / 64, 1))
        xs = [self._backend.place(self._shard(self._random(rows, inputs), 1)) for rows in (1, 150)]
        return [linear(x, False) for x in xs]

    def _collectives(self) -> list[Tensor]:
        """Captures a decode step's all-reduce and all-gather, and replays them on new inputs."""
        backend = self._backend
        width = self._shapes.width
        backend.new_cache(self._shape, 1)  # this also creates the graphs' memory pool
        linear = backend.summing_linear(self._shard(self._random(width, self._num_ranks * 64), 1))
        xs = [self._shard(self._random(3, self._num_ranks * 64), 1) for _ in range(3)]
        x = backend.place(xs[0])
        total = self._input(3, width)
        joined = self._input(3, self._num_ranks * 64)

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

    def _batch(self, starts: list[int], lengths: list[int], *, is_decode: bool) -> AttentionBatch:
        size = self._backend.tuning.block_size
        table = BLOCK_TABLE[: len(starts)]
        spans = [range(start, start + length) for start, length in zip(starts, lengths, strict=True)]
        slots = [
            blocks[index // size] * size + index % size if blocks[0] else self._backend.padding_slot
            for blocks, span in zip(table, spans, strict=True)
            for index in span
        ]
        indices = self._integers([index for span in spans for index in span])
        kv_lengths = [span.stop for span in spans]
        return AttentionBatch(
            slots=self._integers(slots),
            indices=indices,
            block_table=self._integers(table),
            query_lengths=lengths,
            kv_lengths=kv_lengths,
            is_decode=is_decode,
        )

    def _prefill(self) -> list[Tensor]:
        """Two prompts, then a chunk of each that has a history; one chunk crosses into a second block."""
        cache = self._backend.new_cache(self._shape, NUM_BLOCKS)
        outputs = []
        first = [cache.block_size - 20, 3]
        for starts, lengths in (([0, 0], first), (first, [50, 1])):
            attend = cache.begin(self._batch(starts, lengths, is_decode=False), self._angles(sum(lengths)))
            outputs.append(attend(1, self._qkv(sum(lengths))))
        return outputs

    def _decode(self, width: int) -> list[Tensor]:
        """Two rows and a padding row, replayed at growing lengths, one of them across a block boundary."""
        backend = self._backend
        shapes = self._shapes
        cache = backend.new_cache(self._shape, NUM_BLOCKS)
        lengths = [width] * 3
        batch = self._batch([0, 0, 0], lengths, is_decode=True)
        batch.slots.fill_(backend.padding_slot)
        batch.kv_lengths = [2 * cache.block_size] * 3
        qkv = self._qkv(3 * width)
        angles = self._angles(3 * width)
        x = self._input(3 * width, shapes.width)
        norm = backend.rms_norm(self._random(shapes.width), 1e-6)
        results = [
            self._input(3 * width, self._shape.num_heads * self._shape.head_dim) for _ in range(NUM_LAYERS)
        ]
        dense = self._input(3 * width, shapes.width // 2)

        def step() -> None:
            attend = cache.begin(batch, angles)
            for layer, result in enumerate(results):
                result.copy_(attend(layer, qkv))
            dense.copy_(backend.swiglu(norm(x, x)[0]))  # the other fused operators must survive capture too

        replay = backend.capture(step, attends=True)
        for half in (*cache.keys, *cache.values):
            half.copy_(self._input(*half.shape))
        outputs = []
        for advance in accumulate([0, width, width]):
            staged = self._batch(
                [cache.block_size - width - 1 + advance, 1 + advance, 0], lengths, is_decode=True
            )
            batch.slots.copy_(staged.slots)
            batch.indices.copy_(staged.indices)
            batch.kv_lengths = staged.kv_lengths
            qkv.copy_(self._qkv(3 * width))
            replay(batch.kv_lengths)
            backend.record_event().synchronize()
            outputs += [result[: 2 * width].clone() for result in (*results, dense)]
        return outputs
