"""The device thread's work: one step in flight, with planning, delivery and encoding in its shadow."""

import time
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from mmserve.metrics import Metrics
from mmserve.runtime.job import Job, Progress
from mmserve.runtime.runner import Runner
from mmserve.runtime.sampler import NOT_A_NUMBER
from mmserve.runtime.timeline import Timeline
from mmserve.scheduling.blocks import SCRATCH_BLOCK
from mmserve.scheduling.plan import Plan
from mmserve.scheduling.scheduler import Scheduler, Selection
from mmserve.trace import DECODE, HOST, VISION
from mmserve.vision.encoder import Encoder
from mmserve.vision.kernels import Event


@dataclass
class Step:
    selection: Selection
    plan: Plan
    started: float
    done: Event


class Pipeline:
    def __init__(
        self,
        scheduler: Scheduler,
        runner: Runner,
        encoder: Encoder | None,
        overlap: bool,
        metrics: Metrics,
        timeline: Timeline,
        deliver: Callable[[list[Progress]], None],
    ) -> None:
        self._scheduler, self._runner, self._encoder = scheduler, runner, encoder
        self._overlap, self._metrics, self._deliver = overlap, metrics, deliver
        self._timeline = timeline
        self._jobs: dict[int, Job] = {}
        self._step: Step | None = None
        self._outbox: list[Progress] = []
        self._stage_seconds = {
            stage: metrics.stage.labels(stage) for stage in ("encode", "prefill", "decode")
        }
        self._decode_tokens = metrics.decode_tokens.labels("replay" if runner.replays else "eager")
        # The metrics outlive the pipeline, so they must not hold the scheduler, and through it the model.
        blocks = scheduler.blocks
        metrics.waiting.set_function(scheduler.waiting.__len__)
        metrics.running.set_function(scheduler.running.__len__)
        metrics.kv_usage.set_function(lambda: 1 - blocks.num_free / blocks.capacity)

    @property
    def has_work(self) -> bool:
        return bool(self._jobs or self._step)

    def add(self, job: Job) -> None:
        self._jobs[job.sequence.id] = job
        self._scheduler.add(job.sequence)

    def abort(self, request_id: int) -> None:
        if job := self._jobs.pop(request_id, None):
            self._scheduler.remove(job.sequence)
            if self._encoder:
                self._encoder.discard(request_id)

    def turn(self) -> None:
        self._take_in()
        selection = self._scheduler.select()
        # With overlap, the device is idle from the end of this wait to the launch: keep that stretch short.
        self._finish_step()
        if selection and (plan := self._scheduler.plan(selection)):
            started = time.perf_counter()
            self._metrics.busy.set(True)
            with self._timeline.launching(DECODE, "decode" if plan.is_decode else "prefill", len(plan.rows)):
                self._step = Step(selection, plan, started, self._runner.launch(plan))
            if not self._overlap:
                self._finish_step()
        self._report()
        self._encode(may_wait=selection is None)

    def drain(self) -> None:
        """Wait for both streams, which still use buffers that are about to be freed."""
        if self._step:
            self._step.done.synchronize()
        while self._encoder and self._encoder.slices_in_flight():
            self._encoder.wait()
        self._timeline.collect(wait=True)

    def _take_in(self) -> None:
        if self._encoder:
            for request_id, result in self._encoder.collect():
                if isinstance(result, Tensor):
                    job = self._jobs[request_id]
                    job.embeddings, job.sequence.awaits_images = result, False
                else:
                    self._fail(
                        request_id, f"encoding failed ({type(result).__name__}); send fewer or smaller images"
                    )
        for sequence in self._scheduler.admit():
            job = self._jobs[sequence.id]
            assert sequence.row is not None
            self._runner.open_row(sequence.row, job)
            # Only admitted requests are encoded, so the embeddings held are bounded like the cache.
            if self._encoder and job.prompt.images:
                self._encoder.add(sequence.id, job.prompt.images, sequence.rank)
                job.prompt.images = []

    def _finish_step(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        waiting_since = time.perf_counter()
        step.done.synchronize()
        self._timeline.trace.add(HOST, "wait", waiting_since)
        seconds = time.perf_counter() - step.started
        self._note_device_state()
        plan, sampler = step.plan, self._runner.sampler
        chosen = sampler.read_tokens(plan)
        if chosen.min() == NOT_A_NUMBER:
            for entry in (chosen.min(axis=1) == NOT_A_NUMBER).nonzero()[0]:
                self._runner.cache.clear([SCRATCH_BLOCK, *plan.blocks[entry]])
                self._fail(
                    step.selection.sequences[entry].id,
                    "the model's logits are NaN or infinite; try another dtype",
                )
        num_tokens = 0
        for entry, sequence, tokens in self._scheduler.commit(step.selection, plan, chosen.tolist(), seconds):
            logprobs, num_tokens = None, num_tokens + len(tokens)
            if (options := self._jobs[sequence.id].options).logprobs:
                logprobs = sampler.read_logprobs(entry * plan.width, len(tokens), options.top_logprobs)
            predicted = sequence.num_accepted, sequence.num_rejected
            self._outbox.append(
                Progress(sequence.id, tokens, logprobs, sequence.finish_reason, None, predicted)
            )
            if sequence.finish_reason:
                del self._jobs[sequence.id]
        if plan.is_decode:
            self._decode_tokens.inc(num_tokens)
        self._stage_seconds["decode" if plan.is_decode else "prefill"].observe(seconds)

    def _encode(self, may_wait: bool) -> None:
        encoder = self._encoder
        if not (encoder and encoder.has_work):
            return
        if encoder.can_launch() and self._scheduler.may_encode():
            started = time.perf_counter()
            self._metrics.busy.set(True)
            with self._timeline.launching(VISION, "encode"):
                encoder.launch_slice()
            if not self._overlap:
                encoder.wait()
            seconds = time.perf_counter() - started
            self._scheduler.encoded(seconds)
            self._stage_seconds["encode"].observe(seconds)
        elif may_wait:
            encoder.wait()
        self._note_device_state()

    def _note_device_state(self) -> None:
        self._metrics.busy.set(bool(self._step or (self._encoder and self._encoder.slices_in_flight())))

    def _fail(self, request_id: int, reason: str) -> None:
        if request_id in self._jobs:
            self.abort(request_id)
            self._outbox.append(Progress(request_id, [], error=reason))

    def _report(self) -> None:
        if self._outbox:
            self._deliver(self._outbox)
            self._outbox = []
        if preemptions := self._scheduler.num_preemptions:
            self._metrics.preemptions.inc(preemptions)
            self._scheduler.num_preemptions = 0
