"""Mistral's OCR API: as Open WebUI sends it, and through Mistral's own client."""

import base64
import io
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from PIL import Image

from mmserve.documents.model import Block
from mmserve.documents.read.transcript import ChatReply
from mmserve.engine import LocalModel
from mmserve.server.documents.ocr.pages import linked
from tests.documents.pdfs import prose, write_pdf
from tests.documents.test_fields import INVOICE
from tests.server.documents.conftest import CLOSING, KEY, MARGIN, OPENING
from tests.support.scripted import element, name_the_shade, save_blank_pdf, save_pages
from tests.support.uploads import scripted_replies, site_in_thread


def as_document(data):
    url = f"data:application/pdf;base64,{base64.b64encode(data).decode()}"
    return {"type": "document_url", "document_url": url}


def ocr(site, path, **fields):
    body = {"model": "mistral-ocr-latest", "document": as_document(path.read_bytes()), **fields}
    return site.client.post("/v1/ocr", json=body).json()


def test_an_image_labelled_as_a_pdf_is_read(site, shades, tmp_path):
    file = save_pages(tmp_path / "a.tif", 1, 2)
    reply = ocr(site, file, include_image_base64=False)
    assert [(page["index"], page["markdown"]) for page in reply["pages"]] == [(0, "shade 1"), (1, "shade 2")]
    assert reply["usage_info"] == {"pages_processed": 2, "doc_size_bytes": file.stat().st_size}


@pytest.mark.parametrize(("pages", "indices"), [([2, 0], [0, 2]), ("0,2-3", [0, 2, 3]), ([], [0, 1, 2, 3])])
def test_pages_count_from_zero(site, shades, tmp_path, pages, indices):
    reply = ocr(site, save_pages(tmp_path / "a.tif", 10, 11, 12, 13), pages=pages)
    assert [(page["index"], page["markdown"]) for page in reply["pages"]] == [
        (i, f"shade 1{i}") for i in indices
    ]


def test_each_page_keeps_its_own_part_of_a_paragraph(site, report):
    first, second = ocr(site, report)["pages"]
    assert first["markdown"].endswith(OPENING.text) and second["markdown"] == CLOSING.text
    assert first["images"][0]["image_base64"] is None


def test_images_are_numbered_through_the_document_within_the_limits(site, tmp_path):
    figures = element("picture", "", (0, 0, 400, 200)) + element("picture", "", (0, 300, 50, 350))
    with scripted_replies(lambda asked: f"<doctag>{figures}</doctag>"):
        reply = ocr(site, save_pages(tmp_path / "a.tif", 1, 2, 3), image_limit=2, image_min_size=20)
    names = [[image["id"] for image in page["images"]] for page in reply["pages"]]
    assert names == [["img-0.png"], ["img-1.png"], []]
    assert ["](img-" in page["markdown"] for page in reply["pages"]] == [True, True, False]


def test_margins_stay_in_the_markdown_unless_they_are_extracted(site, tmp_path):
    parts = [("page_footer", "Page 7"), ("text", "Body."), ("page_header", "Annual report")]
    file = save_pages(tmp_path / "a.png", 1)
    boxes = [(10, 480, 90, 495), (10, 100, 90, 120), (10, 5, 90, 20)]
    reply = "".join(element(*part, box) for part, box in zip(parts, boxes, strict=True))
    with scripted_replies(lambda asked: f"<doctag>{reply}</doctag>"):
        pages = [ocr(site, file, **asked)["pages"][0] for asked in ({}, {"extract_footer": True})]
    assert [(page["markdown"], page["header"], page["footer"]) for page in pages] == [
        ("Annual report\n\nBody.\n\nPage 7", None, None),
        ("Annual report\n\nBody.", None, "Page 7"),
    ]


def test_a_figures_lettering_follows_its_link():
    figure = Block("figure", None, "Sales 2024", file="img-0.png", label="bar_chart")
    assert [(each.type, each.text) for each in linked(figure)] == [
        ("markdown", "![img-0.png](img-0.png)"),
        ("text", "Sales 2024"),
    ]


