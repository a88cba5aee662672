"""Turns finished pages into a document. Every output is made from what this gives."""

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Iterable

from PIL.Image import Image

from mmserve.documents.failures import flag_errors
from mmserve.documents.findings import Kind, failure
from mmserve.documents.model import Reading
from mmserve.documents.options import OutputOptions
from mmserve.documents.render.writers import DocumentWriter, make_writer, write_page
from mmserve.documents.source.pooled import Document, render_page
from mmserve.documents.structure.headings import HeadingLevels
from mmserve.documents.structure.joins import BlockJoiner, NumberedReading
from mmserve.errors import DocumentError

# A table may run over hundreds of pages, which all wait for its end. Further images are drawn again.
MAX_HELD_IMAGES = 16

Piece = tuple[str, str]  # a kind of output, and its next text


class PageOrder:
    """Takes pages as they finish, and gives them back in order, with their headings' levels."""

    def __init__(self, document: Document, numbers: Iterable[int]) -> None:
        self._coming = deque(numbers)
        self._early: dict[int, Reading] = {}
        self._levels = HeadingLevels(document.outline)

    @property
    def is_finished(self) -> bool:
        return not self._coming

    def add(self, number: int, reading: Reading) -> list[NumberedReading]:
        self._early[number] = reading
        ready = []
        while self._coming and self._coming[0] in self._early:
            number = self._coming.popleft()
            reading = self._early.pop(number)
            with flag_errors(reading.findings):
                self._levels.assign(number, reading.blocks)
            ready.append((number, reading))
        return ready


class Assembler:
    """Takes pages in any order, and writes each once nothing unfinished precedes it or may continue it."""

    def __init__(
        self, document: Document, numbers: Iterable[int], writers: dict[str, DocumentWriter]
    ) -> None:
        self.incomplete: dict[int, Reading] = {}  # the findings of the pages that are flagged or have failed
        self._document = document
        self._writers = writers
        self._needs_images = any(writer.needs_images for writer in writers.values())
        self._order = PageOrder(document, numbers)
        self._joiner = BlockJoiner()
        self._images: dict[int, Image] = {}

    @property
    def is_finished(self) -> bool:
        return self._order.is_finished

    async def add(self, number: int, reading: Reading, image: Image | None) -> AsyncGenerator[Piece, None]:
        if image and self._needs_images and len(self._images) < MAX_HELD_IMAGES:
            self._images[number] = image
        for final in await asyncio.to_thread(self._join, number, reading):
            for piece in await asyncio.to_thread(self._write, *final, await self._image(*final)):
                yield piece
        if self.is_finished:
            for kind, writer in self._writers.items():
                yield kind, await asyncio.to_thread(writer.finish)

    def _join(self, number: int, reading: Reading) -> list[NumberedReading]:
        final = [page for ready in self._order.add(number, reading) for page in self._joiner.add_page(*ready)]
        return final + self._joiner.finish() if self.is_finished else final

    async def _image(self, number: int, reading: Reading) -> Image | None:
        has_image = self._needs_images and self._document.is_drawn(number)
        if not has_image or any(each.kind is Kind.NOT_DRAWN for each in reading.findings):
            return None
        try:
            return self._images.pop(number, None) or (await render_page(self._document, number)).image
        except DocumentError as error:
            reading.findings.append(failure(Kind.LACKS_PICTURES, error))
            return None

    def _write(self, number: int, reading: Reading, image: Image | None) -> list[Piece]:
        texts = {kind: write_page(writer, number, reading, image) for kind, writer in self._writers.items()}
        if not reading.is_complete:
            self.incomplete[number] = Reading(findings=reading.findings)
        return [(kind, text) for kind, text in texts.items() if text]


def make_writers(options: OutputOptions, source: str) -> dict[str, DocumentWriter]:
    """By kind. The JSON and the Markdown come last, so that they tell of a page that another writer fails on."""
    return {
        kind: make_writer(
            kind,
            source=source,
            page_markers=options.page_markers,
            chunk_size=options.chunk_size,
            tokenizer=options.tokenizer,
            chunk_tokens=options.chunk_tokens,
            schema=options.schema,
        )
        for kind in reversed(options.kinds)
        if kind != "pdf"  # which is no text; see `SearchablePdf`
    }
