"""A document's files, made from its stored pages one page at a time."""

import asyncio
import os
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import msgspec

from mmserve.documents.batch.store import FIGURES_SUFFIX, STORE_FOLDER, SUFFIXES, OutputRecord, Store
from mmserve.documents.blocks import Reading
from mmserve.documents.pages.document import FileDocument
from mmserve.documents.render import report
from mmserve.documents.render.markdown import page_markdown
from mmserve.errors import DocumentError

JSON_VERSION = 1


@dataclass(kw_only=True)
class DocumentJob:
    document: FileDocument
    numbers: list[int]  # of the pages wanted
    pending: set[int]  # those that the model has yet to read
    key: str  # of its pages in the store
    name: str  # of its output files


@contextmanager
def atomic_write(folder: Path, name: str) -> Iterator[BinaryIO]:
    partial = folder / STORE_FOLDER / f"{uuid.uuid4().hex}.partial"
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        (folder / name).parent.mkdir(exist_ok=True)
        partial.replace(folder / name)
    finally:
        partial.unlink(missing_ok=True)


def draw_page(folder: Path, job: DocumentJob, number: int, reading: Reading, *, as_html: bool) -> str:
    """Saves the page's figures and names them in their blocks. Returns its HTML, if that is wanted."""
    figures = [block for block in reading.blocks if block.type == "figure"]
    image = None
    if figures or as_html:
        try:
            image = job.document.render(number).image
        except DocumentError as error:
            reading.problems = reading.problems or [f"lacks its pictures: {error}"]
    for index, block in enumerate(figures, 1):
        if image and (figure := report.crop_figure(image, block)):
            block.file = f"{job.name}{FIGURES_SUFFIX}/page-{number}-{index}.png"
            with atomic_write(folder, block.file) as file:
                figure.save(file, "PNG")
    return report.page_html(number, image, reading) if as_html else ""


async def write_outputs(store: Store, job: DocumentJob, kinds: set[str]) -> list[int]:
    """Returns the numbers of the pages that are not whole."""
    folder = store.folder
    before = store.written(job.name)
    present = {name for name in before.files if (folder / name).exists()}
    # A kind that an earlier run wrote is kept up to date, so that the files never disagree.
    names = {
        kind: job.name + end for kind, end in SUFFIXES.items() if kind in kinds or job.name + end in present
    }
    if (before.key, before.numbers) == (job.key, job.numbers) and present >= {*names.values(), *before.files}:
        return []
    store.set_written(
        job.name, OutputRecord(files=before.files)
    )  # a run killed from here on writes them again
    made = list(names.values())
    flagged = []
    with ExitStack() as stack:
        files = {kind: stack.enter_context(atomic_write(folder, name)) for kind, name in names.items()}

        def write(kind: str, text: str) -> None:
            if kind in files:
                files[kind].write(text.encode(errors="replace"))

        def as_json(value: object) -> str:
            return msgspec.json.encode(value).decode()

        source = job.document.path.name.encode(errors="replace").decode()
        write("json", f'{{"version":{JSON_VERSION},"source":{as_json(source)},"pages":[')
        write("html", report.report_head(source))
        for number in job.numbers:
            reading = store.get(job.key, number)
            assert reading
            write(
                "html",
                await asyncio.to_thread(draw_page, folder, job, number, reading, as_html="html" in files),
            )
            if markdown := page_markdown(number, reading):
                write("markdown", ("\n" if files["markdown"].tell() else "") + markdown + "\n")
            blocks = [{"page": number, **msgspec.to_builtins(block)} for block in reading.blocks]
            page = as_json({"page": number, "problems": reading.problems, "blocks": blocks})
            write("json", f"\n{page}" + ("\n]}\n" if number == job.numbers[-1] else ","))
            write("raw", "\n".join([f"===== page {number} =====", *reading.raw, ""]))
            made += [block.file for block in reading.blocks if block.file]
            flagged += [number] if reading.problems else []
    for stale in present.difference(made):
        (folder / stale).unlink()
    with suppress(OSError):
        (folder / (job.name + FIGURES_SUFFIX)).rmdir()  # only if it is now empty
    store.set_written(job.name, OutputRecord(key="" if flagged else job.key, numbers=job.numbers, files=made))
    return flagged
