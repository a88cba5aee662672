"""A step of one shape: its inputs, and its parts, each of which may have been captured as a graph."""

from collections.abc import Callable
from dataclasses import dataclass, field

from mmserve.backends.base import Backend, Replay
from mmserve.backends.cache import AttentionBatch
from mmserve.backends.rungs import Operation
from mmserve.runtime.staging import Staging


class CaptureError(RuntimeError):
    def __init__(self, operation: Operation | None, cause: RuntimeError) -> None:
        super().__init__(str(cause))
        self.operation = operation


@dataclass(frozen=True)
class Part:
    run: Callable[[], None]  # launches it operator by operator
    replay: Replay | None = None
    # Whose graph `replay` is. None for those that follow `forward`, which have no ladder.
    operation: Operation | None = None

    def launch(self, kv_lengths: list[int], *, eagerly: bool = False) -> None:
        if self.replay and not eagerly:
            self.replay(kv_lengths)
        else:
            self.run()

    def captured(self, backend: Backend, operation: Operation | None = None) -> "Part":
        """This runs the part once, so its inputs must be harmless."""
        try:
            replay = backend.capture(self.run, attends=operation is Operation.DECODE_ATTENTION)
        except RuntimeError as error:
            raise CaptureError(operation, error) from error
        return Part(self.run, replay, operation)


@dataclass(kw_only=True)
class Program:
    staging: Staging
    batch: AttentionBatch
    forward: Part
    constrain: Part
    sample: Part
    rank: Part
    # By KV capacity, the graphs that replace a decode step's `forward`.
    masked: dict[int, Part] = field(default_factory=dict)
    # Fills a prefill graph's input, after the upload. It is eager, since embeddings lie at changing addresses.
    embed: Callable[[], object] | None = None
    is_compiled: bool = (
        False  # then `forward` samples too, and `constrain` is the same whole step under masks
    )
