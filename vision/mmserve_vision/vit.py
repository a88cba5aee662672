"""The vision transformer that all towers share, and the small layers before and after it."""

import math
from collections.abc import Generator, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, Self, TypeVar

import torch
from torch import Tensor

from mmserve_vision.checkpoint import WeightSource, require
from mmserve_vision.kernels import Activation, Attention, Kernels, Layer, Norm

T = TypeVar("T")
# Work that yields wherever it may be paused, and returns its result.
Resumable = Generator[None, None, T]

ACTIVATIONS: dict[str, Activation] = {
    "gelu": "gelu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "quick_gelu": "quick_gelu",
}


@dataclass(frozen=True)
class VitShape:
    num_layers: int
    width: int
    mlp_width: int
    num_heads: int
    eps: float
    activation: str
    has_qkv_bias: bool = True
    has_other_biases: bool = True  # on the attention's output and in the MLP
    has_rms_norms: bool = False
    rope_theta: float | None = None  # of a RoPE over rows and columns
    has_staggered_rope: bool = (
        False  # the columns' frequencies lie between the rows', instead of equalling them
    )
    window_layers: frozenset[int] = frozenset()  # which attend within windows, not whole tiles

    @classmethod
    def of(cls, vision: Any, **differences: Any) -> Self:
        """From a transformers vision config that uses SigLIP's names."""
        usual = {
            "num_layers": vision.num_hidden_layers,
            "width": vision.hidden_size,
            "mlp_width": vision.intermediate_size,
            "num_heads": vision.num_attention_heads,
            "eps": vision.layer_norm_eps,
            "activation": vision.hidden_act,
        }
        return cls(**usual | differences)


@dataclass(frozen=True)
class LayerNames:
    """What a checkpoint calls the weights of a layer. The defaults are SigLIP's."""

    attention_norm: str = "layer_norm1"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")  # or one, fused
    out: str = "self_attn.out_proj"
    mlp_norm: str = "layer_norm2"
    up: tuple[str, ...] = ("mlp.fc1",)  # or gate and up, for SwiGLU
    down: str = "mlp.fc2"
    # Per-channel factors on the outputs of attention and of the MLP.
    out_gain: str | None = None
    down_gain: str | None = None
    qk_norms: tuple[str, str] | None = None  # RMS norms over each query head and each key head


@dataclass
class VitLayer:
    attention_norm: Norm
    qkv: Layer
    qk_norm: Layer | None  # takes the query heads and the key heads together
    out: Layer
    mlp_norm: Norm
    up: Layer
    down: Layer


class Graphs(Protocol):
    max_patches: int

    def replay(
        self, x: Tensor, lengths: list[int], coordinates: Tensor | None, windows: list[int] | None
    ) -> Tensor: ...


