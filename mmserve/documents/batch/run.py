"""`mmserve parse`: documents in, one Markdown file for each out."""

import asyncio
import hashlib
import json
import sqlite3
from collections.abc import Iterator
from contextlib import closing, nullcontext
from functools import partial
from pathlib import Path

from mmserve.documents.batch.outputs import Job, write_outputs
from mmserve.documents.batch.progress import Tally
from mmserve.documents.batch.settings import ParseConfig
from mmserve.documents.batch.sources import find_documents
from mmserve.documents.batch.store import Store
from mmserve.documents.client import Model, together
from mmserve.documents.formats.markups import MARKUPS, choose_markup
from mmserve.documents.pages.document import Document, parse_page_ranges
from mmserve.documents.reader import Reader
from mmserve.documents.remote import RemoteModel, connect
from mmserve.errors import DocumentError


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class Batch:
    def __init__(self, inputs: list[Path], folder: Path, config: ParseConfig) -> None:
        """Checks what it can before a model is fetched, so that a slip of the keyboard costs no waiting."""
        self._ranges = parse_page_ranges(config.pages)
        self._options = config.options
        self._paths = find_documents(inputs)
        self._folder = folder
        self._config = config
        self._kinds = {"markdown", *(kind for kind in ("json", "raw", "html") if getattr(config, kind))}
        self._tally = Tally()

    async def run_at(self, url: str) -> bool:
        async with connect(url, self._config.api_key, self._config.timeout) as client:
            remote = RemoteModel(client, self._config.retries)
            listed = await remote.find(self._config.model)
            # A server that names its checkpoint may move to another address without losing our work.
            identity = [listed.id, listed.root or str(client.base_url)]
            names = list(filter(None, [listed.root, listed.id]))
            return await self.run(
                Model(names, "", identity, lambda: nullcontext(partial(remote.chat, listed.id)))
            )

    async def run(self, model: Model) -> bool:
        """True if every page of every document came out whole."""
        config = self._config
        is_finished = False
        markup = choose_markup(config.markup, config.prompt, model.names, model.model_type)
        self._markup = MARKUPS[markup]
        settings = json.dumps([model.identity, markup, config.prompt, self._options], sort_keys=True)
        with closing(Store(self._folder)) as self._store:
            try:
                jobs = [job for path in self._paths if (job := await self._plan(path, settings))]
                for job in jobs:
                    if not job.pending:
                        await self._write(job)
                if any(job.pending for job in jobs):
                    async with model.start() as chat:
                        await self._read_all(jobs, Reader(chat, self._markup, config.prompt, self._options))
                is_finished = True
            except sqlite3.Error as error:
                raise DocumentError(
                    f"pages cannot be kept in {self._folder} ({error}); check its disk"
                ) from None
            finally:
                self._tally.close(is_finished)
        return not self._tally.troubles

    async def _plan(self, path: Path, settings: str) -> Job | None:
        try:
            document = await asyncio.to_thread(Document, path, self._markup.resolution, self._config.password)
            numbers = document.select(self._ranges)
            digest = await asyncio.to_thread(file_digest, path)
        except (DocumentError, OSError) as error:
            self._tally.skip(path, error)
            return None
        key = hashlib.sha256((digest + settings).encode()).hexdigest()
        pending = set(numbers) - self._store.whole_pages(key)
        self._tally.num_reused += len(numbers) - len(pending)
        return Job(document, numbers, pending, key, self._store.claim_name(path, digest))

    async def _read_all(self, jobs: list[Job], reader: Reader) -> None:
        """The workers draw on one queue of all documents' pages, and each holds one page at a time."""

        async def work(queue: Iterator[tuple[Job, int]]) -> None:
            for job, number in queue:
                reading = (await reader.read_from(job.document, number))[1]
                self._store.put(job.key, number, reading)
                self._tally.page_read(job.document.path, number, reading.problems)
                job.pending.remove(number)
                if not job.pending:
                    await self._write(job)

        self._tally.start(sum(len(job.pending) for job in jobs))
        queue = ((job, number) for job in jobs for number in sorted(job.pending))
        await together(work(queue) for _ in range(self._config.concurrency))

    async def _write(self, job: Job) -> None:
        flagged = await write_outputs(self._store, job, self._kinds)
        self._tally.written(job.document.path, self._folder / f"{job.name}.md", flagged)