@pytest.fixture
def doubtful_scan(tmp_path, monkeypatch):
    """The model is half sure of each 7, and sure of the rest."""
    table = element("otsl", "<ched>td<ched>Fee<nl><fcel>North<fcel>17<nl>", (10, 100, 400, 200))
    text = f"<doctag>{element('text', 'Pay 2*3 or 4.70 now')}{table}</doctag>"

    async def complete(*arguments):
        percents = bytes(50 if char == "7" else 100 for char in text)
        return ChatReply(text=text, finish_reason="stop", confidences=percents)

    monkeypatch.setattr(LocalModel, "complete", complete)
    return save_pages(tmp_path / "a.png", 1)


def test_confidence_scores_at_each_granularity(site, doubtful_scan):
    def page(granularity, **fields):
        return ocr(site, doubtful_scan, confidence_scores_granularity=granularity, **fields)["pages"][0]

    def doubted(holder, written):
        scores = holder["word_confidence_scores"]
        assert all(written[each["start_index"] :].startswith(each["text"]) for each in scores)
        return len(scores), [each["text"] for each in scores if each["confidence"] < 1]

    assert page(None)["confidence_scores"] is None
    assert page("page")["confidence_scores"] == {
        "average_page_confidence_score": round(8 / 9, 4),
        "minimum_page_confidence_score": 0.5,
    }
    blocks = [each["confidence_scores"] for each in page("block")["blocks"]]
    assert [each["average_content_confidence_score"] for each in blocks] == [4.5 / 5, 3.5 / 4]
    whole = page("word")
    assert doubted(whole["confidence_scores"], whole["markdown"]) == (9, ["4.70", "17"])
    apart = page("word", table_format="html")
    assert doubted(apart["confidence_scores"], apart["markdown"]) == (5, ["4.70"])
    assert doubted(apart["tables"][0], apart["tables"][0]["content"]) == (4, ["17"])


def test_the_files_own_words_are_certain(site, tmp_path):
    path = write_pdf(tmp_path / "a.pdf", prose())
    [page] = ocr(site, path, read="auto", confidence_scores_granularity="word")["pages"]
    scores = page["confidence_scores"]["word_confidence_scores"]
    assert [each["text"] for each in scores if each["confidence"] == 1] == page["markdown"].split()


def test_the_dpi_is_that_of_the_drawing(site, shades, tmp_path):
    [page] = ocr(site, save_blank_pdf(tmp_path / "label.pdf", 144, 72))["pages"]
    assert page["dimensions"] == {"dpi": 1024, "width": 2048, "height": 1024}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"document": None}, "document must be"),
        ({"document": {"document_url": "data:application/pdf;base64,%%%"}}, "not valid base64"),
        ({"document": as_document(b"%PDF-1.7 and no more")}, "damaged PDF"),
        ({"pages": [-1]}, "pages"),
        ({"pages": "2-1"}, "count from 0"),
        ({"pages": [2]}, "it has 2 page(s)"),
        ({"bbox_annotation_format": {"type": "json_schema"}}, "not supported"),
        ({"document_annotation_format": {"type": "json_object"}}, "has no schema"),
        (
            {"document_annotation_format": {"json_schema": {"schema": {"a": {"$ref": "#/b"}}}}},
            "schema.schema:",
        ),
    ],
)
def test_a_bad_request_names_its_cause(site, report, fields, cause):
    error = ocr(site, report, **fields)["error"]
    assert error["code"] == 400 and cause in error["message"]


def test_a_url_is_fetched_only_from_an_allowed_host(site, tiny_vlm, report):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=report.parent)) as files:
        threading.Thread(target=files.serve_forever, args=[0.01], daemon=True).start()
        host = f"127.0.0.1:{files.server_port}"
        fields = {"document": {"type": "document_url", "document_url": f"http://{host}/{report.name}"}}
        assert "--allowed-media-domains" in ocr(site, report, **fields)["error"]["message"]
        with site_in_thread(
            tiny_vlm, parse_markup="doctags", parse_read="model", allowed_media_domains=[host]
        ) as allowing:
            assert ocr(allowing, report, pages=[1], **fields)["pages"][0]["markdown"] == CLOSING.text
        files.shutdown()


