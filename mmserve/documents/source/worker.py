"""One child process of a pool, and the watch that its thread keeps on it."""

import importlib
import os
import signal
import warnings
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, Protocol

from mmserve.documents.source.transfer import receive, send
from mmserve.errors import BadDocument, DocumentError, Fault, LoadError
from mmserve.host.child import Child

WATCH_SECONDS = 0.05
MAX_HELD = 4


class Held(Protocol):
    """What a child keeps between calls, such as an open file. It is pickled while it is still empty."""

    key: str

    def close(self) -> None: ...


def import_numpy_without_threads() -> None:
    """A pool has a child for each core. OpenBLAS's threads would only spin, for half as long as a page takes."""
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    importlib.import_module("numpy")
    del os.environ["OPENBLAS_NUM_THREADS"]  # on Arm, the layout model's torch has an OpenBLAS of its own


def serve_calls(connection: Connection) -> None:
    """A child's life. An unexpected error ends it, with a traceback in the log."""
    import_numpy_without_threads()
    warnings.filterwarnings("ignore", module="PIL")  # they are about files, whose faults we report ourselves
    held: dict[str, Held] = {}
    while True:
        message = receive(connection)
        if isinstance(message, str):
            held.pop(message).close()
            continue
        call, subject = message
        try:
            send(connection, call(held.setdefault(subject.key, subject)) if subject else call())
        except (DocumentError, LoadError) as error:
            send(connection, error)


@dataclass(frozen=True, kw_only=True)
class Limits:
    seconds: float  # of CPU for one call, so that a busy machine does not fail a good page
    num_bytes: float
    idle_bytes: float  # what the allocator keeps after a large call would count against the next one


@dataclass(kw_only=True, eq=False)
class PoolJob:
    owner: object
    call: Callable[..., object]
    subject: Held | None
    limits: Limits
    future: Future[Any] = field(default_factory=Future)  # stays pending, so that it can always be cancelled

    def finish(self, outcome: object) -> None:
        with suppress(InvalidStateError):  # it was cancelled
            if isinstance(outcome, Exception):
                self.future.set_exception(outcome)
            else:
                self.future.set_result(outcome)


def cpu_seconds(process: Any) -> float:
    times = process.cpu_times()
    return float(times.user + times.system + times.children_user + times.children_system)


def usage(process: Any) -> tuple[int, float]:
    """The memory and the CPU time of a child, with those of a program that it is waiting for."""
    import psutil

    num_bytes, seconds = process.memory_info().rss, cpu_seconds(process)
    # Finding them means reading of every process on the machine, so a busy child is spared that.
    for each in process.children(recursive=True) if process.status() == psutil.STATUS_SLEEPING else ():
        with suppress(psutil.Error):  # it has just ended
            num_bytes += each.memory_info().rss
            seconds += cpu_seconds(each)
    return num_bytes, seconds


class Worker:
    """Limits are watched from outside: under an rlimit, PDFium silently leaves out an image that does not fit."""

    def __init__(self) -> None:
        self.released: set[str] = set()  # keys that the pool has asked it to let go of
        self._child: Child | None = None
        self._held: list[str] = []  # the one used last is at the end

    def run(self, job: PoolJob) -> object:
        """The call's result, or its error. None if the job ended meanwhile."""
        import psutil  # late, since the children import this module too

        try:
            if self._child is None or self._child.process.poll() is not None:
                self.stop()
                self._child = Child(serve_calls)
        except OSError as error:
            return error
        connection = self._child.connection
        limits = job.limits
        try:
            process = psutil.Process(self._child.process.pid)

            deadline = cpu_seconds(process) + limits.seconds
            if job.subject:
                self._hold(job.subject.key)
            send(connection, (job.call, job.subject))
            while not connection.poll(WATCH_SECONDS):
                if job.future.done():
                    self.stop()
                    return None
                num_bytes, seconds = usage(process)
                if num_bytes > limits.num_bytes:
                    return self._stop_at(f"{limits.num_bytes / 2**20:,.0f} MiB of memory")
                if seconds > deadline:
                    return self._stop_at(f"{limits.seconds:g} s")
            outcome = receive(connection)
            if process.memory_info().rss > limits.idle_bytes:
                self.stop()
            return outcome
        except (EOFError, OSError, psutil.Error):
            self.stop()
            return BadDocument("it crashed the process that was reading it; repair it or export it again")

    def let_go(self, key: str) -> None:
        if self._child and key in self._held:
            self._held.remove(key)
            with suppress(OSError):  # a child that has died holds nothing
                send(self._child.connection, key)

    def stop(self) -> None:
        self._held = []
        if self._child:
            if self._child.process.returncode is None:  # or its id may be another's by now
                with suppress(ProcessLookupError):
                    os.killpg(self._child.process.pid, signal.SIGKILL)  # with any LibreOffice that it started
            self._child.kill()
            self._child.connection.close()
            self._child = None

    def _hold(self, key: str) -> None:
        self._held = [*(other for other in self._held if other != key), key]
        if len(self._held) > MAX_HELD:
            self.let_go(self._held[0])

    def _stop_at(self, limit: str) -> BadDocument:
        self.stop()
        return BadDocument(
            f"it was stopped at the limit of {limit} for drawing a page or opening a file; "
            "simplify it, split it, or export it as an image",
            Fault.TOO_LARGE,
        )
