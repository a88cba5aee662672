"""Child processes that open, draw and plan files, so that a bad file can neither crash the caller nor stall it."""

import asyncio
import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import replace
from typing import Self, TypeVar

from mmserve.documents.source.scratch import ScratchSpace
from mmserve.documents.source.worker import Held, Limits, PoolJob, Worker
from mmserve.errors import EngineStopped
from mmserve.host.cores import count_cores

MAX_SECONDS = 30.0
MAX_MEMORY_MB = 1024
MAX_IDLE_BYTES = 256 * 2**20
CLOSED = "the engine has been closed"
T = TypeVar("T")


class ChildPool:
    """Children start as they are needed, each from a thread that watches it and whose end it does not outlive."""

    def __init__(self, limits: Limits, *, size: int, share: int) -> None:
        """No owner of calls gets more than `share` of the `size` children."""
        self._limits = limits
        self._size = size
        self._share = share
        self._changed = threading.Condition()
        self._queues: dict[object, deque[PoolJob]] = {}  # in the order of their turns
        self._running: list[PoolJob] = []
        self._workers: dict[Worker, threading.Thread] = {}
        self._is_closed = False

    async def run(
        self,
        owner: object,
        call: Callable[..., T],
        subject: Held | None = None,
        *,
        extra_bytes: int = 0,
        extra_seconds: float = 0,
    ) -> T:
        """Pickles `call` to a child. Owners take turns, and cancelling drops the call or kills its child.

        The call gets the child's own copy of `subject`, which lasts until `release`.
        """
        limits = replace(self._limits, num_bytes=self._limits.num_bytes + extra_bytes)
        limits = replace(limits, seconds=limits.seconds + extra_seconds)
        job = PoolJob(owner=owner, call=call, subject=subject, limits=limits)
        with self._changed:
            if self._is_closed:
                raise EngineStopped(CLOSED)
            self._queues.setdefault(owner, deque()).append(job)
            if len(self._workers) < min(self._count_runnable(), self._size):
                worker = Worker()
                self._workers[worker] = threading.Thread(
                    target=self._work, args=[worker], name="mmserve-pages", daemon=True
                )
                self._workers[worker].start()
            self._changed.notify()
        result: T = await asyncio.wrap_future(job.future)
        return result

    def release(self, subject: Held) -> None:
        with self._changed:
            for worker in self._workers:
                worker.released.add(subject.key)
            self._changed.notify_all()

    def close(self) -> None:
        """Fails the calls in flight, and ends the children."""
        with self._changed:
            self._is_closed = True
            for jobs in (self._running, *self._queues.values()):
                for job in jobs:
                    job.finish(EngineStopped(CLOSED))
            self._queues.clear()
            self._changed.notify_all()
        for thread in self._workers.values():
            thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def _count_runnable(self) -> int:
        counts = Counter(job.owner for job in self._running)
        counts.update({owner: len(jobs) for owner, jobs in self._queues.items()})
        return sum(min(count, self._share) for count in counts.values())

    def _work(self, worker: Worker) -> None:
        while self._run_next(worker):
            pass
        worker.stop()

    def _run_next(self, worker: Worker) -> bool:
        """False once the pool is closed. A call of its own, so that an idle thread holds no page."""
        with self._changed:
            while not ((job := self._take()) or worker.released):
                if self._is_closed:
                    return False
                self._changed.wait()
            released, worker.released = worker.released, set()
        for key in released:
            worker.let_go(key)
        if job:
            outcome = None if job.future.done() else worker.run(job)
            with self._changed:
                self._running.remove(job)
            job.finish(outcome)
        return True

    def _take(self) -> PoolJob | None:
        """A job of the owner that has the fewest children, and of those the one that has waited longest."""
        running = Counter(job.owner for job in self._running)
        owner = min(self._queues, key=running.__getitem__, default=None)
        if owner is None or running[owner] >= self._share:
            return None
        jobs = self._queues.pop(owner)
        self._running.append(jobs.popleft())
        if jobs:
            self._queues[owner] = jobs
        return self._running[-1]


class PagePool(ChildPool):
    def __init__(self, *, max_seconds: float = MAX_SECONDS, max_memory_mb: int = MAX_MEMORY_MB) -> None:
        limits = Limits(seconds=max_seconds, num_bytes=max_memory_mb * 2**20, idle_bytes=MAX_IDLE_BYTES)
        # One more than any document may take, so that a slow one never holds up the others.
        super().__init__(limits, size=count_cores() + 1, share=count_cores())
        self.scratch = ScratchSpace()

    def close(self) -> None:
        super().close()
        self.scratch.close()
