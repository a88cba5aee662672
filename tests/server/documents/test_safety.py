"""The key, the limits, bad files and hang-ups, and how uploads share the engine."""

import asyncio
import json
import socket
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from PIL import Image

from mmserve.documents.render import report
from mmserve.documents.structure.headings import HeadingLevels
from mmserve.errors import EngineStopped
from mmserve.server.documents.uploads import PacedModel
from tests.documents.pdfs import CASES
from tests.documents.test_failures import fail_when
from tests.server.documents.test_ocr_route import as_document, ocr
from tests.support.checkpoints import save_text_model
from tests.support.samples import image_bytes, noise_image
from tests.support.scripted import name_the_shade, save_pages
from tests.support.servers import wait_until
from tests.support.uploads import form, scripted_replies, site_in_thread, until_set

ENDLESS = {"checks": False, "extra_body": json.dumps({"ignore_eos": True})}


def errors_of_both_routes(site, data):
    replies = [site.parse(data), site.client.post("/v1/ocr", json={"document": as_document(data)})]
    return [reply.json()["error"] for reply in replies]


def open_documents():
    """This process's copies of uploads."""
    names = []
    for link in Path("/proc/self/fd").iterdir():
        with suppress(OSError):
            names.append(str(link.readlink()))
    return [name for name in names if "memfd:document" in name]


def test_only_the_web_page_is_open_without_the_key(site):
    with httpx.Client(base_url=site.url) as client:
        for method, path in [
            ("POST", "/v1/parse"),
            ("GET", "/v1/parse"),
            ("POST", "/v1/ocr"),
            ("POST", "/v1/files"),
        ]:
            assert client.request(method, path).status_code == 401
        page = client.get("/")
        assert page.status_code == 200 and "default-src 'none'" in page.headers["content-security-policy"]
        assert client.get("/web/main.js").headers["content-type"].startswith("text/javascript")
        assert client.get("/web/page.py").status_code == 404


@pytest.mark.parametrize(
    ("data", "fault", "cause"),
    [
        (b"", "damaged", "it is empty"),
        ((CASES / "link.pdf").read_bytes()[:200], "damaged", "damaged PDF"),
        (b"PK\x03\x04 a Word file", "damaged", "not a zip file"),
        (image_bytes(Image.new("1", (2000, 2000))), "too_large", "--max-pixels"),
        (image_bytes(noise_image(50, 50))[:2000], "damaged", "truncated or damaged"),
        ((CASES / "heavy.pdf").read_bytes(), "too_large", "limit of 200 MiB"),
    ],
    ids=["empty", "cut PDF", "zip", "pixels", "cut PNG", "heavy"],
)
def test_a_bad_file_is_a_400_that_names_its_cause(site, data, fault, cause):
    for error in errors_of_both_routes(site, data):
        assert (error["code"], error["fault"]) == (400, fault) and cause in error["message"]
    assert not open_documents()


def test_the_limits_on_size(site, shades, tmp_path):
    file = save_pages(tmp_path / "a.tif", 1, 2, 3)
    with site.limits(max_pages=2):
        for error in errors_of_both_routes(site, file.read_bytes()):
            assert error["fault"] == "too_large" and "--max-pages" in error["message"]
        assert not shades
        assert site.parse(file, pages="2-").status_code == 200
    with site.limits(max_body_mb=1):
        assert [error["code"] for error in errors_of_both_routes(site, bytes(1 << 20))] == [413, 413]


def test_a_large_reply_must_be_streamed_and_a_large_upload_stays_off_the_disk(site, tmp_path, monkeypatch):
    path = tmp_path / "noise.png"
    noise_image(700, 700).save(path)
    monkeypatch.setattr(tempfile.SpooledTemporaryFile, "rollover", None)
    figure = "<doctag><picture><loc_0><loc_0><loc_500><loc_500></picture></doctag>"
    with scripted_replies(lambda asked: figure), site.limits(max_reply_mb=1):
        assert "--max-reply-mb" in site.parse(path, checks=False).json()["error"]["message"]
        assert "--max-reply-mb" in ocr(site, path, include_image_base64=True)["error"]["message"]
        with site.stream(path, checks=False) as events:
            assert list(events)[-1] == {"event": "done"}


@pytest.mark.parametrize("limit", ["max_queue", "max_uploads"])
def test_a_full_server_asks_for_a_retry(site, tmp_path, limit):
    released = threading.Event()

    async def held(asked):
        await until_set(released)
        return name_the_shade(asked)

    file = save_pages(tmp_path / "a.png", 1)
    with scripted_replies(held), site.limits(**{limit: 1}):
        with site.stream(file) as events:
            refused = site.parse(file)
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "5")
            assert f"--{limit.replace('_', '-')}" in refused.text
            released.set()
            assert list(events)[-1] == {"event": "done"}
        wait_until(lambda: site.parse(file).status_code == 200)


