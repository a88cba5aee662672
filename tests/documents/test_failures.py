"""An unexpected error costs one page, or at worst one document, and never the run."""

import json
from contextlib import closing

import pytest

from mmserve.documents.plan import prepare
from mmserve.documents.reader import PageReader
from mmserve.documents.render import report
from mmserve.documents.render.markdown import MarkdownWriter
from mmserve.documents.source.document import FileDocument, Resolution
from mmserve.documents.structure.headings import HeadingLevels
from mmserve.documents.structure.joins import BlockJoiner
from mmserve.errors import LoadError
from tests.support.samples import SAMPLE_PDF
from tests.support.scripted import save_pages

TOO_DEEP = RecursionError("too deep")


def fail_when(monkeypatch, owner, name, is_bad, error=TOO_DEEP):
    original = getattr(owner, name)

    def call(*args, **keywords):
        if is_bad(*args):
            raise error
        return original(*args, **keywords)

    monkeypatch.setattr(owner, name, call)


@pytest.mark.parametrize(
    ("owner", "name", "is_bad", "keeps_its_text"),
    [
        (PageReader, "read", lambda _, prepared, *rest: prepared.page.number == 2, False),
        (HeadingLevels, "assign", lambda _, number, blocks: number == 2, True),
        (report, "page_html", lambda number, image, reading: number == 2 and reading.blocks, True),
        (MarkdownWriter, "page", lambda _, number, reading, image: number == 2 and reading.blocks, False),
    ],
)
def test_an_error_on_one_page_costs_that_page(
    parse, tmp_path, out, monkeypatch, caplog, owner, name, is_bad, keeps_its_text
):
    fax = save_pages(tmp_path / "fax.tif", 1, 2, 3)
    with monkeypatch.context() as patch:
        fail_when(patch, owner, name, is_bad)
        assert parse(fax, "--json", "--html") == 3
    flag = "<!-- mmserve: page 2 failed: RecursionError in mmserve (too deep) -->"
    expected = ["shade 1", *["shade 2"] * keeps_its_text, flag, "shade 3"]
    assert (out / "fax.md").read_text().strip().split("\n\n") == expected
    assert len(json.loads((out / "fax.json").read_text())["pages"]) == 3 and "Traceback" in caplog.text
    assert parse(fax) == 0 and (out / "fax.md").read_text() == "shade 1\n\nshade 2\n\nshade 3\n"


def test_an_error_between_pages_costs_that_document(parse, tmp_path, out, monkeypatch, capsys):
    fail_when(monkeypatch, BlockJoiner, "add_page", lambda _, number, reading: number == 2)
    assert parse(save_pages(tmp_path / "a.tif", 1, 2), save_pages(tmp_path / "b.png", 3)) == 3
    assert "a.tif: not parsed: RecursionError" in capsys.readouterr().err
    assert [path.name for path in out.glob("*.md")] == ["b.md"]


def test_a_model_that_does_not_load_ends_the_run(parse, tmp_path, out, monkeypatch, capsys):
    fail_when(monkeypatch, PageReader, "read", lambda *args: True, LoadError("no layout model"))
    assert parse(save_pages(tmp_path / "a.tif", 1, 2)) == 1
    assert "mmserve: no layout model" in capsys.readouterr().err and not (out / "a.md").exists()


def test_a_page_that_the_planner_fails_on_goes_to_the_model(monkeypatch, caplog):
    fail_when(monkeypatch, prepare, "plan_page", lambda page: True)
    with closing(FileDocument(SAMPLE_PDF, Resolution())) as file:
        prepared = prepare.prepare_page(
            file, number=1, turns=True, plans=True, finds_scans=True, keeps_image=False
        )
    assert prepared.regions is None and prepared.page.words and "Traceback" in caplog.text
