"""The iterator over finished pages."""

import asyncio
from contextlib import aclosing

from mmserve.documents.model import Reading
from mmserve.documents.options import ParseOptions
from mmserve.documents.pipeline import PageJob, pages_in_order, parse_pages
from mmserve.documents.read.markups import DOCTAGS
from mmserve.documents.source.document import Resolution
from mmserve.documents.source.pooled import open_document
from tests.support.scripted import save_pages


class Reader:
    options = ParseOptions()
    markup = DOCTAGS

    async def read(self, prepared, transcript, document, *, reads_file):
        return await self.read_page(prepared.page)


class StuckOnPageOne(Reader):
    def __init__(self):
        self.started = []
        self.stuck = asyncio.Event()
        self.was_aborted = False

    async def read_page(self, page):
        self.started.append(page.number)
        if page.number == 1:
            self.stuck.set()
            try:
                await asyncio.Event().wait()
            finally:
                self.was_aborted = True
        await self.stuck.wait()
        return Reading()


async def test_pages_come_as_they_finish_and_closing_aborts_the_rest(pool, tmp_path):
    document = await open_document(pool, save_pages(tmp_path / "fax.tif", 1, 2, 3, 4), Resolution())
    reader = StuckOnPageOne()
    async with aclosing(
        parse_pages(reader, [PageJob(document, n) for n in (1, 2, 3, 4)], concurrency=lambda: 2)
    ) as pages:
        assert [(await anext(pages))[1].number for _ in range(2)] == [2, 3]
    assert reader.was_aborted and sorted(reader.started) == [1, 2, 3]


async def test_a_stream_keeps_the_order_and_reads_a_bounded_way_ahead(pool, tmp_path):
    document = await open_document(pool, save_pages(tmp_path / "fax.tif", *range(9)), Resolution())
    started = []
    first_may_end = asyncio.Event()

    class SlowOnPageOne(Reader):
        async def read_page(self, page):
            started.append(page.number)
            if page.number == 1:
                await first_may_end.wait()
                await asyncio.sleep(0.1)  # time for a fifth page to start, if it could
                assert sorted(started) == [1, 2, 3, 4]
            elif page.number == 4:
                first_may_end.set()
            return Reading()

    pages = pages_in_order(SlowOnPageOne(), document, list(range(1, 10)), max_held=4)
    assert [page.number async for page in pages] == list(range(1, 10))