@pytest.mark.parametrize("stream", [True, False])
def test_a_hang_up_frees_the_pages(site, tmp_path, stream):
    file = save_pages(tmp_path / "a.tif", *range(200))
    request = site.client.build_request(
        "POST", "/v1/parse", **form(file, None, {"stream": stream, **ENDLESS})
    )
    head = b"".join(b"%s: %s\r\n" % pair for pair in request.headers.raw)
    before = site.metric("requests_total", outcome="length")
    with socket.create_connection(("127.0.0.1", request.url.port)) as connection:
        connection.sendall(b"POST /v1/parse HTTP/1.1\r\n" + head + b"\r\n" + request.read())
        wait_until(lambda: site.metric("requests_running") > 2)
    wait_until(lambda: not (site.metric("requests_running") or open_documents()), 10)
    assert site.metric("requests_total", outcome="length") - before < 100
    assert site.metric("kv_cache_usage_ratio") == 0


def test_a_long_upload_lets_a_short_one_and_a_chat_pass(site, tmp_path):
    long = save_pages(tmp_path / "long.tif", *[7] * 500)
    done = []
    most_waiting = 0
    with site.stream(long, max_tokens=200, **ENDLESS) as events, ThreadPoolExecutor() as threads:
        assert any(event["event"] == "page" for event in events)
        chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2}
        others = [
            threads.submit(site.parse, save_pages(tmp_path / "short.png", 1), max_tokens=2, checks=False),
            threads.submit(site.client.post, "/v1/chat/completions", json=chat),
        ]
        for event in events:
            done += [event["page"]] if event["event"] == "page" else []
            most_waiting = max(most_waiting, site.metric("requests_waiting"))
            if all(other.done() for other in others):
                break
    assert [other.result().status_code for other in others] == [200, 200]
    assert len(done) < 100 and most_waiting <= 4


async def test_an_upload_keeps_few_requests_waiting_for_the_engine():
    class Model:
        def __init__(self):
            self.callbacks = []

        async def complete(self, messages, options, should_stop):
            self.callbacks.append(should_stop)
            await asyncio.Future()

    async def num_sent():
        await asyncio.sleep(0.01)
        return len(model.callbacks)

    paced = PacedModel(model := Model(), 2, [])
    requests = [asyncio.create_task(paced.complete([], {}, bool)) for _ in range(6)]
    assert await num_sent() == 2
    assert [model.callbacks[0](text) for text in ("", "ab")] == [False, True]
    assert await num_sent() == 3
    for request in requests[:2]:  # only the second still holds a place
        request.cancel()
    assert await num_sent() == 4
    for request in requests:
        request.cancel()


def test_a_model_without_a_prompt_says_so(site, shades, tmp_path):
    file = save_pages(tmp_path / "a.png", 1)
    assert site.client.get("/v1/parse").json()["needs"] is None
    with site.limits(parse_markup="none"):
        for error in errors_of_both_routes(site, file.read_bytes()):
            assert error["code"] == 400 and "cannot parse documents without a prompt" in error["message"]
        assert site.client.get("/v1/parse").json()["needs"] == "prompt"
        assert site.parse(file, prompt="Read.").status_code == 200
        with site.limits(parse_prompt="Transcribe."):
            assert ocr(site, file)["pages"][0]["markdown"] == "shade 1"
    assert [asked.prompt for asked in shades] == ["Read.", "Transcribe."]


def test_a_text_model_says_so(tmp_path):
    with site_in_thread(save_text_model(tmp_path, "qwen2"), parse_prompt="Read.") as site:
        for error in errors_of_both_routes(site, image_bytes(noise_image(9, 9))):
            assert error["code"] == 400 and "takes no images" in error["message"]


@pytest.mark.parametrize(
    ("owner", "name", "is_bad"),
    [
        (HeadingLevels, "assign", lambda _, number, blocks: number == 2),
        (report, "page_html", lambda number, image, reading: number == 2 and reading.blocks),
    ],
)
def test_an_error_on_one_page_costs_that_page(site, shades, tmp_path, monkeypatch, owner, name, is_bad):
    fail_when(monkeypatch, owner, name, is_bad)
    reply = site.parse(save_pages(tmp_path / "a.tif", 1, 2, 3), html=True).json()
    assert [bool(page["problems"]) for page in reply["pages"]] == [False, True, False]
    assert all(words in reply["markdown"] for words in ("shade 1", "page 2 failed", "shade 3"))


def test_a_stream_ends_with_an_error_if_the_engine_stops(site, tmp_path):
    def fail(asked):
        raise EngineStopped("the engine has been closed")

    with scripted_replies(fail), site.stream(save_pages(tmp_path / "a.png", 1)) as events:
        assert list(events)[-1]["error"]["message"] == "the engine has been closed"
