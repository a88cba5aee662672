"""The event loop's side of the engine: it owns each request from arrival to its last token."""

import asyncio
import itertools
import math
import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress
from functools import partial
from typing import Any, NamedTuple, TypeVar

from mmserve.config import EngineConfig
from mmserve.errors import EngineError, InvalidRequest
from mmserve.frontend.admission import Admission
from mmserve.frontend.choices import ChoiceDelta, RunningChoice
from mmserve.frontend.fingerprint import served_fingerprint
from mmserve.frontend.inboxes import Inbox, Inboxes
from mmserve.frontend.messages import Chat, ImagePart, Message, Source
from mmserve.frontend.preprocessor import PreparedChoice, Preprocessor
from mmserve.frontend.supervisor import Supervisor
from mmserve.frontend.template import read_template
from mmserve.host.cores import count_cores
from mmserve.request import Delta, Options, Reply
from mmserve.runtime.protocol import Progress
from mmserve.runtime.startup import EngineInfo
from mmserve.runtime.worker import Worker
from mmserve.telemetry.metrics import Metrics
from mmserve.telemetry.trace import Trace

T = TypeVar("T")
MAX_WAITING_PIXEL_BYTES = 512 * 2**20
MAX_POOL_THREADS = 8
STILL_LOADING = "the model is still loading; wait until /health answers 200"


class ReadyEngine(NamedTuple):
    info: EngineInfo
    preprocessor: Preprocessor
    fingerprint: str  # of the weights that were loaded, and the settings that change replies


