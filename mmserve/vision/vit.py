"""The vision transformer that all towers share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from mmserve.vision.kernels import Activation, Kernels, Layer, Norm, Weights
from mmserve.vision.tower import Resumable

ACTIVATIONS: dict[str, Activation] = {"gelu": "gelu", "gelu_pytorch_tanh": "gelu_tanh"}


@dataclass(frozen=True)
class VitShape:
    width: int
    mlp_width: int
    num_heads: int
    eps: float
    activation: str


@dataclass
class VitLayer:
    attention_norm: Norm
    qkv: Layer
    out: Layer
    mlp_norm: Norm
    up: Layer
    down: Layer


class PatchEmbedding:
    """Normalises uint8 patches on the device, and applies the patch convolution as a matrix product."""

    def __init__(
        self,
        kernels: Kernels,
        weight: Tensor,
        bias: Tensor | None,
        mean: Sequence[float],
        std: Sequence[float],
    ) -> None:
        """weight: [width, 3, patch, patch]. `mean` and `std` are for pixels scaled to 0..1."""
        pixels_per_patch = weight.shape[2] * weight.shape[3]
        self._dtype = kernels.dtype
        self._mean = kernels.upload(torch.tensor(mean).repeat(pixels_per_patch) * 255)
        self._std = kernels.upload(torch.tensor(std).repeat(pixels_per_patch) * 255)
        self._linear = kernels.bulk_linear(weight.permute(0, 2, 3, 1).flatten(1), bias)

    def __call__(self, patches: Tensor) -> Tensor:
        return self._linear(patches.float().sub_(self._mean).div_(self._std).to(self._dtype))


def load_layer_norm(kernels: Kernels, weights: Weights, name: str, width: int, eps: float) -> Norm:
    return kernels.layer_norm(weights.take(f"{name}.weight", width), weights.take(f"{name}.bias", width), eps)


def load_siglip_layer(kernels: Kernels, weights: Weights, shape: VitShape) -> VitLayer:
    width = shape.width
    if shape.activation not in ACTIVATIONS:
        raise ValueError(f"vision activation {shape.activation!r} is not one of {', '.join(ACTIVATIONS)}")
    qkv_weight = torch.cat([weights.take(f"self_attn.{part}_proj.weight", width, width) for part in "qkv"])
    qkv_bias = torch.cat([weights.take(f"self_attn.{part}_proj.bias", width) for part in "qkv"])
    return VitLayer(
        attention_norm=load_layer_norm(kernels, weights, "layer_norm1", width, shape.eps),
        qkv=kernels.bulk_linear(qkv_weight, qkv_bias),
        out=kernels.bulk_linear(*weights.take_linear("self_attn.out_proj", width, width)),
        mlp_norm=load_layer_norm(kernels, weights, "layer_norm2", width, shape.eps),
        up=kernels.bulk_linear(
            *weights.take_linear("mlp.fc1", shape.mlp_width, width), ACTIVATIONS[shape.activation]
        ),
        down=kernels.bulk_linear(*weights.take_linear("mlp.fc2", width, shape.mlp_width)),
    )


class Vit:
    def __init__(self, kernels: Kernels, shape: VitShape, layers: list[VitLayer]) -> None:
        self._kernels, self._shape, self._layers = kernels, shape, layers

    def run(self, x: Tensor, lengths: list[int]) -> Resumable[Tensor]:
        """x: [patches, width], packed; attention stays within each of `lengths`. Pauses each half-layer."""
        heads = self._shape.num_heads
        scale = (self._shape.width // heads) ** -0.5
        residual = None
        for layer in self._layers:
            x, residual = layer.attention_norm(x, residual)
            q, k, v = layer.qkv(x).view(len(x), 3, heads, -1).unbind(1)
            x = layer.out(self._kernels.segment_attention(q, k, v, lengths, scale).flatten(1))
            yield
            x, residual = layer.mlp_norm(x, residual)
            x = layer.down(layer.up(x))
            yield
        return x if residual is None else x + residual
