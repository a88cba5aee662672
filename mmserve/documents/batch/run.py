"""`mmserve parse`: documents in, one Markdown file for each out."""

import asyncio
import sqlite3
from collections import deque
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from pathlib import Path

from mmserve.config import EngineConfig
from mmserve.documents.assembler import make_writers
from mmserve.documents.batch.checkpoints import KnownModel
from mmserve.documents.batch.inventory import Inventory
from mmserve.documents.batch.job import DocumentJob, Job, StoredTranscript
from mmserve.documents.batch.manifest import MANIFEST
from mmserve.documents.batch.models import ModelSource
from mmserve.documents.batch.outputs import Outcome, OutputFolder
from mmserve.documents.batch.progress import PagesInFlight, ProgressReporter
from mmserve.documents.batch.prune import prune
from mmserve.documents.batch.records import Input
from mmserve.documents.batch.settings import RunConfig
from mmserve.documents.batch.sources import Notice, find_documents, is_drawn
from mmserve.documents.batch.staging import StagedFiles
from mmserve.documents.batch.store import open_store
from mmserve.documents.failures import describe_bug
from mmserve.documents.formats.endings import is_document
from mmserve.documents.options import SUFFIXES, OutputOptions, ParseOptions
from mmserve.documents.parsed import ParsedPage
from mmserve.documents.pipeline import Activities, PageJob, parse_pages
from mmserve.documents.read.client import task_group
from mmserve.documents.read.layout.model import LayoutModel
from mmserve.documents.read.markups import choose_markup
from mmserve.documents.reader import PageReader
from mmserve.documents.searchable.writer import SearchablePdf
from mmserve.documents.source.document import FileDocument, file_digest
from mmserve.documents.source.flow import FlowDocument
from mmserve.documents.source.pool import PagePool
from mmserve.documents.source.pooled import open_file
from mmserve.documents.source.ranges import format_pages, select_pages
from mmserve.errors import DocumentError, Fault

# An open file whose text flows has its pages in memory. Past either limit, the next ones wait for their turn.
MAX_OPEN_FLOWS = 128
MAX_FLOW_BYTES = 256 * 2**20


def digest_of(path: Path) -> str:
    """Of every input on every run, since times and sizes can mislead. Opening the file will explain an error."""
    with suppress(OSError):
        return file_digest(path)
    return ""


def seems_to_flow(path: Path) -> bool:
    return is_document(path.name) and not is_drawn(path.name)