class Frontend:
    def __init__(self, model: str, config: EngineConfig) -> None:
        self.metrics = Metrics(Trace(is_on=config.trace is not None))
        self.config = config
        self._worker = Worker(model, config, self.metrics, listener=self)
        self._supervisor = Supervisor(self._worker, config, self.metrics, on_stop=self._fail_requests)
        self.stopped = self._supervisor.stopped
        self._admission = Admission(min(MAX_POOL_THREADS, count_cores()), MAX_WAITING_PIXEL_BYTES)
        self._inboxes = Inboxes(self._admission, self.metrics)
        self._request_ids = itertools.count()
        self._ready: ReadyEngine | None = None
        self._not_ready_because = STILL_LOADING

    @property
    def is_ready(self) -> bool:
        return self._ready is not None

    @property
    def max_model_len(self) -> int:
        return self.require_ready().info.limits.max_model_len

    def require_ready(self) -> ReadyEngine:
        if self._ready is None:
            raise EngineError(self._not_ready_because)
        return self._ready

    async def start(self) -> None:
        """Returns once the model is loaded and warm."""
        self._loop = asyncio.get_running_loop()
        read_template(self.config.chat_template)  # so that a wrong path does not cost a whole start
        info = await self._supervisor.load()
        if info.is_asynchronous and 1 < count_cores() <= MAX_POOL_THREADS:
            # The card idles whenever the device thread has to wait for a core.
            self._admission.use_one_thread_fewer()
        preprocessor = await asyncio.to_thread(Preprocessor, info, self.config)
        # Compiles the chat template now. If it refuses messages, a real request will report that.
        prepare = partial(preprocessor.prompts.build, Chat([Message("user", ["."])]), Options())
        with suppress(InvalidRequest):
            await self._admission.run(prepare, priority=0, request_id=0)
        fingerprint = await asyncio.to_thread(
            served_fingerprint, info.model.folder, info.facts["dtype"], self.config
        )
        if not self.stopped.is_set():
            self._ready = ReadyEngine(info, preprocessor, fingerprint)
            self._supervisor.start_heartbeat()

    async def close(self) -> None:
        """Fails the requests in flight, or interrupts the loading, and frees the model."""
        await self._supervisor.close()

    def parse_options(self, values: Mapping[str, Any]) -> Options:
        return self.require_ready().preprocessor.parse_options(values)

    def check_images(self, parts: list[ImagePart]) -> None:
        self.require_ready().preprocessor.prompts.check_images(parts)

    async def tokenize(self, source: Source, options: Options) -> list[int]:
        build = partial(self.require_ready().preprocessor.prompts.build, source, options)
        prompt = await self._in_pool(build, options.priority, next(self._request_ids))
        return prompt.tokens

    async def detokenize(self, tokens: list[int]) -> str:
        if tokens:
            await self.tokenize(tokens, Options())  # refuses too many tokens, and unknown ones
        return str(self.require_ready().preprocessor.tokenizer.decode(tokens, skip_special_tokens=False))

    def spell_tokens(self, tokens: list[int]) -> list[str | None]:
        """Each token as the vocabulary has it."""
        return list(map(self.require_ready().preprocessor.tokenizer.id_to_token, tokens))

    async def reply(self, source: Source, options: Options) -> Reply:
        async with aclosing(self.generate_choices([source], options, streamed=False)) as choices:
            _, complete = [choice.delta async for choice in choices]
        assert complete.finish_reason and complete.usage
        return Reply(
            text=complete.text,
            token_ids=complete.token_ids,
            logprobs=complete.logprobs,
            finish_reason=complete.finish_reason,
            usage=complete.usage,
        )

    async def generate(self, source: Source, options: Options) -> AsyncGenerator[Delta, None]:
        """`generate_choices`, for a single one."""
        async with aclosing(self.generate_choices([source], options)) as choices:
            async for choice in choices:
                yield choice.delta

    async def generate_choices(
        self, sources: list[Source], options: Options, *, n: int = 1, streamed: bool = True
    ) -> AsyncGenerator[ChoiceDelta, None]:
        """The first delta is empty, and means that the request is valid. Closing the generator aborts it."""
        request_ids = list(itertools.islice(self._request_ids, n * len(sources)))
        unfinished = set(request_ids)
        outcome = "aborted"
        changed = asyncio.Event()
        try:
            choices = await self._submit(request_ids, sources, options, changed, streamed=streamed)
            yield ChoiceDelta(0, [], Delta("", []))
            while unfinished:
                await changed.wait()
                changed.clear()
                for request_id, choice in zip(request_ids, choices, strict=True):
                    if request_id not in unfinished or not (news := choice.advance(self.metrics.trace)):
                        continue
                    if reason := news.delta.finish_reason:
                        unfinished.remove(request_id)
                        self._release(request_id, reason)
                    yield news
        except Exception as error:
            outcome = "invalid" if isinstance(error, InvalidRequest) else "error"
            raise
        finally:
            for request_id in unfinished:
                self._release(request_id, outcome)

    async def _submit(
        self,
        request_ids: list[int],
        sources: list[Source],
        options: Options,
        changed: asyncio.Event,
        *,
        streamed: bool,
    ) -> list[RunningChoice]:
        arrived = time.perf_counter()
        started_at = min(options.started_at or math.inf, time.time())  # a client's clock may be ahead
        preprocessor = self.require_ready().preprocessor
        with self.metrics.preparing.track_inprogress():
            grammar = await preprocessor.grammars.compile(options, request_ids[0])

            def prepare(check_wanted: Callable[[], None]) -> list[list[PreparedChoice]]:
                with self.metrics.stage.labels("preprocess").time(), self.metrics.trace.in_pool("preprocess"):
                    return preprocessor.prepare(request_ids, sources, options, grammar, check_wanted)

            by_prompt = await self._in_pool(prepare, options.priority, request_ids[0])
        self.require_ready()  # the engine may have stopped meanwhile
        choices: list[RunningChoice] = []
        for prepared in by_prompt:
            for request, output in prepared:
                prompt = request.prompt
                request.sequence.started_at = started_at
                inbox = Inbox(
                    wakes_each_step=streamed or bool(options.stop_strings),
                    last_token_time=arrived,
                    changed=changed,
                )
                if request is prepared[-1].request:  # the last to need the pixels that they share
                    inbox.pixel_bytes = sum(
                        tile.patches.nbytes for image in prompt.images for tile in image.tiles
                    )
                choices.append(
                    RunningChoice(
                        index=len(choices),
                        prompt_tokens=prompt.tokens,
                        inbox=inbox,
                        output=output,
                        is_streamed=streamed,
                    )
                )
                self._inboxes.add(request.sequence.id, inbox)
                self.metrics.prompt_tokens.inc(len(prompt.tokens))
                self._worker.submit(request)
        return choices

    async def _in_pool(self, work: Callable[[Callable[[], None]], T], priority: int, request_id: int) -> T:
        """A thread cannot be cancelled, so `work` gets a function that raises once its result is not wanted."""
        is_wanted = True

        def check_wanted() -> None:
            self.require_ready()
            if not is_wanted:
                raise EngineError("the request was aborted")

        try:
            return await self._admission.run(
                partial(work, check_wanted), priority=priority, request_id=request_id
            )
        finally:
            is_wanted = False

    def _release(self, request_id: int, outcome: str) -> None:
        self.metrics.requests.labels(outcome).inc()
        if self._inboxes.remove(request_id):
            self._worker.abort(request_id)

    def _fail_requests(self, reason: str) -> None:
        if self._ready:
            self._ready.preprocessor.grammars.close(EngineError(reason))
        self._ready = None
        self._not_ready_because = reason
        self._admission.close(EngineError(reason))
        self._inboxes.fail_all(reason)

    def _from_device_thread(self, callback: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # the loop has closed, so nobody is listening
            self._loop.call_soon_threadsafe(callback)

    def on_ready(self, info: EngineInfo) -> None:
        self._from_device_thread(partial(self._supervisor.finish_loading, info))

    def on_progress(self, progress: list[Progress]) -> None:
        self._from_device_thread(partial(self._inboxes.deliver, progress))

    def on_death(self, error: BaseException) -> None:
        self._from_device_thread(partial(self._supervisor.report_death, error))
