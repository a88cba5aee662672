"""Packs a step's inputs into one buffer, so that they reach the device in one copy."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.backends.base import Backend

Fields = Mapping[str, tuple[tuple[int, ...], torch.dtype]]
ALIGNMENT = 64  # bytes; accelerators' kernels want aligned inputs


def padded_bytes(shape: tuple[int, ...], dtype: torch.dtype) -> int:
    return -(-math.prod(shape) * dtype.itemsize // ALIGNMENT) * ALIGNMENT


class Arena:
    """The host may write `pending` at any time. It is copied to `pinned`, which the device reads, between steps."""

    def __init__(self, largest: Fields, backend: Backend) -> None:
        size = sum(padded_bytes(*field) for field in largest.values())
        self.pending = torch.zeros(size, dtype=torch.uint8)
        self.pinned = backend.host_buffer((size,), torch.uint8)
        self.device = torch.zeros(size, dtype=torch.uint8, device=backend.device)


class Staging:
    """One step's named fields, as views of an arena on the host and on the device."""

    def __init__(self, arena: Arena, fields: Fields) -> None:
        self.host: dict[str, NDArray[Any]] = {}
        self.device: dict[str, Tensor] = {}
        start = 0
        for name, (shape, dtype) in fields.items():
            span = slice(start, start + math.prod(shape) * dtype.itemsize)
            self.host[name] = arena.pending[span].view(dtype).view(shape).numpy()
            self.device[name] = arena.device[span].view(dtype).view(shape)
            start += padded_bytes(shape, dtype)
        self._source = arena.pinned[:start]
        self._target = arena.device[:start]
        self._pending_bytes = arena.pending[:start].numpy().data
        self._source_bytes = self._source.numpy().data

    def upload(self) -> None:
        self._source_bytes[:] = self._pending_bytes
        self._target.copy_(self._source, non_blocking=True)
