"""Whether a job outlives `kill -9`, and whether what has expired is really gone.

python -m benchmarks.jobs restart [--pages 200]
python -m benchmarks.jobs expiry [--count 1000] [--folder]

The server is a real process on a tiny checkpoint. Its model's replies are scripted, and each request is logged.
"""

import argparse
import asyncio
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx
import psutil

from mmserve.server.documents.kept.shelf import TRIM_SECONDS
from tests.support.scripted import name_the_shade, save_pages
from tests.support.servers import Server, serving, wait_until
from tests.support.uploads import SubmittedJob, form, scripted_replies

FLAGS = ("--device", "cpu", "--parse-markup", "doctags")
KEEP_SECONDS = 60
FILE_BYTES = 200_000


def serve(log: str, seconds: str, *arguments: str) -> int:
    from mmserve.cli.main import main

    async def answer(asked):
        all_asked.clear()  # or their images would count as the server's memory
        with open(log, "a") as file:
            print(asked.shade, file=file)
        await asyncio.sleep(float(seconds))
        return name_the_shade(asked)

    with scripted_replies(answer) as all_asked:
        return main(list(arguments))


@contextmanager
def scripted(model: Path, log: Path, seconds: float, *flags: str) -> Iterator[tuple[Server, httpx.Client]]:
    """The server ends by SIGKILL."""
    command = [sys.executable, "-m", "benchmarks.jobs", "serve", str(log), str(seconds)]
    with (
        serving(model, *FLAGS, *flags, command=command) as server,
        httpx.Client(base_url=server.url, timeout=120) as client,
    ):
        yield server, client


def restart(model: Path, scratch: Path, args: argparse.Namespace) -> None:
    file = save_pages(scratch / "long.tif", *range(1, args.pages + 1))  # a page's shade is its number
    log = scratch / "asked.txt"
    flags = ("--jobs-folder", str(scratch / "jobs"))
    with scripted(model, log, 0.3, *flags) as (_, client):
        job = SubmittedJob(client, file, json=True)
        finished = job.wait(lambda state: len(state["finished"]) >= args.pages // 2)["finished"]
    with scripted(model, log, 0.3, *flags) as (_, job.client):
        result = job.result()
        counts = Counter(map(int, log.read_text().split()))
        whole = job.client.post("/v1/parse", **form(file, None, {"json": True})).json()
    twice = {number for number, count in counts.items() if count > 1}
    print(
        f"killed after {len(finished)} of {args.pages} pages; the same result as in one run: {result == whole}"
    )
    print(f"read twice: {len(twice & set(finished))} finished pages, {len(twice - set(finished))} in flight")


def expiry(model: Path, scratch: Path, args: argparse.Namespace) -> None:
    page = save_pages(scratch / "page.png", 1)
    flags = ["--keep-seconds", str(KEEP_SECONDS), *(["--jobs-folder", str(scratch / "jobs")] * args.folder)]
    with scripted(model, scratch / "asked.txt", 0, *flags) as (server, client):
        process = psutil.Process(server.process.pid)

        def report(when: str) -> None:
            family = [process, *process.children(recursive=True)]
            print(
                f"{when}: {process.memory_info().rss / 2**20:.0f} MiB, {process.num_fds()} open files; with its "
                f"children {sum(each.memory_info().rss for each in family) / 2**20:.0f} MiB, "
                f"{sum(each.num_fds() for each in family)}; {len(list(scratch.glob('jobs/job-*')))} jobs on disk"
            )

        def fill_and_expire(count: int) -> None:
            jobs = []
            for _ in range(count):
                client.post("/v1/files", files={"file": os.urandom(FILE_BYTES)}).raise_for_status()
                jobs.append(SubmittedJob(client, page, preview=True))
            assert jobs[-1].result()["markdown"] == "shade 1\n"
            report(f"{count} files and {count} jobs sent")
            time.sleep(KEEP_SECONDS + TRIM_SECONDS + 1)
            wait_until(lambda: all(job.get().status_code == 404 for job in jobs))
            report("all expired")

        fill_and_expire(20)  # starts the children and the threads
        fill_and_expire(args.count)


def main() -> None:
    from tests.support.checkpoints import save_idefics3  # slow to import, and the server needs none of it

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["restart", "expiry"])
    parser.add_argument("--pages", type=int, default=200, help="at most 250")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--folder", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model = save_idefics3(Path(scratch) / "model")
        {"restart": restart, "expiry": expiry}[args.measure](model, Path(scratch), args)


if __name__ == "__main__":
    sys.exit(serve(*sys.argv[2:]) if sys.argv[1:2] == ["serve"] else main())
