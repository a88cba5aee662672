"""The event loop's side of the engine: it owns each request from arrival to its last token."""

import asyncio
import gc
import itertools
import logging
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from mmserve.config import EngineConfig
from mmserve.errors import EngineError, InvalidRequest, LoadError
from mmserve.frontend.admission import Admission
from mmserve.frontend.detokenizer import ReplyWriter
from mmserve.frontend.messages import Chat, ImagePart, Message, Source
from mmserve.frontend.preprocessor import Preprocessor
from mmserve.frontend.repetition import CHECK_EVERY
from mmserve.host.cores import count_cores
from mmserve.request import Delta, Options, Reply
from mmserve.runtime.protocol import EngineRequest, Progress
from mmserve.runtime.startup import EngineInfo
from mmserve.runtime.worker import Worker
from mmserve.telemetry.metrics import Metrics
from mmserve.telemetry.trace import LOOP, Trace

logger = logging.getLogger(__name__)

MAX_WAITING_PIXEL_BYTES = 512 * 2**20
MAX_POOL_THREADS = 8
HEARTBEAT_SECONDS = 0.1


@dataclass(slots=True)
class Inbox:
    wakes_each_step: bool
    last_heard: float
    pixel_bytes: int
    has_started: bool = False
    num_unread: int = 0  # tokens
    progress: list[Progress] = field(default_factory=list)
    changed: asyncio.Event = field(default_factory=asyncio.Event)


