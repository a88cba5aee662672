"""Puts launched work in the trace twice: when the host launched it, and when the stream ran it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from mmserve.backends.base import Backend, Stamp
from mmserve.telemetry.trace import HOST, VISION, Trace


class Timeline:
    def __init__(self, backend: Backend, trace: Trace) -> None:
        self._backend = backend
        self.trace = trace
        self._running: list[tuple[str, str, Stamp, Stamp, int]] = []

    @contextmanager
    def launching(self, lane: str, name: str, size: int = 0) -> Iterator[None]:
        if not self.trace.is_on:
            yield
            return
        started = time.perf_counter()
        first = self._stamp(lane)
        yield
        self._running.append((lane, name, first, self._stamp(lane), size))
        self.trace.add(HOST, f"launch {name}", started, size=size)
        self.collect()

    def collect(self, *, wait: bool = False) -> None:
        running = self._running
        self._running = []
        for lane, name, first, last, size in running:
            if wait or last.query():
                self.trace.add(lane, name, first.seconds(), last.seconds(), size)
            else:
                self._running.append((lane, name, first, last, size))

    def _stamp(self, lane: str) -> Stamp:
        with self._backend.side_stream() if lane == VISION else nullcontext():
            return self._backend.stamp()
