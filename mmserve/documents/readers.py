"""What an engine needs to parse documents, kept for its life."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from mmserve.config import EngineConfig
from mmserve.documents.batch.models import ModelSource
from mmserve.documents.options import ParseOptions
from mmserve.documents.read.client import Messages, StopCheck
from mmserve.documents.read.layout.model import LayoutModel
from mmserve.documents.read.markups import choose_markup
from mmserve.documents.read.transcript import ChatReply
from mmserve.documents.reader import PageReader
from mmserve.documents.source.given import Openable
from mmserve.documents.source.pool import CLOSED, PagePool
from mmserve.documents.source.pooled import Document, open_document
from mmserve.errors import EngineStopped


class BaseReaders(ABC):
    def __init__(self, config: EngineConfig, pool: PagePool | None = None) -> None:
        self._pool = pool or PagePool()
        self._config = config
        self._layout = LayoutModel(config)

    @abstractmethod
    async def reader(self, options: ParseOptions) -> PageReader:
        """Raises `DocumentError` if there is no prompt for the model."""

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


class RemoteReaders(BaseReaders):
    """For a server's model. It stands between that and the readers, so that closing fails the requests in flight."""

    def __init__(self, source: ModelSource, config: EngineConfig) -> None:
        super().__init__(config)
        self._source = source
        self._closed = asyncio.get_running_loop().create_future()

    async def reader(self, options: ParseOptions) -> PageReader:
        markup = choose_markup(options.markup, options.prompt, self._source.hints)
        return PageReader(self, markup, options, layout=self._layout)

    async def complete(
        self, messages: Messages, options: Mapping[str, Any], should_stop: StopCheck
    ) -> ChatReply:
        asking = asyncio.ensure_future(self._source.model.complete(messages, options, should_stop))
        try:
            await asyncio.wait([asking, self._closed], return_when=asyncio.FIRST_COMPLETED)
            if self._closed.done():
                raise EngineStopped(CLOSED)
            return asking.result()
        finally:
            asking.cancel()
            await asyncio.gather(asking, return_exceptions=True)

    def close(self) -> None:
        self._closed.set_result(None)
        super().close()
