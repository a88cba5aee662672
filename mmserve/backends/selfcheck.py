"""Finds, for each operation, the best rung that agrees with the portable path in float32.

The probes run in a child process for each rank, since a kernel that hangs or faults spoils its process's
hold on the device. The children stop at the first failure, and new ones go on from the rung below.
"""

import logging
import os
import tempfile
import time
from collections.abc import Generator
from contextlib import ExitStack, closing, nullcontext
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import IO

import torch
from torch import Tensor

from mmserve.backends.base import Backend
from mmserve.backends.group import Group
from mmserve.backends.portable import PortableBackend
from mmserve.backends.probes import BETWEEN_RANKS, ModelShapes, Probes
from mmserve.errors import LoadError
from mmserve.host.child import Child

logger = logging.getLogger(__name__)

START_SECONDS = 300  # importing torch and opening the device
PROBE_SECONDS = 60
# Of a row's largest value. Rounding stays below a third of this, and a wrong length or mask is far above.
TOLERANCE = {torch.bfloat16: 0.06, torch.float16: 0.01, torch.float32: 0.01}


@dataclass(frozen=True)
class Finding:
    operation: str
    rung: str
    passed: bool
    detail: str

    def __str__(self) -> str:
        return f"self-check: {self.operation} ({self.rung}) {self.detail}"


def self_check(backend: Backend, shapes: ModelShapes) -> list[Finding]:
    """Lowers `backend.rungs` where it has to."""
    findings: list[Finding] = []
    unused = {"vision attention"} if shapes.vision_heads is None else set()
    unused.update(BETWEEN_RANKS if backend.group.size == 1 else ())
    pending = [name for name in backend.ladders if name not in unused]
    while pending:
        with closing(probe_in_children(backend, shapes, list(pending))) as results:
            for finding in results:
                findings.append(finding)
                if not finding.passed:
                    step_down(backend, finding)
                    break
                pending.remove(finding.operation)
    return findings


def step_down(backend: Backend, failure: Finding) -> None:
    ladder = backend.ladders[failure.operation]
    lower = [
        rung
        for rung in ladder[ladder.index(failure.rung) + 1 :]
        if backend.uses_graphs or "graph" not in rung
    ]
    if not lower:
        raise LoadError(f"{failure}, and nothing is left to try; check that driver, toolkit and torch match")
    logger.warning("%s; stepping down to %s", failure, lower[0])
    if "graph" in failure.rung and "graph" not in lower[0]:
        backend.stop_using_graphs()
    backend.rungs[failure.operation] = lower[0]


def probe_in_children(
    backend: Backend, shapes: ModelShapes, operations: list[str]
) -> Generator[Finding, None, None]:
    with ExitStack() as stack:
        meeting_place = os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "ranks")
        log = stack.enter_context(tempfile.TemporaryFile())
        children = []
        for rank in range(backend.group.size):
            children.append(child := Child(run_probes, log))
            stack.callback(child.kill)
            device = (
                type(backend),
                backend.device.index + rank,
                backend.dtype,
                Group(rank, backend.group.size),
            )
            child.connection.send((device, backend.rungs, shapes, operations, meeting_place))
        started, detail = hear_all(children, log, START_SECONDS)
        if not started:
            raise LoadError(
                f"the self-check {detail} before its first probe; "
                "if a second process cannot open this card, turn the self-check off"
            )
        for operation in operations:
            yield Finding(operation, backend.rungs[operation], *hear_all(children, log, PROBE_SECONDS))


def hear_all(children: list[Child], log: IO[bytes], seconds: float) -> tuple[bool, str]:
    """One answer from each, or the first failure, for which the others may be waiting."""
    unheard = list(children)
    deadline = time.monotonic() + seconds
    while unheard:
        ready = wait([child.connection for child in unheard], deadline - time.monotonic())
        if not ready:
            return False, f"hangs (no answer in {seconds} s)"
        child = next(child for child in unheard if child.connection in ready)
        unheard.remove(child)
        try:
            passed, detail = child.connection.recv()
        except (EOFError, OSError):
            code = child.process.wait()
            log.seek(0)
            last_words = log.read()[-300:].decode(errors="replace").strip()
            return False, f"ends its process with code {code} ({last_words})"
        if not passed:
            return False, detail
    return True, detail


def run_probes(parent: Connection) -> None:
    (backend_type, *device), rungs, shapes, operations, meeting_place = parent.recv()
    backend = backend_type(*device)
    backend.rungs = rungs
    with backend.joined(meeting_place) if backend.group.size > 1 else nullcontext():
        parent.send((True, "started"))
        for operation in operations:
            parent.send(probe(backend, shapes, operation))
        parent.recv()  # leaving would break the collectives of a slower rank


@torch.inference_mode()
def probe(backend: Backend, shapes: ModelShapes, operation: str) -> tuple[bool, str]:
    reference = PortableBackend(torch.device("cpu"), torch.float32)
    reference.tuning = backend.tuning
    expected = Probes(reference, shapes, backend).by_operation[operation]()
    try:
        actual = Probes(backend, shapes, backend).by_operation[operation]()
        error = float(
            torch.stack([relative_error(*pair) for pair in zip(actual, expected, strict=True)]).max()
        )
    except Exception as failure:  # whatever the driver raises
        return False, f"fails ({type(failure).__name__}: {' '.join(str(failure).split())[:300]})"
    passed = error <= TOLERANCE[backend.dtype]
    return passed, f"{'agrees' if passed else 'disagrees'} with the portable path (error {error:.2g})"


def relative_error(actual: Tensor, expected: Tensor) -> Tensor:
    """The worst row's. NaN if there is a NaN."""
    difference = (actual.cpu().float() - expected).abs().flatten(1).amax(1)
    return (difference / expected.abs().flatten(1).amax(1).clamp(min=1e-3)).max()
