"""The ranks that share one model, and the collectives between them."""

import os
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from datetime import timedelta

import torch.distributed as dist
from torch import Tensor

from mmserve.errors import LoadError

TIMEOUT = timedelta(minutes=5)
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)  # renamed in torch 2.13


@contextmanager
def new_threads_never_preempt() -> Iterator[None]:
    """Threads started inside inherit the batch scheduling policy, under which waking preempts nobody.

    With no core to spare, a gloo thread that preempts the computing one more than doubles a collective's time.
    """
    if sys.platform != "linux" or os.sched_getscheduler(0) != os.SCHED_OTHER:
        yield
        return
    with suppress(OSError):  # some sandboxes have one policy only
        os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    try:
        yield
    finally:
        with suppress(OSError):
            os.sched_setscheduler(0, os.SCHED_OTHER, os.sched_param(0))


@dataclass(frozen=True)
class Group:
    rank: int
    size: int

    @contextmanager
    def joined(self, library: str, meeting_place: str) -> Iterator[None]:
        """`library`: gloo, nccl or hccl. `meeting_place`: a new file's path, the same on all ranks."""
        if dist.is_initialized():
            raise LoadError(
                "torch.distributed is already in use here; give a tensor-parallel engine its own process"
            )
        # All ranks are on this machine, so nothing need listen to the network.
        loopback = next(name for _, name in socket.if_nameindex() if name.startswith("lo"))
        for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(variable, loopback)
        with new_threads_never_preempt() if library == "gloo" else nullcontext():
            dist.init_process_group(
                library,
                init_method=f"file://{meeting_place}",
                timeout=TIMEOUT,
                world_size=self.size,
                rank=self.rank,
            )
        try:
            yield
        finally:
            dist.destroy_process_group()

    def abort(self) -> None:
        """From another thread, release a collective that waits for a dead rank, if the library can."""
        with suppress(AttributeError, RuntimeError):
            if world := dist.group.WORLD:
                world.abort()

    def sum(self, x: Tensor) -> Tensor:
        """All-reduces `x` in place."""
        if self.size > 1:
            dist.all_reduce(x)
        return x

    def join_columns(self, x: Tensor) -> Tensor:
        """[T, n] on each rank -> [T, size * n]."""
        if self.size == 1:
            return x
        parts = x.new_empty(self.size * len(x), x.shape[1])
        all_gather(parts, x)
        return parts.view(self.size, *x.shape).transpose(0, 1).flatten(1)


ALONE = Group(rank=0, size=1)  # never touches torch.distributed
