"""What this package needs from a checkpoint."""

from typing import Any, Protocol

from torch import Tensor


class WeightSource(Protocol):
    def under(self, prefix: str) -> "WeightSource": ...
    def skip(self, prefix: str) -> None: ...
    def take(self, name: str, *shape: int) -> Tensor: ...
    def take_linear(
        self, name: str, outputs: int, inputs: int, *, bias: bool = True
    ) -> tuple[Tensor, Tensor | None]: ...


def require(name: str, value: Any, *supported: Any) -> None:
    """Refuses a checkpoint's setting that the tower does not implement."""
    if value not in supported:
        raise ValueError(f"{name} is {value!r}; supported: {', '.join(map(repr, supported))}")
