"""The latest spans of work on each lane, written in Chrome's trace format."""

import json
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

MAX_SPANS = 200_000  # about 25 MB of JSON
LOOP = "event loop"
HOST = "device thread"
DECODE = "decode stream"
VISION = "ViT stream"


class Span(NamedTuple):
    lane: str
    name: str
    start: float  # on the clock of `time.perf_counter`
    end: float
    size: int = 0  # rows or tokens


class Trace:
    """Any thread may add to it."""

    def __init__(self, *, is_on: bool) -> None:
        self.is_on = is_on
        self.spans: deque[Span] = deque(maxlen=MAX_SPANS)

    def add(self, lane: str, name: str, start: float, end: float | None = None, size: int = 0) -> None:
        if self.is_on:
            self.spans.append(Span(lane, name, start, end or time.perf_counter(), size))

    @contextmanager
    def in_pool(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.add(f"pool {threading.current_thread().name.rpartition('_')[2]}", name, start)

    def write(self, path: str) -> None:
        spans = list(self.spans)
        origin = min((span.start for span in spans), default=0.0)
        lanes = [
            LOOP,
            *sorted({span.lane for span in spans} - {LOOP, HOST, VISION, DECODE}),
            HOST,
            VISION,
            DECODE,
        ]
        events: list[dict[str, object]] = [
            {"ph": "M", "pid": 0, "tid": number, "name": "thread_name", "args": {"name": lane}}
            for number, lane in enumerate(lanes)
        ]
        events += [
            {
                "ph": "X",
                "pid": 0,
                "tid": lanes.index(span.lane),
                "name": span.name,
                "ts": round((span.start - origin) * 1e6, 1),
                "dur": round((span.end - span.start) * 1e6, 1),
                "args": {"size": span.size} if span.size else {},
            }
            for span in spans
        ]
        with open(path, "w") as file:
            json.dump({"traceEvents": events}, file, separators=(",", ":"))
