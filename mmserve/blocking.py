"""`Engine` for code that does not await."""

import asyncio
import os
import threading
from collections.abc import Coroutine, Generator
from concurrent.futures import Future
from contextlib import aclosing, suppress
from queue import SimpleQueue
from typing import Any, Self, TypeVar

import uvloop

from mmserve.documents.parsed import ParsedDocument, ParsedPage
from mmserve.documents.source.given import DocumentSource
from mmserve.engine import Engine, Messages
from mmserve.errors import EngineError
from mmserve.request import Delta, Reply

T = TypeVar("T")


class BlockingEngine:
    """An `Engine` on an event loop of its own, so that it works where one already runs, as in Jupyter.

    Any thread may call it, and concurrent calls are batched. An interrupted call aborts its request.
    """

    def __init__(self, model: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        self._engine = Engine(model, **settings)
        self._loop: asyncio.AbstractEventLoop | None = None

    def start(self) -> Self:
        """Load the model and warm it up. Raises `LoadError`."""
        if self._loop is None:
            self._loop = uvloop.new_event_loop()
            self._closing = asyncio.Event()
            self._thread = threading.Thread(
                target=self._run, args=[self._loop], name="mmserve-loop", daemon=True
            )
            self._thread.start()
            try:
                self._wait(self._engine.start())
            except BaseException:
                self.close()
                raise
        return self

    def close(self) -> None:
        """Fail any requests in flight, and free the model."""
        loop = self._loop
        self._loop = None
        if loop:
            loop.call_soon_threadsafe(self._closing.set)
            self._thread.join()

    def __enter__(self) -> Self:
        return self.start()

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def chat(self, messages: Messages, **options: Any) -> Reply:
        """As `Engine.chat`."""
        return self._wait(self._engine.chat(messages, **options))

    def parse(self, source: DocumentSource, **options: Any) -> ParsedDocument:
        """As `Engine.parse`."""
        return self._wait(self._engine.parse(source, **options))

    def iter_pages(self, source: DocumentSource, **options: Any) -> Generator[ParsedPage, None, None]:
        """As `Engine.iter_pages`. Pages are fetched one by one, so that they never pile up for a slow caller."""
        pages = self._engine.iter_pages(source, **options)
        turn = asyncio.Lock()  # an interrupted fetch must end before the generator can be closed

        async def fetch() -> ParsedPage | None:
            async with turn:
                return await anext(pages, None)

        async def close() -> None:
            async with turn:
                await pages.aclose()

        try:
            while page := self._wait(fetch()):
                yield page
        finally:
            with suppress(EngineError):  # the engine is closed, and has closed the generator
                self._submit(close())

    def stream(self, messages: Messages, **options: Any) -> Generator[Delta, None, None]:
        """As `Engine.stream`. Closing the generator aborts the request."""
        arrived: SimpleQueue[Delta | None] = SimpleQueue()

        async def forward() -> None:
            async with aclosing(self._engine.stream(messages, **options)) as deltas:
                async for delta in deltas:
                    arrived.put(delta)

        future = self._submit(forward())
        try:
            future.add_done_callback(lambda _: arrived.put(None))
            while delta := arrived.get():
                yield delta
            future.result()
        finally:
            future.cancel()

    def _run(self, loop: asyncio.AbstractEventLoop) -> None:
        async def wait_and_close() -> None:
            await self._closing.wait()
            await self._engine.close()
            # Lets each call in flight end with the engine's own error, not with a cancellation.
            await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()}, return_exceptions=True)

        with asyncio.Runner(loop_factory=lambda: loop) as runner:
            runner.run(wait_and_close())

    def _submit(self, call: Coroutine[Any, Any, T]) -> Future[T]:
        if (loop := self._loop) is None:
            call.close()
            raise EngineError("the engine is not running; use `with BlockingEngine(...)` or `engine.start()`")
        return asyncio.run_coroutine_threadsafe(call, loop)

    def _wait(self, call: Coroutine[Any, Any, T]) -> T:
        future = self._submit(call)
        try:
            return future.result()
        finally:
            future.cancel()
