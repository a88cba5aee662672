"""The public Python API."""

import asyncio
import json
import os
import sys
from collections.abc import AsyncGenerator, AsyncIterator, Mapping, Sequence
from contextlib import AsyncExitStack, aclosing, asynccontextmanager, closing
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from mmserve.config import EngineConfig
from mmserve.documents.batch.models import LOCAL_SETTINGS, remote_source
from mmserve.documents.batch.settings import RunConfig
from mmserve.documents.options import ParseOptions
from mmserve.documents.parsed import UNNAMED, ParsedDocument, ParsedPage
from mmserve.documents.pipeline import PAGES_IN_FLIGHT, pages_in_order
from mmserve.documents.read.activity import open_request
from mmserve.documents.read.client import StopCheck, collect_reply
from mmserve.documents.read.markups import ModelHints, choose_markup
from mmserve.documents.read.transcript import ChatReply
from mmserve.documents.reader import PageReader
from mmserve.documents.readers import BaseReaders, RemoteReaders
from mmserve.documents.searchable.writer import SearchablePdf
from mmserve.documents.source.given import DocumentSource, openable, source_path
from mmserve.documents.source.pool import PagePool
from mmserve.documents.source.pooled import Document
from mmserve.documents.source.ranges import select_pages
from mmserve.errors import DocumentError, EngineError, EngineStopped, LoadError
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

    With a `url`, it loads nothing, and parses with that OpenAI-style server's model, as `mmserve parse --url` does.
    """

    def __init__(
        self, model: str | os.PathLike[str] | None = None, *, url: str | None = None, **settings: Any
    ) -> None:
        if model is None and url is None:
            raise LoadError("name a model, or give a server's url")
        self._model = "" if model is None else os.fspath(model)
        self._remote = None if url is None else remote_config(url, self._model, settings)
        self._config = EngineConfig(**settings)
        self._frontend: Frontend | None = None
        self._readers: BaseReaders | None = None
        self._connection = AsyncExitStack()

    async def start(self) -> Self:
        """Load the model and warm it up, or find the server's. Raises `LoadError`."""
        if self._readers is None:
            self._loop = asyncio.get_running_loop()
            try:
                await (self._connect(self._remote) if self._remote else self._load())
            except BaseException:
                await self.close()
                raise
        return self

    async def close(self) -> None:
        """Fail any requests in flight, and free the model."""
        frontend, self._frontend = self._frontend, None
        readers, self._readers = self._readers, None
        if readers:
            readers.close()
        await self._connection.aclose()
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
        readers = self._running()
        options = ParseOptions.from_keywords(keywords)
        ranges = options.ranges()
        reader = await readers.reader(options)
        name = str(source_path(source) or "")
        try:
            with closing(await readers.open(openable(source), reader, name)) as document:
                numbers = select_pages(document.num_pages, ranges)
                async with aclosing(pages_in_order(reader, document, numbers, max_held=max_held)) as pages:
                    yield document, pages
        except DocumentError as error:
            error.args = (f"{source_path(source) or 'the document'}: {error}",)
            raise

    async def _load(self) -> None:
        import_torch_npu()
        # Imported late: torch takes seconds to load, which `mmserve bench` and `--help` need not pay.
        from mmserve.frontend.frontend import Frontend

        self._frontend = Frontend(self._model, self._config)
        self._readers = Readers(self._frontend, self._model, self._config)
        await self._frontend.start()

    async def _connect(self, remote: RunConfig) -> None:
        try:
            source = await self._connection.enter_async_context(remote_source(remote.url or "", remote))
        except DocumentError as error:
            raise LoadError(str(error)) from None
        self._readers = RemoteReaders(source, self._config)

    def _running(self) -> BaseReaders:
        if self._readers is None:
            raise EngineError(
                "the engine is not running; use `async with Engine(...)` or `await engine.start()`"
            )
        if asyncio.get_running_loop() is not self._loop:
            raise EngineError(
                "the engine was started on another event loop; use it there, or use BlockingEngine"
            )
        return self._readers

    def _started(self) -> "Frontend":
        self._running()
        if self._frontend is None:
            raise EngineError(
                "an engine with a url only parses; to chat with that server, use an OpenAI client"
            )
        return self._frontend


def remote_config(url: str, model: str, settings: dict[str, Any]) -> RunConfig:
    """Takes its own settings out of `settings`."""
    own = {name: settings.pop(name) for name in ("api_key", "retries", "timeout") if name in settings}
    if unused := [name for name in settings if name not in LOCAL_SETTINGS]:
        raise LoadError(f"{unused[0]} does not reach the server at {url}; give it to `mmserve serve`")
    own["api_key"] = own.get("api_key") or os.environ.get("MMSERVE_API_KEY")
    return RunConfig(model=model or None, url=url, **own)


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


class Readers(BaseReaders):
    """For a model in this process. `model` is its hub id or folder."""

    def __init__(
        self, frontend: "Frontend", model: str, config: EngineConfig, pool: PagePool | None = None
    ) -> None:
        super().__init__(config, pool)
        self._frontend = frontend
        self._model = model
        self._hints: ModelHints | None = None

    async def reader(self, options: ParseOptions) -> PageReader:
        # So that a bad option raises, and does not flag every page.
        self._frontend.parse_options(options.request_options)
        if self._hints is None:
            folder = self._frontend.require_ready().info.model.folder
            self._hints = await asyncio.to_thread(checkpoint_hints, self._model, folder)
        markup = choose_markup(options.markup, options.prompt, self._hints)
        return PageReader(LocalModel(self._frontend), markup, options, layout=self._layout)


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
