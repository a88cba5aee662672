"""Linear layers on Intel's AMX, through torch's oneDNN. This has never run on a CPU that has it.

So it is used only where, at start-up, it gives the results of our own kernels and is clearly faster.
"""

import logging
import timeit
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.backends.cpu.layers import PackedLinear, Products, quantize
from mmserve.backends.cpu.library import Library
from mmserve.backends.cpu.memory import Memory
from mmserve.backends.torch_layers import ACTIVATIONS
from mmserve_vision.kernels import Activation

logger = logging.getLogger(__name__)

CPU_INFO = Path("/proc/cpuinfo")
MIN_ROWS = 64  # fewer are bound by reading the weights
TRIAL_ROWS, TRIAL_INPUTS, TRIAL_OUTPUTS = 512, 768, 3072  # half a tile through a small ViT's MLP
MAX_DISAGREEMENT = 0.03  # a few times what rounding to int8 costs
MIN_SPEEDUP = 1.2  # so that noise does not change the choice from one launch to the next


class AmxLinear(PackedLinear):
    """It holds the weights twice: in panels for a few rows, and as oneDNN reads them for many."""

    def __init__(
        self,
        library: Library,
        memory: Memory,
        products: Products,
        weight: Tensor,
        bias: Tensor | None,
        activation: Activation | None = None,
    ) -> None:
        super().__init__(library, memory, products, weight, bias, activation)
        self._activation = activation
        if products is Products.INT8:
            self._weight, self._weight_scales = quantize(self._c, weight)
        else:
            self._weight = weight.to(torch.bfloat16, copy=True)

    def __call__(self, x: Tensor, is_decode: bool = False, /) -> Tensor:
        if is_decode or len(x) < MIN_ROWS:
            return super().__call__(x)
        bias = self.bias[: len(self._weight)]
        if self._weight.dtype == torch.int8:
            rounded, scales = quantize(self._c, x)
            out = torch._int_mm(rounded, self._weight.T).mul(scales[:, None])
            torch.addcmul(bias, out, self._weight_scales, out=out)
        else:
            out = F.linear(x.bfloat16(), self._weight) + bias
        return ACTIVATIONS[self._activation](out) if self._activation else out


def has_amx() -> bool:
    return CPU_INFO.exists() and "amx_tile" in CPU_INFO.read_text()


def best_seconds(layer: PackedLinear, x: Tensor) -> float:
    return min(timeit.repeat(partial(layer, x), number=1, repeat=5))


def choose_linear(library: Library, products: Products) -> type[PackedLinear]:
    if products not in (Products.BFLOAT16, Products.INT8) or not has_amx():
        return PackedLinear
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, TRIAL_INPUTS, generator=generator) for rows in (TRIAL_ROWS, TRIAL_OUTPUTS))
    ours, theirs = (
        kind(library, Memory(), products, weight, None, "gelu") for kind in (PackedLinear, AmxLinear)
    )
    expected = ours(x)
    try:
        disagreement = float((theirs(x) - expected).norm() / expected.norm())
    except RuntimeError as error:
        logger.warning("AMX is not used, since torch's product fails: %s", error)
        return PackedLinear
    if not disagreement < MAX_DISAGREEMENT:
        logger.warning("AMX is not used, since torch's product is off by %.2g of the result", disagreement)
        return PackedLinear
    return AmxLinear if best_seconds(ours, x) > MIN_SPEEDUP * best_seconds(theirs, x) else PackedLinear
