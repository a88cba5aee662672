"""Layers that run on the C kernels. Each holds its tensors, and the struct by which C finds them."""

from enum import Enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.backends.cpu.library import Library, ffi, pointer
from mmserve.backends.cpu.memory import Memory
from mmserve_vision.kernels import Activation


class Products(Enum):
    """What linear layers and a ViT's attention multiply. Everything else is float32."""

    EXACT = "float32, on weights as they are stored"
    BFLOAT16 = "bfloat16"
    FLOAT16 = "float16"
    INT8 = "int8"

    def of_both_factors(self, c: Any) -> int:
        name = "FLOAT32" if self is Products.EXACT else self.name
        return int(getattr(c, f"{name}_BY_{name}"))

    def are_in(self, library: Library) -> bool:
        return self is Products.EXACT or bool(getattr(library.features, f"has_{self.value}"))


def exact_product(c: Any, dtype: torch.dtype) -> int:
    products = {
        torch.float32: c.FLOAT32_BY_FLOAT32,
        torch.bfloat16: c.BFLOAT16_BY_FLOAT32,
        torch.float16: c.FLOAT16_BY_FLOAT32,
    }
    return int(products[dtype])


def pad_to_multiple(x: Tensor, dim: int, unit: int) -> Tensor:
    missing = -x.shape[dim] % unit
    return F.pad(x, (0, 0) * (x.ndim - 1 - dim) + (0, missing)) if missing else x


def quantize(c: Any, x: Tensor) -> tuple[Tensor, Tensor]:
    """Rotates and rounds x: [rows, width]. Returns int8 [rows, padded width], and each row's scale."""
    floats = pad_to_multiple(x, 1, c.SPAN).float().contiguous()
    rounded = torch.empty(floats.shape, dtype=torch.int8)
    scales = torch.empty(len(x))
    c.mm_quantize(*floats.shape, pointer(floats), pointer(rounded), pointer(scales))
    return rounded, scales


class PackedLinear:
    """Weights lie in panels: a few outputs, input by input, in the order in which the kernel reads them."""

    def __init__(
        self,
        library: Library,
        memory: Memory,
        products: Products,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None = None,
    ) -> None:
        c = self._c = library.c
        panel = library.features.panel
        self._memory = memory
        self._outputs, inputs = weight.shape
        weight = pad_to_multiple(weight, 0, panel)
        self.bias = torch.zeros(len(weight))
        self._scales: Tensor | None = None
        if bias is not None:
            self.bias[: len(bias)] = bias
        if products is Products.EXACT:
            product = exact_product(c, weight.dtype)
            # A 32-bit word holds a bfloat16 for each half of the panel, which a shift and a mask widen.
            per_word = 2 if weight.dtype == torch.bfloat16 else 1
            panels = weight.unflatten(0, (-1, per_word, panel // per_word)).permute(0, 3, 2, 1)
        else:
            product = products.of_both_factors(c)
            if products is Products.INT8:
                weight, self._scales = quantize(c, weight)
                weight = weight.view(torch.uint8).add_(library.features.weight_offset)
            else:
                weight = pad_to_multiple(weight.to(getattr(torch, products.value)), 1, 2)
            # A word holds consecutive inputs of one output, whose products one instruction sums.
            panels = weight.contiguous().view(torch.int32).unflatten(0, (-1, panel)).transpose(1, 2)
        self._panels = memory.for_weights(panels.shape, panels.dtype).copy_(panels)
        fields = {
            "product": product,
            "activation": getattr(c, activation.upper()) if activation else c.NO_ACTIVATION,
            "inputs": inputs,
            "padded_inputs": weight.shape[1],
            "outputs": self._outputs,
            "panel_bytes": self._panels[0].nbytes,
            "panels": ffi.cast("char *", pointer(self._panels)),
            "bias": pointer(self.bias),
            "scales": pointer(self._scales),
        }
        self.struct = ffi.new("Linear *", fields)

    def __call__(self, x: Tensor, is_decode: bool = False, /) -> Tensor:
        """x: [T, inputs]. With one rank there is nothing to sum, so it is a `SummingLayer` too."""
        x = x.contiguous()
        rows, inputs = x.shape
        assert inputs == self.struct.inputs
        out = torch.empty(rows, self._outputs)
        scratch = self._memory.scratch(self._c.mm_scratch_floats(self.struct, rows))
        self._c.mm_linear(self.struct, rows, pointer(x), pointer(out), pointer(scratch))
        return out


class FusedNorm:
    """LayerNorm if it has a bias, and RMSNorm if not, with the residual added in the same pass."""

    def __init__(self, library: Library, gain: Tensor, bias: Tensor | None, eps: float) -> None:
        self._c = library.c
        self._gain = gain
        self._bias = bias
        self.struct = ffi.new(
            "Norm *", {"width": len(gain), "eps": eps, "gain": pointer(gain), "bias": pointer(bias)}
        )

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        x = x.contiguous()
        residual = None if residual is None else residual.contiguous()
        assert x.shape[-1] == len(self._gain) and (residual is None or residual.shape == x.shape)
        out = torch.empty_like(x)
        self._c.mm_norm(
            self.struct, x.numel() // len(self._gain), pointer(x), pointer(residual), pointer(out)
        )
        return out, x


class Embedding:
    def __init__(self, weight: Tensor) -> None:
        self.table = weight.clone(memory_format=torch.contiguous_format)

    def __call__(self, tokens: Tensor) -> Tensor:
        return self.table.index_select(0, tokens).float()
