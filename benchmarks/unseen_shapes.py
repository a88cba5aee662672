"""Whether a crop of a shape that the engine has not seen costs more than one that it has.

python -m benchmarks.unseen_shapes

Sends 200 crops, each of another patch grid, to a tiny Qwen2-VL, and the same shapes with other pixels.
The two passes take turns, a block of crops each, so that a machine whose speed drifts favours neither.
Every trial is a new process, because kernel libraries keep what they compile.
"""

import argparse
import asyncio
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

from mmserve import Engine
from tests.support.samples import noise_image, user

MIN_RATIO = 0.97
NUM_CROPS = 200
CELL = 8  # pixels a side of one embedding, in the tiny checkpoint


async def time_passes(folder, seed, args):
    grids = random.Random(seed).sample([(w, h) for w in range(2, 41) for h in range(2, 11)], NUM_CROPS)
    settings = {"max_tokens": args.tokens, "ignore_eos": True, "temperature": 0}
    settings["mm_processor_kwargs"] = {"max_pixels": 400 * CELL**2}

    async def client(engine, crops):
        for crop in crops:
            await engine.chat([user(crop, "Text Recognition:")], **settings)

    seconds = [0.0, 0.0]
    async with Engine(folder, device="cpu", drafts=False) as engine:
        for first, number in product(range(0, NUM_CROPS, args.block), range(2)):
            block = grids[first : first + args.block]
            crops = iter([noise_image(w * CELL, h * CELL, (number, w, h)) for w, h in block])
            started = time.perf_counter()
            await asyncio.gather(*(client(engine, crops) for _ in range(args.clients)))
            seconds[number] += time.perf_counter() - started
    return seconds


def trial(*arguments):
    return asyncio.run(time_passes(*arguments))


def main(args, folder):
    from tests.support.families import save_qwen2_vl  # slow to import, and the trials do not need it

    save_qwen2_vl(folder)
    ratios = []
    for seed in range(args.trials):
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            first, second = pool.apply(trial, (folder, seed, args))
        ratios.append(second / first)
        print(
            f"first pass {NUM_CROPS / first:.1f} crops/s, second {NUM_CROPS / second:.1f}: {ratios[-1]:.3f}"
        )
    print(f"median {statistics.median(ratios):.3f} (target: at least {MIN_RATIO})")
    return statistics.median(ratios) >= MIN_RATIO


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--block", type=int, default=4, help="200 runs one pass after the other")
    parser.add_argument("--clients", type=int, default=1)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--trials", type=int, default=5)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not main(parser.parse_args(), Path(scratch)))
