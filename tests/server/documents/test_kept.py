"""Files and jobs: whose they are, their limits and their end, alone and behind the replicas' router."""

import gc
import pickle
import time
from contextlib import aclosing

import httpx
import pytest

from mmserve.errors import EngineError, LoadError
from mmserve.server.app import create_app
from mmserve.server.documents.kept import jobs
from mmserve.server.documents.kept.files import KeptFile
from mmserve.server.documents.kept.job import Job
from mmserve.server.replicas.relay import Responder
from mmserve.server.replicas.router import create_router
from mmserve.server.settings import ServerConfig
from tests.server.documents.conftest import CLOSING, KEY, MARGIN
from tests.server.documents.front_ends import librechat, open_webui
from tests.server.documents.test_jobs import holding
from tests.server.documents.test_safety import open_documents
from tests.support.samples import noise_image
from tests.support.scripted import element, save_pages
from tests.support.servers import wait_until
from tests.support.uploads import SubmittedJob, scripted_replies

PARSING = {"parse_markup": "doctags", "parse_read": "model"}
OTHER = {"Authorization": "Bearer other"}


class OneReplica:
    """Pickle stands for Ray."""

    def __init__(self, app):
        self._responder = Responder(app)
        self.num_losses = 0

    async def relay(self, request):
        async with aclosing(self._responder.respond(pickle.loads(pickle.dumps(request)))) as chunks:
            async for chunk in chunks:
                if self.num_losses and b'"event": "page"' in chunk.body:
                    self.num_losses -= 1
                    raise EngineError("the replica has stopped")
                yield chunk


@pytest.fixture(scope="module")
def replica(site, tiny_vlm):
    return OneReplica(create_app(site.frontend, str(tiny_vlm), ServerConfig(**PARSING)))


@pytest.fixture(scope="module")
def routed(site, replica):
    config = ServerConfig(api_key=[KEY, "other"])
    with site.beside(create_router(replica, config), config) as routed:
        yield routed


@pytest.fixture(params=["site", "routed"])
def either(request):
    return request.getfixturevalue(request.param)


def upload(site, data, headers=None):
    return site.client.post("/v1/files", files={"file": ("a.pdf", data)}, headers=headers)


def read(site, headers=None, **document):
    return site.client.post("/v1/ocr", json={"document": document}, headers=headers)


@pytest.mark.parametrize("front_end", [open_webui, librechat])
def test_a_front_end_gets_its_document_and_leaves_nothing(either, report, front_end):
    pages = front_end(either.url, KEY, report)
    assert pages[0].startswith(f"{MARGIN.text}\n\n#") and pages[1] == CLOSING.text
    assert either.client.get("/v1/files").json()["data"] == []


def test_librechat_reads_an_image_and_can_show_why_a_file_is_refused(either, shades, tmp_path):
    assert librechat(either.url, KEY, save_pages(tmp_path / "a.png", 5)) == {0: "shade 5"}
    (tmp_path / "cut.pdf").write_bytes(b"%PDF-1.7 and no more")
    assert "damaged PDF" in librechat(either.url, KEY, tmp_path / "cut.pdf")


def test_a_job_through_the_router_is_the_same_and_outlives_its_replica(
    site, routed, replica, report, monkeypatch
):
    monkeypatch.setattr(jobs, "RETRY_SECONDS", 0)
    replica.num_losses = 1
    assert (
        routed.submit(report, 'a "b".pdf', json=True).result()
        == site.parse(report, 'a "b".pdf', json=True).json()
    )
    assert routed.submit(report, pages="9").first == site.submit(report, pages="9").first
    replica.num_losses = jobs.MAX_STARTS
    assert routed.submit(report).wait(lambda state: state["error"])["error"]["code"] == 503


def test_where_nothing_can_be_kept_the_refusal_says_why(site, replica, tmp_path):
    with site.beside(create_router(replica, ServerConfig(), is_alone=False), ServerConfig()) as one_of_many:
        for error in upload(one_of_many, bytes(1 << 20)).json(), one_of_many.submit(b"a").first:
            assert "several routers" in error["error"]["message"]
    with pytest.raises(LoadError, match="does not work with replicas"):
        create_router(replica, ServerConfig(jobs_folder=str(tmp_path)))


