"""Gathers tokens on the device thread, since each delivery to the event loop takes the GIL from it."""

import time
from collections.abc import Callable, Iterable

from mmserve.runtime.protocol import PredictionUse, Progress, TopLogprobs
from mmserve.scheduling.sequence import Sequence


class Outbox:
    """A reply's first and last tokens go at once; the rest may wait `max_delay` seconds."""

    def __init__(self, deliver: Callable[[list[Progress]], None], max_delay: float) -> None:
        self._deliver = deliver
        self._max_delay = max_delay
        self._delayed: dict[int, Progress] = {}
        self._urgent: list[Progress] = []
        self._due = 0.0

    def add(
        self,
        sequence: Sequence,
        tokens: list[int],
        logprobs: Iterable[float],
        top: Iterable[TopLogprobs],
        *,
        is_first: bool,
    ) -> None:
        if (progress := self._delayed.get(sequence.id)) is None:
            progress = self._delayed[sequence.id] = Progress(sequence.id, [])
        progress.tokens += tokens
        progress.logprobs += logprobs
        progress.top += top
        progress.predicted = PredictionUse(accepted=sequence.num_accepted, rejected=sequence.num_rejected)
        if is_first or sequence.finish_reason:
            progress.finish_reason = sequence.finish_reason
            self._urgent.append(self._delayed.pop(sequence.id))

    def fail(self, request_id: int, reason: str) -> None:
        self._delayed.pop(request_id, None)
        self._urgent.append(Progress(request_id, [], error=reason))

    def send(self, *, more_is_coming: bool) -> None:
        ready = self._urgent
        self._urgent = []
        now = time.perf_counter()
        if now >= self._due or not more_is_coming:
            ready += self._delayed.values()
            self._delayed = {}
            self._due = now + self._max_delay
        if ready:
            self._deliver(ready)