class Frontend:
    def __init__(self, model: str, config: EngineConfig) -> None:
        self.metrics = Metrics(Trace(config.trace is not None))
        self.stopped = asyncio.Event()
        self._config = config
        self._worker = Worker(model, config, self.metrics, self)
        self._admission = Admission(min(MAX_POOL_THREADS, count_cores()), MAX_WAITING_PIXEL_BYTES)
        self._request_ids = itertools.count()
        self._inboxes: dict[int, Inbox] = {}
        self._ready: tuple[EngineInfo, Preprocessor] | None = None
        self._loading: asyncio.Future[EngineInfo] | None = None
        self._not_ready_because = "the model is still loading; wait until /health answers 200"

    @property
    def is_ready(self) -> bool:
        return self._ready is not None

    @property
    def max_model_len(self) -> int:
        return self.require_ready()[0].limits.max_model_len

    def require_ready(self) -> tuple[EngineInfo, Preprocessor]:
        if self._ready is None:
            raise EngineError(self._not_ready_because)
        return self._ready

    async def start(self) -> None:
        """Returns once the model is loaded and warm."""
        if self._config.trace:
            try:
                self.metrics.trace.write(
                    self._config.trace
                )  # now, so that a bad path does not lose a long run
            except OSError as error:
                raise LoadError(f"the trace cannot be written ({error}); name another file") from None
        self._loop = asyncio.get_running_loop()
        loading = self._loading = self._loop.create_future()
        self._worker.start()
        try:
            loaded = await loading
        finally:
            self._loading = None  # its result would keep the model alive after `close`
        intake = await asyncio.to_thread(Preprocessor, loaded, self._config)
        # Compiles the chat template. Its complaints are for a real request to hear.
        with suppress(InvalidRequest):
            await self._admission.run(
                (0, 0), partial(intake.prepare, 0, Chat([Message("user", ["."])]), Options())
            )
        if not self.stopped.is_set():
            self._ready = loaded, intake
            self._heartbeat(self._loop.time())

    async def close(self) -> None:
        self._stop("the engine has been closed")
        self._worker.stop()
        while self._worker.is_alive() and not self._worker.is_stalled:
            await asyncio.to_thread(self._worker.join, HEARTBEAT_SECONDS)
        self._worker.dismiss_followers()
        gc.collect()  # the graphs and their runner refer to each other
        if self._config.trace and self.metrics.trace.spans:
            await asyncio.to_thread(self.metrics.trace.write, self._config.trace)

    def parse_options(self, values: Mapping[str, Any]) -> Options:
        return self.require_ready()[1].parse_options(values)

    def check_images(self, parts: list[ImagePart]) -> None:
        self.require_ready()[1].prompts.check_images(parts)

    async def tokenize(self, source: Source, options: Options) -> list[int]:
        build = partial(self.require_ready()[1].prompts.build, source, options)
        return (await self._admission.run((options.priority, next(self._request_ids)), build)).tokens

    async def detokenize(self, tokens: list[int]) -> str:
        if tokens:
            await self.tokenize(tokens, Options())  # checks them
        return str(self.require_ready()[1].tokenizer.decode(tokens, False))

    async def reply(self, source: Source, options: Options) -> Reply:
        async with aclosing(self.generate(source, options, streamed=False)) as stream:
            deltas = [delta async for delta in stream]
        last = deltas[-1]
        assert last.finish_reason and last.usage
        return Reply(
            text="".join(delta.text for delta in deltas),
            token_ids=[token for delta in deltas for token in delta.token_ids],
            logprobs=[item for delta in deltas for item in delta.logprobs or ()]
            if options.logprobs
            else None,
            finish_reason=last.finish_reason,
            usage=last.usage,
        )

    async def generate(
        self, source: Source, options: Options, streamed: bool = True
    ) -> AsyncGenerator[Delta, None]:
        """The first delta is empty, and means that the request is valid. Closing the generator aborts it."""
        request_id = next(self._request_ids)
        outcome = "aborted"
        inbox = Inbox(streamed or bool(options.stop_strings), time.perf_counter(), pixel_bytes=0)
        try:
            writer = await self._submit(request_id, source, options, inbox)
            yield Delta("", [])
            while outcome == "aborted":
                await inbox.changed.wait()
                inbox.changed.clear()
                progress = inbox.progress
                inbox.progress = []
                inbox.num_unread = 0
                if error := progress[-1].error:
                    raise EngineError(error)
                started = time.perf_counter()
                delta = writer.write(progress)
                self.metrics.trace.add(LOOP, "detokenise", started, size=len(delta.token_ids))
                if delta.finish_reason:
                    outcome = delta.finish_reason
                    self._release(request_id)
                yield delta
        except Exception as error:
            outcome = "invalid" if isinstance(error, InvalidRequest) else "error"
            raise
        finally:
            self._release(request_id)
            self.metrics.requests.labels(outcome).inc()

    async def _submit(self, request_id: int, source: Source, options: Options, inbox: Inbox) -> ReplyWriter:
        build = partial(self._build, self.require_ready()[1], request_id, source, options)
        with self.metrics.preparing.track_inprogress():
            job, writer = await self._admission.run((options.priority, request_id), build)
        self.require_ready()
        inbox.pixel_bytes = sum(tile.patches.nbytes for image in job.prompt.images for tile in image.tiles)
        self._admission.hold(inbox.pixel_bytes)
        self._inboxes[request_id] = inbox
        self.metrics.prompt_tokens.inc(len(job.prompt.tokens))
        self._worker.submit(job)
        return writer

    def _build(
        self, intake: Preprocessor, request_id: int, source: Source, options: Options
    ) -> tuple[EngineRequest, ReplyWriter]:
        with self.metrics.stage.labels("preprocess").time(), self.metrics.trace.in_pool("preprocess"):
            return intake.prepare(request_id, source, options)

    def _release(self, request_id: int) -> None:
        if inbox := self._inboxes.pop(request_id, None):
            self._admission.release(inbox.pixel_bytes)
            self._worker.abort(request_id)

    def _receive(self, progress: list[Progress]) -> None:
        now = time.perf_counter()
        metrics = self.metrics
        metrics.generation_tokens.inc(sum(len(step.tokens) for step in progress))
        for step in progress:
            if (inbox := self._inboxes.get(step.request_id)) is None:
                continue
            if step.tokens:
                (metrics.token_gap if inbox.has_started else metrics.first_token).observe(
                    now - inbox.last_heard
                )
                inbox.has_started = True
                inbox.last_heard = now
            if inbox.pixel_bytes:
                self._admission.release(inbox.pixel_bytes)
                inbox.pixel_bytes = 0
            inbox.progress.append(step)
            inbox.num_unread += len(step.tokens)
            if inbox.wakes_each_step or step.finish_reason or step.error or inbox.num_unread >= CHECK_EVERY:
                inbox.changed.set()
        metrics.trace.add(LOOP, "deliver", now, size=len(progress))

    def _heartbeat(self, due: float) -> None:
        if self._ready and self._worker.is_stalled:
            logger.error("the device has spent over %g s on one step", self._config.stall_seconds)
            self._stop("the engine's device thread stalled (see --stall-seconds); restart it")
        if self._ready:
            now = self._loop.time()
            self.metrics.loop_lag.observe(max(0.0, now - due))
            self.metrics.busy.sample()
            self._loop.call_later(HEARTBEAT_SECONDS, self._heartbeat, now + HEARTBEAT_SECONDS)

    def _stop(self, reason: str) -> None:
        if not self.stopped.is_set():
            self._ready = None
            self._not_ready_because = reason
            self.stopped.set()
            self._admission.close(EngineError(reason))
            inboxes = self._inboxes
            self._inboxes = {}
            for request_id, inbox in inboxes.items():
                inbox.progress.append(Progress(request_id, [], error=reason))
                inbox.changed.set()

    def _finish_loading(self, loaded: EngineInfo) -> None:
        if self._loading and not self._loading.done():
            self._loading.set_result(loaded)

    def _die(self, error: BaseException) -> None:
        is_lost_rank = isinstance(error, EngineError)
        cause = str(error) if is_lost_rank else f"the engine's device thread died ({type(error).__name__})"
        if self._loading and not self._loading.done():
            is_telling = isinstance(error, Exception) and not is_lost_rank
            self._loading.set_exception(error if is_telling else LoadError(f"{cause}; see the log"))
        else:
            logger.error("%s", cause, exc_info=None if is_lost_rank else error)
        self._stop(f"{cause}; see the log, and restart it")

    def _from_device_thread(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self._loop.call_soon_threadsafe(callback)

    def on_ready(self, loaded: EngineInfo) -> None:
        self._from_device_thread(partial(self._finish_loading, loaded))

    def on_progress(self, progress: list[Progress]) -> None:
        self._from_device_thread(partial(self._receive, progress))

    def on_death(self, error: BaseException) -> None:
        self._from_device_thread(partial(self._die, error))
