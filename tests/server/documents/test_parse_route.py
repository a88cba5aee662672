"""What `/v1/parse` answers. `mmserve parse`, given the same replies, is the reference."""

import base64
import io
import json
import os
import shutil
import subprocess
import tempfile
import threading

import pypdf
import pytest
from docling_core.types.doc import DoclingDocument
from PIL import Image

from mmserve.cli.main import main
from mmserve.documents.searchable.writer import SearchablePdf
from mmserve.errors import DocumentError
from mmserve.server.documents import events
from tests.documents.pdfs import PROSE, doctag, prose, write_pdf
from tests.documents.test_fields import INVOICE, SCHEMA
from tests.server.documents.conftest import KEY, read_report
from tests.server.documents.test_ocr_route import ocr
from tests.support.scripted import name_the_shade, save_pages, scripted_server
from tests.support.uploads import scripted_replies, until_set


def test_the_reply_holds_what_the_command_writes(site, report, tmp_path):
    out = tmp_path / "out"
    with scripted_server() as model:
        model.script = read_report
        assert (
            main(
                [
                    "parse",
                    str(report),
                    "-o",
                    str(out),
                    "--url",
                    model.url,
                    "--read",
                    "model",
                    "--json",
                    "--page-markers",
                ]
            )
            == 0
        )
    reply = site.parse(report, json=True, page_markers=True).json()
    assert reply["markdown"] == (out / "report.md").read_text()
    assert "found that the <!-- page 2 -->balance" in reply["markdown"].replace("--> ", "-->")
    assert reply["json"] == json.loads((out / "report.json").read_text())
    assert list(reply["figures"]) == ["report_figures/page-1-1.png"]
    for name, png in reply["figures"].items():
        assert base64.b64decode(png) == (out / name).read_bytes()
    assert reply["pages"] == [
        {"page": number, "status": status, "findings": [], "problems": [], "repairs": []}
        for number, status in [(1, "unverified"), (2, "verified")]  # no words vouch for a formula
    ]