class Vit:
    def __init__(self, kernels: Kernels, weights: WeightSource, shape: VitShape, names: LayerNames) -> None:
        """`weights` holds `0.*`, `1.*` and so on."""
        require("vision activation", shape.activation, *(["silu"] if len(names.up) > 1 else ACTIVATIONS))
        self._kernels = kernels
        self.shape = shape
        self.graphs: Graphs | None = None  # for small batches, on a device that captures
        self._head_dim = shape.width // shape.num_heads
        self._layers = [
            self._load_layer(weights.under(f"{index}."), names) for index in range(shape.num_layers)
        ]
        if shape.rope_theta:
            half = self._head_dim // 2
            steps = torch.arange(0, half, 2)
            steps = torch.stack([steps, steps + 1 if shape.has_staggered_rope else steps])  # rows, columns
            self._frequencies = kernels.upload(1 / shape.rope_theta ** (steps / half))

    def run(
        self,
        x: Tensor,
        lengths: list[int],
        coordinates: Tensor | None = None,
        windows: list[int] | None = None,
    ) -> Resumable[Tensor]:
        """Attention stays within each of `lengths`, or of `windows` in the shape's window layers.

        x: [patches, width], packed. coordinates: [patches, 2] float32 rows and columns, for RoPE.
        The next run may overwrite the result.
        """
        if self.graphs and len(x) <= self.graphs.max_patches:
            return self.graphs.replay(x, lengths, coordinates, windows)

        def within(runs: list[int]) -> Attention:
            return lambda q, k, v: self._kernels.segment_attention(q, k, v, runs, self._head_dim**-0.5)

        return (yield from self.run_layers(x, coordinates, within(lengths), within(windows or lengths)))

    def run_layers(
        self, x: Tensor, coordinates: Tensor | None, in_tiles: Attention, in_windows: Attention
    ) -> Resumable[Tensor]:
        """Pauses after each half-layer."""
        kernels = self._kernels
        heads = self.shape.num_heads
        rotate = None
        residual = None
        qkv_size = (len(x), 3 * heads, -1)
        if coordinates is not None:
            rotate = kernels.rotation((coordinates[:, :, None] * self._frequencies).flatten(1))
        for index, layer in enumerate(self._layers):
            x, residual = layer.attention_norm(x, residual)
            qk, v = layer.qkv(x).view(qkv_size).split_with_sizes([2 * heads, heads], 1)
            if layer.qk_norm:
                qk = layer.qk_norm(qk)
            q, k = (rotate(qk) if rotate else qk).chunk(2, dim=1)
            attend = in_windows if index in self.shape.window_layers else in_tiles
            x = layer.out(attend(q, k, v).flatten(1))
            yield
            x, residual = layer.mlp_norm(x, residual)
            x = layer.down(layer.up(x))
            yield
        return x if residual is None else x + residual

    def _load_layer(self, weights: WeightSource, names: LayerNames) -> VitLayer:
        kernels = self._kernels
        shape = self.shape
        width = self.shape.width

        def stack(parts: tuple[str, ...], outputs: int, *, bias: bool) -> list[Any]:
            linears = [weights.take_linear(part, outputs // len(parts), width, bias=bias) for part in parts]
            return [None if half[0] is None else torch.cat(half) for half in zip(*linears, strict=True)]

        def output_linear(name: str, inputs: int, gain_name: str | None) -> Layer:
            linear = kernels.bulk_linear(
                *weights.take_linear(name, width, inputs, bias=shape.has_other_biases)
            )
            if gain_name is None:
                return linear
            # Not folded into the weights, where a small gain would underflow float16.
            gain = kernels.place(weights.take(gain_name, width))
            return lambda x: linear(x).mul_(gain)

        def head_norm(parts: tuple[str, str]) -> Layer:
            gains = torch.stack([weights.take(f"{part}.weight", self._head_dim)[order] for part in parts])
            gains = kernels.place(gains.repeat_interleave(shape.num_heads, 0))  # [2 * heads, head_dim]
            norm = kernels.rms_norm(torch.ones(self._head_dim), shape.eps)
            return lambda qk: norm(qk)[0].mul_(gains)

        order = kernels.rotary_order(self._head_dim) if shape.rope_theta else torch.arange(self._head_dim)
        channels = torch.arange(3 * width).view(3, shape.num_heads, -1)
        channels[:2] = channels[:2, :, order]
        qkv: list[Any] = [
            None if part is None else part[channels.flatten()]
            for part in stack(names.qkv, 3 * width, bias=shape.has_qkv_bias)
        ]
        up_weight, up_bias = stack(names.up, len(names.up) * shape.mlp_width, bias=shape.has_other_biases)
        up = kernels.bulk_linear(up_weight, up_bias, ACTIVATIONS.get(shape.activation))
        return VitLayer(
            attention_norm=load_norm(kernels, weights, names.attention_norm, shape),
            qkv=kernels.bulk_linear(*qkv),
            qk_norm=head_norm(names.qk_norms) if names.qk_norms else None,
            out=output_linear(names.out, width, names.out_gain),
            mlp_norm=load_norm(kernels, weights, names.mlp_norm, shape),
            up=up if len(names.up) == 1 else lambda x: kernels.swiglu(up(x)),
            down=output_linear(names.down, shape.mlp_width, names.down_gain),
        )


class PositionTable:
    """Learned positions on a square, stretched to fit a tile of any shape."""

    def __init__(self, kernels: Kernels, table: Tensor) -> None:
        """table: [side * side, width], on the device."""
        self.side = math.isqrt(len(table))
        self._table = table
        self._lines = kernels.upload(torch.arange(self.side, dtype=torch.float32))

    def __call__(self, places: Tensor) -> Tensor:
        """Interpolates bilinearly, in one product for tiles of all shapes. places: [patches, 2], fractional."""
        shares = (1 - (places[:, :, None] - self._lines).abs()).clamp(min=0)  # [patches, 2, side]
        weights = (shares[:, 0, :, None] * shares[:, 1, None, :]).flatten(1)
        return weights.to(self._table.dtype) @ self._table


class PatchEmbedding:
    """Normalises uint8 patches on the device, and applies the patch convolution as a matrix product."""

    def __init__(
        self, kernels: Kernels, weight: Tensor, bias: Tensor | None, preprocessor: Mapping[str, Any]
    ) -> None:
        """weight: [width, 3, patch, patch]."""
        for step in ("do_rescale", "do_normalize"):
            require(step, preprocessor.get(step, True), True)
        white = 1 / preprocessor.get("rescale_factor", 1 / 255)
        self._mean, self._std = (
            kernels.upload(torch.tensor(preprocessor[name]).expand(3).repeat(weight[0, 0].numel()) * white)
            for name in ("image_mean", "image_std")
        )
        self._dtype = kernels.dtype
        # Every layer magnifies the errors of this one, and it is a small part of the work.
        self._linear = kernels.precise_linear(weight.permute(0, 2, 3, 1).flatten(1), bias)

    def __call__(self, patches: Tensor) -> Tensor:
        return self._linear(patches.float().sub_(self._mean).div_(self._std).to(self._dtype))


def load_norm(kernels: Kernels, weights: WeightSource, name: str, shape: VitShape) -> Norm:
    if shape.has_rms_norms:
        return kernels.rms_norm(weights.take(f"{name}.weight", shape.width), shape.eps)
    return load_layer_norm(kernels, weights, name, shape.width, shape.eps)


def load_layer_norm(kernels: Kernels, weights: WeightSource, name: str, width: int, eps: float) -> Norm:
    return kernels.layer_norm(weights.take(f"{name}.weight", width), weights.take(f"{name}.bias", width), eps)


def load_projector(
    kernels: Kernels, weights: WeightSource, names: tuple[str, str], inputs: int, hidden: int, outputs: int
) -> Layer:
    """Two linear layers around an exact GELU."""
    first = kernels.bulk_linear(*weights.take_linear(names[0], hidden, inputs), "gelu")
    second = kernels.bulk_linear(*weights.take_linear(names[1], outputs, hidden))
    return lambda x: second(first(x))


def pixel_shuffle(x: Tensor, side: int, factor: int) -> Tensor:
    """Each square of patches becomes one row: [..., width] -> [-1, factor**2 * width]."""
    squares = x.reshape(-1, factor, side // factor, factor * x.shape[-1]).transpose(1, 2)
    return squares.reshape(-1, factor**2 * x.shape[-1])
