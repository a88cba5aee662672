"""A Python process that serves the thread that started it, and ends with that thread."""

import ctypes
import importlib
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import IO

PR_SET_PDEATHSIG = 1
REAP_SECONDS = 60  # a driver may hold on to a process with a hung kernel


class Child:
    """Not `multiprocessing`, which would run the user's main script again in the child."""

    def __init__(self, function: Callable[[Connection], None], log: IO[bytes] | None = None) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [function.__module__, function.__name__, str(theirs.fileno())]
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"from {__name__} import main; main()", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,  # Ctrl-C is for the parent, which still has requests to finish
            )
        self.connection = Connection(ours.detach())

    def kill(self) -> None:
        self.process.kill()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(REAP_SECONDS)


def main() -> None:
    module, function, descriptor = sys.argv[1:]
    # A child that is stuck in a kernel would never see its connection close.
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        # Use the parent's main thread's cores, since its device thread may be bound to those near its card.
        os.sched_setaffinity(0, os.sched_getaffinity(os.getppid()))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # service managers send it to every process
    with suppress(EOFError):
        getattr(importlib.import_module(module), function)(Connection(int(descriptor)))
