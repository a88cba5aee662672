"""Turns a plan into device work: one upload, a graph replay or an eager pass, one download."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from mmserve.backends.base import Backend
from mmserve.backends.cache import AttentionBatch
from mmserve.backends.rungs import Operation
from mmserve.backends.step import StepCompiler
from mmserve.models.decoder import Decoder
from mmserve.runtime.decode_timing import DecodeTiming, time_decode_graphs
from mmserve.runtime.forward import Forward
from mmserve.runtime.inputs import StepInputs
from mmserve.runtime.limits import Limits, stored_blocks
from mmserve.runtime.program import Part, Program
from mmserve.runtime.protocol import EngineRequest
from mmserve.runtime.sampler import Sampler
from mmserve.runtime.staging import Staging
from mmserve.scheduling.plan import Plan
from mmserve.scheduling.scheduler import PrefillGraph
from mmserve.scheduling.token_rule import Mask
from mmserve_vision.kernels import Event

# Computes a step's masks, by place. A place that has none may get any token.
MaskSource = Callable[[], dict[int, Mask]]


class Runner:
    _forward: Forward
    _compile: StepCompiler | None

    def __init__(self, decoder: Decoder, backend: Backend, limits: Limits) -> None:
        self._decoder = decoder
        self._backend = backend
        self._limits = limits
        max_places = max(rows * width for rows, width in limits.decode_shapes)
        self.sampler = Sampler(backend, decoder.vocab_size, limits.max_rows, max_places)
        self._inputs = StepInputs(backend, limits, self.sampler, max_places)
        self._programs: dict[tuple[int, int], Program] = {}  # for decode, by (rows, width)
        # By rising token budget, each with the buffer from which it reads its embeddings.
        self._prefill_graphs: dict[int, tuple[Program, Tensor]] = {}
        # (rows, starts, width) of a decode step that is staged but for its tokens.
        self._anticipated: tuple[tuple[list[int], list[int], int], Program] | None = None
        self.num_stored_blocks = 0
        self.timings: list[DecodeTiming] = []
        self.replayed: Operation | None = None  # whose graph the latest launch replayed

    def allocate_cache(self, num_blocks: int) -> None:
        """Also captures the graphs, which point into the cache: the largest first, to share its memory."""
        backend = self._backend
        self._programs = {}
        self._prefill_graphs = {}
        self._anticipated = None
        self._compile = None
        self.timings = []
        vars(self).pop("_forward", None)  # frees the old cache first, since two would not fit
        max_width = max(width for _, width in self._limits.decode_shapes)
        self.num_stored_blocks = stored_blocks(backend, self._limits, num_blocks)
        caches = self._decoder.new_caches(self.num_stored_blocks, self._limits.max_rows, max_width)
        self._forward = Forward(self._decoder, backend, self.sampler, caches)
        self._compile = backend.compile_step(self._decoder.parts, caches, self.sampler.buffers)
        if backend.captures(Operation.PREFILL_GRAPH) and (budgets := self._limits.prefill_budgets):
            inputs = backend.zeros((budgets[-1], self._decoder.width), backend.dtype)
            graphs = {budget: self._capture_prefill(inputs[:budget]) for budget in reversed(budgets)}
            self._prefill_graphs = dict(reversed(graphs.items()))
        if backend.uses_graphs:
            for num_rows, width in sorted(self._limits.decode_shapes, reverse=True):
                self._programs[num_rows, width] = self._capture_decode(num_rows, width, num_blocks)

    @property
    def largest_prefill_graph(self) -> PrefillGraph | None:
        budget = max(self._prefill_graphs, default=0)
        return PrefillGraph(budget, self._limits.prefill_rows(budget)) if budget else None

    def clear(self, blocks: list[int]) -> None:
        self._forward.caches.kv.clear(blocks)

    def make_repeatable(self, num_rows: int) -> None:
        """Call it before each run of a decode step that is run twice. The first rows may lose their history."""
        if recurrent := self._forward.caches.recurrent:
            recurrent.make_repeatable(num_rows)

    def open_row(self, row: int, request: EngineRequest) -> None:
        self._anticipated = None
        self._inputs.open_row(row, request)
        self.sampler.open_row(row, request)

    def anticipate(self, plan: Plan) -> None:
        """While a decode step runs, stages the likeliest next one, but for its tokens."""
        self._inputs.update_tables(plan)
        shape = plan.rows, plan.starts, plan.width
        self._anticipated = shape, self._stage_rows(*shape)

    def launch(self, plan: Plan, *, masks: MaskSource | None = None, eagerly: bool = False) -> Event:
        """The sampler holds the results once the event has fired. `eagerly` runs what a graph has recorded.

        `masks` is called while the device runs the model.
        """
        if self._inputs.update_tables(plan):
            self._anticipated = None
        program = self._stage_decode(plan) if plan.is_decode else self._stage_prefill(plan)
        self._anticipated = None
        sampler = self.sampler
        lengths = program.batch.kv_lengths
        forward = program.forward
        if program.masked:
            capacities = self._limits.kv_capacities
            forward = program.masked.get(capacities[bisect_left(capacities, max(lengths))], forward)
        extra_bans = sampler.stage_tokens(program.staging, plan)
        self._forward.adjusts = not sampler.adjusting_rows.isdisjoint(plan.rows)
        program.staging.upload()
        if program.embed:
            program.embed()
        is_one_call = program.is_compiled and not eagerly
        if not (masks and is_one_call):
            forward.launch(lengths, eagerly=eagerly)
        if masks:
            sampler.upload_masks(masks(), program.staging)
            program.constrain.launch(lengths, eagerly=eagerly)
        self.replayed = forward.operation
        if extra_bans:
            sampler.ban_and_pick(self._backend.upload(torch.tensor(extra_bans)), program.staging)
        has_sampled = is_one_call and not extra_bans
        if not (has_sampled or sampler.sampling_rows.isdisjoint(plan.rows)):
            program.sample.launch(lengths, eagerly=eagerly)
        if with_top := not sampler.ranking_rows.isdisjoint(plan.rows):
            program.rank.launch(lengths, eagerly=eagerly)
        sampler.download(with_top=with_top)
        return self._backend.record_event()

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
        bucket = self._limits.bucket(len(live_rows))
        program = self._programs.get((bucket, width)) or self._add_eager_program(bucket, width)
        program.batch.kv_lengths = self._inputs.stage_rows(program.staging, live_rows, starts, width)
        return program

    def _stage_prefill(self, plan: Plan) -> Program:
        images = self._inputs.images_of(plan)
        lengths = [len(chunk) for chunk in plan.tokens]
        if graph := self._find_prefill_graph(plan):
            program, inputs = graph
            staging = program.staging
            program = replace(program, embed=lambda: inputs.copy_(self._forward.embed(staging, images)))
        else:
            staging = self._inputs.prefill_staging(len(lengths), sum(lengths), len(images.places))
            ends = [start + length for start, length in zip(plan.starts, lengths, strict=True)]
            batch = attention_batch(staging, lengths, ends, is_decode=False)
            program = self._program(staging, batch, partial(self._forward.prefill, staging, batch, images))
        self._inputs.stage_prompts(staging, plan, images.places)
        return program

    def _find_prefill_graph(self, plan: Plan) -> tuple[Program, Tensor] | None:
        """The smallest that holds the plan. None of them reads the cache, so none takes a prompt's later chunk."""
        num_tokens = sum(map(len, plan.tokens))
        for budget, graph in self._prefill_graphs.items():
            if num_tokens <= budget and len(plan.rows) <= self._limits.prefill_rows(budget):
                return None if any(plan.starts) else graph
        return None

    def _program(self, staging: Staging, batch: AttentionBatch, forward: Callable[[], None]) -> Program:
        return Program(
            staging=staging,
            batch=batch,
            forward=Part(forward),
            constrain=Part(partial(self.sampler.constrain, staging)),
            sample=Part(partial(self.sampler.sample, staging)),
            rank=Part(partial(self.sampler.rank, staging)),
        )

    def _decode_program(self, num_rows: int, width: int) -> Program:
        staging = self._inputs.decode_staging(num_rows, width)
        # A graph is captured at the greatest lengths that the cache could hold together.
        longest = self._limits.max_blocks_per_row
        others = min(longest, (self.num_stored_blocks - longest) // max(1, num_rows - 1))
        counts = [longest] + [max(1, others)] * (num_rows - 1)
        lengths = [count * self._limits.block_size for count in counts]
        batch = attention_batch(staging, [width] * num_rows, lengths, is_decode=True)
        return self._program(staging, batch, partial(self._forward.decode, staging, batch))

    def _add_eager_program(self, num_rows: int, width: int) -> Program:
        """Without graphs, a shape is set up when it is first used, so start-up does not grow with the rows."""
        program = self._decode_program(num_rows, width)
        self._programs[num_rows, width] = program
        if self._compile:
            step = self._compile(program.staging.device)

            def run(kv_lengths: list[int], *, constrain: bool) -> None:
                step(adjust=self._forward.adjusts, constrain=constrain)

            program.forward = Part(program.forward.run, partial(run, constrain=False))
            program.constrain = Part(program.constrain.run, partial(run, constrain=True))
            program.is_compiled = True
        return program

    def _capture_decode(self, num_rows: int, width: int, num_blocks: int) -> Program:
        backend = self._backend
        program = self._decode_program(num_rows, width)
        self._inputs.stage_rows(program.staging, [], [], width)
        self._upload_padding(program)
        program.constrain = program.constrain.captured(backend)
        program.sample = program.sample.captured(backend)
        program.rank = program.rank.captured(backend)
        if backend.captures(Operation.DECODE_ATTENTION):
            program.forward = program.forward.captured(backend, Operation.DECODE_ATTENTION)
        is_masked = backend.captures(Operation.MASKED_DECODE)
        is_masked &= num_rows * width <= backend.tuning.max_masked_places
        for capacity in reversed(self._limits.kv_capacities if is_masked else ()):
            # Every row claims the whole capacity.
            if num_rows * capacity <= num_blocks * self._limits.block_size:
                masked = partial(
                    self._forward.decode, program.staging, replace(program.batch, capacity=capacity)
                )
                program.masked[capacity] = Part(masked).captured(backend, Operation.MASKED_DECODE)
        if program.forward.replay:
            for capacity in list(program.masked):
                timing = time_decode_graphs(backend, program, capacity)
                self.timings.append(timing)
                if not timing.masked_wins:
                    del program.masked[capacity]
        return program

    def _capture_prefill(self, inputs: Tensor) -> tuple[Program, Tensor]:
        """inputs: [budget, width]. Few prompts need the parts after `forward`, so those stay eager."""
        budget = len(inputs)
        staging = self._inputs.prefill_staging(self._limits.prefill_rows(budget), budget, budget)
        batch = attention_batch(staging, [], [], is_decode=False)
        program = self._program(staging, batch, partial(self._forward.packed_prefill, staging, batch, inputs))
        self._inputs.stage_prompts(staging, Plan(is_decode=False), np.zeros(0, np.int64))
        self._upload_padding(program)
        program.forward = program.forward.captured(self._backend, Operation.PREFILL_GRAPH)
        return program, inputs

    def _upload_padding(self, program: Program) -> None:
        """Capturing runs the step, so it is first given inputs that are all padding."""
        program.staging.upload()
        self._backend.record_event().synchronize()


def attention_batch(
    staging: Staging, query_lengths: list[int], kv_lengths: list[int], *, is_decode: bool
) -> AttentionBatch:
    inputs = staging.device
    return AttentionBatch(
        slots=inputs["slots"],
        indices=inputs["indices"],
        block_table=inputs["block_table"],
        rows=inputs["rows"],
        last_places=inputs["last_places"],
        query_lengths=query_lengths,
        kv_lengths=kv_lengths,
        is_decode=is_decode,
    )
