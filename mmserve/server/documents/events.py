"""What is made of an upload: a series of events, which are streamed, kept by a job, or gathered into one reply."""

import asyncio
import io
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from pathlib import PurePosixPath

import msgspec
import pybase64

from mmserve.documents.assembler import Assembler, make_writers
from mmserve.documents.findings import Kind, Status, sentences
from mmserve.documents.options import FIGURES_SUFFIX
from mmserve.documents.parsed import ParsedPage
from mmserve.documents.render.figures import extract_figures
from mmserve.documents.render.html import PREVIEW_SIZE, block_html
from mmserve.documents.render.json import page_dict, verdict_dict
from mmserve.documents.render.writers import DocumentWriter
from mmserve.documents.searchable.writer import SearchablePdf
from mmserve.errors import DocumentError, InvalidRequest
from mmserve.server.documents.form import ParseForm
from mmserve.server.documents.uploads import ReplyBudget, Upload, explained
from mmserve.server.replies import Json

PROGRESS_SECONDS = 1.0
PREVIEW_QUALITY = 80
PDF_PIECE_BYTES = 3 << 18  # a multiple of 3, so that the pieces of base64 can be joined
LATE_KINDS = (Kind.INTERNAL_ERROR, Kind.LACKS_PICTURES)
PAGE_FIELDS = ("page", "status", "findings", "problems", "repairs", "raw")  # in a reply that is not streamed

Writers = dict[str, DocumentWriter]


def form_writers(form: ParseForm) -> Writers:
    """Blocks for a second when it first imports docling-core. The replies go with their pages instead."""
    try:
        return make_writers(replace(form.outputs, raw=False), form.name)
    except DocumentError as error:
        raise InvalidRequest(str(error), "docling") from None


def preview(page: ParsedPage) -> Json:
    """Upright, as the page was read. Its figures are sent apart."""
    shown: Json = {
        "html": [block_html(msgspec.structs.replace(block, picture=b""), None) for block in page.blocks],
        "boxes": [block.box and block.box.turned(page.rotation) for block in page.blocks],
        "remarks": sentences(page.findings, Status.VERIFIED, Status.UNVERIFIED),
    }
    if page.image:
        image = page.image.rotate(-page.rotation, expand=True)
        image.thumbnail(PREVIEW_SIZE)
        jpeg = io.BytesIO()
        image.save(jpeg, "JPEG", quality=PREVIEW_QUALITY)
        shown.update(
            jpeg=pybase64.b64encode_as_string(jpeg.getvalue()), width=image.width, height=image.height
        )
    return shown


def page_event(page: ParsedPage, form: ParseForm, stem: str) -> Json:
    """Also names the page's figures in their blocks."""
    folder = stem + FIGURES_SUFFIX
    figures = extract_figures(page.number, page.image, page.reading, folder) if form.reply.figures else {}
    event = {
        "event": "page",
        **page_dict(page.number, page.reading),
        "drawn": page.image is not None,
        "markdown": page.markdown,
        "figures": {name: pybase64.b64encode_as_string(png) for name, png in figures.items()},
    }
    if form.outputs.raw:
        event["raw"] = page.raw
    if form.reply.preview:
        event["preview"] = preview(page)
    return event


async def upload_events(upload: Upload, form: ParseForm, writers: Writers) -> AsyncGenerator[Json, None]:
    stem = PurePosixPath(form.name).stem
    try:
        pdf = await SearchablePdf.start(upload.document) if form.outputs.pdf else None
    except DocumentError as error:
        raise explained(error, "no_pdf") from None
    yield {
        "event": "start",
        "source": form.name,
        "stem": stem,
        "num_pages": upload.document.num_pages,
        "pages": upload.numbers,
    }
    assembler = Assembler(upload.document, upload.numbers, writers)
    async with aclosing(upload.pages()) as pages:
        async for page in pages:
            yield await asyncio.to_thread(page_event, page, form, stem)
            async with aclosing(assembler.add(page.number, page.reading, page.image)) as pieces:
                async for kind, text in pieces:
                    yield {"event": "output", "kind": kind, "text": text}
            if pdf:
                await asyncio.to_thread(pdf.add, page.number, page.reading)
    done: Json = {"event": "done"}
    if pdf:
        try:
            data = await pdf.as_bytes()
        except DocumentError as error:  # it must not cost the other outputs
            done["pdf_error"] = str(error)
        else:
            for start in range(0, len(data), PDF_PIECE_BYTES):
                text = pybase64.b64encode_as_string(data[start : start + PDF_PIECE_BYTES])
                yield {"event": "output", "kind": "pdf", "text": text}
    # A page may also fail as it is written, which is after its own event.
    failed = [
        {"page": number, **verdict_dict(reading)}
        for number, reading in assembler.incomplete.items()
        if any(each.kind in LATE_KINDS for each in reading.findings)
    ]
    yield done | {"failed": failed} if failed else done


def progress_event(upload: Upload) -> Json:
    pages = [
        {"page": job.number, "stage": activity.stage, "tokens": activity.num_tokens}
        for job, activity in upload.activities.items()
    ]
    return {"event": "progress", "pages": pages, "queue_position": upload.queue_position()}


async def with_progress(events: AsyncGenerator[Json, None], upload: Upload) -> AsyncGenerator[Json, None]:
    """Adds an event at a steady pace, which also keeps a proxy from timing out."""
    clock = asyncio.get_running_loop().time
    due = clock() + PROGRESS_SECONDS
    coming = asyncio.ensure_future(anext(events, None))
    try:
        while True:
            await asyncio.wait([coming], timeout=due - clock())
            if clock() >= due:
                yield progress_event(upload)
                due = clock() + PROGRESS_SECONDS
            if coming.done():
                if (event := coming.result()) is None:
                    return
                yield event
                coming = asyncio.ensure_future(anext(events, None))
    finally:
        coming.cancel()
        await asyncio.gather(coming, return_exceptions=True)
        await events.aclose()


async def whole_reply(events: AsyncGenerator[Json, None], budget: ReplyBudget) -> Json:
    pages: dict[int, Json] = {}
    figures: dict[str, str] = {}
    outputs: dict[str, list[str]] = {"markdown": []}
    not_made: Json = {}
    async with aclosing(events):
        source = (await anext(events))["source"]
        async for event in events:
            if event["event"] == "page":
                budget.spend(sum(map(len, [*event["figures"].values(), *event.get("raw", ())])))
                pages[event["page"]] = {name: event[name] for name in PAGE_FIELDS if name in event}
                figures |= event["figures"]
            elif event["event"] == "output":
                budget.spend(len(event["text"]))
                outputs.setdefault(event["kind"], []).append(event["text"])
            elif event["event"] == "done":
                for page in event.get("failed", []):
                    pages[page["page"]] |= page
                if "pdf_error" in event:
                    not_made = {"pdf": None, "pdf_error": event["pdf_error"]}
    documents = {kind: as_json_value(kind, "".join(pieces)) for kind, pieces in outputs.items()}
    return {
        "source": source,
        "pages": [pages[number] for number in sorted(pages)],
        **documents,
        **not_made,
        "figures": figures,
    }


def as_json_value(kind: str, text: str) -> object:
    """An output that is JSON already goes into the reply as it is, not as a string."""
    if kind == "chunks":
        return [msgspec.Raw(line) for line in text.split("\n") if line]
    return msgspec.Raw(text) if kind in ("json", "docling", "fields") else text
