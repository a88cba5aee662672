"""Seeded inputs for the probes, in the shapes of the model that is being served."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from mmserve.backends.base import Backend
from mmserve.backends.cache import CacheShape

NUM_LAYERS = 2  # with two, a length update that reaches only the first layer is noticed


@dataclass(frozen=True)
class ModelShapes:
    cache: CacheShape
    width: int
    mlp_width: int
    vision_heads: tuple[int, int] | None  # (number of heads, head_dim)


class ProbeInputs:
    def __init__(self, backend: Backend, shapes: ModelShapes, checked: Backend) -> None:
        """`backend` is either the one being `checked` or its reference.

        Both get the same inputs, rounded to the checked back end's dtype.
        """
        self.backend = backend
        self.shapes = shapes
        self.cache_shape = replace(shapes.cache, num_layers=NUM_LAYERS)
        self.num_ranks = checked.group.size
        self._rounded_to = checked.dtype
        self._generator = torch.Generator().manual_seed(0)

    def on_host(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._generator).to(self._rounded_to)

    def random(self, *shape: int) -> Tensor:
        return self.backend.place(self.on_host(*shape))

    def qkv(self, num_tokens: int) -> Tensor:
        shape = self.cache_shape
        return self.random(num_tokens, shape.num_heads + 2 * shape.num_kv_heads, shape.head_dim)

    def angles(self, num_tokens: int, head_dim: int) -> Tensor:
        return self.backend.upload(self.on_host(num_tokens, head_dim // 2).float())

    def integers(self, values: list[int] | list[list[int]]) -> Tensor:
        return self.backend.upload(torch.tensor(values, dtype=torch.int32))

    def shard(self, x: Tensor) -> Tensor:
        """This rank's columns of `x`. The reference has one rank, so it gets them all."""
        return x.chunk(self.backend.group.size, 1)[self.backend.group.rank]
