"""Uploaded documents on their way through the engine, and how they share it with each other and with chats."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterator, Mapping
from contextlib import ExitStack, aclosing, asynccontextmanager, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, BinaryIO, cast

from mmserve.documents.findings import Kind
from mmserve.documents.options import ParseOptions
from mmserve.documents.parsed import ParsedPage
from mmserve.documents.pipeline import Activities, PageJob, parse_pages
from mmserve.documents.read.client import ChatModel, Messages, StopCheck
from mmserve.documents.read.transcript import ChatReply, Transcript
from mmserve.documents.reader import PageReader
from mmserve.documents.source.pool import PagePool
from mmserve.documents.source.pooled import Document
from mmserve.documents.source.ranges import select_pages
from mmserve.engine import Readers
from mmserve.errors import BadDocument, DocumentError, EngineError, Fault, InvalidRequest, LoadError
from mmserve.frontend.frontend import Frontend
from mmserve.server.replies import Refusal, describe_error
from mmserve.server.settings import ServerConfig

# A CPU encodes one image at a time, for seconds. One more is prepared meanwhile.
MAX_UNSTARTED_ON_CPU = 2


class PacedModel:
    """Keeps few of one upload's requests in the engine's queue, where every later request would wait behind them.

    `line` is shared by all uploads. It has an entry for each of their requests that has no token yet, oldest first.
    """

    def __init__(self, model: ChatModel, max_unstarted: int, line: list["PacedModel"]) -> None:
        self._model = model
        self._places = asyncio.Semaphore(max_unstarted)
        self._line = line

    def num_ahead(self) -> int:
        """The other uploads that have a request in line before this one's first."""
        return len(set(self._line[: self._line.index(self)])) if self in self._line else 0

    async def complete(
        self, messages: Messages, options: Mapping[str, Any], should_stop: StopCheck
    ) -> ChatReply:
        await self._places.acquire()
        with ExitStack() as waiting:
            waiting.callback(self._places.release)
            self._line.append(self)
            waiting.callback(self._line.remove, self)

            def on_text(text: str) -> bool:
                waiting.close()
                return should_stop(text)

            return await self._model.complete(messages, options, on_text)


@dataclass(kw_only=True)
class Upload:
    document: Document
    numbers: list[int]  # of the pages wanted
    reader: PageReader
    concurrency: Callable[[], int]
    transcript: Callable[[int], Transcript] = field(default=lambda number: Transcript())
    activities: Activities = field(default_factory=dict)

    def queue_position(self) -> int:
        """How many documents the model will turn to first. 0 while it writes one of this one's pages."""
        is_served = any(activity.num_writing for activity in self.activities.values())
        return 0 if is_served else cast(PacedModel, self.reader.model).num_ahead()

    async def pages(self) -> AsyncGenerator[ParsedPage, None]:
        """As they finish. Closing the generator aborts the rest. Raises `BadDocument` if none can be drawn."""
        wanted = (PageJob(self.document, number, self.transcript(number)) for number in self.numbers)
        pages = parse_pages(self.reader, wanted, concurrency=self.concurrency, activities=self.activities)
        num_undrawn = 0
        try:
            async with aclosing(pages):
                async for _, page in pages:
                    causes = [each.values for each in page.findings if each.kind is Kind.NOT_DRAWN]
                    num_undrawn += bool(causes)
                    if num_undrawn == len(self.numbers):
                        message = f"none of its pages could be drawn: {causes[0]['reason']}"
                        raise BadDocument(message, Fault(causes[0]["fault"] or Fault.DAMAGED))
                    yield page
        except LoadError as error:  # of a helper model, which the first page that needs it loads
            raise EngineError(str(error)) from None


