"""Times a masked decode graph against the one with length updates.

The masked graph reads its whole capacity for every row, and the other costs the host an update for every
layer. Which takes longer depends on the model, the batch, the card and the host. The host's time is charged
once more, since a launch holds the GIL, which encoding, preprocessing and the event loop all wait for.
"""

import math
import time
from typing import NamedTuple

import numpy as np

from mmserve.backends.base import Backend
from mmserve.runtime.program import Part, Program

REPEATS = 3


class StepTime(NamedTuple):
    seconds: float  # from the upload until the card is done
    host_seconds: float  # the part of it until the launch returns

    @property
    def cost(self) -> float:
        return self.seconds + self.host_seconds


class DecodeTiming(NamedTuple):
    num_rows: int
    width: int
    capacity: int
    masked: StepTime
    updated: StepTime

    @property
    def masked_wins(self) -> bool:
        return self.masked.cost <= self.updated.cost


def time_decode_graphs(backend: Backend, program: Program, capacity: int) -> DecodeTiming:
    """The program must be staged as all padding, so that it writes no KV."""
    num_rows = len(program.batch.query_lengths)
    width = program.batch.query_lengths[0]
    block_size = backend.tuning.block_size
    # Rows join a batch at different times, so their lengths are spread evenly up to the capacity.
    lengths = [max(width, capacity * (2 * row + 1) // (2 * num_rows)) for row in range(num_rows)]
    # Each row reads blocks of its own. One block for all would stay in the card's cache.
    first_block = 0
    for table, length in zip(program.staging.host["block_table"], lengths, strict=True):
        count = math.ceil(length / block_size)
        table[:count] = np.arange(first_block, first_block + count)
        first_block += count

    def time_step(part: Part) -> StepTime:
        started = time.perf_counter()
        program.staging.upload()
        part.launch(lengths)
        launched = time.perf_counter()
        backend.record_event().synchronize()
        return StepTime(time.perf_counter() - started, launched - started)

    return DecodeTiming(
        num_rows=num_rows,
        width=width,
        capacity=capacity,
        masked=min(time_step(program.masked[capacity]) for _ in range(REPEATS)),
        updated=min(time_step(program.forward) for _ in range(REPEATS)),
    )
