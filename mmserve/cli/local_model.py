"""The model of a `parse` run without `--url`. It is fetched and loaded when the first page needs it."""

import asyncio
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from mmserve.config import EngineConfig
from mmserve.documents.batch.models import ModelIdentity, ModelSource
from mmserve.documents.read.client import Messages, StopCheck
from mmserve.documents.read.markups import NO_MARKUP, ModelHints, guess_markup
from mmserve.documents.read.transcript import ChatReply
from mmserve.engine import LocalModel, checkpoint_hints
from mmserve.errors import LoadError
from mmserve.frontend.fingerprint import file_stamps, reply_settings
from mmserve.host.download import HUB_ID, find_folder
from mmserve.host.preflight import import_torch_npu

if TYPE_CHECKING:
    from mmserve.frontend.frontend import Frontend

T = TypeVar("T")


class Once(Generic[T]):
    """Work that the first caller starts and all callers wait for. It outlasts any one of them."""

    def __init__(self, work: Callable[[], Coroutine[Any, Any, T]]) -> None:
        self._work = work
        self._task: asyncio.Task[T] | None = None

    async def __call__(self) -> T:
        self._task = self._task or asyncio.create_task(self._work())
        return await asyncio.shield(self._task)

    async def cancel(self) -> None:
        if self._task:
            self._task.cancel()
            await asyncio.gather(self._task, return_exceptions=True)


async def in_daemon_thread(call: Callable[[], T]) -> T:
    """Not `to_thread`, whose threads Python waits for as it exits: Ctrl-C must stop a download at once."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def work() -> None:
        try:
            future.set_result(call())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=work, name="mmserve-download", daemon=True).start()
    return await asyncio.wrap_future(future)


def import_engine(config: EngineConfig) -> str:
    """Takes seconds, for torch. Returns the dtype that the engine will compute in."""
    import_torch_npu()
    from mmserve.backends import resolve_dtype

    return resolve_dtype(config)


def make_frontend(folder: Path, config: EngineConfig) -> "Frontend":
    from mmserve.frontend.frontend import Frontend

    return Frontend(str(folder), config)


class LazyModel:
    def __init__(self, name: str, config: EngineConfig) -> None:
        self._name = name
        self._config = config
        self._frontend: Frontend | None = None
        self._folder = Once(partial(in_daemon_thread, partial(find_folder, name, config)))
        self._started = Once(self._start)
        self.identify = Once(self._identify)

    async def hints(self) -> ModelHints:
        """A hub id that tells the model's markup spares the download."""
        by_name = ModelHints(names=[self._name])
        is_hub_id = not Path(self._name).expanduser().exists() and HUB_ID.fullmatch(self._name)
        if is_hub_id and guess_markup(by_name) is not NO_MARKUP:
            return by_name
        if not ((folder := await self._folder()) / "config.json").is_file():
            raise LoadError(f"{folder} has no config.json; pass a checkpoint in transformers' format")
        return checkpoint_hints(self._name, folder)

    async def complete(
        self, messages: Messages, options: Mapping[str, Any], should_stop: StopCheck
    ) -> ChatReply:
        return await (await self._started()).complete(messages, options, should_stop)

    async def close(self) -> None:
        for work in (self._started, self.identify, self._folder):
            await work.cancel()
        if self._frontend:
            await self._frontend.close()

    async def _identify(self) -> ModelIdentity:
        config = self._config
        stamps = file_stamps(await self._folder())
        dtype = await asyncio.to_thread(import_engine, config)
        extras = list(filter(None, [config.quantization, reply_settings(config)]))
        is_as_at_first = config.dtype == "auto" and not extras
        return ModelIdentity(
            fingerprint=[stamps, dtype, config.load_format, *extras],
            earlier_fingerprint=[stamps, "auto", config.load_format] if is_as_at_first else None,
            limits=str([config.max_model_len, config.kv_cache_tokens, config.loop_guard]),
            checkpoint=await self._folder(),
        )

    async def _start(self) -> LocalModel:
        await self.identify()
        self._frontend = await asyncio.to_thread(make_frontend, await self._folder(), self._config)
        await self._frontend.start()
        return LocalModel(self._frontend)


@asynccontextmanager
async def local_source(name: str, config: EngineConfig) -> AsyncIterator[ModelSource]:
    model = LazyModel(name, config)
    try:
        yield ModelSource(hints=await model.hints(), model=model, identify=model.identify)
    finally:
        await model.close()
