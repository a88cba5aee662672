"""The pictures on a page whose text flows. Those of print go to the model as scans do, and the rest are figures."""

import asyncio
from collections.abc import Awaitable, Callable
from functools import partial

from msgspec.structs import replace

from mmserve.documents.findings import Kind, failure
from mmserve.documents.model import MARGIN_TYPES, Block, Reading
from mmserve.documents.plan.pictures import Picture, prepare_picture
from mmserve.documents.plan.prepare import PreparedPage
from mmserve.documents.read.client import task_group
from mmserve.documents.read.transcript import ChatReply, RequestName, Transcript
from mmserve.documents.reader import PageReader
from mmserve.documents.source.document import PageSource
from mmserve.documents.source.pooled import Document
from mmserve.errors import DocumentError

PICTURES_IN_FLIGHT = 4  # of one page; each may be a whole scan


class PictureTranscript(Transcript):
    """Keeps the requests for one picture apart from those for the page's others."""

    def __init__(self, page: Transcript, index: int) -> None:
        self._page = page
        self._index = index

    async def reply(self, name: RequestName, ask: Callable[[], Awaitable[ChatReply]]) -> ChatReply:
        return await self._page.reply(name._replace(details=f"picture {self._index} {name.details}"), ask)


def in_flow(blocks: list[Block], level: int) -> list[Block]:
    """A picture's blocks lie under the heading of this level, and have no place on a page."""
    return [
        replace(
            block,
            type="text" if block.type in MARGIN_TYPES else block.type,
            level=block.level and block.level + level,
            box=None,
            cells=[replace(cell, box=None) for cell in block.cells],
        )
        for block in blocks
        if block.type != "figure"
    ]


async def read_pictures(
    given: Reading,
    document: Document,
    reader: PageReader,
    transcript: Transcript,
    prepare: Callable[[PageSource], PreparedPage],
) -> Reading:
    """Each figure is followed by what the model read in it. Without pictures of print, the model is not asked."""
    turns = asyncio.Semaphore(PICTURES_IN_FLIGHT)

    async def read(index: int, data: bytes) -> tuple[Picture, Reading]:
        async with turns:
            try:
                picture = await document.run(partial(prepare_picture, data=data, prepare=prepare))
            except DocumentError as error:
                return Picture(), Reading(findings=[failure(Kind.LACKS_PICTURES, error)])
            prepared, picture.print = picture.print, None
            if not prepared:
                return picture, Reading(is_verified=True)
            return picture, await reader.read(
                prepared, PictureTranscript(transcript, index), document, reads_file=False
            )

    distinct = dict.fromkeys(block.picture for block in given.blocks if block.picture)
    async with task_group() as group:
        tasks = {data: group.create_task(read(index, data)) for index, data in enumerate(distinct)}
    reading = Reading.joining([given, *(task.result()[1] for task in tasks.values())])
    reading.blocks = []
    level = 0
    for block in given.blocks:
        level = block.level or level
        if not block.picture:
            reading.blocks.append(block)
            continue
        picture, printed = tasks[block.picture].result()
        if block.text or not picture.is_speck:
            reading.blocks += [replace(block, picture=picture.data), *in_flow(printed.blocks, level)]
    for finding in reading.findings:
        finding.box = None
    return reading
