"""Each format through the pool, the model and the writers."""

import io
import json
import os
import subprocess
import sys
import tempfile
import threading
import zipfile
from contextlib import closing
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import docx
import psutil
import pytest
from PIL import Image

from mmserve.documents.batch.job import Job
from mmserve.documents.formats import identify
from mmserve.documents.formats.read import read_content
from mmserve.documents.plan.pictures import shows_print
from mmserve.documents.source.document import FileDocument, Resolution
from mmserve.documents.source.pool import PagePool
from mmserve.documents.source.pooled import open_document, render_page
from mmserve.errors import BadDocument, Fault
from tests.documents.flow.files import edited, mail, photo, printed, run, saved, word, workbook
from tests.documents.pdfs import doctag, prose, write_pdf
from tests.support.samples import image_bytes
from tests.support.scripted import element
from tests.support.servers import wait_until

HEIC = Path(__file__).with_name("turned.heic")  # 96 by 64 pixels, to be shown a quarter turn round


@pytest.fixture
def scratch(tmp_path, monkeypatch):
    (folder := tmp_path / "scratch").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def test_text_needs_no_model_and_reaches_every_output(parse, model, out, scratch, monkeypatch):
    monkeypatch.delattr(Job, "find_key")  # which would fetch the model
    document = docx.Document()
    document.add_heading("1.2.3 Fees", 1)
    document.add_paragraph("The board met on Tuesday to settle the accounts, and found that the")
    document.add_picture(io.BytesIO(photo()))
    document.add_paragraph("balance was right.")
    document.save("a.docx")
    Path("b.xlsx").write_bytes(saved(workbook(["Pier", "Fee"], ["North", 12])))
    assert parse("a.docx", "b.xlsx", "--json", "--html", "--chunks", "--docling") == 0
    assert not model.asked
    heading, _, figure, last = (out / "a.md").read_text().split("\n\n")
    assert (heading, figure, last) == ("# 1.2.3 Fees", "![](a_figures/page-1-1.jpg)", "balance was right.\n")
    assert (out / "a_figures/page-1-1.jpg").read_bytes() == photo()
    [page] = json.loads((out / "a.json").read_text())["pages"]
    assert page["status"] == "verified"
    assert {(each["box"], each["reader"], each.get("picture")) for each in page["blocks"]} == {
        (None, "file", None)
    }
    for ending in ".html", ".docling.json":
        assert "data:image/" in (out / f"a{ending}").read_text()
    assert "North" in (out / "b.chunks.jsonl").read_text()
    assert not list(scratch.iterdir())


def test_each_picture_of_print_is_read_once(parse, model, out):
    document = docx.Document()
    document.add_heading("Receipts", 1)
    for picture in printed("North"), photo(), printed("South"), printed("North"):
        document.add_picture(io.BytesIO(picture))
    document.save("a.docx")
    names = {Image.open(io.BytesIO(printed(name))).tobytes(): name for name in ("North", "South")}
    model.script = lambda asked: doctag(element("text", names[asked.image.tobytes()]))
    for flags in (), ("--json",):  # the second run takes the replies from the store
        assert parse("a.docx", "--no-checks", *flags) == 0
        lines = (out / "a.md").read_text().split()
        assert [line for line in lines if not line.startswith("![")] == [
            "#",
            "Receipts",
            "North",
            "South",
            "North",
        ]
        assert len(model.asked) == 2


