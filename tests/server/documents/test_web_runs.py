"""The web page keeps its work, whatever becomes of the tab, the connection or the server. In Chromium."""

import json
import threading

import pytest

from mmserve.server.documents.kept.jobs import Jobs
from mmserve.server.replies import Refusal
from tests.server.documents.conftest import KEY
from tests.server.documents.test_safety import open_documents
from tests.support.scripted import name_the_shade, save_pages
from tests.support.servers import wait_until
from tests.support.uploads import scripted_replies, until_set

pytestmark = pytest.mark.browser

WITH_A_GAP = "shade 1\n\n<!-- mmserve: page 2 is missing, since it has not been read -->\n\nshade 3\n"
WHOLE = "shade 1\n\nshade 2\n\nshade 3\n"
ASKS_BEFORE_LEAVING = "return !dispatchEvent(new Event('beforeunload', { cancelable: true }))"


@pytest.fixture
def second_page():
    """The model reads a page of shade 2 once this is set."""
    released = threading.Event()

    async def read(asked):
        if asked.shade == 2:
            await until_set(released)
        return name_the_shade(asked)

    with scripted_replies(read):
        yield released
        released.set()
        wait_until(lambda: not open_documents(), 10)


@pytest.fixture
def fax(tmp_path):
    return save_pages(tmp_path / "fax.tif", 1, 2, 3)


def start(page, fax):
    page.choose(fax)
    page.wait_for("#status", "2 of 3 pages")


def job_path(page):
    return f"/v1/jobs/{page.address.partition('?job=')[2]}"


def test_pages_appear_as_they_finish_and_cancelling_keeps_them(page, site, fax, second_page):
    start(page, fax)
    page.wait_for("#in-flight", "Page 2")
    assert page.find("#progress").get_property("position") == pytest.approx(2 / 3)
    page.find("#cancel").click()
    page.wait_for("#status", "Stopped · 1 page missing: 2")
    assert page.focused.text == "fax.tif"
    wait_until(lambda: not open_documents(), 10)
    partial = site.client.get(job_path(page) + "/result?partial=true").json()
    assert page.copy("markdown") == partial["markdown"] == WITH_A_GAP
    assert json.loads(page.copy("json")) == partial["json"]


def test_a_reload_brings_the_run_back_until_it_is_deleted(page, site, fax, second_page):
    start(page, fax)
    assert not page.run(ASKS_BEFORE_LEAVING)
    page.reload()
    page.wait_for("#status", "2 of 3 pages")
    second_page.set()
    page.wait_for("#status", "3 of 3 pages")
    address, path = page.address, job_path(page)
    page.visit(address)  # as in a new tab, which has no key yet
    page.press(f"{KEY}\n")
    page.wait_for("#remove", "Delete")
    assert page.copy("markdown") == WHOLE and len(page.find_all(".sheet img")) == 3
    page.find("#remove").click()
    page.confirm()
    wait_until(lambda: page.address != address)
    assert site.client.get(path).status_code == 404
    page.visit(address, KEY)
    page.wait_for("#explanation", "no longer has this run")


def test_pages_stay_until_a_new_run_has_begun(page, site, fax, second_page, tmp_path):
    start(page, fax)
    first = job_path(page)
    (bad := tmp_path / "bad.pdf").write_bytes(b"%PDF-1.7 and no more")
    page.drop(bad)
    page.wait_for("#explanation", "bad.pdf")
    second_page.set()
    page.wait_for("#remove", "Delete")
    with page.offline():
        page.find("#again").click()
        page.wait_for("#explanation", "fax.tif: The connection")
        assert page.copy("markdown") == WHOLE and len(page.find_all(".page")) == 3
    page.parse(save_pages(tmp_path / "next.png", 4))
    assert page.texts(".block p") == ["shade 4"]
    wait_until(lambda: site.client.get(first).status_code == 404)


def test_it_outlasts_a_server_that_is_away(page, fax, second_page):
    start(page, fax)
    with page.offline():
        page.wait_for("#silence", "connection to the server failed")
        assert page.download("markdown", "fax.md").read_text() == WITH_A_GAP
        page.wait_for("#toast", "Page 2 is marked as missing")
        second_page.set()
    page.wait("shownText('#remove') && !shownText('#silence')")
    assert page.copy("markdown") == WHOLE


def test_it_keeps_the_pages_of_a_job_that_the_server_has_lost(page, site, fax, second_page):
    start(page, fax)
    site.client.delete(job_path(page))
    page.wait_for("#explanation", "no longer has this run")
    assert page.copy("markdown") == WITH_A_GAP and page.run(ASKS_BEFORE_LEAVING)


def test_it_says_for_how_long_a_frozen_server_has_been_silent(page, tmp_path):
    thawed = threading.Event()

    def freeze(asked):
        thawed.wait(30)  # on the server's event loop
        return name_the_shade(asked)

    with scripted_replies(freeze):
        page.choose(save_pages(tmp_path / "a.png", 1))
        page.wait_for("#status", "0 of 1")
        page.wait("import('./web/api.js').then((api) => (window.api = api)) && window.api?.silentSeconds()")
        assert not page.find("#silence").is_displayed()
        page.let_time_pass(100)
        page.wait_for("#silence", "Nothing has been heard from the server for 1 min 4")
        thawed.set()
        page.wait("shownText('#page-1') && !shownText('#silence')")


def test_it_shows_its_place_in_the_queue(page, site, second_page, tmp_path):
    with site.limits(max_running_jobs=1):
        others = [site.submit(save_pages(tmp_path / "other.png", 2)) for _ in range(2)]
        page.choose(save_pages(tmp_path / "a.png", 1))
        page.wait_for("#status", "behind 2 other documents")
        site.client.delete(others[0].path)
        page.wait_for("#status", "behind 1 other document")
        second_page.set()
        page.wait_for("#page-1", "shade 1")
    assert "behind" not in page.find("#status").text


def test_it_streams_from_a_server_that_keeps_no_jobs(page, fax, second_page, monkeypatch):
    async def refuse(*arguments):
        raise Refusal(400, "as behind several routers", reason="keeps_nothing")

    monkeypatch.setattr(Jobs, "submit", refuse)
    start(page, fax)
    page.find("#cancel").click()
    page.wait_for("#status", "Stopped")
    wait_until(lambda: not open_documents(), 10)
    assert page.copy("markdown") == WITH_A_GAP and page.run(ASKS_BEFORE_LEAVING)
    second_page.set()
    page.find("#again").click()
    page.wait("shownText('#status').startsWith('3 of 3') && shownText('#remove')")
    assert page.copy("markdown") == WHOLE and not page.find("#error").is_displayed()
