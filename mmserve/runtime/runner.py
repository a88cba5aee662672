"""Turns a plan into device work: one upload, a graph replay or a prefill pass, one download."""

from bisect import bisect_left
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, chain
from weakref import WeakValueDictionary

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve.backends.base import Backend, Capture, Replay, run_eagerly
from mmserve.backends.cache import AttentionBatch, KVCache
from mmserve.backends.step import StepCompiler
from mmserve.models.decoder import Decoder
from mmserve.runtime.limits import Limits
from mmserve.runtime.protocol import EngineRequest
from mmserve.runtime.sampler import Sampler
from mmserve.runtime.staging import Arena, Fields, Staging
from mmserve.scheduling.blocks import SCRATCH_BLOCK
from mmserve.scheduling.plan import Plan
from mmserve_vision.kernels import Event

# Beyond these a batch fills the device by itself, and drafting would hold up the host between steps.
MAX_DRAFTING_ROWS = 16
MAX_DRAFT_PLACES = 64


@dataclass
class Program:
    """A step of one shape. For decode the three parts are graphs; for prefill they run eagerly."""

    staging: Staging
    batch: AttentionBatch
    forward: Replay
    sample: Replay
    score: Replay
    is_compiled: bool = False  # then `forward` samples too


class Runner:
    cache: KVCache
    _compile: StepCompiler | None

    def __init__(self, decoder: Decoder, backend: Backend, limits: Limits) -> None:
        self._decoder = decoder
        self._backend = backend
        self._limits = limits
        self._buckets = backend.row_buckets(limits.max_rows)
        self.decode_shapes = [
            (rows, width) for rows in self._buckets for width in (1, *self.draft_widths(rows))
        ]
        max_places = max(rows * width for rows, width in self.decode_shapes)
        self.sampler = Sampler(backend, decoder.vocab_size, limits.max_rows, max_places)
        max_tokens = max(max_places, limits.max_prefill_tokens)
        self._arena = Arena(self._fields(max_places, 1, max_tokens, max_tokens), backend)
        self._programs: dict[tuple[int, int], Program] = {}
        # By row. Weak, so that a request's embeddings go when the pipeline lets go of it.
        self._requests: WeakValueDictionary[int, EngineRequest] = WeakValueDictionary()
        # By row, and one more for padding.
        self._block_tables = np.full(
            (limits.max_rows + 1, limits.max_blocks_per_row), SCRATCH_BLOCK, np.int32
        )
        self._table_lengths = [0] * limits.max_rows
        self._position_offsets = np.zeros(limits.max_rows + 1, np.int64)
        # (rows, starts, width) of a decode step that is staged but for its tokens.
        self._anticipated: tuple[tuple[list[int], list[int], int], Program] | None = None
        self._adjusts = True  # a graph records the penalties; an eager step skips them when no row has any

    def draft_widths(self, num_rows: int) -> list[int]:
        bucket = self._buckets[bisect_left(self._buckets, num_rows)]
        widths = self._limits.draft_widths if bucket <= MAX_DRAFTING_ROWS else ()
        return [width for width in widths if bucket * width <= MAX_DRAFT_PLACES]

    def allocate_cache(self, num_blocks: int) -> None:
        """Also captures the decode graphs, which point into the cache: the largest first, to share its memory."""
        self._programs = {}
        self._anticipated = None
        self._compile = None
        vars(self).pop("cache", None)  # free the old one first, since two would not fit
        self.cache = self._backend.new_cache(self._decoder.cache_shape, num_blocks)
        self._compile = self._backend.compile_step(self._decoder.parts, self.cache, self.sampler.buffers)
        if self._backend.uses_graphs:
            self._programs = {
                shape: self._capture(*shape) for shape in sorted(self.decode_shapes, reverse=True)
            }

    def clear(self, blocks: list[int]) -> None:
        self.cache.clear(blocks)

    @property
    def replays(self) -> bool:
        return self._backend.uses_graphs

    def open_row(self, row: int, request: EngineRequest) -> None:
        self._requests[row] = request
        self._anticipated = None
        self._block_tables[row] = SCRATCH_BLOCK
        self._table_lengths[row] = 0
        self._position_offsets[row] = request.prompt.position_offset
        self.sampler.open_row(row, request)

    def anticipate(self, running: Plan) -> None:
        """While a decode step runs, stages the likeliest next one: the same rows, one token further on."""
        self._update_tables(running)
        starts = [start + 1 for start in running.starts]
        self._anticipated = (running.rows, starts, 1), self._stage_rows(running.rows, starts, 1)

    def launch(self, plan: Plan, *, eagerly: bool = False) -> Event:
        """The sampler holds the results once the event has fired."""
        self._update_tables(plan)
        program = self._stage_decode(plan) if plan.is_decode else self._stage_prefill(plan)
        self._anticipated = None
        if eagerly:
            program = self._program(program.staging, program.batch, [], run_eagerly)
        sampler = self.sampler
        lengths = program.batch.kv_lengths
        extra_bans = sampler.stage_tokens(program.staging, plan)
        self._adjusts = not sampler.adjusting_rows.isdisjoint(plan.rows)
        program.staging.upload()
        program.forward(lengths)
        if extra_bans:
            sampler.ban_and_pick(self._backend.upload(torch.tensor(extra_bans)), program.staging)
        has_sampled = program.is_compiled and not extra_bans
        if not (has_sampled or sampler.sampling_rows.isdisjoint(plan.rows)):
            program.sample(lengths)
        if with_logprobs := not sampler.scoring_rows.isdisjoint(plan.rows):
            program.score(lengths)
        sampler.download(with_logprobs=with_logprobs)
        return self._backend.record_event()

    def _update_tables(self, plan: Plan) -> None:
        for row, blocks in zip(plan.rows, plan.blocks, strict=True):
            if len(blocks) != self._table_lengths[row]:
                self._block_tables[row, : len(blocks)] = blocks
                self._table_lengths[row] = len(blocks)
                self._anticipated = None

    def _fields(self, num_rows: int, width: int, num_tokens: int, num_image_tokens: int = 0) -> Fields:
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

    def _stage_places(
        self, staging: Staging, rows: NDArray[np.int64], lengths: int | list[int], indices: NDArray[np.int64]
    ) -> None:
        """Stages where each token goes in the cache. rows: [B], with `lengths` tokens each; indices: [T]."""
        blocks, offsets = np.divmod(indices, self._limits.block_size)
        blocks = self._block_tables[rows.repeat(lengths), blocks]
        staging.host["slots"][:] = np.where(
            blocks == SCRATCH_BLOCK, self._backend.padding_slot, blocks * self._limits.block_size + offsets
        )
        staging.host["indices"][:] = indices
        staging.host["block_table"][:] = self._block_tables[rows]

    def _stage_decode(self, plan: Plan) -> Program:
        shape = plan.rows, plan.starts, (width := plan.width)
        if self._anticipated and self._anticipated[0] == shape:
            program = self._anticipated[1]
        else:
            program = self._stage_rows(*shape)
        rows = plan.tokens if width == 1 else [row + [0] * (width - len(row)) for row in plan.tokens]
        program.staging.host["tokens"][: len(rows) * width] = list(chain.from_iterable(rows))
        return program

    def _stage_rows(self, live_rows: list[int], starts: list[int], width: int) -> Program:
        """Stages all of a decode step but its tokens."""
        bucket = self._buckets[bisect_left(self._buckets, len(live_rows))]
        program = self._programs.get((bucket, width)) or self._add_eager_program(bucket, width)
        padding = bucket - len(live_rows)
        rows = np.array(live_rows + [self._limits.max_rows] * padding)
        indices = np.array(starts + [0] * padding)[:, None] + np.arange(width)  # [B, W]
        self._stage_places(program.staging, rows, width, indices.ravel())
        program.staging.host["positions"][:] = (indices + self._position_offsets[rows, None]).ravel()
        program.staging.host["tokens"][:] = 0
        program.batch.kv_lengths = (indices[:, -1] + 1).tolist()
        self.sampler.stage_rows(program.staging, rows, indices)
        return program

    def _stage_prefill(self, plan: Plan) -> Program:
        rows = np.array(plan.rows)
        lengths = [len(chunk) for chunk in plan.tokens]
        spans = [(start, start + length) for start, length in zip(plan.starts, lengths, strict=True)]
        requests = [self._requests[row] for row in plan.rows]
        image_places = [np.zeros(0, np.int64)]
        embeddings = []
        for request, (start, end), place in zip(
            requests, spans, accumulate(lengths, initial=0), strict=False
        ):
            first, last = request.prompt.image_indices.searchsorted([start, end]).tolist()
            if request.embeddings is not None and first < last:
                image_places.append(request.prompt.image_indices[first:last] - start + place)
                is_whole = last - first == len(request.prompt.image_indices)
                embeddings.append(request.embeddings if is_whole else request.embeddings[first:last])
        staging = Staging(self._arena, self._fields(len(rows), 1, sum(lengths), sum(map(len, image_places))))
        self._stage_places(staging, rows, lengths, np.concatenate([np.arange(*span) for span in spans]))
        staging.host["tokens"][:] = list(chain.from_iterable(plan.tokens))
        staging.host["positions"][:] = np.hstack(
            [request.prompt.positions_between(*span) for request, span in zip(requests, spans, strict=True)]
        )
        staging.host["image_places"][:] = np.concatenate(image_places)
        staging.host["last_places"][:] = np.cumsum(lengths) - 1
        batch = self._batch(staging, lengths, [end for _, end in spans], is_decode=False)
        self.sampler.stage_rows(staging, rows, np.array(batch.kv_lengths)[:, None] - 1)
        return self._program(staging, batch, embeddings, run_eagerly)

    def _add_eager_program(self, num_rows: int, width: int) -> Program:
        """Without graphs, a shape is set up when it is first used, so start-up does not grow with the rows."""
        staging = Staging(self._arena, self._fields(num_rows, width, num_rows * width))
        batch = self._batch(staging, [width] * num_rows, [], is_decode=True)
        program = self._programs[num_rows, width] = self._program(staging, batch, [], run_eagerly)
        if self._compile:
            step = self._compile(staging.device)
            program.forward = lambda kv_lengths: step(adjust=self._adjusts)
            program.is_compiled = True
        return program

    def _capture(self, num_rows: int, width: int) -> Program:
        staging = Staging(self._arena, self._fields(num_rows, width, num_rows * width))
        # Capturing runs the step, so it is staged as all padding, at the greatest length.
        rows = np.full(num_rows, self._limits.max_rows)
        indices = np.tile(np.arange(width), (num_rows, 1))
        self._arena.pending.zero_()
        self._stage_places(staging, rows, width, indices.ravel())
        self.sampler.stage_rows(staging, rows, indices)
        staging.upload()
        self._backend.record_event().synchronize()
        longest = self._limits.max_blocks_per_row * self._limits.block_size
        self._adjusts = True
        batch = self._batch(staging, [width] * num_rows, [longest] * num_rows, is_decode=True)
        return self._program(staging, batch, [], self._backend.capture)

    @staticmethod
    def _batch(
        staging: Staging, query_lengths: list[int], kv_lengths: list[int], *, is_decode: bool
    ) -> AttentionBatch:
        inputs = staging.device
        return AttentionBatch(
            slots=inputs["slots"],
            indices=inputs["indices"],
            block_table=inputs["block_table"],
            query_lengths=query_lengths,
            kv_lengths=kv_lengths,
            is_decode=is_decode,
        )

    def _program(
        self,
        staging: Staging,
        batch: AttentionBatch,
        embeddings: list[Tensor],
        capture: Capture,
    ) -> Program:
        return Program(
            staging,
            batch,
            forward=capture(partial(self._forward, staging, batch, embeddings), attends=True),
            sample=capture(partial(self.sampler.sample, staging), attends=False),
            score=capture(partial(self.sampler.score, staging), attends=False),
        )

    def _forward(self, staging: Staging, batch: AttentionBatch, embeddings: list[Tensor]) -> None:
        inputs = staging.device
        x = self._decoder.embed(inputs["tokens"])  # [T, width]
        if embeddings:
            x.index_copy_(0, inputs["image_places"], torch.cat(embeddings))
        x = self._decoder(x, inputs["positions"], batch, self.cache)
        if not batch.is_decode:
            x = x.index_select(0, inputs["last_places"])
        self.sampler.choose(self._decoder.head(x), staging, adjust=self._adjusts)
