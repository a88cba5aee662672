"""`mmserve parse` when its server or engine is down, or proxies are set."""

import os

import httpx
import pytest

from mmserve.cli import main as cli
from mmserve.documents.read.proxies import proxy_for
from mmserve.documents.read.remote import connect
from mmserve.errors import DocumentError
from mmserve.frontend.frontend import Frontend
from mmserve.runtime.runner import Runner
from tests.support.scripted import name_the_shade, save_pages, scripted_server


@pytest.mark.parametrize("status", [502, 503, 504, None])
def test_a_server_that_is_down_ends_the_run(parse, model, tmp_path, out, capsys, status):
    symptom = f"HTTP {status}" if status else "no reply"
    save_pages(tmp_path / "fax.tif", *range(1, 9))
    model.script = lambda asked: name_the_shade(asked) if asked.shade == 1 else status
    assert parse("fax.tif", "--concurrency", 1, "--retries", 1) == 1
    assert symptom in (said := capsys.readouterr().err) and "check the server" in said
    assert model.take_shades() == [1, 2, 2, 255] and not (out / "fax.md").exists()

    # One page that is too slow for a gateway costs only that page.
    model.script = lambda asked: status if asked.shade == 2 else name_the_shade(asked)
    assert parse("fax.tif", "--retries", 0) == 3
    first, flag, *rest = (out / "fax.md").read_text().strip().split("\n\n")
    assert "page 2 failed" in flag and symptom in flag
    assert [first, *rest] == [f"shade {shade}" for shade in (1, 3, 4, 5, 6, 7, 8)]


def test_a_dead_engine_ends_the_run(tiny_vlm, tmp_path, out, capsys, monkeypatch):
    def die(*args, **options):
        raise RuntimeError("the device is gone")

    async def break_the_device(frontend):
        await start(frontend)
        monkeypatch.setattr(Runner, "launch", die)

    start = Frontend.start
    monkeypatch.setattr(Frontend, "start", break_the_device)
    fax = save_pages(tmp_path / "fax.tif", *range(8))
    flags = ["--model", str(tiny_vlm), "--device", "cpu", "--concurrency", "2"]
    assert cli.main(["parse", str(fax), "-o", str(out), *flags]) == 1
    said = capsys.readouterr().err
    assert (
        "device thread died (RuntimeError)" in said
        and "0 page(s) read" in said
        and not (out / "fax.md").exists()
    )


@pytest.fixture
def environment(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    return monkeypatch.setenv


@pytest.mark.parametrize(
    "proxy", ["http://{}", "{}", "socks5h://{}", "socks://{}", "socks4://{}", "http://[oops"]
)
def test_loopback_never_goes_through_a_proxy(parse, environment, tmp_path, proxy):
    with scripted_server() as bystander:
        for name in ("http_proxy", "HTTPS_PROXY", "ALL_PROXY"):
            environment(name, proxy.format(f"127.0.0.1:{bystander.server_port}"))
        environment("no_proxy", "[::1],fe80::/10,<local>")
        assert parse(save_pages(tmp_path / "a.png", 1), "--retries", 0) == 0
        assert not bystander.asked


def test_another_host_goes_through_the_proxy(model, parse, environment, tmp_path):
    environment("http_proxy", f"127.0.0.1:{model.server_port}")
    assert parse(save_pages(tmp_path / "a.png", 1), "--url", "http://ocr.invalid", "--retries", 0) == 0
    environment("http_proxy", "socks4://user:secret@127.0.0.1")
    with pytest.raises(DocumentError, match=r"add ocr\.invalid to \$no_proxy") as caught:
        connect("ocr.invalid", None)
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    ("url", "no_proxy", "is_direct"),
    [
        ("http://LOCALHOST:1", "", True),
        ("http://[::1]", "", True),
        ("http://0.0.0.0", "", True),
        ("http://192.0.2.7", "a, 192.0.2.0/24", True),
        ("http://192.0.2.7", "192.0.3.0/24,", False),
        ("http://[2001:db8::1]", "[2001:db8::1]", True),
        ("http://ocr.example", "*.example", True),
        ("http://ocr.example", ".EXAMPLE", True),
        ("http://ocr.example:81", "ocr.example:81", True),
        ("http://ocr.example:82", "ocr.example:81", False),
        ("http://myocr.example", "ocr.example", False),
        ("https://ocr.example", "a,*", True),
    ],
)
def test_no_proxy_as_people_write_it(environment, url, no_proxy, is_direct):
    environment("ALL_PROXY", "socks://127.0.0.1:1")
    environment("NO_PROXY", no_proxy)
    assert proxy_for(httpx.URL(url)) == (None if is_direct else "socks5://127.0.0.1:1")


@pytest.mark.parametrize(
    ("owner", "field"), [("mmserve", "started_at"), ("vllm", "priority"), ("other", None)]
)
def test_requests_rank_by_their_page_where_the_server_can(parse, model, tmp_path, owner, field):
    model.listing = {"owned_by": owner}
    assert parse(save_pages(tmp_path / "a.tif", 1, 2, 3), "--no-checks") == 0
    bodies = [asked.body for asked in sorted(model.asked, key=lambda asked: asked.shade)]
    assert {name for body in bodies for name in body} & {"started_at", "priority"} == {field} - {None}
    assert not field or bodies[0][field] < bodies[1][field] < bodies[2][field]


def test_a_server_that_refuses_a_priority_still_gives_its_logprobs(parse, model, tmp_path):
    model.listing = {"owned_by": "vllm"}
    model.script = lambda asked: 400 if "priority" in asked.body else name_the_shade(asked)
    assert parse(save_pages(tmp_path / "a.tif", 1, 2), "--no-checks", "--concurrency", 1) == 0
    assert [asked.body["logprobs"] for asked in model.asked] == [True] * 3