def test_the_other_formats(site, report):
    reply = site.parse(report, chunks=True, chunk_size=200, docling=True, html=True, raw=True).json()
    assert reply["chunks"][-1]["pages"] == [1, 2] and "4,817.25" in reply["chunks"][-1]["text"]
    document = DoclingDocument.model_validate(reply["docling"])
    assert document.pictures[0].get_image(document).size == (416, 208)
    assert reply["html"].count("<!doctype") == 1 and reply["html"].count('<div class="sheet"><img') == 2
    assert "<picture>" in reply["pages"][0]["raw"][0]
    plain = site.parse(report, figures=False).json()
    assert plain.keys() == {"source", "pages", "markdown", "figures"}
    assert not plain["figures"] and "<!-- figure -->" in plain["markdown"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_curl_with_a_chinese_name(site, report):
    path = report.rename(report.with_name("年度 报告.pdf"))
    command = ["curl", "-sS", "--noproxy", "*", "-H", f"Authorization: Bearer {KEY}", "-F", f"file=@{path}"]
    reply = json.loads(subprocess.check_output([*command, f"{site.url}/v1/parse?pages=1"]))
    assert (reply["source"], list(reply["figures"])) == (path.name, ["年度 报告_figures/page-1-1.png"])
    assert [page["page"] for page in reply["pages"]] == [1]


@pytest.mark.parametrize(
    ("sent", "stem"),
    [("../../a.pdf", "a"), ("C:\\Users\\b.pdf", "b"), ("<img src=x>.pdf", "<img src=x>"), ("/", "document")],
)
def test_a_name_is_text_and_has_no_folder(site, report, sent, stem):
    reply = site.parse(report, sent, pages="1", html=True).json()
    assert list(reply["figures"]) == [f"{stem}_figures/page-1-1.png"]
    assert "<img src=x>" not in reply["html"] + reply["markdown"]


def test_options_reach_the_model(site, shades, tmp_path):
    file = save_pages(tmp_path / "a.tif", 1, 2, 3)
    fields = {"prompt": "读", "max-tokens": 9, "extra_body": '{"top_k": 1}', "password": ""}
    reply = site.parse(file, pages="2-", checks="False", **fields).json()
    assert reply["markdown"].split() == ["shade", "2", "shade", "3"]
    assert {(each.prompt, each.body["max_tokens"], each.body["top_k"]) for each in shades} == {("读", 9, 1)}


def test_a_password_opens_an_encrypted_file(site, report):
    writer = pypdf.PdfWriter(report)
    writer.encrypt("芝麻")
    writer.write(locked := io.BytesIO())
    for password, cause in [("", "give its password"), ("guess", "the password is wrong")]:
        error = site.parse(locked.getvalue(), password=password, stream=True).json()["error"]
        assert (error["code"], error["fault"]) == (400, "encrypted") and cause in error["message"]
    assert "Harbour" in site.parse(locked.getvalue(), password="芝麻").json()["markdown"]


def test_a_page_is_checked_against_its_text_layer(site, tmp_path):
    lines = prose()
    with scripted_replies(
        lambda asked: doctag(*lines[:3]) if asked.image.height > 1000 else doctag()
    ) as asked:
        reply = site.parse(write_pdf(tmp_path / "a.pdf", lines)).json()
    assert lines[0].text in asked[0].body["prediction"]["content"]
    assert all(line.text in reply["markdown"] for line in lines)
    assert reply["pages"][0]["repairs"]


def test_the_file_is_read_without_the_model_on_both_routes(site, shades, tmp_path):
    path = write_pdf(tmp_path / "a.pdf", prose())
    reply = site.parse(path, read="auto", json=True).json()
    assert reply["markdown"].split("\n\n") == [*PROSE[:-1], PROSE[-1] + "\n"]
    assert {block["reader"] for block in reply["json"]["pages"][0]["blocks"]} == {"file"}
    assert ocr(site, path, read="auto")["pages"][0]["markdown"] == reply["markdown"].strip() and not shades


def test_a_schema_is_filled_on_every_route(site, tmp_path):
    path = write_pdf(tmp_path / "a.pdf", INVOICE)
    found = site.parse(path, read="auto", schema=json.dumps(SCHEMA)).json()["fields"]
    assert found["values"] == {"invoice_number": "H-2291", "total": 1204.5, "tip": None}
    files = {"file": ("a.pdf", path.read_bytes()), "schema": json.dumps(SCHEMA).encode("utf-16")}
    assert site.client.post("/v1/parse?read=auto", files=files).json()["fields"] == found
    assert site.submit(path, read="auto", schema=json.dumps(SCHEMA)).result()["fields"] == found
    reply = ocr(site, path, read="auto", document_annotation_format={"json_schema": {"schema": SCHEMA}})
    assert (json.loads(reply["document_annotation"]), reply["fields"]) == (found["values"], found["fields"])


def test_a_searchable_pdf_is_made_off_the_disk_and_its_failure_costs_nothing_else(
    site, shades, tmp_path, monkeypatch
):
    monkeypatch.setattr(events, "PDF_PIECE_BYTES", 300)
    if hasattr(os, "memfd_create"):
        monkeypatch.setattr(tempfile, "TemporaryFile", None)
    file = save_pages(tmp_path / "a.tif", 1, 2)
    for reply in site.parse(file, pdf=True).json(), site.submit(file, pdf=True).result():
        pages = pypdf.PdfReader(io.BytesIO(base64.b64decode(reply["pdf"], validate=True))).pages
        assert [page.extract_text().split() for page in pages] == [["shade", "1"], ["shade", "2"]]
    assert "only a PDF or an image" in site.submit(b"Paid", "a.txt", pdf=True).first["error"]["message"]

    async def fail(pdf):
        raise DocumentError("it took too long")

    monkeypatch.setattr(SearchablePdf, "as_bytes", fail)
    reply = site.parse(file, pdf=True).json()
    assert (reply["pdf"], reply["pdf_error"]) == (None, "it took too long") and "shade 2" in reply["markdown"]


def test_a_stream_sends_pages_as_they_finish_and_outputs_in_order(site, tmp_path, monkeypatch):
    monkeypatch.setattr(events, "PROGRESS_SECONDS", 0.02)
    released = threading.Event()

    async def hold_the_first(asked):
        if asked.shade == 1:
            await until_set(released)
        return name_the_shade(asked)

    file = save_pages(tmp_path / "a.tif", 1, 2)
    seen = []
    with scripted_replies(hold_the_first):
        with site.stream(file, json=True, checks=False, preview=True) as stream:
            for event in stream:
                seen.append(event)
                has_page = any(each["event"] == "page" for each in seen)
                if (
                    has_page
                    and event["event"] == "progress"
                    and [page["page"] for page in event["pages"]] == [1]
                ):
                    released.set()
        whole = site.parse(file, json=True, checks=False).json()
    assert seen[0] == {"event": "start", "source": "a.tif", "stem": "a", "num_pages": 2, "pages": [1, 2]}
    assert seen[-1] == {"event": "done"}
    pages = [event for event in seen if event["event"] == "page"]
    assert [(page["page"], page["markdown"]) for page in pages] == [(2, "shade 2"), (1, "shade 1")]
    assert pages[0]["preview"]["html"] == ["<p>shade 2</p>"]
    assert Image.open(io.BytesIO(base64.b64decode(pages[0]["preview"]["jpeg"]))).size == (50, 100)

    def output(kind):
        return "".join(event["text"] for event in seen if event.get("kind") == kind)

    assert (output("markdown"), json.loads(output("json"))) == (whole["markdown"], whole["json"])


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"pages": "0"}, "pages"),
        ({"page": "1"}, "page"),
        ({"json": "perhaps"}, "json"),
        ({"markup": "latex"}, "markup"),
        ({"max_tokens": "0"}, "max_tokens"),
        ({"extra_body": "[" * 5000}, "extra_body"),
        ({"extra_body": '{"temperature": -1}'}, "temperature"),
        ({"chunks": True, "chunk_size": 1}, "chunk_size"),
        ({"schema": "schema.json"}, "schema"),
        ({"read": "file"}, "read"),
        ({"preview": True}, "preview"),
    ],
)
def test_a_bad_option_is_named(site, report, fields, param):
    error = site.parse(report, **fields).json()["error"]
    assert (error["code"], error["param"]) == (400, param)


@pytest.mark.parametrize(
    "request_fields",
    [
        {"content": b"%PDF-1.4"},
        {"files": {"file": (None, "report.pdf")}},  # curl -F without its @
        {"files": {"document": ("a.pdf", b"%PDF-1.4")}},
        {"files": [("file", ("a.pdf", b"a")), ("file", ("b.pdf", b"b"))]},
        {"content": b"junk", "headers": {"Content-Type": "multipart/form-data"}},
        {"content": b"junk", "headers": {"Content-Type": "multipart/form-data; boundary=x"}},
        {
            "content": b'--x\r\nContent-Disposition: form-data; name="file"; filename="a"\r\n\r\ncut sh',
            "headers": {"Content-Type": "multipart/form-data; boundary=x"},
        },
    ],
)
def test_a_bad_form_is_told_how_to_send_a_file(site, request_fields):
    error = site.client.post("/v1/parse", **request_fields).json()["error"]
    assert error["code"] == 400 and "curl -F file=@" in error["message"]
