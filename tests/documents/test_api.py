"""`parse` and `iter_pages` in Python."""

import asyncio
import gc
import io
import json
import os
import weakref

import pypdf
import pytest

import mmserve
from mmserve.documents.pipeline import PAGES_IN_FLIGHT
from mmserve.documents.read.transcript import ChatReply
from mmserve.engine import LocalModel
from tests.documents.pdfs import CASES
from tests.support.scripted import element, save_pages
from tests.support.servers import wait_until


@pytest.fixture(scope="module")
def blocking(tiny_vlm):
    with mmserve.BlockingEngine(tiny_vlm, device="cpu") as engine:
        yield engine


class Script:
    """Stands in for the tiny model, whose replies are noise."""

    def __init__(self):
        self.asked = []
        self.num_open = 0

    async def reply(self, shade):
        return element("text", f"shade {shade}")

    async def complete(self, messages, options, should_stop):
        self.asked.append(shade := messages[-1]["content"][0]["image"].getpixel((0, 0))[0])
        self.num_open += 1
        try:
            text = await self.reply(shade)
            return ChatReply(text=text, finish_reason="stop", confidences=bytes([100]) * len(text))
        finally:
            self.num_open -= 1


@pytest.fixture
def script(monkeypatch):
    script = Script()
    monkeypatch.setattr(LocalModel, "complete", script.complete)
    return script


def test_every_form_of_a_file_gives_the_same_pages(blocking, script, tmp_path):
    path = save_pages(tmp_path / "fax.tif", 1, 2, 3)
    data = path.read_bytes()
    (just_written := io.BytesIO()).write(data)
    with path.open("rb") as file:
        for source in (path, str(path), data, bytearray(data), memoryview(data), just_written, file):
            assert blocking.parse(source, pages="2-").markdown == "shade 2\n\nshade 3\n"
        assert not file.closed and blocking.parse(file, pages=1).name == "fax.tif"
    assert [page.number for page in blocking.parse(data, pages=[3, 1])] == [1, 3]
    links = (f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd"))
    assert not [link for link in links if "memfd:document" in os.path.realpath(link)]


def test_what_is_no_document_is_named(blocking):
    (closed := io.BytesIO()).close()
    wrong = [(io.StringIO(), '"rb"'), (closed, "closed"), (["a.pdf"], "a list"), (b"x" * 9999, "not a PDF")]
    for source, cause in wrong:
        with pytest.raises(mmserve.DocumentError, match=cause) as caught:
            blocking.parse(source)
        assert len(str(caught.value)) < 300
    with pytest.raises(mmserve.DocumentError) as caught:
        blocking.parse(b"%PDF-1.4 and no more")
    assert caught.value.fault == "damaged"
    with pytest.raises(mmserve.DocumentError, match=r"absent\.pdf: it cannot be read"):
        next(blocking.iter_pages("absent.pdf"))


def test_the_whole_document_is_what_the_command_writes(blocking, script, replay, out):
    replies = (CASES / "split-table.txt").read_text().removesuffix("\n").split("\n====\n")
    path = CASES / "split-table.pdf"
    written = replay(path, *replies, flags=["--no-checks", "--chunks", "--chunk-size", 300, "--docling"])
    pages = []
    for number, reply in enumerate(replies, 1):
        script.reply = lambda shade, reply=reply: asyncio.sleep(0, reply)
        pages += blocking.iter_pages(path, pages=number, read="model", checks=False)
    document = mmserve.ParsedDocument(pages, name=path.name)
    single = [page.markdown for page in document]
    assert document.markdown == written.markdown != "\n\n".join(single) + "\n"
    lines = (out / "split-table.chunks.jsonl").read_text().splitlines()
    assert document.chunks(300) == [json.loads(line) for line in lines]
    docling = document.docling()
    assert docling == docling.load_from_json(out / "split-table.docling.json")
    assert [page.markdown for page in document] == single


def test_a_slow_caller_holds_few_pages(blocking, script, tmp_path):
    seen = []
    for page in blocking.iter_pages(save_pages(tmp_path / "fax.tif", *range(50)), checks=False):
        if page.number == 1:
            wait_until(lambda: len(script.asked) >= PAGES_IN_FLIGHT)
            blocking.chat([{"role": "user", "content": "the"}], max_tokens=20)  # time for more to start
            assert len(script.asked) <= 2 * PAGES_IN_FLIGHT
        seen.append((page.markdown, weakref.ref(page.image)))
        if page.number == 45:
            gc.collect()
            assert sum(image() is not None for _, image in seen) <= 2
    assert [markdown for markdown, _ in seen] == [f"shade {shade}" for shade in range(50)]


def test_pages_come_before_the_rest_and_leaving_aborts_those(blocking, script, tmp_path):
    script.reply = lambda shade: asyncio.sleep(600 * shade, "first")
    for page in blocking.iter_pages(save_pages(tmp_path / "fax.tif", 0, 1, 2)):
        assert page.markdown == "first"
        wait_until(lambda: script.num_open == 2)
        break
    wait_until(lambda: script.num_open == 0)


def test_an_engine_closes_under_an_open_iterator(tiny_vlm, tmp_path):
    with mmserve.BlockingEngine(tiny_vlm, device="cpu") as engine:
        pages = engine.iter_pages(save_pages(tmp_path / "fax.tif", *range(40)), max_tokens=2, checks=False)
        assert next(pages).number == 1
    with pytest.raises(mmserve.EngineError, match="not running"):
        next(pages)


def test_a_searchable_pdf_is_made_on_request_and_never_costs_the_pages(blocking, script, tmp_path):
    data = save_pages(tmp_path / "fax.tif", 1, 2).read_bytes()
    made = pypdf.PdfReader(io.BytesIO(blocking.parse(data, pdf=True).pdf()))
    assert [page.extract_text().split() for page in made.pages] == [["shade", "1"], ["shade", "2"]]
    with pytest.raises(mmserve.DocumentError, match="pdf=True"):
        blocking.parse(data).pdf()
    cut = blocking.parse(data[:-2000], pdf=True)
    assert cut[0].markdown.strip() == "shade 1"
    with pytest.raises(mmserve.DocumentError, match=r"page 2: .* truncated"):
        cut.pdf()
