"""Jobs on one server. `/v1/parse`, given the same replies, is the reference."""

import base64
import io
import threading
from contextlib import contextmanager

import pytest
from PIL import Image

from mmserve.documents.boxes import Box
from mmserve.documents.model import Block, Reading
from mmserve.documents.parsed import ParsedPage
from mmserve.engine import LocalModel
from mmserve.server.documents import events
from tests.documents.pdfs import CASES
from tests.server.documents.test_safety import open_documents
from tests.support.scripted import name_the_shade, save_pages
from tests.support.servers import wait_until
from tests.support.uploads import scripted_replies, until_set


@contextmanager
def holding(*shades):
    """The model answers for pages of these shades only once the event is set."""
    released = threading.Event()

    async def answer(asked):
        if asked.shade in shades:
            await until_set(released)
        return name_the_shade(asked)

    with scripted_replies(answer):
        try:
            yield released
        finally:
            released.set()


def test_a_jobs_result_and_pages_are_those_of_parse(site, report):
    options = {"json": True, "chunks": True, "raw": True, "page_markers": True}
    job = site.submit(report, preview=True, **options)
    assert job.result() == site.parse(report, **options).json()
    with site.stream(report, preview=True, **options) as stream:
        streamed = {event["page"]: event for event in stream if event["event"] == "page"}
    assert {number: job.get(f"/pages/{number}").json() for number in job.state()["finished"]} == streamed
    assert job.get("/result?figures=false").json()["figures"] == {}
    assert site.client.delete(job.path).json()["deleted"]
    assert job.get().json()["error"]["reason"] == "not_found"
    assert not open_documents()


def test_an_unfinished_job_gives_its_pages_and_marks_the_missing_ones(site, tmp_path):
    with holding(3):
        job = site.submit(save_pages(tmp_path / "a.tif", 1, 2, 3, 4), pages="2-", json=True)
        state = job.wait(lambda state: state["finished"] == [2, 4])
        assert (state["state"], state["num_pages"], state["pages"]) == ("running", 4, [2, 3, 4])
        assert [job.get(path).status_code for path in ("/pages/2", "/pages/3", "/result")] == [200, 409, 409]
        running = job.get("/result?partial=true").json()
        assert site.client.post(f"{job.path}/cancel").json()["state"] == "cancelled"
        assert not open_documents()
    assert job.get("/result").json()["error"]["values"] == {"state": "cancelled"}
    assert job.get("/result?partial=true").json() == running
    notice = "<!-- mmserve: page 3 is missing, since it has not been read -->"
    assert running["markdown"] == f"shade 2\n\n{notice}\n\nshade 4\n"
    for pages in running["pages"], running["json"]["pages"]:
        assert (pages[1]["status"], pages[1]["findings"][0]["kind"]) == ("failed", "missing")


def test_jobs_wait_in_line_and_a_removed_one_makes_way(site, tmp_path):
    file = save_pages(tmp_path / "a.png", 1)
    with holding(1) as released, site.limits(max_running_jobs=1, max_uploads=1):
        first, second, third = (site.submit(file) for _ in range(3))
        places = [(each.state()["state"], each.state()["queue_position"]) for each in (first, second, third)]
        assert places == [("running", 0), ("queued", 1), ("queued", 2)]
        assert site.parse(save_pages(tmp_path / "b.png", 2)).status_code == 200
        site.client.delete(first.path)
        assert third.state()["queue_position"] == 1
        released.set()
        assert third.result()["markdown"] == second.result()["markdown"] == "shade 1\n"


def test_a_page_that_waits_for_the_model_knows_how_many_are_ahead(site, tmp_path, monkeypatch):
    asked = []

    async def never_start(*arguments):
        asked.append(1)
        await until_set(threading.Event())

    monkeypatch.setattr(LocalModel, "complete", never_start)
    monkeypatch.setattr(events, "PROGRESS_SECONDS", 0.02)
    first = site.submit(save_pages(tmp_path / "a.tif", 1, 2))
    wait_until(lambda: len(asked) == 2)
    second = site.submit(save_pages(tmp_path / "b.png", 1))
    second.wait(lambda state: state["queue_position"] == 1)
    assert first.state()["queue_position"] == 0
    site.client.delete(first.path)
    second.wait(lambda state: state["queue_position"] == 0 and state["progress"])
    site.client.delete(second.path)


@pytest.mark.parametrize(
    ("fields", "reason", "values"),
    [
        ({"pages": "9"}, "no_such_pages", {"num_pages": 3}),
        ({}, "too_many_pages", {"num_pages": 3, "limit": 2}),
    ],
)
def test_a_refusal_has_a_reason_and_its_values(site, tmp_path, fields, reason, values):
    with site.limits(max_pages=2):
        error = site.submit(save_pages(tmp_path / "a.tif", 1, 2, 3), **fields).first["error"]
    assert (error["code"], error["reason"], error["values"]) == (400, reason, values)


def test_a_file_of_which_no_page_can_be_drawn_fails_its_job_and_its_stream(site):
    heavy = CASES / "heavy.pdf"
    job = site.submit(heavy)
    state = job.wait(lambda state: state["state"] == "failed")
    assert (state["error"]["reason"], state["finished"]) == ("too_large", [])
    with site.stream(heavy) as stream:
        assert job.get("/result").json() == {"error": state["error"]} == list(stream)[-1]


@pytest.mark.parametrize("name", ['the "final" one.png', "Q:1 100%25 年报.png"])
def test_a_name_stays_as_it_was(site, shades, tmp_path, name):
    assert site.submit(save_pages(tmp_path / "a.png", 1), name).result()["source"] == name


def test_a_preview_is_upright_and_its_boxes_lie_on_it():
    image = Image.new("RGB", (200, 100), "white")
    image.paste("black", (0, 0, 50, 20))
    reading = Reading([Block("text", Box(0, 0, 0.25, 0.2), "ink")], rotation=90)
    preview = events.preview(ParsedPage(1, image, reading))
    shown = Image.open(io.BytesIO(base64.b64decode(preview["jpeg"]))).convert("L")
    assert shown.size == (100, 200)
    assert shown.crop(preview["boxes"][0].in_pixels(*shown.size)).getextrema()[1] < 60
