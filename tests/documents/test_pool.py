"""The children that open and draw files."""

import asyncio
import io
import os
import subprocess
import sys
import time
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pypdf
import pytest
from PIL import Image

from mmserve.cli import main as cli
from mmserve.documents.source import pool as pools
from mmserve.documents.source.document import Resolution, read_pages
from mmserve.documents.source.pool import PagePool
from mmserve.documents.source.pooled import open_document, render_page
from mmserve.errors import BadDocument, EngineStopped, Fault
from tests.documents.pdfs import CASES
from tests.support.samples import SAMPLE_PDF, image_bytes, noise_image
from tests.support.scripted import save_pages

FOREVER = partial(time.sleep, 600)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.01)


@pytest.fixture
def two_children(monkeypatch):
    monkeypatch.setattr(pools, "count_cores", lambda: 1)
    with PagePool() as pool:
        yield pool


@pytest.mark.parametrize(
    ("flags", "limit"), [(["--draw-memory-mb", "120"], "120 MiB"), (["--draw-seconds", "0.8"], "0.8 s")]
)
def test_a_heavy_page_is_stopped_and_other_files_go_on(model, tmp_path, out, flags, limit):
    files = [CASES / "heavy.pdf", save_pages(tmp_path / "a.png", 7)]
    flags = [*flags, "--read", "model"]  # or a page of one shade would pass for blank
    before = set(psutil.Process().children())
    assert cli.main(["parse", *map(str, files), "-o", "out", "--url", model.url, *flags]) == 3
    assert f"page 1 failed: it was stopped at the limit of {limit}" in (out / "heavy.md").read_text()
    assert (out / "a.md").read_text() == "shade 7\n"
    assert set(psutil.Process().children()) <= before


async def test_a_crash_costs_one_call_and_an_idle_child_may_be_lost(two_children):
    with pytest.raises(BadDocument, match="crashed"):
        await two_children.run("a", partial(os._exit, 11))
    pid = await two_children.run("a", os.getpid)
    psutil.Process(pid).kill()
    await until(lambda: is_gone(pid))
    await asyncio.sleep(0.1)  # until its threads have gone too
    assert await two_children.run("a", os.getpid) != pid


async def test_documents_take_turns_and_cancelling_frees_a_child(two_children):
    pool = two_children
    stuck_pid = await pool.run("stuck", os.getpid)
    stuck = [asyncio.create_task(pool.run("stuck", FOREVER)) for _ in range(500)]
    long = [asyncio.create_task(pool.run("long", time.monotonic)) for _ in range(100)]
    short = await asyncio.create_task(pool.run("short", time.monotonic))
    # One may have started before the short call came, and then the next is ahead of it in the queue.
    assert sum(each < short for each in await asyncio.gather(*long)) <= 2
    for task in stuck:
        task.cancel()
    await until(lambda: is_gone(stuck_pid))
    assert await pool.run("stuck", int) == 0

    waiting = [asyncio.create_task(pool.run("stuck", FOREVER)) for _ in range(2)]
    await asyncio.sleep(0.05)
    pool.close()
    for call in [*waiting, pool.run("late", int)]:
        with pytest.raises(EngineStopped):
            await call


def test_children_need_no_main_guard_load_no_torch_and_die_with_their_parent(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"""
import asyncio, functools, os, time
from mmserve.documents.source.document import Resolution
from mmserve.documents.source.pool import PagePool
from mmserve.documents.source.pooled import render_page, open_document

async def main(pool):
    document = await open_document(pool, open({str(SAMPLE_PDF)!r}, "rb"), Resolution())
    await render_page(document, 1)
    loaded = await pool.run(0, functools.partial(eval, "list(__import__('sys').modules)"))
    print(await pool.run(0, os.getpid), *{{"torch", "httpx", "mmserve.engine"}} & set(loaded), flush=True)
    await pool.run(0, functools.partial(time.sleep, 600))

asyncio.run(main(PagePool()))
""")
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE, env=environment) as parent:
        pid, *heavy_modules = parent.stdout.readline().split()
        time.sleep(0.1)
        parent.kill()
    asyncio.run(until(lambda: is_gone(int(pid))))
    assert not heavy_modules and list(tmp_path.iterdir()) == [script]


@pytest.mark.parametrize("has_memfd", [True, False])
async def test_bytes_give_the_pages_that_the_file_gives(pool, monkeypatch, has_memfd):
    if not has_memfd:
        monkeypatch.delattr(os, "memfd_create", raising=False)
    for path in (SAMPLE_PDF, CASES / "fax.tif", CASES / "notice.png"):
        expected = next(read_pages(path))
        with closing(await open_document(pool, path.read_bytes(), Resolution())) as document:
            page = await render_page(document, 1)
        assert (page.image.tobytes(), page.text) == (expected.image.tobytes(), expected.text)
        assert [word.box for word in page.words] == [word.box for word in expected.words]


def locked_pdf():
    writer = pypdf.PdfWriter(SAMPLE_PDF)
    writer.encrypt("sesame")
    writer.write(file := io.BytesIO())
    return file.getvalue()


def png(size):
    Image.new("1", size).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.mark.parametrize(
    ("data", "options", "fault", "words"),
    [
        (b"", {}, Fault.DAMAGED, "empty"),
        (b"%PDF-1.4 and no more", {}, Fault.DAMAGED, "damaged PDF"),
        (b"II*\0 and no more", {}, Fault.DAMAGED, "damaged"),
        (b"II*\0\0\0\0\0", {}, Fault.DAMAGED, "no pages"),
        (png((30, 40))[:12], {}, Fault.DAMAGED, "damaged"),
        *[
            (image_bytes(noise_image(99, 99), kind)[:-500], {}, Fault.DAMAGED, "truncated or damaged")
            for kind in ("PNG", "JPEG", "GIF", "BMP", "WEBP")
        ],
        (b"PK\3\4 a Word file", {}, Fault.DAMAGED, "not a zip file"),
        (b"some words", {}, Fault.UNSUPPORTED, "text needs a name"),
        (locked_pdf(), {}, Fault.ENCRYPTED, "give its password"),
        (locked_pdf(), {"password": "barley"}, Fault.ENCRYPTED, "password is wrong"),
        (png((30, 40)), {"max_pixels": 1000}, Fault.TOO_LARGE, "more than 1,000 pixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_refusal_has_its_cause(pool, data, options, fault, words):
    with pytest.raises(BadDocument, match=words) as caught:
        await open_document(pool, data, Resolution(), **options)
    assert caught.value.fault is fault


async def test_images_come_back_whole_and_a_child_has_one_thread(two_children, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    image = noise_image(900, 700)
    image.info["drawn_dpi"] = 144
    sent = [image, image, image.convert("L"), image.quantize(), np.arange(3)]
    *images, array = await two_children.run("a", partial(list, sent))
    assert images == sent[:-1] and images[0] is images[1] and array.flags.writeable
    assert len(await two_children.run("a", partial(os.listdir, "/proc/self/task"))) == 1
