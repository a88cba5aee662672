"""What this package needs from a device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

Layer = Callable[[Tensor], Tensor]
# (q [T, heads, D], k and v [T, kv_heads, D]) -> [T, heads, D]
Attention = Callable[[Tensor, Tensor, Tensor], Tensor]
Activation = Literal["gelu", "gelu_tanh", "quick_gelu"]


class Norm(Protocol):
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Returns (norm(x + residual), x + residual). Given a residual, it may overwrite x."""


class Event(Protocol):
    def query(self) -> bool: ...
    def synchronize(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class SliceLimits:
    """Encoding runs in slices between decode steps. A slice ends at whichever limit it meets first."""

    batch_patches: int  # tiles are packed up to this; a larger tile goes alone
    seconds: float  # of host time
    units: int  # half-layers


class Kernels(Protocol):
    device: torch.device
    dtype: torch.dtype

    def place(self, weight: Tensor) -> Tensor: ...
    def upload(self, tensor: Tensor) -> Tensor: ...
    def bulk_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Layer: ...
    def precise_linear(self, weight: Tensor, bias: Tensor | None = None) -> Layer: ...
    def activation(self, name: Activation) -> Layer: ...
    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Norm: ...
    def rms_norm(self, weight: Tensor, eps: float) -> Norm: ...
    def swiglu(self, gate_up: Tensor) -> Tensor: ...
    def rotary_order(self, head_dim: int) -> Tensor: ...
    def rotation(self, angles: Tensor) -> Layer: ...
    def segment_attention(
        self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float
    ) -> Tensor: ...
    def masked_attention(self, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, scale: float) -> Tensor: ...
    def side_stream(self) -> AbstractContextManager[object]: ...
    def record_event(self) -> Event: ...
    def adopt(self, tensors: list[Tensor], event: Event) -> None: ...


def packed_attention(kernels: Kernels, hidden: Tensor) -> Attention:
    """Attention for several requests under one mask. hidden: [T, T], True where a query must not see a key."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # A hidden key is still multiplied, by 0, so one request's NaN would reach all the others.
        k, v = (x.nan_to_num(nan=0.0, posinf=0.0, neginf=0.0) for x in (k, v))
        return kernels.masked_attention(q, k, v, hidden, q.shape[-1] ** -0.5)

    return attend
