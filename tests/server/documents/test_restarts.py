"""Jobs in a folder. A copy of the folder, made in mid-run, is what `kill -9` would leave of it."""

import base64
import errno
import hashlib
import io
import os
import shutil
from contextlib import contextmanager
from functools import cache

import pypdf
import pytest

from mmserve.documents.source.pool import PagePool
from mmserve.errors import LoadError
from mmserve.server.app import create_app
from mmserve.server.documents import uploads
from mmserve.server.settings import ServerConfig
from tests.server.documents.conftest import KEY
from tests.server.documents.test_jobs import holding
from tests.support.scripted import name_the_shade, save_pages
from tests.support.servers import wait_until
from tests.support.uploads import scripted_replies

PASSWORD = "open-芝麻-2471"


one_pool = cache(PagePool)  # starting its children would take most of these tests' time


@pytest.fixture
def serving(site, tiny_vlm, monkeypatch):
    monkeypatch.setattr(uploads, "PagePool", one_pool)

    @contextmanager
    def serve(folder, **settings):
        config = ServerConfig(
            api_key=KEY, parse_markup="doctags", parse_read="model", jobs_folder=str(folder), **settings
        )
        with site.beside(create_app(site.frontend, str(tiny_vlm), config), config) as server:
            yield server

    return serve


def names_in(folder):
    return sorted(path.name for path in folder.iterdir())


def test_jobs_outlive_their_server_and_no_finished_page_is_read_twice(site, serving, tmp_path):
    long = save_pages(tmp_path / "long.tif", 1, 2, 3, 4)
    with holding(2, 4), serving(tmp_path / "first", max_running_jobs=1) as server:
        result = (done := server.submit(save_pages(tmp_path / "a.png", 9))).result()
        running = server.submit(long, json=True)
        running.wait(lambda state: state["finished"] == [1, 3])
        queued, cancelled = (server.submit(save_pages(tmp_path / "b.png", shade)) for shade in (7, 8))
        server.client.post(f"{cancelled.path}/cancel")
        shutil.copytree(tmp_path / "first", tmp_path / "second")
    with scripted_replies(name_the_shade) as asked, serving(tmp_path / "second") as server:
        wait_until(lambda: len(asked) == 3)  # with no request to prompt it
        for job in (done, running, queued, cancelled):
            job.client = server.client
        results = [job.result() for job in (done, running, queued)]
        assert sorted(each.shade for each in asked) == [2, 4, 7]
        assert results[:2] == [result, site.parse(long, json=True).json()]
        assert cancelled.state()["state"] == "cancelled"
    # A server that is stopped in good order leaves its jobs unfinished too. They then expire.
    (tmp_path / "first" / "notes.txt").write_text("the operator's")
    with scripted_replies(name_the_shade), serving(tmp_path / "first", keep_seconds=0.01) as server:
        for job in (done, cancelled):
            server.client.delete(job.path).raise_for_status()
        wait_until(lambda: names_in(tmp_path / "first") == ["jobs.lock", "notes.txt"])


def test_no_secret_is_stored_and_an_encrypted_job_goes_on_when_it_is_asked_for(
    site, serving, report, tmp_path
):
    writer = pypdf.PdfWriter(report)
    writer.encrypt(PASSWORD)
    writer.write(locked := io.BytesIO())
    with holding(255), serving(tmp_path / "jobs") as server:
        job = server.submit(locked.getvalue(), password=PASSWORD)
        with pytest.raises(LoadError, match="another server uses"), serving(tmp_path / "jobs"):
            pass
    paths = list((tmp_path / "jobs").rglob("*"))
    stored = b"".join(bytes(path) + (path.read_bytes() if path.is_file() else b"") for path in paths)
    for secret in map(str.encode, (PASSWORD, KEY, job.first["id"])):
        assert secret not in stored and base64.b64encode(secret[:9]) not in stored
    assert hashlib.sha256(b"mmserve:" + KEY.encode()).hexdigest().encode() not in stored
    assert {path.stat().st_mode & 0o77 for path in paths if path.is_dir()} == {0}
    with serving(tmp_path / "jobs") as server:
        job.client = server.client
        assert job.result() == site.parse(locked.getvalue(), password=PASSWORD).json()


def test_a_full_disk_refuses_the_job_and_leaves_none_of_it(serving, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    with serving(tmp_path / "jobs") as server:
        error = server.submit(save_pages(tmp_path / "a.png", 1)).first["error"]
        assert error["code"] == 507 and "No space left" in error["message"]
        wait_until(lambda: names_in(tmp_path / "jobs") == ["jobs.lock"])
