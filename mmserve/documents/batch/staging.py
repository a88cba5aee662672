"""A document's files, written a page at a time in a folder apart from the user's."""

import asyncio
import errno
import os
import posixpath
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import aclosing, contextmanager
from pathlib import Path

from mmserve.documents.assembler import Assembler, make_writers
from mmserve.documents.batch.job import DocumentJob
from mmserve.documents.batch.records import worst
from mmserve.documents.batch.store import PARTIAL_SUFFIX, STORE_FOLDER
from mmserve.documents.findings import Status
from mmserve.documents.options import FIGURES_SUFFIX, SUFFIXES
from mmserve.documents.parsed import ParsedPage
from mmserve.documents.render.figures import extract_figures
from mmserve.documents.searchable.writer import SearchablePdf
from mmserve.documents.source.document import file_digest
from mmserve.errors import DocumentError


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """An error of `write` names no file by itself."""
    try:
        yield
    except OSError as error:
        raise DocumentError(
            f"{path} cannot be written ({error.strerror or error}); make room, or choose another -o"
        ) from None


class StagedFiles:
    """The files that the caller has not moved away are deleted by `close`."""

    def __init__(self, job: DocumentJob, pdf: SearchablePdf | None) -> None:
        self.digests: dict[str, str] = {}  # by the name that each is to have; filled after the last page
        self.pdf_error: DocumentError | None = None  # it costs none of the other files
        self._pdf = pdf
        self._job = job
        self._statuses: set[Status] = set()
        self._assembler = Assembler(job.document, job.numbers, make_writers(job.outputs, job.source))
        self._temporary = tempfile.TemporaryDirectory(
            PARTIAL_SUFFIX, dir=job.store.folder / STORE_FOLDER, ignore_cleanup_errors=True
        )
        self.folder = Path(self._temporary.name)

    @property
    def is_finished(self) -> bool:
        return self._assembler.is_finished

    @property
    def incomplete(self) -> dict[int, Status]:
        return {number: reading.status for number, reading in self._assembler.incomplete.items()}

    @property
    def status(self) -> Status:
        return worst([*self._statuses, *self.incomplete.values()])

    async def add(self, page: ParsedPage) -> None:
        """Takes pages in any order."""
        name = self._job.name
        self._statuses.add(page.status)
        if any(block.type == "figure" for block in page.blocks):
            await asyncio.to_thread(self._add_figures, page, name + FIGURES_SUFFIX)
        async with aclosing(self._assembler.add(page.number, page.reading, page.image)) as pieces:
            async for kind, text in pieces:
                self._append(name + SUFFIXES[kind], text.encode(errors="replace"))
        if self._pdf:
            self._pdf.add(page.number, page.reading)
            if self.is_finished:
                await self._save_pdf(self._pdf, self.folder / (name + SUFFIXES["pdf"]))
        if self.is_finished:
            await asyncio.to_thread(self._seal)

    def move(self, name: str, target: Path) -> None:
        target.parent.mkdir(parents=True, exist_ok=True)
        try:
            (self.folder / name).replace(target)
        except OSError as error:
            if error.errno != errno.EXDEV:
                raise
            # A folder under the output folder is another file system, or a link to one.
            beside = target.with_name(f".{self.folder.name}")
            try:
                shutil.copyfile(self.folder / name, beside).replace(target)
            finally:
                beside.unlink(missing_ok=True)

    def close(self) -> None:
        self._temporary.cleanup()

    async def _save_pdf(self, pdf: SearchablePdf, path: Path) -> None:
        try:
            await pdf.save(path)
        except DocumentError as error:
            self.pdf_error = error
            path.unlink(missing_ok=True)

    def _add_figures(self, page: ParsedPage, folder: str) -> None:
        above, beside = posixpath.split(folder)  # a link starts from the file that holds it
        for name, png in extract_figures(page.number, page.image, page.reading, beside).items():
            self._append(posixpath.join(above, name), png)

    def _append(self, name: str, data: bytes) -> None:
        path = self.folder / name
        with writing(self._job.store.folder / name):
            path.parent.mkdir(parents=True, exist_ok=True)
            with path.open("ab") as file:
                file.write(data)

    def _seal(self) -> None:
        """Gets each file onto the disk before it is renamed, so that a power cut leaves none half written."""
        for path in sorted(filter(Path.is_file, self.folder.rglob("*"))):
            name = path.relative_to(self.folder).as_posix()
            with writing(self._job.store.folder / name), path.open("rb") as file:
                os.fsync(file.fileno())
            self.digests[name] = file_digest(path)