@pytest.mark.clients
def test_mistrals_own_client(site, report, monkeypatch):
    monkeypatch.setenv("MISTRAL_SDK_TELEMETRY", "false")
    from mistralai.client import Mistral, errors

    with Mistral(api_key=KEY, server_url=site.url) as client:
        process = partial(client.ocr.process, model="mistral-ocr-latest")
        document = as_document(report.read_bytes())
        reply = process(document=document, include_image_base64=True, extract_header=True)
        [separated] = process(document=document, pages=[0], table_format="html").pages
        with pytest.raises(errors.SDKError, match="it is empty"):
            process(document=as_document(b""))
        first, second = reply.pages
        [image] = first.images
        with scripted_replies(name_the_shade) as asked:
            process(document={"type": "image_url", "image_url": {"url": image.image_base64}})
    assert (reply.usage_info.pages_processed, first.index, second.index) == (2, 0, 1)
    assert (first.dimensions.dpi, first.dimensions.width, first.header) == (144, 1040, MARGIN.text)
    assert f"![{image.id}]({image.id})" in first.markdown and "| North | 12 |" in first.markdown
    assert (image.top_left_x, image.top_left_y) == (104, 208)
    assert (image.bottom_right_x, image.bottom_right_y) == (520, 416)
    assert Image.open(io.BytesIO(base64.b64decode(image.image_base64.partition(",")[2]))).size == (416, 208)
    assert asked[0].image.size == (416, 208)
    assert [block.type for block in first.blocks] == ["header", "title", "image", "table", "equation", "text"]
    [table] = separated.tables
    assert "<td>North</td>" in table.content and separated.blocks[3].table_id == table.id
    assert f"[{table.id}]({table.id})" in separated.markdown and "North" not in separated.markdown


@pytest.mark.clients
def test_mistrals_own_client_with_files_and_scores(site, doubtful_scan, monkeypatch):
    monkeypatch.setenv("MISTRAL_SDK_TELEMETRY", "false")
    from mistralai.client import Mistral, errors

    data = doubtful_scan.read_bytes()
    with Mistral(api_key=KEY, server_url=site.url) as client:
        process = partial(client.ocr.process, model="mistral-ocr-latest")
        file = client.files.upload(file={"file_name": "年报.png", "content": data}, purpose="ocr")
        assert (file.filename, file.size_bytes) == ("年报.png", len(data))
        assert client.files.retrieve(file_id=file.id).id in [each.id for each in client.files.list().data]
        assert client.files.download(file_id=file.id).read() == data
        url = client.files.get_signed_url(file_id=file.id).url
        by_url = {"type": "document_url", "document_url": url}
        [words] = process(document=by_url, confidence_scores_granularity="word").pages
        by_id = {"type": "file", "file_id": file.id}
        [blocks] = process(document=by_id, confidence_scores_granularity="block").pages
        assert client.files.delete(file_id=file.id).deleted
        with pytest.raises(errors.SDKError, match="no such file"):
            process(document=by_id)
    assert words.confidence_scores.word_confidence_scores[3].text == "4.70"
    assert blocks.blocks[0].confidence_scores.minimum_content_confidence_score == 0.5


@pytest.mark.clients
def test_mistrals_own_client_has_a_model_filled(site, tmp_path, monkeypatch):
    monkeypatch.setenv("MISTRAL_SDK_TELEMETRY", "false")
    from mistralai.client import Mistral
    from mistralai.extra import response_format_from_pydantic_model
    from pydantic import BaseModel

    class Invoice(BaseModel):
        invoice_number: str
        total: float
        tip: float | None

    with (
        Mistral(api_key=KEY, server_url=site.url) as client,
        site.limits(parse_read="auto"),
    ):
        reply = client.ocr.process(
            model="mistral-ocr-latest",
            document=as_document(write_pdf(tmp_path / "a.pdf", INVOICE).read_bytes()),
            document_annotation_format=response_format_from_pydantic_model(Invoice),
        )
    expected = Invoice(invoice_number="H-2291", total=1204.5, tip=None)
    assert Invoice.model_validate_json(reply.document_annotation) == expected


@pytest.mark.clients
def test_litellms_ocr_call(site, report, monkeypatch):
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing it would download its prices
    import litellm

    monkeypatch.setattr(litellm, "telemetry", False, raising=False)
    reply = litellm.ocr(
        model="mistral/mistral-ocr-latest",
        api_base=f"{site.url}/v1",
        api_key=KEY,
        document=as_document(report.read_bytes()),
        include_image_base64=True,
    )
    first, second = reply.pages
    assert (second.index, second.markdown, reply.usage_info.pages_processed) == (1, CLOSING.text, 2)
    assert first.images[0].image_base64.startswith("data:image/png;base64,")
