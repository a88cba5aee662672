"""The device thread's work: one step in flight, while the host plans, delivers and launches encoding."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import chain

from torch import Tensor

from mmserve.backends.base import Tuning
from mmserve.runtime.outbox import Outbox
from mmserve.runtime.protocol import EngineRequest, Progress, TopLogprobs
from mmserve.runtime.runner import Runner
from mmserve.runtime.sampler import NOT_A_NUMBER
from mmserve.runtime.timeline import Timeline
from mmserve.scheduling.blocks import SCRATCH_BLOCK
from mmserve.scheduling.next_step import NextStep
from mmserve.scheduling.plan import Plan, Selection
from mmserve.scheduling.scheduler import Accepted, Scheduler
from mmserve.scheduling.token_rule import Mask
from mmserve.telemetry.metrics import Metrics
from mmserve.telemetry.trace import DECODE, HOST, VISION
from mmserve_vision.encoder import Encoder
from mmserve_vision.kernels import Event

GRAMMAR_FAILED = "the reply cannot be kept to the schema or pattern ({}); simplify it"


@dataclass
class Step:
    selection: Selection
    plan: Plan
    started: float
    done: Event
    is_replayed: bool
    # These are set once it is done.
    ended: float = 0.0
    chosen: list[list[int]] = field(default_factory=list)  # [entry][place]
    logprobs: list[float] = field(default_factory=list)  # by place, if some row wants them

    @property
    def seconds(self) -> float:
        return self.ended - self.started

    @property
    def is_finite(self) -> bool:
        return NOT_A_NUMBER not in chain.from_iterable(self.chosen)


@dataclass
class Result:
    step: Step
    committed: list[Accepted]
    top: dict[int, list[TopLogprobs]]  # by entry


class Pipeline:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        encoder: Encoder | None,
        tuning: Tuning,
        metrics: Metrics,
        timeline: Timeline,
        deliver: Callable[[list[Progress]], None],
        *,
        overlap: bool,
    ) -> None:
        self._scheduler = scheduler
        self._runner = runner
        self._encoder = encoder
        self._overlap = overlap
        self._metrics = metrics
        self._timeline = timeline
        self._tuning = tuning
        self._requests: dict[int, EngineRequest] = {}
        self._step: Step | None = None
        self._result: Result | None = None
        self._outbox = Outbox(deliver, tuning.delivery_seconds)
        self._stage_seconds = {
            stage: metrics.stage.labels(stage) for stage in ("encode", "prefill", "decode")
        }
        self._replayed_tokens = metrics.decode_tokens.labels("replay")
        self._eager_tokens = metrics.decode_tokens.labels("eager")
        # The metrics outlive the pipeline, so they must not hold the scheduler, and through it the model.
        blocks = scheduler.blocks
        metrics.waiting.set_function(scheduler.waiting.__len__)
        metrics.running.set_function(scheduler.running.__len__)
        metrics.kv_usage.set_function(lambda: 1 - blocks.num_free / blocks.capacity)

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._step)

    def add(self, request: EngineRequest) -> None:
        self._requests[request.sequence.id] = request
        self._scheduler.add(request.sequence)

    def abort(self, request_id: int) -> None:
        if request := self._requests.pop(request_id, None):
            if not request.sequence.finish_reason:  # a grammar may fail at the last token
                self._scheduler.remove(request.sequence)
            if self._encoder:
                self._encoder.discard(request_id)

    def turn(self) -> None:
        self._admit()
        selection = self._scheduler.select()
        next_step = self._anticipate(selection) if selection else None
        # With overlap, the device is idle from the end of this wait to the launch: keep that stretch short.
        step = self._wait()
        if step and next_step and step.is_finite and (plan := next_step.complete(step.chosen)):
            self._launch(next_step.selection, plan, uncommitted=step)
            next_step.launched()
        else:
            self._commit(step)
            if selection and (plan := self._scheduler.plan(selection)):
                self._launch(selection, plan)
                if not self._overlap:
                    self._commit(self._wait())
        self._report()
        self._encode(selection)

    def drain(self) -> None:
        """Waits for both streams, which still use buffers that are about to be freed."""
        if self._step:
            self._step.done.synchronize()
        while self._encoder and self._encoder.slices_in_flight():
            self._encoder.wait()
        self._timeline.collect(wait=True)

    def _admit(self) -> None:
        if self._encoder:
            for request_id, result in self._encoder.collect():
                if isinstance(result, Tensor):
                    request = self._requests[request_id]
                    request.embeddings = result
                    request.sequence.awaits_images = False
                else:
                    self._fail(
                        request_id, f"encoding failed ({type(result).__name__}); send fewer or smaller images"
                    )
        for sequence in self._scheduler.admit():
            request = self._requests[sequence.id]
            assert sequence.row is not None
            self._runner.open_row(sequence.row, request)
            # Only admitted requests are encoded, so the embeddings held are bounded like the cache.
            if self._encoder and request.prompt.images:
                self._encoder.add(sequence.id, request.prompt.images, sequence.rank)
                request.prompt.images = []

    def _anticipate(self, selection: Selection) -> NextStep | None:
        running = self._step
        # How far a draft gets is not known until its step ends. A sequence starts decoding only in a prefill
        # pass, so between two decode steps the batch can only shrink.
        if not (running and running.plan.is_decode and running.plan.width == 1 and selection.is_decode):
            return None
        next_step = NextStep(running.selection, running.plan)
        if not next_step.plan.rows:
            return None
        self._runner.anticipate(next_step.plan)
        if not self._runner.sampler.ranking_rows.isdisjoint(running.plan.rows):
            return None  # the next launch would overwrite likeliest tokens that have not been read
        return next_step if self._scheduler.allows(next_step) else None

    def _launch(self, selection: Selection, plan: Plan, uncommitted: Step | None = None) -> None:
        """Commits the step before as soon as the device has work, since masks follow from its tokens."""

        def masks() -> dict[int, Mask]:
            self._commit(uncommitted)
            return selection.masks(plan.width)

        runner = self._runner
        started = time.perf_counter()
        self._metrics.busy.set(True)
        with self._timeline.launching(DECODE, "decode" if plan.is_decode else "prefill", len(plan.rows)):
            done = runner.launch(plan, masks=masks if selection.is_masked else None)
        self._step = Step(selection, plan, started, done, is_replayed=runner.replayed is not None)
        if not selection.is_masked:
            self._commit(uncommitted)

    def _wait(self) -> Step | None:
        step = self._step
        self._step = None
        if step:
            waiting_since = time.perf_counter()
            step.done.synchronize()
            step.ended = time.perf_counter()
            self._timeline.trace.add(HOST, "wait", waiting_since, step.ended)
            self._note_device_state()
            sampler = self._runner.sampler
            step.chosen = sampler.read_tokens(step.plan)
            if not sampler.scoring_rows.isdisjoint(step.plan.rows):
                step.logprobs = sampler.read_logprobs(step.plan)
        return step

    def _commit(self, step: Step | None) -> None:
        """Does only what the next plan depends on, since the device may be idle. `_report` does the rest."""
        if step is None:
            return
        plan = step.plan
        sampler = self._runner.sampler
        if not step.is_finite:
            self._fail_not_finite(step)
        committed = self._scheduler.commit(step.selection, plan, step.chosen, step.seconds)
        top = {}
        if not sampler.ranking_rows.isdisjoint(plan.rows):
            for entry, sequence, tokens in committed:
                if num_top := self._requests[sequence.id].options.top_logprobs:
                    top[entry] = sampler.read_top(entry * plan.width, len(tokens), num_top)
        self._result = Result(step, committed, top)

    def _fail_not_finite(self, step: Step) -> None:
        for sequence, blocks, tokens in zip(
            step.selection.sequences, step.plan.blocks, step.chosen, strict=True
        ):
            if NOT_A_NUMBER in tokens:
                self._runner.clear([SCRATCH_BLOCK, *blocks])
                self._fail(sequence.id, "the model's logits are NaN or infinite; try another dtype")

    def _encode(self, selection: Selection | None) -> None:
        encoder = self._encoder
        if not (encoder and encoder.has_work):
            return
        streams = len(selection.sequences) if selection else 0
        is_due = encoder.can_launch() and not encoder.is_gathering(
            self._tuning.gather_seconds * streams, streams
        )
        if is_due and self._scheduler.may_encode():
            started = time.perf_counter()
            self._metrics.busy.set(True)
            with self._timeline.launching(VISION, "encode"):
                encoder.launch_slice()
            if not self._overlap:
                encoder.wait()
            seconds = time.perf_counter() - started
            self._scheduler.encoded(seconds)
            self._stage_seconds["encode"].observe(seconds)
        elif selection is None:
            encoder.wait()
        elif encoder.is_backlogged and selection.is_decode and self._scheduler.may_encode():
            # Two busy streams halve the card between them, so decode would take more than its share, in small
            # batches, while the images that could fill them wait.
            started = time.perf_counter()
            encoder.wait()
            self._scheduler.encoded(time.perf_counter() - started)
        self._note_device_state()

    def _note_device_state(self) -> None:
        self._metrics.busy.set(bool(self._step or (self._encoder and self._encoder.slices_in_flight())))

    def _fail(self, request_id: int, reason: str) -> None:
        if request_id in self._requests:
            self.abort(request_id)
            self._outbox.fail(request_id, reason)

    def _report(self) -> None:
        result = self._result
        self._result = None
        if result:
            is_decode = result.step.plan.is_decode
            for entry, sequence, tokens in result.committed:
                if (grammar := sequence.rules.grammar) and grammar.error:
                    self._fail(sequence.id, GRAMMAR_FAILED.format(grammar.error))
                    continue
                first = entry * result.step.plan.width
                logprobs = result.step.logprobs[first : first + len(tokens)]
                self._outbox.add(
                    sequence, tokens, logprobs, result.top.get(entry, ()), is_first=not is_decode
                )
                if sequence.finish_reason:
                    del self._requests[sequence.id]
            if is_decode:
                counter = self._replayed_tokens if result.step.is_replayed else self._eager_tokens
                counter.inc(sum([len(accepted.tokens) for accepted in result.committed]))
            self._stage_seconds["decode" if is_decode else "prefill"].observe(result.step.seconds)
        self._outbox.send(more_is_coming=self._step is not None and self._step.plan.is_decode)
        if preemptions := self._scheduler.num_preemptions:
            self._metrics.preemptions.inc(preemptions)
            self._scheduler.num_preemptions = 0
