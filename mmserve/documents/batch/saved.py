"""Results that `mmserve parse --json` has saved, as documents again. No model or input is needed."""

import os
from pathlib import Path
from typing import Any

import msgspec

from mmserve.documents.batch.manifest import MANIFEST, Change, read_manifest
from mmserve.documents.findings import Finding, Kind, Status, failure
from mmserve.documents.model import Block, Reading
from mmserve.documents.options import SUFFIXES
from mmserve.documents.parsed import ParsedDocument, ParsedPage
from mmserve.documents.render.json import JSON_VERSION
from mmserve.errors import DocumentError

REMEDY = "run `mmserve parse` again with --json, which needs no model time"
JOINING_FIELDS = ("joined", "pages", "continuation")


class SavedPage(msgspec.Struct):
    page: int
    blocks: list[dict[str, Any]]
    status: Status = Status.UNVERIFIED
    findings: list[Finding] | None = None  # the first releases wrote only sentences
    problems: list[str] = []
    repairs: list[str] = []
    rotation: int = 0


class SavedDocument(msgspec.Struct):
    version: int
    source: str
    pages: list[SavedPage]


def block_of(saved: dict[str, Any]) -> Block:
    """As it was before it was joined, which each output does for itself."""
    fields = {name: value for name, value in saved.items() if name not in JOINING_FIELDS}
    cells = [cell | {"confidences": cell.get("unsure", [])} for cell in saved.get("cells", [])]
    fields |= {"cells": cells, "confidences": [] if cells else saved.get("unsure", [])}
    return msgspec.convert(fields | {"continues_previous": saved.get("continuation", False)}, Block)


def findings_of(page: SavedPage) -> list[Finding]:
    if page.findings is not None:
        return page.findings
    return [
        failure(Kind.REQUEST_FAILED, text.removeprefix("failed: "))
        if text.startswith("failed: ")
        else failure(Kind.SAVED_PROBLEM, text)
        for text in page.problems
    ] + [failure(Kind.SAVED_REPAIR, text) for text in page.repairs]


def page_of(page: SavedPage) -> ParsedPage:
    reading = Reading(
        blocks=list(map(block_of, page.blocks)),
        findings=findings_of(page),
        is_verified=page.status is Status.VERIFIED,
        rotation=page.rotation,
    )
    return ParsedPage(page.page, None, reading)


def load(path: str | os.PathLike[str]) -> ParsedDocument:
    """The document of a `<stem>.json`, or of the `<stem>.md` beside it. Raises `DocumentError`."""
    file = Path(path).expanduser()
    if file.is_dir():
        raise DocumentError(f"{file} is a folder; use load_folder")
    file = file.with_suffix(SUFFIXES["json"]) if file.suffix == SUFFIXES["markdown"] else file
    try:
        saved = msgspec.json.decode(file.read_text("utf-8-sig"), type=SavedDocument)
        if saved.version > JSON_VERSION:
            raise DocumentError(f"{file} is from a newer mmserve; upgrade")
        return ParsedDocument(map(page_of, saved.pages), name=saved.source)
    except OSError as error:
        raise DocumentError(
            f"{file} cannot be read ({error.strerror}); check the name, or {REMEDY}"
        ) from None
    except (msgspec.DecodeError, UnicodeError, TypeError, AttributeError) as error:
        raise DocumentError(
            f"{file} is not a saved result ({error}); name a <stem>.json that --json wrote"
        ) from None


def load_folder(path: str | os.PathLike[str]) -> dict[str, ParsedDocument]:
    """The documents of an output folder by their `source`, but for those that are gone. Raises `DocumentError`."""
    folder = Path(path).expanduser()
    if not (folder / MANIFEST).exists():
        return load_unlisted(folder)
    try:
        entries = read_manifest(folder)
    except (OSError, msgspec.DecodeError) as error:
        raise DocumentError(f"{folder / MANIFEST} cannot be read ({error}); {REMEDY}") from None
    documents = {}
    for entry in entries:
        if entry.outputs and entry.change is not Change.GONE:
            # The Markdown has the shortest name, and then the JSON.
            name = min(entry.outputs, key=lambda name: (len(name), not name.endswith(SUFFIXES["json"])))
            documents[entry.source] = document = load(folder / name)
            document.name = entry.source
    return documents


def load_unlisted(folder: Path) -> dict[str, ParsedDocument]:
    """An earlier release's outputs lie side by side, and two may have one source. The later goes by its file."""
    documents: dict[str, ParsedDocument] = {}
    for file in sorted(folder.glob(f"*{SUFFIXES['json']}"), key=lambda file: file.stem):
        if file.with_suffix(SUFFIXES["markdown"]).exists():
            document = load(file)
            if document.name in documents:
                document.name = file.name
            documents[document.name] = document
    if not documents:
        raise DocumentError(f"{folder} holds no saved results; check the name, or {REMEDY}")
    return documents
