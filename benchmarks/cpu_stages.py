"""Each stage of granite-docling on the compiled CPU kernels, with its rate, to set against the machine's limits."""

import time
from statistics import median

import torch

from mmserve.backends import create_backend
from mmserve.config import EngineConfig
from mmserve.models.checkpoint import Checkpoint
from mmserve.models.families import load_model
from mmserve.runtime.limits import settle_limits
from mmserve.runtime.runner import Runner
from mmserve.runtime.warmup import sample_image
from mmserve.scheduling.plan import Plan
from tests.support.samples import REAL_MODEL

CONTEXT = 1500
MODES = {
    "float32": {},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "int8": {"quantization": "int8"},
}


def seconds(work, repeats):
    times = []
    for _ in range(repeats + 1):
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return median(times[1:])


def time_vision(model, backend):
    [tile] = model.tower.prepare(sample_image(), {"do_image_splitting": False}).tiles
    shape = model.tower.vit.shape
    patches = torch.tensor(tile.patches)
    whole = seconds(lambda: list(model.tower.encode(patches, [tile.grid])), 5)
    print(f"  a whole tile: {whole * 1e3:.0f} ms")
    q, k, v = torch.randn(len(patches), 3, shape.num_heads, shape.width // shape.num_heads).unbind(1)
    attention = shape.num_layers * seconds(
        lambda: backend.segment_attention(q, k, v, [len(patches)], 0.1), 20
    )
    attention_flop = 4 * shape.num_layers * len(patches) ** 2 * shape.width
    other_flop = 4 * shape.num_layers * len(patches) * shape.width * (2 * shape.width + shape.mlp_width)
    print(
        f"  ViT attention, a tile: {attention * 1e3:.0f} ms, {attention_flop / attention / 1e9:.0f} GFLOP/s"
    )
    rest = whole - attention
    print(f"  the rest of the ViT: {rest * 1e3:.0f} ms, {other_flop / rest / 1e9:.0f} GFLOP/s")


def time_decode(model, backend, config):
    limits = settle_limits(config, model.decoder, backend)
    runner = Runner(model.decoder, backend, limits)
    per_row = CONTEXT // limits.block_size + 1
    runner.allocate_cache(1 + 4 * per_row)
    runner.clear(list(range(1 + 4 * per_row)))  # memory that was never written would be read from one page
    for rows, width in ((1, 1), (1, 4), (1, 8), (4, 1)):
        plan = Plan(
            is_decode=True,
            width=width,
            rows=list(range(rows)),
            starts=[CONTEXT] * rows,
            tokens=[[1] * width] * rows,
            blocks=[list(range(1 + row * per_row, 1 + (row + 1) * per_row)) for row in range(rows)],
        )
        step = seconds(lambda plan=plan: runner.launch(plan), 30)
        print(f"  decode step, {rows} row(s) of width {width}: {step * 1e3:.1f} ms")


@torch.inference_mode()
def main():
    for name, settings in MODES.items():
        config = EngineConfig(device="cpu", **settings)
        backend = create_backend(config)
        if not backend.describe()["products"].startswith(name):
            continue  # this CPU lacks them
        model = load_model(Checkpoint(REAL_MODEL), backend)
        print(name, backend.describe())
        time_vision(model, backend)
        time_decode(model, backend, config)


if __name__ == "__main__":
    main()
