"""The public Python API."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mmserve.config import EngineConfig
from mmserve.documents.options import ParseOptions
from mmserve.documents.parsed import UNNAMED, ParsedDocument, ParsedPage
from mmserve.documents.pipeline import PAGES_IN_FLIGHT, pages_in_order
from mmserve.documents.read.activity import open_request
from mmserve.documents.read.client import StopCheck, collect_reply
from mmserve.documents.read.layout.model import LayoutModel
from mmserve.documents.read.markups import ModelHints, choose_markup
from mmserve.documents.read.transcript import ChatReply
from mmserve.documents.reader import PageReader
from mmserve.documents.searchable.writer import SearchablePdf
from mmserve.documents.source.given import DocumentSource, Openable, openable, source_path
from mmserve.documents.source.pool import PagePool
from mmserve.documents.source.pooled import Document, open_document
from mmserve.documents.source.ranges import select_pages
from mmserve.errors import DocumentError, EngineError, EngineStopped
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
            self._readers = Readers(self._frontend, self._model, self._config)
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
            self._readers.close()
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
        async with aclosing(stream_chat(self._started(), messages, options)) as deltas:
            async for delta in deltas:
                yield delta

    async def parse(self, source: DocumentSource, *, pdf: bool = False, **options: Any) -> ParsedDocument:
        """The pages of a PDF or an image, as `mmserve parse` reads them. Raises `DocumentError`.

        `options` are the fields of `ParseOptions`; any other goes with every request. With `pdf`, the
        result has a searchable PDF.
        """
        async with self._reading(source, options, max_held=sys.maxsize) as (document, coming):
            searchable = await SearchablePdf.start(document) if pdf else None
            pages = [page async for page in coming]
            made: bytes | DocumentError | None = None
            if searchable:
                for page in pages:
                    searchable.add(page.number, page.reading)
                try:
                    made = await searchable.as_bytes()
                except DocumentError as error:  # it must not cost the pages
                    made = error
        path = source_path(source)
        return ParsedDocument(pages, name=path.name if path else UNNAMED, pdf=made)

    async def iter_pages(self, source: DocumentSource, **options: Any) -> AsyncGenerator[ParsedPage, None]:
        """The same pages in order as they finish, in bounded memory. Closing the generator aborts the rest."""
        async with self._reading(source, options, max_held=2 * PAGES_IN_FLIGHT) as (_, pages):
            async for page in pages:
                yield page

    @asynccontextmanager
    async def _reading(
        self, source: DocumentSource, keywords: Mapping[str, Any], *, max_held: int
    ) -> AsyncIterator[tuple[Document, AsyncIterator[ParsedPage]]]:
        self._started()
        options = ParseOptions.from_keywords(keywords)
        ranges = options.ranges()
        reader = await self._readers.reader(options)
        name = str(source_path(source) or "")
        try:
            with closing(await self._readers.open(openable(source), reader, name)) as document:
                numbers = select_pages(document.num_pages, ranges)
                async with aclosing(pages_in_order(reader, document, numbers, max_held=max_held)) as pages:
                    yield document, pages
        except DocumentError as error:
            error.args = (f"{source_path(source) or 'the document'}: {error}",)
            raise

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


async def stream_chat(
    frontend: "Frontend", messages: Messages, options: Mapping[str, Any]
) -> AsyncGenerator[Delta, None]:
    chat = parse_messages(messages, allow_paths=True)
    async with aclosing(frontend.generate(chat, frontend.parse_options(options))) as deltas:
        await anext(deltas)
        async for delta in deltas:
            yield delta


class LocalModel:
    """An engine, in the form in which the documents' code asks a model."""

    def __init__(self, frontend: "Frontend") -> None:
        self._frontend = frontend

    async def complete(
        self, messages: Messages, options: Mapping[str, Any], should_stop: StopCheck
    ) -> ChatReply:
        try:
            return await collect_reply(self._counted(messages, options), should_stop)
        except EngineError as error:
            if self._frontend.is_ready:
                raise
            raise EngineStopped(str(error)) from None

    async def _counted(self, messages: Messages, options: Mapping[str, Any]) -> AsyncGenerator[Delta, None]:
        with open_request() as request:
            async with aclosing(stream_chat(self._frontend, messages, options)) as deltas:
                async for delta in deltas:
                    request.add_tokens(len(delta.token_ids))
                    yield delta


class Readers:
    """What an engine needs to parse documents, kept for its life. `model` is its hub id or folder."""

    def __init__(
        self, frontend: "Frontend", model: str, config: EngineConfig, pool: PagePool | None = None
    ) -> None:
        self._pool = pool or PagePool()
        self._frontend = frontend
        self._model = model
        self._config = config
        self._hints: ModelHints | None = None
        self._layout = LayoutModel(config)

    async def reader(self, options: ParseOptions) -> PageReader:
        """Raises `DocumentError` if there is no prompt for the model."""
        # So that a bad option raises, and does not flag every page.
        self._frontend.parse_options(options.request_options)
        if self._hints is None:
            folder = self._frontend.require_ready().info.model.folder
            self._hints = await asyncio.to_thread(checkpoint_hints, self._model, folder)
        markup = choose_markup(options.markup, options.prompt, self._hints)
        return PageReader(LocalModel(self._frontend), markup, options, layout=self._layout)

    async def open(self, source: Openable, reader: PageReader, name: str = "") -> Document:
        """Raises `DocumentError`."""
        return await open_document(
            self._pool,
            source,
            reader.markup.resolution,
            name=name,
            password=reader.options.password,
            max_pixels=self._config.max_pixels,
        )

    def close(self) -> None:
        self._layout.close()
        self._pool.close()


def checkpoint_hints(model: str, folder: Path) -> ModelHints:
    """`model` is the hub id or the folder as the user gave it."""

    def read(name: str) -> bytes:
        return (folder / name).read_bytes() if (folder / name).is_file() else b"{}"

    config = json.loads(read("config.json"))
    return ModelHints(
        names=[model, str(folder.resolve())] if Path(model).expanduser().is_dir() else [model],
        model_type=config.get("model_type") or "",
        architectures=config.get("architectures") or [],
        has_doctags_tokens=any(
            b'"<doctag>"' in read(name) for name in ("tokenizer_config.json", "tokenizer.json")
        ),
    )