def test_print_is_found_at_any_size_and_on_its_side():
    image = Image.open(io.BytesIO(printed("North")))
    faint = image.point(lambda value: 220 + value // 8)
    assert all(map(shows_print, (faint, image.resize((2170, 700)), image.rotate(90, expand=True))))


def test_a_mail_is_followed_by_its_attachments(parse, model, out, tmp_path):
    message = mail(
        report_pdf=write_pdf(tmp_path / "report.pdf", prose()).read_bytes(),
        scan_png=image_bytes(Image.new("L", (50, 100), 7)),
        broken_docx=word(run("lost"))[:500],
        tool_exe=b"MZ",
    )
    message.add_attachment(mail("Earlier", "Old news.", fees_csv=b"Pier,Fee\nNorth,12"))
    Path("a.eml").write_bytes(message.as_bytes())
    assert parse("a.eml", "--read", "auto", "--no-checks", "--json", "--html") != 0
    pages = json.loads((out / "a.json").read_text())["pages"]
    assert [page["blocks"][0]["text"] for page in pages] == [
        "Fees",
        "report.pdf",
        "scan.png",
        "attachment.eml",
        "fees.csv",
    ]
    assert [page["blocks"][-1]["text"] for page in pages[2:]] == [
        "shade 7",
        "Old news.",
        "Pier\tFee\nNorth\t12",
    ]
    assert pages[1]["blocks"][1]["source"] == "text_layer"
    assert "tool.exe" in pages[0]["blocks"][2]["text"]
    [problem] = [problem for page in pages for problem in page["problems"]]
    assert "broken.docx (it is a damaged Word file" in problem


async def test_a_mail_that_came_as_bytes_needs_no_folder(pool, monkeypatch):
    monkeypatch.setattr(pool, "scratch", None)
    scans = {f"scan{shade}_png": image_bytes(Image.new("L", (50, 100), shade)) for shade in (7, 9)}
    data = mail("Fees", "Paid.", **scans).as_bytes()
    with closing(await open_document(pool, data, Resolution(), name="a.eml")) as document:
        assert (await document.reading(1)).blocks[-1].text == "Paid."
        assert [(await render_page(document, n)).image.getpixel((0, 0))[0] for n in (2, 3, 2)] == [7, 9, 7]


def archive(**members):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as made:
        for name, member in members.items():
            made.writestr(name, member)
    return file.getvalue()


def encrypted_office():
    """A compound file with one empty stream, named as Office names an encrypted document's."""

    def entry(name, kind, child):
        text = (name + "\0").encode("utf-16-le")
        links = b"\xff" * 8 + child.to_bytes(4, "little", signed=True)
        return (
            (text.ljust(64, b"\0") + bytes([len(text), 0, kind, 1]) + links).ljust(116, b"\0")
            + END
            + bytes(8)
        )

    END = b"\xfe\xff\xff\xff"
    head = identify.OLE + bytes(16) + bytes.fromhex("3e000300feff09000600") + bytes(10)
    head += bytes.fromhex("01000000 01000000 00000000 00100000") + END + bytes(4) + END + bytes(8)
    table = b"\xfd\xff\xff\xff" + END
    entries = entry("Root Entry", 5, 1) + entry("EncryptedPackage", 2, -1)
    return head.ljust(512, b"\xff") + table.ljust(512, b"\xff") + entries.ljust(512, b"\0")


@pytest.mark.parametrize(
    ("name", "make", "cause"),
    [
        ("a.docx", lambda: word(run("a"))[:-99], "damaged Word file"),
        (
            "a.docx",
            lambda: edited(word(), lambda members: members.update({"word/document.xml": "<a"})),
            "damaged Word",
        ),
        ("a.docx", lambda: b"some words", "no Word file, despite its name"),
        ("a.docx", lambda: b"", "it is empty"),
        ("a.xlsx", encrypted_office, "encrypted Office file"),
        ("a.docx", lambda: archive(other="x"), "ZIP archive"),
        ("a.pdf", lambda: b"<html>Not found</html>", "not a PDF"),
        ("a.txt", lambda: bytes(range(256)) * 9, "not text"),
        ("a.eml", lambda: b"some words", "none of an e-mail's headers"),
    ],
)
async def test_a_refusal_names_its_cause(pool, scratch, name, make, cause):
    with pytest.raises(BadDocument, match=cause):
        await open_document(pool, make(), Resolution(), name=name)
    assert not list(scratch.iterdir())


def test_an_archive_that_unpacks_past_the_limit_is_refused_unread():
    data = bytearray(word())
    size = data.rindex(b"PK\1\2") + 24  # in the directory, of the last member
    data[size : size + 4] = (identify.MAX_UNPACKED_BYTES + 1).to_bytes(4, "little")
    with pytest.raises(BadDocument, match="unpacks to more than 512 MiB") as caught:
        read_content(bytes(data), "a.docx")
    assert caught.value.fault is Fault.TOO_LARGE


def test_what_is_not_installed_is_named(monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(BadDocument, match=r"needs LibreOffice.*libreoffice-writer"):
        read_content(b"{\\rtf1 a}", "a.doc")
    monkeypatch.setitem(sys.modules, "pi_heif", None)
    with pytest.raises(BadDocument, match=r"HEIC.*\[heic\]"):
        FileDocument(HEIC, Resolution())


def test_a_heic_photo_is_upright():
    assert FileDocument(HEIC, Resolution()).render(1).image.size == (64, 96)


async def test_a_converter_is_held_to_the_limits_and_ended(tmp_path, scratch, monkeypatch):
    (program := tmp_path / "soffice").write_text(f"#!/bin/sh\necho $$ > {tmp_path}/id\nwhile :; do :; done")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    with PagePool(max_seconds=1) as pool, pytest.raises(BadDocument, match="limit of 1 s"):
        await open_document(pool, b"{\\rtf1 a}", Resolution())
    number = int((tmp_path / "id").read_text())
    wait_until(
        lambda: not psutil.pid_exists(number) or psutil.Process(number).status() == psutil.STATUS_ZOMBIE
    )
    assert not list(scratch.glob("*/*"))


def test_a_killed_process_leaves_no_pages_behind(scratch):
    code = (
        "import os, sys; from mmserve.documents.source.scratch import ScratchSpace; space = ScratchSpace();"
        "(space.new_folder(sys.argv[1]) / '1').write_text('private'); os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", code, scratch]).returncode == -9
    wait_until(lambda: not list(scratch.iterdir()))


def open_document_text(body):
    names = {
        name: f"urn:oasis:names:tc:opendocument:xmlns:{name}:1.0" for name in ("office", "text", "manifest")
    }
    names |= {
        "draw": "urn:oasis:names:tc:opendocument:xmlns:drawing:1.0",
        "svg": "urn:oasis:names:tc:opendocument:xmlns:svg-compatible:1.0",
        "xlink": "http://www.w3.org/1999/xlink",
    }
    declared = " ".join(f'xmlns:{name}="{url}"' for name, url in names.items())
    kind = "application/vnd.oasis.opendocument.text"
    entries = "".join(
        f'<manifest:file-entry manifest:full-path="{path}" manifest:media-type="{media}"/>'
        for path, media in (("/", kind), ("content.xml", "text/xml"))
    )
    content = f"<office:body><office:text>{body}</office:text></office:body>"
    members = {
        "content.xml": f"<office:document-content {declared}>{content}</office:document-content>",
        "META-INF/manifest.xml": f"<manifest:manifest {declared}>{entries}</manifest:manifest>",
    }
    return archive(mimetype=kind, **members)


@pytest.mark.libreoffice
async def test_libreoffice_converts_and_follows_no_link(pool, tmp_path):
    class Handler(BaseHTTPRequestHandler):
        def parse_request(self):
            asked.append(self.raw_requestline)

    asked = []
    (tmp_path / "private.txt").write_text("SECRET")
    (tmp_path / "private.png").write_bytes(printed("SECRET"))
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        site = f"http://127.0.0.1:{server.server_port}"
        body = '<text:h text:outline-level="2">Fees</text:h>'
        frame = '<draw:frame text:anchor-type="as-char" svg:width="5cm" svg:height="2cm">'
        for index, base in enumerate((site, tmp_path.as_uri())):
            body += (
                f'<text:section text:name="s{index}"><text:section-source xlink:href="{base}/private.txt" '
                'text:filter-name="Text"/><text:p>kept</text:p></text:section>'
                f'<text:p>{frame}<draw:image xlink:href="{base}/private.png" xlink:type="simple"/>'
                "</draw:frame></text:p>"
            )
        with closing(await open_document(pool, open_document_text(body), Resolution())) as document:
            blocks = document.file.reading(1).blocks
        server.shutdown()
    assert [(block.text, block.level) for block in blocks if block.text] == [
        ("Fees", 2),
        ("kept", 0),
        ("kept", 0),
    ]
    assert not asked
    assert all(Image.open(io.BytesIO(each.picture)).width < 100 for each in blocks if each.picture)
