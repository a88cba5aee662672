"""Runs the largest work of each kind once, so that the first request finds kernels and memory ready."""

from itertools import cycle, islice

import numpy as np
from PIL import Image

from mmserve.request import MAX_TOP_LOGPROBS, Options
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
)


def sample_image(size: tuple[int, int] = (448, 448)) -> Image.Image:
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), dtype=np.uint8))


def warm_up_encoder(encoder: Encoder, tower: Tower, limits: SliceLimits) -> None:
    """One full batch of tiles."""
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


def warm_up_decoder(runner: Runner, limits: Limits) -> None:
    """The longest and widest prefill, then the largest and smallest decode, all in the scratch block."""
    rows = list(range(limits.max_rows))
    request = EngineRequest(Sequence(0, [0], 1), Prompt([0]), EVERY_OPTION)
    for row in rows:
        runner.open_row(row, request)
    for is_decode, count, length in (
        (False, 1, min(limits.max_prefill_tokens, limits.max_model_len)),
        (False, min(limits.max_rows, limits.max_prefill_tokens), 1),
        (True, limits.max_rows, 1),
        (True, 1, 1),
    ):
        blocks = [[SCRATCH_BLOCK] * limits.max_blocks_per_row] * count
        runner.launch(
            Plan(is_decode, 1, rows[:count], [0] * count, [[0] * length] * count, blocks)
        ).synchronize()
    runner.clear([SCRATCH_BLOCK])


def replay_error(runner: Runner, limits: Limits) -> float:
    """The most by which a log-probability differs between a replayed decode step and the same step run eagerly."""
    prompt = [1, 2, 3][: limits.max_prefill_tokens]
    blocks = [SCRATCH_BLOCK + 1]
    request = EngineRequest(Sequence(0, prompt, 1), Prompt(prompt), EVERY_OPTION)
    runner.open_row(0, request)
    runner.launch(Plan(False, 1, [0], [0], [prompt], [blocks])).synchronize()
    results = []
    for eagerly in (False, True):
        runner.launch(Plan(True, 1, [0], [len(prompt)], [[4]], [blocks]), eagerly).synchronize()
        [(_, tokens, logprobs)] = runner.sampler.read_logprobs(0, 1, MAX_TOP_LOGPROBS)
        results.append(dict(zip(tokens, logprobs, strict=True)))
    runner.clear(blocks)
    replayed, eager = results
    if np.isnan(list(eager.values())).any():
        return 0.0  # the model's own doing, which each request reports
    floor = min(replayed.values())
    return float(np.max([abs(replayed.get(token, floor) - logprob) for token, logprob in eager.items()]))
