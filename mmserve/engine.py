"""The public Python API."""

import asyncio
import json
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from PIL.Image import Image

from mmserve.config import EngineConfig
from mmserve.documents.client import ChatReply, StopCheck, collect_reply
from mmserve.documents.formats.markups import ModelHints, choose_markup
from mmserve.documents.pages.document import FileDocument, ImageDocument, parse_page_ranges
from mmserve.documents.parser import collect_pages
from mmserve.documents.reader import PageReader
from mmserve.documents.render.report import ParsedPage
from mmserve.errors import DocumentError, EngineError
from mmserve.frontend.messages import parse_messages
from mmserve.host.preflight import import_torch_npu
from mmserve.request import Delta, Reply

if TYPE_CHECKING:
    from mmserve.frontend.frontend import Frontend

Messages = Sequence[Mapping[str, Any]]


class Engine:
    """A model on one device, serving any number of concurrent calls from one event loop.

    `model` is a hub id or a folder. `settings` are the engine flags of `mmserve serve`, with
    underscores. Use it with `async with`, or between `await start()` and `await close()`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._model = os.fspath(model)
        self._config = EngineConfig(**settings)
        self._frontend: Frontend | None = None

    async def start(self) -> Self:
        """Load the model and warm it up. Raises `LoadError`."""
        import_torch_npu()
        # Imported late: torch takes seconds to load, which `mmserve bench` and `--help` need not pay.
        from mmserve.frontend.frontend import Frontend

        if self._frontend is None:
            self._loop = asyncio.get_running_loop()
            self._frontend = Frontend(self._model, self._config)
            try:
                await self._frontend.start()
            except BaseException:
                await self.close()
                raise
        return self

    async def close(self) -> None:
        """Fail any requests in flight, and free the model."""
        frontend = self._frontend
        self._frontend = None
        if frontend:
            await frontend.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def chat(self, messages: Messages, **options: Any) -> Reply:
        """The whole reply to OpenAI-style `messages`. Raises `InvalidRequest` or `EngineError`."""
        frontend = self._started()
        return await frontend.reply(
            parse_messages(messages, allow_paths=True), frontend.parse_options(options)
        )

    async def stream(self, messages: Messages, **options: Any) -> AsyncGenerator[Delta, None]:
        """The same reply in pieces. Closing the generator aborts the request."""
        frontend = self._started()
        chat = parse_messages(messages, allow_paths=True)
        async with aclosing(frontend.generate(chat, frontend.parse_options(options))) as deltas:
            await anext(deltas)
            async for delta in deltas:
                yield delta

    async def parse(
        self,
        source: str | os.PathLike[str] | Image,
        *,
        pages: str | None = None,
        password: str | None = None,
        markup: str = "auto",
        prompt: str | None = None,
        checks: bool = True,
        **options: Any,
    ) -> list[ParsedPage]:
        """The pages of a PDF or an image, as `mmserve parse` reads them. Raises `DocumentError`."""
        self._started().parse_options(options)  # so that a bad option raises, and does not flag every page
        chosen = choose_markup(markup, prompt, await asyncio.to_thread(checkpoint_hints, self._model))
        reader = PageReader(LocalModel(self), chosen, prompt=prompt, options=options, checks=checks)
        if isinstance(source, Image):
            return await collect_pages(
                reader, await asyncio.to_thread(ImageDocument, source, chosen.resolution)
            )
        ranges = parse_page_ranges(pages)
        try:
            path = Path(source).expanduser()
            document = await asyncio.to_thread(FileDocument, path, chosen.resolution, password)
            return await collect_pages(reader, document, ranges)
        except DocumentError as error:
            raise DocumentError(f"{source}: {error}") from error

    def _started(self) -> "Frontend":
        if self._frontend is None:
            raise EngineError(
                "the engine is not running; use `async with Engine(...)` or `await engine.start()`"
            )
        if asyncio.get_running_loop() is not self._loop:
            raise EngineError(
                "the engine was started on another event loop; use it there, or use BlockingEngine"
            )
        return self._frontend


class LocalModel:
    """An engine, in the form in which the documents' code asks a model."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    async def complete(
        self, messages: Messages, options: Mapping[str, Any], should_stop: StopCheck
    ) -> ChatReply:
        return await collect_reply(self._engine.stream(messages, **options), should_stop)


def checkpoint_hints(model: str) -> ModelHints:
    """Reads a checkpoint that is already on this machine, in a folder or in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    folder = Path(model).expanduser().resolve()

    def read(name: str) -> bytes:
        path = folder / name if folder.is_dir() else try_to_load_from_cache(model, name)
        return Path(path).read_bytes() if isinstance(path, str | Path) and Path(path).is_file() else b"{}"

    return ModelHints(
        names=[model, str(folder)] if folder.is_dir() else [model],
        model_type=json.loads(read("config.json")).get("model_type") or "",
        has_doctags_tokens=any(
            b'"<doctag>"' in read(name) for name in ("tokenizer_config.json", "tokenizer.json")
        ),
    )
