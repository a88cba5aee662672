"""Where the C kernels' weights and scratch space live."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

CACHE_LINE_BYTES = 64
SLAB_BYTES = 64 * 2**20


def untouched_zeros(shape: Sequence[int], dtype: torch.dtype = torch.float32) -> Tensor:
    """NumPy's zeros take no memory until they are written, and it asks for huge pages for large ones."""
    size = math.prod(shape) * dtype.itemsize
    data = torch.from_numpy(np.zeros(size + CACHE_LINE_BYTES, np.uint8))
    start = -data.data_ptr() % CACHE_LINE_BYTES
    return torch.from_numpy(data.numpy()[start : start + size]).view(dtype).view(*shape)


class Memory:
    def __init__(self) -> None:
        self._slab = torch.empty(0, dtype=torch.uint8)
        self._scratch = torch.empty(0)

    def for_weights(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        """Cut from large slabs, so that even small matrices lie in huge pages, in the order of their use."""
        size = math.prod(shape) * dtype.itemsize
        if size > len(self._slab):
            self._slab = untouched_zeros([max(size, SLAB_BYTES)], torch.uint8)
        weights = self._slab[:size]
        self._slab = self._slab[size + -size % CACHE_LINE_BYTES :]
        return weights.view(dtype).view(*shape)

    def scratch(self, num_floats: int) -> Tensor:
        """At least that many. All kernels share it, since one runs at a time."""
        if num_floats > len(self._scratch):
            self._scratch = untouched_zeros([num_floats])
        return self._scratch
