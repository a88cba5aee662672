"""The one way from documents to finished pages. The command and the Python API both call it."""

import asyncio
from collections.abc import AsyncGenerator, Iterable
from itertools import islice

from mmserve.documents.blocks import Reading
from mmserve.documents.pages.document import Document, select_pages
from mmserve.documents.reader import PageReader
from mmserve.documents.render.report import ParsedPage
from mmserve.documents.structure.annotate import Annotator
from mmserve.errors import DocumentError

# Enough to fill a batch; each holds a rendered page in memory.
PAGES_IN_FLIGHT = 16


async def parse_pages(
    reader: PageReader, wanted: Iterable[tuple[Document, int]], *, concurrency: int = PAGES_IN_FLIGHT
) -> AsyncGenerator[tuple[Document, ParsedPage], None]:
    """Yields each wanted page as it finishes. Closing the generator aborts the pages in flight.

    A page starts only when the caller has taken an earlier one, so a slow caller holds no more than
    `concurrency` pages in memory.
    """
    waiting = iter(wanted)
    in_flight: dict[asyncio.Task[ParsedPage], Document] = {}
    try:
        while True:
            for document, number in islice(waiting, concurrency - len(in_flight)):
                in_flight[asyncio.create_task(parse_page(reader, document, number))] = document
            if not in_flight:
                return
            done, _ = await asyncio.wait(in_flight, return_when=asyncio.FIRST_COMPLETED)
            # Finished pages go first, so that a fatal error on another page does not lose them.
            task = min(done, key=lambda task: task.exception() is not None)
            yield in_flight.pop(task), task.result()
    finally:
        for task in in_flight:
            task.cancel()
        await asyncio.gather(*in_flight, return_exceptions=True)


async def collect_pages(
    reader: PageReader, document: Document, ranges: list[range] | None = None
) -> list[ParsedPage]:
    """A document's pages in order, all kept in memory."""
    wanted = [(document, number) for number in select_pages(document, ranges)]
    pages = [page async for _, page in parse_pages(reader, wanted)]
    pages.sort(key=lambda page: page.number)
    annotator = await asyncio.to_thread(Annotator, document)
    for page in pages:
        await asyncio.to_thread(annotator.annotate, page.number, page.blocks)
    return pages


async def parse_page(reader: PageReader, document: Document, number: int) -> ParsedPage:
    try:
        page = await asyncio.to_thread(document.render, number)
    except DocumentError as error:
        return ParsedPage.from_reading(number, None, Reading(problems=[f"failed: {error}"]))
    return ParsedPage.from_reading(number, page.image, await reader.read(page))
