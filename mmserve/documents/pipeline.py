"""The one way from documents to finished pages. The command, the Python API and the routes all call it."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import partial
from itertools import islice

from mmserve.documents.assembler import PageOrder
from mmserve.documents.confidence import note_unrated
from mmserve.documents.failures import flag_errors
from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Reading
from mmserve.documents.parsed import ParsedPage
from mmserve.documents.pictures import read_pictures
from mmserve.documents.plan.prepare import PreparedPage, prepare_page
from mmserve.documents.read.activity import PageActivity, current_page
from mmserve.documents.read.transcript import Transcript
from mmserve.documents.reader import PageReader
from mmserve.documents.source.pooled import Document, PooledDocument
from mmserve.errors import DocumentError

# Enough to fill a batch; each holds a rendered page in memory.
PAGES_IN_FLIGHT = 16


@dataclass(eq=False)
class PageJob:
    document: Document
    number: int
    transcript: Transcript = field(default_factory=Transcript)
    keeps_image: bool = True  # False if only a page with figures needs it


Activities = dict[PageJob, PageActivity]


async def parse_pages(
    reader: PageReader,
    wanted: Iterable[PageJob],
    *,
    concurrency: Callable[[], int] = lambda: PAGES_IN_FLIGHT,
    activities: Activities | None = None,
) -> AsyncGenerator[tuple[PageJob, ParsedPage], None]:
    """Yields each wanted page as it finishes. Closing the generator aborts the pages in flight.

    A page starts only when the caller has taken an earlier one, so a slow caller holds no more than
    `concurrency()` pages in memory. `activities` is kept filled with the pages in flight, for the caller to show.
    """
    activities = {} if activities is None else activities
    waiting = iter(wanted)
    in_flight: dict[asyncio.Task[ParsedPage], PageJob] = {}
    try:
        while True:
            for job in islice(waiting, max(concurrency() - len(in_flight), 0)):
                in_flight[asyncio.create_task(parse_page(reader, job, activities))] = job
            if not in_flight:
                return
            done, _ = await asyncio.wait(in_flight, return_when=asyncio.FIRST_COMPLETED)
            # The earliest goes first, and a finished page before a fatal error, which would lose it.
            task = min(filter(done.__contains__, in_flight), key=lambda task: task.exception() is not None)
            yield in_flight.pop(task), task.result()
    finally:
        for task in in_flight:
            task.cancel()
        await asyncio.gather(*in_flight, return_exceptions=True)


async def pages_in_order(
    reader: PageReader, document: Document, numbers: list[int], *, max_held: int
) -> AsyncGenerator[ParsedPage, None]:
    """With their headings' levels. At most `max_held` pages are in flight, or wait behind a slow one."""
    order = PageOrder(document, numbers)
    early: dict[int, ParsedPage] = {}
    wanted = (PageJob(document, number) for number in numbers)
    pages = parse_pages(reader, wanted, concurrency=lambda: min(PAGES_IN_FLIGHT, max_held - len(early)))
    async with aclosing(pages):
        async for _, page in pages:
            early[page.number] = page
            for number, _reading in await asyncio.to_thread(order.add, page.number, page.reading):
                yield early.pop(number)


async def parse_page(reader: PageReader, job: PageJob, activities: Activities) -> ParsedPage:
    """Run it as a task of its own."""
    # A page that an earlier release had the model read stays as it was read.
    is_new = not await job.transcript.is_inherited()
    reads_file = is_new and reader.options.reads_file
    prepare = partial(
        prepare_page,
        number=job.number,
        turns=reader.options.checks,
        plans=reads_file and not reader.markup.has_own_layout,
        finds_scans=is_new and reader.options.checks and reader.options.prompt is None,
        keeps_image=job.keeps_image,
    )
    activity = activities[job] = PageActivity()
    current_page.set(activity)
    try:
        try:
            prepared: PreparedPage | Reading
            if isinstance(job.document, PooledDocument) and not job.document.is_drawn(job.number):
                prepared = await job.document.reading(job.number)
            else:
                prepared = await job.document.run(prepare)
        except DocumentError as error:
            values = {"reason": str(error), "fault": error.fault or ""}
            return ParsedPage(job.number, None, Reading(findings=[Finding(Kind.NOT_DRAWN, values=values)]))
        activity.is_drawn = True
        reading = Reading()
        with flag_errors(reading.findings):
            if isinstance(prepared, Reading):
                reading = await read_pictures(prepared, job.document, reader, job.transcript, prepare)
            else:
                reading = await reader.read(prepared, job.transcript, job.document, reads_file=reads_file)
                reading.blocks = job.document.title_of(job.number) + reading.blocks
        note_unrated(reading)
        reading.words = prepared.words
        job.transcript.conclude(reading)
        return ParsedPage(job.number, None if isinstance(prepared, Reading) else prepared.image, reading)
    finally:
        del activities[job]
        job.transcript.save()
