"""What a notebook does: parse through a server, load saved results, and take tables as data."""

import asyncio
import csv
import json
import shutil
import threading

import pytest

import mmserve
from mmserve.documents.model import Block
from mmserve.documents.read.otsl import read_table
from tests.documents.pdfs import CASES
from tests.documents.test_migrations import RELEASED
from tests.documents.test_outputs import with_figure
from tests.documents.test_rag import BOTTOM, TOP, pages, table
from tests.support.samples import SAMPLE_PDF
from tests.support.scripted import name_the_shade, save_pages
from tests.support.servers import free_port, wait_until


def test_python_parses_through_a_url(model, tmp_path):
    fax = save_pages(tmp_path / "fax.tif", 1, 2)
    with mmserve.BlockingEngine(url=model.url) as engine:
        assert engine.parse(fax).markdown == "shade 1\n\nshade 2\n"
        with pytest.raises(mmserve.EngineError, match="only parses"):
            engine.chat([{"role": "user", "content": "hello"}])
    with pytest.raises(mmserve.LoadError, match="cannot be reached"):
        mmserve.BlockingEngine(url=f"127.0.0.1:{free_port()}", retries=0).start()
    with pytest.raises(mmserve.LoadError, match="device does not reach"):
        mmserve.Engine(url=model.url, device="cpu")


async def test_closing_fails_a_request_to_the_server(model, tmp_path):
    closed = threading.Event()
    model.script = lambda asked: closed.wait(60) and name_the_shade(asked)
    async with mmserve.Engine(url=model.url) as engine:
        parsing = asyncio.create_task(engine.parse(save_pages(tmp_path / "a.png", 1)))
        await asyncio.to_thread(wait_until, lambda: model.asked)
    with pytest.raises(mmserve.EngineError, match="closed"):
        await parsing
    closed.set()


def test_a_loaded_folder_says_what_its_files_do(parse, model, tmp_path, out):
    model.script = lambda asked: ("half a sent", "length") if asked.shade == 2 else with_figure(asked)
    save_pages(tmp_path / "in/deep/fax.tif", 1, 2)
    save_pages(tmp_path / "in/gone.png", 3)
    for path in (SAMPLE_PDF, CASES / "split-table.pdf", CASES / "link.pdf"):
        shutil.copy(path, tmp_path / "in")
    assert parse("in", "--read", "auto", "--chunks") == 3
    with pytest.raises(mmserve.DocumentError, match="--json"):
        mmserve.load_folder(out)
    (tmp_path / "in/gone.png").unlink()
    assert parse("in", "--read", "auto", "--json") == 3
    shutil.rmtree("in")
    documents = mmserve.load_folder(out)
    assert list(documents) == ["deep/fax.tif", "link.pdf", "sample.pdf", "split-table.pdf"]
    for source, document in documents.items():
        assert document.markdown == (out / source).with_suffix(".md").read_text()
        lines = (out / source).with_suffix(".chunks.jsonl").read_text().splitlines()
        assert document.chunks() == list(map(json.loads, lines))
    assert [each.pages for each in documents["split-table.pdf"].tables] == [[1, 2]]
    assert "cut off" in mmserve.load(out / "deep/fax.md")[1]._repr_html_()


def test_each_releases_results_load(tmp_path):
    for commit in ("99f312a", "78008c6"):
        assert mmserve.load_folder(RELEASED / commit)["split-table.pdf"].tables[0].pages == [1, 2]
    assert [page.status for page in mmserve.load(RELEASED / "78008c6/torn.json")] == ["unverified", "failed"]
    path = RELEASED / "1acbd48/whited-out.json"
    [page], [saved] = mmserve.load(path), json.loads(path.read_text())["pages"]
    assert (page.problems, ", ".join(page.repairs)) == (saved["problems"], ", ".join(saved["repairs"]))
    (tmp_path / "other.json").write_text('{"pages": 3}')
    with pytest.raises(mmserve.DocumentError, match="not a saved result"):
        mmserve.load(tmp_path / "other.json")


def test_a_table_is_a_data_frame():
    merged = "<ched>Kind<ched>Price<lcel><nl><ucel><ched>net<ched>net<nl>"
    merged += "<fcel>nut<fcel>007<fcel>2<nl><ucel><fcel>3<lcel>"
    blocks = [Block("caption", TOP, "Table 1"), read_table(merged, TOP), table([1], BOTTOM)]
    first, joined = mmserve.ParsedDocument(pages(blocks, [table([2], TOP)])).tables
    assert first.caption == "Table 1" and "<th" in first._repr_html_()
    assert first.to_pandas().to_dict("list") == {
        "Kind": ["nut", "nut"],
        "Price / net": ["007", "3"],
        "Price / net (2)": ["2", "3"],
    }
    assert (joined.pages, joined.rows) == ([1, 2], [["item 1", "1.50"], ["item 2", "2.50"]])


def test_a_formula_stays_text_in_a_csv(tmp_path):
    risky = ["=1+1", "+A1", "-2+3", "@SUM(A1)", '=HYPERLINK("a","b")']
    plain = ["-1,234.5", "+3%", "-", "费用", "a=b"]
    block = read_table("<ched>=h<nl>" + "".join(f"<fcel>{text}<nl>" for text in risky + plain), TOP)
    [found] = mmserve.ParsedDocument(pages([block])).tables
    found.to_csv(tmp_path / "a.csv")
    with (tmp_path / "a.csv").open(encoding="utf-8-sig", newline="") as file:
        assert [text for [text] in csv.reader(file)] == ["'=h", *(f"'{text}" for text in risky), *plain]
    assert found.rows[0] == ["=1+1"]
