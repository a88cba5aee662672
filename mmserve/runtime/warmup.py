"""Runs the largest work of each kind once, so that the first request finds kernels and memory ready."""

from itertools import cycle, islice

import numpy as np
from PIL import Image

from mmserve.request import Options
from mmserve.runtime.limits import Limits
from mmserve.runtime.protocol import EngineRequest, Prompt
from mmserve.runtime.runner import Runner
from mmserve.scheduling.blocks import SCRATCH_BLOCK
from mmserve.scheduling.plan import Plan
from mmserve.scheduling.sequence import Sequence
from mmserve_vision.encoder import Encoder
from mmserve_vision.kernels import SliceLimits
from mmserve_vision.tower import PreparedImage, Tower

EVERY_OPTION = Options(
    temperature=0.5,
    top_p=0.9,
    repetition_penalty=1.1,
    presence_penalty=0.1,
    logit_bias={0: 1.0},
    logprobs=True,
    top_logprobs=1,
)


def sample_image(size: tuple[int, int] = (448, 448)) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def warm_up_encoder(encoder: Encoder, tower: Tower, limits: SliceLimits) -> None:
    """Encodes one full batch of tiles."""
    tiles = tower.prepare(sample_image(), {}).tiles
    count = max(1, limits.batch_patches // len(tiles[0].patches))
    encoder.add(-1, [PreparedImage(list(islice(cycle(tiles), count)), [])], rank=(0, 0))
    while encoder.has_work:
        if encoder.can_launch():
            encoder.launch_slice()
        encoder.wait()
        for _, result in encoder.collect():
            if isinstance(result, Exception):
                raise result


def sample_request() -> EngineRequest:
    return EngineRequest(Sequence(id=0, tokens=[0], max_new_tokens=1), Prompt([0]), EVERY_OPTION)


def warm_up_decoder(runner: Runner, limits: Limits, max_rows: int) -> None:
    """Runs the longest and the widest prefill, and the largest and the smallest decode."""
    request = sample_request()
    for row in range(max_rows):
        runner.open_row(row, request)

    longest = min(limits.max_prefill_tokens, limits.max_model_len)
    # The first row has blocks of its own, and the others are padding.
    blocks = [SCRATCH_BLOCK + 1 + index for index in range(longest // limits.block_size + 1)]

    def run(*, is_decode: bool, num_rows: int, length: int, start: int = 0) -> None:
        plan = Plan(
            is_decode=is_decode,
            rows=list(range(num_rows)),
            starts=[start] * num_rows,
            tokens=[[0] * length] * num_rows,
            blocks=[blocks] + [[SCRATCH_BLOCK]] * (num_rows - 1),
        )
        runner.launch(plan, masks=dict).synchronize()

    # With a history, so that it runs eagerly even if a prefill graph is as long.
    run(is_decode=False, num_rows=1, length=longest, start=1)
    run(is_decode=False, num_rows=min(max_rows, limits.max_prefill_tokens), length=1)
    run(is_decode=True, num_rows=max_rows, length=1)
    run(is_decode=True, num_rows=1, length=1)
    runner.clear([SCRATCH_BLOCK, *blocks])
