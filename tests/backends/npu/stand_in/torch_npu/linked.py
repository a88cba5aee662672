"""A paced card that shares a model with the cards of other processes."""

import mmap
import os
import select
from collections import deque
from time import perf_counter

import numpy as np

from torch_npu.limits import require
from torch_npu.paced import METER, POLLED_SECONDS, PacedCard
from torch_npu.prices import CALL_SECONDS

COLLECTIVE_SECONDS = 30e-6  # on the card, whatever its size
COLLECTIVES = ("all_reduce", "all_gather", "all_gather_single", "npu_mm_all_reduce_base")
HISTORY = 4096  # no rank is ever this many pieces ahead of another


class LinkedCard(PacedCard):
    """A piece of work with a collective in it starts once every rank has launched it. It has one stream.

    Each rank posts its launch times in a shared file; `perf_counter` is one clock for all processes.
    """

    def __init__(self, rules, meter_path):
        super().__init__(rules, meter_path)
        self._posts_path = f"{meter_path}.posts"
        self._posts = None
        self._pieces = deque()  # (seconds, when it was launched, its number if it is joint)
        self._num_joint = 0
        self._free_at = 0.0

    def join(self, rank, size, store):
        with open(self._posts_path, "a+b") as file:
            os.truncate(file.fileno(), 8 * size * (HISTORY + 1))
            posts = np.frombuffer(mmap.mmap(file.fileno(), 0), np.float64).reshape(size, -1)
        self._rank = rank
        self._counts = posts[:, 0]
        self._posts = posts[:, 1:]

    def _plan(self, name, func, args, kwargs):
        *plan, seconds = super()._plan(name, func, args, kwargs)
        return *plan, Joint(seconds + COLLECTIVE_SECONDS) if name in COLLECTIVES else seconds

    def _graph_seconds(self, graph, kv_lengths, parts):
        seconds = super()._graph_seconds(graph, kv_lengths, parts)
        if not hasattr(graph, "collectives"):
            graph.collectives = sum(step.name in COLLECTIVES for step in graph.steps)
        return (
            Joint(seconds + graph.collectives * COLLECTIVE_SECONDS / parts) if graph.collectives else seconds
        )

    def _enqueue(self, seconds):
        if not seconds:
            return
        require(self.current is self.default, "the linked card has no side stream")
        now = perf_counter()
        number = None
        if isinstance(seconds, Joint):
            number = self._num_joint
            self._num_joint = self._num_joint + 1
            self._posts[self._rank, number % HISTORY] = now
            self._counts[self._rank] = self._num_joint
        self._pieces.append((seconds, now, number))
        self.current.launched += 1

    def record(self, event):
        self._spend(perf_counter(), CALL_SECONDS)
        event.position = event.stream.launched

    def query(self, event):
        return self._seconds_to(event) == 0

    def synchronize(self, event):
        while (seconds := self._seconds_to(event)) != 0:
            select.select([], [], [], max(0.0, (seconds or 0) - POLLED_SECONDS))
        if self._posts is None or self._rank == 0:
            METER.pack_into(self._meter, 0, self._busy, self._overrun)

    def _seconds_to(self, event):
        """None while another rank has yet to launch. Events are only ever waited for at the stream's end."""
        stream = event.stream
        posted = self._counts.min() if self._posts is not None else 0
        while stream.done < event.position:
            seconds, launched, number = self._pieces[0]
            if number is not None:
                if number >= posted:
                    return None
                launched = max(self._posts[:, number % HISTORY].tolist())
            self._free_at = max(self._free_at, launched) + seconds
            self._busy = self._busy + seconds
            self._pieces.popleft()
            stream.done += 1
        return max(0.0, self._free_at - perf_counter())


class Joint(float):
    """Seconds of work that has a collective in it."""
