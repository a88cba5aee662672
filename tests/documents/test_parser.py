"""The iterator over finished pages."""

import asyncio
from contextlib import aclosing

from mmserve.documents.blocks import Reading
from mmserve.documents.pages.document import FileDocument, Resolution
from mmserve.documents.parser import parse_pages
from tests.support.scripted import save_pages


class StuckOnPageOne:
    def __init__(self):
        self.started = []
        self.stuck = asyncio.Event()
        self.was_aborted = False

    async def read(self, page):
        self.started.append(page.number)
        if page.number == 1:
            self.stuck.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.was_aborted = True
        await self.stuck.wait()
        return Reading()


async def test_pages_come_as_they_finish_and_closing_aborts_the_rest(tmp_path):
    document = FileDocument(save_pages(tmp_path / "fax.tif", 1, 2, 3, 4), Resolution())
    reader = StuckOnPageOne()
    async with aclosing(parse_pages(reader, [(document, n) for n in (1, 2, 3, 4)], concurrency=2)) as pages:
        assert [(await anext(pages))[1].number for _ in range(2)] == [2, 3]
    assert reader.was_aborted and sorted(reader.started) == [1, 2, 3]
