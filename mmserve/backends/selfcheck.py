"""Finds, for each operation, the best rung that agrees with the portable path in float32.

The probes run in a child process, since a kernel that hangs or faults spoils its process's hold on the
device. The child stops at its first failure, and a new one goes on from the rung below.
"""

import json
import logging
import os
import pickle
import select
import subprocess
import sys
import tempfile
from collections.abc import Generator
from contextlib import closing, suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from mmserve.backends.portable import Backend
from mmserve.backends.probes import ModelShapes, Probes
from mmserve.errors import LoadError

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
    pending = [name for name in backend.ladders if shapes.vision_heads or name != "vision attention"]
    while pending:
        with closing(probe_in_child(backend, shapes, list(pending))) as results:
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
    backend.rungs[failure.operation] = lower[0]


def probe_in_child(
    backend: Backend, shapes: ModelShapes, operations: list[str]
) -> Generator[Finding, None, None]:
    task = (type(backend), backend.device.index, backend.dtype, backend.rungs, shapes, operations)
    command = [sys.executable, "-c", f"from {__name__} import child_main; child_main()"]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    with tempfile.TemporaryFile() as log:
        child = subprocess.Popen(
            command, bufsize=0, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=environment
        )
        assert child.stdin and child.stdout
        replies = child.stdout

        def receive(seconds: float) -> tuple[bool, str]:
            if not select.select([replies], [], [], seconds)[0]:
                return False, f"hangs (no answer in {seconds} s)"
            if line := replies.readline():
                passed, detail = json.loads(line)
                return passed, detail
            code = child.wait()
            log.seek(0)
            return (
                False,
                f"ends its process with code {code} ({log.read()[-300:].decode(errors='replace').strip()})",
            )

        try:
            with child.stdin:
                child.stdin.write(pickle.dumps(task))
            started, detail = receive(START_SECONDS)
            if not started:
                raise LoadError(
                    f"the self-check {detail} before its first probe; "
                    "if a second process cannot open this card, turn the self-check off"
                )
            for operation in operations:
                yield Finding(operation, backend.rungs[operation], *receive(PROBE_SECONDS))
        finally:
            child.kill()
            replies.close()
            with suppress(subprocess.TimeoutExpired):  # a driver may hold on to a process with a hung kernel
                child.wait(PROBE_SECONDS)


def child_main() -> None:
    # Drivers print to standard output, so the replies get its descriptor to themselves.
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    backend_type, index, dtype, rungs, shapes, operations = pickle.load(sys.stdin.buffer)
    backend = backend_type(index, dtype)
    backend.rungs = rungs
    print(json.dumps([True, "started"]), file=replies)
    for operation in operations:
        print(json.dumps(probe(backend, shapes, operation)), file=replies)


@torch.inference_mode()
def probe(backend: Backend, shapes: ModelShapes, operation: str) -> tuple[bool, str]:
    reference = Backend(torch.device("cpu"), torch.float32)
    reference.tuning = backend.tuning
    expected = Probes(reference, shapes, backend.dtype).by_operation[operation]()
    try:
        actual = Probes(backend, shapes, backend.dtype).by_operation[operation]()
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