class Uploads:
    def __init__(self, frontend: Frontend, model: str, config: ServerConfig) -> None:
        self._frontend = frontend
        self._model = model
        self._config = config
        self._num_places = 0
        self._num_open = 0
        self._line: list[PacedModel] = []

    @cached_property
    def _readers(self) -> Readers:
        pool = PagePool(max_seconds=self._config.draw_seconds, max_memory_mb=self._config.draw_memory_mb)
        readers = Readers(self._frontend, self._model, self._frontend.config, pool)
        self._closing = asyncio.create_task(self._close_with_the_engine(readers))
        return readers

    async def _close_with_the_engine(self, readers: Readers) -> None:
        """Or a child that is still downloading the layout model would keep the server from exiting."""
        with closing(readers):
            await self._frontend.stopped.wait()

    async def reader(self, options: ParseOptions) -> PageReader:
        """One for each upload. Raises `InvalidRequest` if the model cannot parse documents."""
        info = self._frontend.require_ready().info
        if info.model.tower is None:
            raise InvalidRequest(
                "this model cannot parse documents, as it takes no images; serve a document model", "model"
            )
        try:
            reader = await self._readers.reader(options)
        except DocumentError:
            raise InvalidRequest(
                "this model cannot parse documents without a prompt; send /v1/parse a prompt, "
                "start the server with --parse-prompt or --parse-markup, or serve a document model",
                "prompt",
            ) from None
        max_unstarted = info.limits.max_rows if info.is_asynchronous else MAX_UNSTARTED_ON_CPU
        return replace(reader, model=PacedModel(reader.model, max_unstarted, self._line))

    @contextmanager
    def place(self) -> Iterator[None]:
        """For an upload that a client waits for. A job has a queue instead."""
        if self._num_places >= (limit := self._config.max_uploads):
            message = (
                f"the server parses at most {limit} documents at once; retry later, or raise --max-uploads"
            )
            raise Refusal(429, message, reason="busy")
        self._num_places += 1
        try:
            yield
        finally:
            self._num_places -= 1

    @asynccontextmanager
    async def open(self, file: BinaryIO, reader: PageReader, name: str = "") -> AsyncIterator[Upload]:
        """Closes `file` once it has been copied. Raises `DocumentError` or `Refusal`."""
        ranges = reader.options.ranges()
        self._num_open += 1
        try:
            with closing(await self._open(file, reader, name)) as document:
                numbers = self._select(document, ranges)
                yield Upload(document=document, numbers=numbers, reader=reader, concurrency=self._share)
        finally:
            self._num_open -= 1

    async def _open(self, file: BinaryIO, reader: PageReader, name: str) -> Document:
        try:
            with file:
                return await self._readers.open(file, reader, name)
        except BadDocument as error:
            if error.fault is Fault.ENCRYPTED and reader.options.password:
                raise explained(error, "wrong_password") from None
            raise

    def _select(self, document: Document, ranges: list[range] | None) -> list[int]:
        try:
            numbers = select_pages(document.num_pages, ranges)
        except DocumentError as error:
            raise explained(error, "no_such_pages", num_pages=document.num_pages) from None
        if len(numbers) > (limit := self._config.max_pages):
            message = (
                f"{len(numbers):,} pages are over the limit of {limit:,}; ask for fewer, or raise --max-pages"
            )
            too_many = BadDocument(message, Fault.TOO_LARGE)
            raise explained(too_many, "too_many_pages", num_pages=len(numbers), limit=limit)
        return numbers

    def _share(self) -> int:
        """The pages that an upload may have in flight: its part of the batch, less a row for a newcomer."""
        if not self._frontend.is_ready:
            return 1  # which then fails, and ends the upload
        num_rows = self._frontend.require_ready().info.limits.max_rows - 1
        return max(1, min(self._config.parse_concurrency, num_rows // self._num_open))


class ReplyBudget:
    """Bounds a reply that is held until it is whole: a small PDF can draw gigabytes of figures."""

    def __init__(self, config: ServerConfig) -> None:
        self._max_mb = config.max_reply_mb
        self._num_bytes = 0

    def spend(self, num_bytes: int) -> None:
        self._num_bytes += num_bytes
        if self._num_bytes > self._max_mb << 20:
            message = (
                f"its reply is above {self._max_mb} MiB; take it page by page, ask for fewer pages or for no "
                "figures, or raise --max-reply-mb"
            )
            raise explained(BadDocument(message, Fault.TOO_LARGE), "reply_too_large", limit_mb=self._max_mb)


def explained(error: DocumentError, reason: str, **values: int) -> Refusal:
    """With a `reason` that says more than its fault."""
    return Refusal.from_error(describe_error(error, can_serve=True) | {"reason": reason, "values": values})