def test_another_key_is_answered_as_if_there_were_nothing(routed, shades, tmp_path):
    file = save_pages(tmp_path / "a.png", 1)
    id_ = upload(routed, file.read_bytes()).json()["id"]
    url = routed.client.get(f"/v1/files/{id_}/url").json()["url"]
    job = routed.submit(file)
    job.result()
    calls = [("GET", f"/v1/files/{id_}{rest}") for rest in ("", "/url", "/content")]
    calls += [("GET", job.path + rest) for rest in ("", "/pages/1", "/result")]
    calls += [("POST", f"{job.path}/cancel"), ("DELETE", job.path), ("DELETE", f"/v1/files/{id_}")]

    def answers(headers):
        replies = [read(routed, headers, file_id=id_), read(routed, headers, document_url=url)]
        replies += [routed.client.request(*call, headers=headers) for call in calls]
        return [(reply.status_code, reply.text) for reply in replies]

    assert routed.client.get("/v1/files", headers=OTHER).json()["total"] == 0
    while_kept = answers(OTHER)
    assert {status for status, _ in answers(None)} == {200}
    assert while_kept == answers(OTHER) and {status for status, _ in while_kept} == {404}
    assert {httpx.request(method, routed.url + path).status_code for method, path in calls} == {401}


def test_one_key_can_neither_fill_the_server_nor_its_queue(routed, tmp_path):
    file = save_pages(tmp_path / "a.png", 1)
    with holding(1), routed.limits(max_running_jobs=1):
        own = [routed.submit(file) for _ in range(3)]
        with httpx.Client(base_url=routed.url, headers=OTHER) as other:
            late = SubmittedJob(other, file)
            assert [job.state()["queue_position"] for job in (*own, late)] == [0, 2, 3, 1]
            for job in (late, *reversed(own)):
                job.client.delete(job.path)
    with routed.limits(max_kept_mb=8):
        replies = [upload(routed, bytes(2 << 20), headers) for headers in (None, None, OTHER)]
    assert [reply.status_code for reply in replies] == [200, 429, 200]
    routed.client.delete(f"/v1/files/{replies[0].json()['id']}")
    routed.client.delete(f"/v1/files/{replies[2].json()['id']}", headers=OTHER)


def test_a_signed_url_is_resolved_under_any_host_until_it_expires(site, shades, tmp_path):
    id_ = upload(site, save_pages(tmp_path / "a.png", 1).read_bytes()).json()["id"]
    url, expired = (site.client.get(f"/v1/files/{id_}/url?expiry={hours}").json()["url"] for hours in (1, 0))
    # No host is allowed, so a fetch would be refused.
    assert read(site, document_url=url.replace(site.url, f"{site.url}/prefix")).status_code == 200
    for bad, cause in [(expired, "expired"), (expired.replace("expires=", "expires=9"), "altered")]:
        assert cause in read(site, document_url=bad).json()["error"]["message"]
    site.client.delete(f"/v1/files/{id_}")


def test_the_limits_on_what_is_kept(site, tmp_path):
    with site.limits(max_kept_mb=8):
        id_ = upload(site, bytes(3 << 20)).json()["id"]
        full, too_large = upload(site, bytes(4 << 20)), upload(site, bytes(7 << 20))
        site.client.delete(f"/v1/files/{id_}")
        assert (full.status_code, full.headers["retry-after"], too_large.status_code) == (429, "5", 413)
        id_ = upload(site, bytes(3 << 20)).json()["id"]
        with site.limits(max_kept=1):
            error = site.submit(save_pages(tmp_path / "a.png", 1)).first["error"]
        site.client.delete(f"/v1/files/{id_}")
    assert (error["reason"], error["values"]) == ("no_room", {"flag": "--max-kept"})


def test_a_job_that_outgrows_the_limit_fails(site, tmp_path):
    noise_image(400, 400).save(path := tmp_path / "noise.png")
    figures = "".join(element("picture", "", (0, 0, 500, 500 - less)) for less in range(4))
    with scripted_replies(lambda asked: f"<doctag>{figures}</doctag>"), site.limits(max_kept_mb=2):
        state = site.submit(path, checks=False).wait(lambda state: state["error"])
    assert (state["state"], state["error"]["reason"]) == ("failed", "no_room")


def test_what_has_expired_leaves_nothing_but_a_running_job_does_not_expire(site, tmp_path):
    def count_kept():
        gc.collect()
        return sum(type(each) in (Job, KeptFile) for each in gc.get_objects())

    before = count_kept()
    file = save_pages(tmp_path / "a.png", 1)
    with holding(1) as released, site.limits(keep_seconds=0.1):
        ids = [upload(site, b"a").json()["id"] for _ in range(5)]
        submitted = [site.submit(file) for _ in range(5)]
        time.sleep(0.2)
        assert {site.client.get(f"/v1/files/{id_}").status_code for id_ in ids} == {404}
        assert {job.state()["state"] for job in submitted} == {"running"}
        released.set()
        wait_until(lambda: all(job.get().status_code == 404 for job in submitted))
    wait_until(lambda: not open_documents())
    wait_until(lambda: count_kept() <= before, 20)
