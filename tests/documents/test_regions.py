"""A planned region through the model and the checks."""

from dataclasses import replace

import pytest

from mmserve.documents.boxes import WHOLE_PAGE
from mmserve.documents.model import Attempt, Block, Cell, table_text
from mmserve.documents.plan.planner import plan_page
from mmserve.documents.plan.regions import Task
from mmserve.documents.read import regions
from mmserve.documents.read.client import PageClient
from mmserve.documents.source.document import read_pages
from tests.documents.test_checks import ROWS, table  # noqa: F401


@pytest.mark.parametrize(
    ("rows", "kind"), [([[*row, "999"] for row in ROWS], "table_rebuilt"), ([], "unread_print")]
)
async def test_a_rebuilt_table_is_not_an_unread_one(table, monkeypatch, rows, kind):  # noqa: F811
    async def ask(*arguments):
        cells = [Cell(text, y, x) for y, row in enumerate(rows) for x, text in enumerate(row)]
        return Attempt(blocks=[Block("table", WHOLE_PAGE, table_text(cells), cells=cells)] if cells else [])

    monkeypatch.setattr(regions, "ask", ask)
    [page] = read_pages(table)
    [region] = plan_page(page)
    client = PageClient(model=None, transcript=None, system="", defaults={}, overrides={})
    reading = await regions.read_region(page, replace(region, task=Task.TABLE), client, None, checks=True)
    assert [finding.kind for finding in reading.findings] == [kind]
    assert [block.text for block in reading.blocks] == ["\n".join(map("\t".join, ROWS))]
