"""Runs the largest work of each kind once, so that the first request finds kernels and memory ready."""

from itertools import cycle, islice

import numpy as np
from PIL import Image

from mmserve.request import MAX_TOP_LOGPROBS, Options
from mmserve.runtime.limits import Limits
from mmserve.runtime.protocol import EngineRequest, Prompt, RawLogprobs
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
    """Runs the longest and the widest prefill, and the largest and the smallest decode, in the scratch block."""
    request = sample_request()
    for row in range(max_rows):
        runner.open_row(row, request)

    def run(*, is_decode: bool, num_rows: int, length: int) -> None:
        plan = Plan(
            is_decode=is_decode,
            rows=list(range(num_rows)),
            starts=[0] * num_rows,
            tokens=[[0] * length] * num_rows,
            blocks=[[SCRATCH_BLOCK] * limits.max_blocks_per_row] * num_rows,
        )
        runner.launch(plan).synchronize()

    run(is_decode=False, num_rows=1, length=min(limits.max_prefill_tokens, limits.max_model_len))
    run(is_decode=False, num_rows=min(max_rows, limits.max_prefill_tokens), length=1)
    run(is_decode=True, num_rows=max_rows, length=1)
    run(is_decode=True, num_rows=1, length=1)
    runner.clear([SCRATCH_BLOCK])


def replay_error(runner: Runner, limits: Limits) -> float:
    """The largest difference in a log-probability between any decode graph and its eager run. NaN on NaN."""
    rng = np.random.default_rng(0)
    # Any cache has the blocks for one whole request.
    blocks = [SCRATCH_BLOCK + 1 + index for index in range(limits.max_blocks_per_row)]
    request = sample_request()
    errors: list[float] = []
    for num_rows, width in runner.decode_shapes:
        for row in range(num_rows):
            runner.open_row(row, request)
        # The rows are consecutive pieces of one sequence. Those that would not fit in it are padding.
        num_live = min(num_rows, len(blocks) * limits.block_size // width)
        num_padding = num_rows - num_live
        plan = Plan(
            is_decode=True,
            width=width,
            rows=list(range(num_rows)),
            starts=[row * width for row in range(num_live)] + [0] * num_padding,
            # New tokens each time, so that what an earlier run left in the cache hides no missed write.
            tokens=rng.integers(0, runner.sampler.vocab_size, (num_rows, width)).tolist(),
            blocks=[blocks] * num_live + [[SCRATCH_BLOCK]] * num_padding,
        )
        results = []
        for eagerly in (False, True):
            runner.launch(plan, eagerly=eagerly).synchronize()
            results.append(runner.sampler.read_logprobs(0, num_live * width, MAX_TOP_LOGPROBS))
        errors += map(logprob_error, *results)
    runner.clear([SCRATCH_BLOCK, *blocks])
    return float(np.max(errors))


def logprob_error(actual: RawLogprobs, expected: RawLogprobs) -> float:
    found = dict(zip(actual.top_tokens, actual.top_logprobs, strict=True))
    floor = np.min(actual.top_logprobs)  # a token that is missing from the best is at most this likely
    found_logprobs = [found.get(token, floor) for token in expected.top_tokens]
    return float(np.abs(np.subtract(found_logprobs, expected.top_logprobs)).max())