class ParseRun:
    def __init__(
        self,
        inputs: list[Path],
        folder: Path,
        options: ParseOptions,
        outputs: OutputOptions,
        config: RunConfig,
        engine: EngineConfig,
    ) -> None:
        """Checks the arguments first, so that a typo is reported at once."""
        self._ranges = options.ranges()
        self._sources = find_documents(inputs, folder)
        make_writers(outputs, "")  # raises if an extra is missing
        self._folder = folder
        self._options = options
        self._output_options = outputs
        self._flow_options = replace(outputs, pdf=False)  # a Word file can be searched as it is
        self._config = config
        self._engine_config = engine
        self._progress = ProgressReporter()
        self._staged: dict[DocumentJob, StagedFiles] = {}
        self._pdfs: dict[DocumentJob, SearchablePdf] = {}  # until their first pages are read
        self._given_up: set[DocumentJob] = set()
        self._documents = ExitStack()  # closes those of a round

    async def run(self, source: ModelSource) -> bool:
        """True if every page of every document came out complete."""
        config = self._config
        is_finished = False
        markup = choose_markup(self._options.markup, self._options.prompt, source.hints)
        for found, (reason, notice) in self._sources.skipped.items():
            if notice is Notice.EXIT_CODE:
                self._progress.not_parsed(found.path, reason)
            elif notice is Notice.MESSAGE:
                self._progress.skipped(found.path, reason)
        with (
            open_store(self._folder) as self._store,
            PagePool(max_seconds=config.draw_seconds, max_memory_mb=config.draw_memory_mb) as self._pool,
            LayoutModel(self._engine_config) as layout,
        ):
            self._reader = PageReader(source.model, markup, self._options, layout=layout)
            self._model = KnownModel(source, self._store)
            self._inventory = Inventory(self._store)
            self._outputs = OutputFolder(self._store, self._inventory, self._progress.say)
            try:
                await self._parse_all()
                changes = self._inventory.publish(is_finished=True)
                is_finished = True
                self._progress.listed(self._folder / MANIFEST, changes)
                for name in self._store.names_with_hidden_text():
                    self._progress.may_hold_hidden_text(self._folder / (name + SUFFIXES["markdown"]))
                if config.prune:
                    self._progress.say(prune(self._store))
            finally:
                for staged in self._staged.values():
                    staged.close()
                self._documents.close()
                if not is_finished:
                    with suppress(
                        DocumentError, OSError, sqlite3.Error
                    ):  # the first error is the one to tell
                        self._inventory.publish()
                self._progress.close(is_finished=is_finished)
        return not self._progress.problems

    async def _parse_all(self) -> None:
        """In rounds, of which the first has all the PDFs and images, since those hold nothing while they wait."""
        digests = {found: await asyncio.to_thread(digest_of, found.path) for found in self._sources.documents}
        inputs = self._inventory.take_in(self._sources, digests)
        stale = []
        for found, known in inputs.items():
            if not (digests[found] and await self._is_kept(self._unopened(found.path, known))):
                stale.append((found.path, known))
        if stale:
            self._inventory.publish()
        waiting = deque(sorted(stale, key=lambda each: seems_to_flow(each[0])))
        names = set(self._store.names_with_hidden_text()).difference(each.name for each in inputs.values())
        others = [each for each in self._store.inputs() if each.name in names] if names else []
        jobs = [job for each in others if (job := await self._cleaning_job(each))]
        while jobs or waiting:
            jobs += await self._open_some(waiting)
            while jobs:
                self._progress.expect(sum(len(job.numbers) for job in jobs), num_unopened=len(waiting))
                jobs = await self._parse(jobs)
            self._documents.close()

    async def _open_some(self, waiting: deque[tuple[Path, Input]]) -> list[DocumentJob]:
        jobs: list[DocumentJob] = []
        sizes: list[int] = []
        while waiting and len(sizes) < MAX_OPEN_FLOWS and sum(sizes) < MAX_FLOW_BYTES:
            async with task_group() as tasks:
                some = [waiting.popleft() for _ in range(min(self._config.concurrency, len(waiting)))]
                opening = [tasks.create_task(self._job_to_do(*each)) for each in some]
            opened = [job for task in opening if (job := task.result())]
            jobs += opened
            sizes += [file.num_bytes for job in opened if isinstance(file := job.document.file, FlowDocument)]
        return jobs

    async def _is_kept(self, job: Job) -> bool:
        if is_current := bool(job.numbers) and await self._outputs.is_current(job):
            self._progress.up_to_date(job.path, self._markdown_of(job), len(job.numbers))
        return is_current

    async def _job_to_do(self, path: Path, known: Input) -> DocumentJob | None:
        try:
            job = await self._open(path, known, self._ranges)
        except DocumentError as error:
            remedy = " with --password" if error.fault is Fault.ENCRYPTED else ""
            self._not_parsed(path, known, f"{error}{remedy}")
            return None
        if await self._is_kept(job):
            job.document.close()
            return None
        if self._output_options.pdf and job.document.flows:
            self._progress.needs_no_pdf(path)
        return job

    def _not_parsed(self, path: Path, known: Input, reason: str) -> None:
        self._inventory.note_problem(known, reason)
        self._progress.not_parsed(path, reason)

    def _no_pdf(self, job: DocumentJob, error: DocumentError) -> None:
        reason = f"no searchable PDF: {error}"
        self._inventory.note_problem(job.input, reason)
        self._progress.problem(job.path, reason)

    def _unopened(self, path: Path, known: Input) -> Job:
        """With no pages, unless an earlier run has counted them."""
        options = self._options
        markup = self._reader.markup
        settings: list[object] = [markup.name, options.prompt, options.request_options]
        if markup.needs_layout and options.prompt is None:
            settings.append(self._engine_config.layout_model)
        if not options.checks:
            settings.append("unchecked")
        numbers = []
        with suppress(DocumentError):
            numbers = select_pages(self._store.written(known.name).num_pages, self._ranges)
        return Job(
            path=path,
            input=known,
            numbers=numbers,
            outputs=self._flow_options if seems_to_flow(path) else self._output_options,
            store=self._store,
            identify=self._model.identify,
            settings=settings,
            read=options.read,
        )

    async def _open(self, path: Path, known: Input, ranges: list[range] | None) -> DocumentJob:
        options = self._options
        document = await open_file(
            self._pool,
            path,
            self._reader.markup.resolution,
            password=options.password,
            max_pixels=self._engine_config.max_pixels,
        )
        self._documents.callback(document.close)
        job = self._unopened(path, known)
        job.outputs = self._flow_options if document.flows else self._output_options  # a name may mislead
        try:
            job.numbers = select_pages(document.num_pages, ranges)
        except DocumentError:
            document.close()
            raise
        # To look for replies the model must be fetched, so that is left undone where the file may suffice.
        may_inherit = self._store.written(known.name).is_inherited or (
            isinstance(document.file, FileDocument) and not (options.reads_file and document.file.is_pdf)
        )
        return DocumentJob(**vars(job), document=document, may_inherit=may_inherit)

    async def _cleaning_job(self, known: Input) -> DocumentJob | None:
        """Makes an earlier release's output again, if its input is there and its replies are this model's."""
        record = self._store.written(known.name)
        try:
            job = await self._open(known.file, known, [range(n, n + 1) for n in record.numbers])
        except DocumentError:
            return None
        job.outputs = OutputOptions(page_markers=record.page_markers)
        return job if await job.find_key() == self._store.written(known.name).pages_key else None

    async def _parse(self, jobs: list[DocumentJob]) -> list[DocumentJob]:
        """Pages of all documents are in flight together. Returns the jobs that must be done again."""
        job_of = {id(job.document): job for job in jobs}
        for job in jobs:
            job.outputs = self._outputs.with_kept_kinds(job)
            if job.outputs.pdf:
                try:
                    self._pdfs[job] = await SearchablePdf.start(job.document)
                except DocumentError as error:
                    self._no_pdf(job, error)
        wanted = (
            PageJob(
                job.document,
                number,
                StoredTranscript(job, number),
                job.outputs.html or job.outputs.docling or job.outputs.fields,
            )
            for job in jobs
            for number in job.numbers
            if job not in self._given_up
        )
        activities: Activities = {}

        def in_flight() -> PagesInFlight:
            return [(job_of[id(page.document)].path, page.number, each) for page, each in activities.items()]

        again = []
        pages = parse_pages(
            self._reader, wanted, concurrency=lambda: self._config.concurrency, activities=activities
        )
        async with task_group() as tasks, aclosing(pages):
            watching = tasks.create_task(self._progress.watch(in_flight))
            async for page_job, page in pages:
                job = job_of[id(page_job.document)]
                self._progress.page_read(job.path, page, is_reused=page_job.transcript.is_all_recalled)
                if job not in self._given_up and await self._write(job, page) is Outcome.TO_BE_REDONE:
                    again.append(job)
            watching.cancel()
        return again

    async def _write(self, job: DocumentJob, page: ParsedPage) -> Outcome | None:
        """None until the document's last page."""
        if job not in self._staged:
            self._staged[job] = StagedFiles(job, self._pdfs.pop(job, None))
        staged = self._staged[job]
        outcome = None
        try:
            await staged.add(page)
            if not staged.is_finished:
                return None
            outcome = self._outputs.install(job, staged)
        except (DocumentError, OSError, sqlite3.Error):
            raise  # the next document would fare no better
        except Exception as error:
            self._given_up.add(job)
            self._not_parsed(job.path, job.input, describe_bug(error))
        self._staged.pop(job).close()
        if outcome in (Outcome.WRITTEN, Outcome.WITHHELD):  # otherwise its pages may still be asked for
            job.document.close()
        if staged.pdf_error:
            self._no_pdf(job, staged.pdf_error)
        if outcome is Outcome.WRITTEN:
            self._progress.written(job.path, self._markdown_of(job), list(staged.incomplete))
        elif outcome is Outcome.WITHHELD:
            pages = format_pages(list(staged.incomplete))
            self._inventory.note_problem(job.input, f"page {pages} had problems, so the earlier outputs stay")
            self._progress.withheld(job.path, self._markdown_of(job), list(staged.incomplete))
        return outcome

    def _markdown_of(self, job: Job) -> Path:
        return self._folder / (job.name + SUFFIXES["markdown"])
