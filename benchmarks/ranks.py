"""One stream on two tensor-parallel ranks against one.

python -m benchmarks.ranks paced   SIMULATED: Qwen2.5-7B's shapes on linked stand-in cards
python -m benchmarks.ranks gloo    measured: Qwen2-0.5B's shapes, with one core for each rank
"""

import argparse
import os
import random
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

from benchmarks.paced import paced
from benchmarks.shapes import write_shapes
from mmserve import BlockingEngine

ROUNDS = 3
PROMPT_TOKENS = 256


def paced_stream(size: int) -> dict[str, float]:
    body = {"prompt": random.Random(0).choices(range(1000, 30000), k=PROMPT_TOKENS), "temperature": 0}
    # Few rows only shorten the start, where each size of batch is captured.
    flags = "--tp", str(size), "--no-drafts", "--max-num-seqs", "4"
    with mock.patch.dict(os.environ, STAND_IN_LINKED="1"), paced("qwen2.5-7b", *flags) as rig:
        return rig.one_stream(body, 256, repeats=3)


def gloo_stream(size: int, model: Path) -> dict[str, float]:
    """Rank 0's time in collectives includes its waits for the other rank."""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:size])
    from mmserve.backends.group import Group

    in_collectives = 0.0

    def timed(collective: Any) -> Any:
        def call(*arguments: Any) -> Any:
            nonlocal in_collectives
            started = time.perf_counter()
            result = collective(*arguments)
            in_collectives += time.perf_counter() - started
            return result

        return call

    with (
        mock.patch.multiple(Group, sum=timed(Group.sum), join_columns=timed(Group.join_columns)),
        BlockingEngine(
            model,
            device="cpu",
            load_format="dummy",
            tensor_parallel_size=size,
            drafts=False,
            loop_guard=False,
        ) as engine,
    ):
        chat = [{"role": "user", "content": "w" * PROMPT_TOKENS}]
        deltas = engine.stream(chat, max_tokens=129, temperature=0, ignore_eos=True)
        next(deltas)
        started = time.perf_counter()
        in_collectives = 0.0
        count = sum(len(delta.token_ids) for delta in deltas)
        seconds = time.perf_counter() - started
    return {
        "tok/s": count / seconds,
        "compute ms": 1000 * (seconds - in_collectives) / count,
        "collectives ms": 1000 * in_collectives / count,
    }


def in_new_process(size: int) -> dict[str, float]:
    """torch counts its cores once."""
    with tempfile.TemporaryDirectory() as folder, ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(gloo_stream, size, write_shapes("qwen2-0.5b", Path(folder))).result()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("kind", choices=("paced", "gloo"))
    args = parser.parse_args()
    runs: dict[int, list[dict[str, float]]] = {1: [], 2: []}
    for size in list(runs) * ROUNDS:
        runs[size].append(paced_stream(size) if args.kind == "paced" else in_new_process(size))
        print(
            f"--tp {size}:",
            ", ".join(f"{key} {value:.4g}" for key, value in runs[size][-1].items()),
            flush=True,
        )
    one, two = (median(run["tok/s"] for run in runs[size]) for size in runs)
    print(f"two ranks against one ({'simulated' if args.kind == 'paced' else 'measured'}): {two / one:.2f}x")
