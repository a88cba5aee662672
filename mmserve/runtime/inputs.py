"""Writes a step's inputs into a staging buffer, padded to that buffer's shape."""

from itertools import accumulate, chain
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.backends.base import Backend
from mmserve.runtime.limits import Limits
from mmserve.runtime.protocol import EngineRequest
from mmserve.runtime.sampler import Sampler
from mmserve.runtime.staging import Arena, Fields, Staging
from mmserve.scheduling.blocks import SCRATCH_BLOCK
from mmserve.scheduling.plan import Plan


class PromptImages(NamedTuple):
    """The image embeddings in a prefill pass."""

    places: NDArray[np.int64]  # among the pass's tokens
    embeddings: list[Tensor]  # each [tokens, width]


class StepInputs:
    def __init__(self, backend: Backend, limits: Limits, sampler: Sampler, max_places: int) -> None:
        self._limits = limits
        self._sampler = sampler
        self._padding_slot = backend.padding_slot
        self._padding_row = limits.max_rows
        max_tokens = max(max_places, limits.max_prefill_tokens)
        self._arena = Arena(self._fields(max_places, 1, max_tokens, max_tokens), backend)
        # By row. Weak, so that a request's embeddings go when the pipeline lets go of it.
        self._requests: WeakValueDictionary[int, EngineRequest] = WeakValueDictionary()
        # By row, and one more for padding. A masked graph reads the unused entries too, so they must name a
        # block that holds no NaN.
        self._block_tables = np.full(
            (limits.max_rows + 1, limits.max_blocks_per_row), SCRATCH_BLOCK, np.int32
        )
        self._table_lengths = [0] * limits.max_rows
        self._position_offsets = np.zeros(limits.max_rows + 1, np.int64)

    def decode_staging(self, num_rows: int, width: int) -> Staging:
        return Staging(self._arena, self._fields(num_rows, width, num_rows * width, num_image_tokens=0))

    def prefill_staging(self, num_rows: int, num_tokens: int, num_image_tokens: int) -> Staging:
        return Staging(self._arena, self._fields(num_rows, 1, num_tokens, num_image_tokens))

    def _fields(self, num_rows: int, width: int, num_tokens: int, num_image_tokens: int) -> Fields:
        return {
            "tokens": ((num_tokens,), torch.int64),
            "positions": ((3, num_tokens), torch.int32),
            "slots": ((num_tokens,), torch.int32),
            "indices": ((num_tokens,), torch.int32),
            "block_table": ((num_rows, self._limits.max_blocks_per_row), torch.int32),
            "image_places": ((num_image_tokens,), torch.int64),
            "last_places": ((num_rows,), torch.int64),
            **Sampler.fields(num_rows, width),
        }

    def open_row(self, row: int, request: EngineRequest) -> None:
        self._requests[row] = request
        self._block_tables[row] = SCRATCH_BLOCK
        self._table_lengths[row] = 0
        self._position_offsets[row] = request.prompt.position_offset

    def update_tables(self, plan: Plan) -> bool:
        """Returns whether any row has gained a block."""
        has_grown = False
        for row, blocks in zip(plan.rows, plan.blocks, strict=True):
            if len(blocks) != self._table_lengths[row]:
                self._block_tables[row, : len(blocks)] = blocks
                self._table_lengths[row] = len(blocks)
                has_grown = True
        return has_grown

    def stage_rows(self, staging: Staging, live_rows: list[int], starts: list[int], width: int) -> list[int]:
        """Stages all of a decode step but its tokens. Returns each row's KV length, padding rows included."""
        padding = len(staging.host["rows"]) - len(live_rows)
        rows = np.array(live_rows + [self._padding_row] * padding)
        indices = np.array(starts + [0] * padding)[:, None] + np.arange(width)  # [B, W]
        self._stage_slots(staging, rows.repeat(width), indices.ravel())
        staging.host["block_table"][:] = self._block_tables[rows]
        staging.host["positions"][:] = (indices + self._position_offsets[rows, None]).ravel()
        staging.host["tokens"][:] = 0
        self._sampler.stage_rows(staging, rows, indices)
        kv_lengths: list[int] = (indices[:, -1] + 1).tolist()
        return kv_lengths

    def images_of(self, plan: Plan) -> PromptImages:
        places = [np.zeros(0, np.int64)]
        embeddings = []
        first_place = 0
        for row, start, chunk in zip(plan.rows, plan.starts, plan.tokens, strict=True):
            request = self._requests[row]
            image_indices = request.prompt.image_indices
            first, last = image_indices.searchsorted([start, start + len(chunk)]).tolist()
            if request.embeddings is not None and first < last:
                places.append(image_indices[first:last] + (first_place - start))
                is_whole = last - first == len(image_indices)
                embeddings.append(request.embeddings if is_whole else request.embeddings[first:last])
            first_place += len(chunk)
        return PromptImages(np.concatenate(places), embeddings)

    def stage_prompts(self, staging: Staging, plan: Plan, image_places: NDArray[np.int64]) -> None:
        """Stages a prefill pass. A padding token has the index 0, as if it were a sequence of its own."""
        host = staging.host
        lengths = [len(chunk) for chunk in plan.tokens]
        spans = [(start, start + length) for start, length in zip(plan.starts, lengths, strict=True)]
        padding_rows = len(host["rows"]) - len(plan.rows)
        padding_tokens = len(host["tokens"]) - sum(lengths)
        rows = np.array(plan.rows + [self._padding_row] * padding_rows)
        token_rows = np.repeat([*plan.rows, self._padding_row], [*lengths, padding_tokens])
        indices = [*(np.arange(*span) for span in spans), np.zeros(padding_tokens, np.int64)]
        positions = [
            self._requests[row].prompt.positions_between(*span)
            for row, span in zip(plan.rows, spans, strict=True)
        ]
        self._stage_slots(staging, token_rows, np.concatenate(indices))
        host["block_table"][:] = self._block_tables[rows]
        host["tokens"][:] = [*chain.from_iterable(plan.tokens), *[0] * padding_tokens]
        host["positions"][:] = np.hstack([*positions, np.zeros((3, padding_tokens), np.int64)])
        host["image_places"][: len(image_places)] = image_places
        host["last_places"][:] = [end - 1 for end in accumulate(lengths)] + [0] * padding_rows
        last_indices = np.array([end - 1 for _, end in spans] + [0] * padding_rows)
        self._sampler.stage_rows(staging, rows, last_indices[:, None])

    def _stage_slots(
        self, staging: Staging, token_rows: NDArray[np.int64], indices: NDArray[np.int64]
    ) -> None:
        """Stages where each token goes in the cache. token_rows, indices: [T]."""
        blocks, offsets = np.divmod(indices, self._limits.block_size)
        blocks = self._block_tables[token_rows, blocks]
        slots = blocks * self._limits.block_size + offsets
        staging.host["slots"][:] = np.where(blocks == SCRATCH_BLOCK, self._padding_slot, slots)
        staging.host["indices"][:] = indices
