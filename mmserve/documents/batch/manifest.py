"""The file that tells other programs what an output folder holds: a line of JSON for each input."""

import os
from contextlib import suppress
from enum import StrEnum, auto
from pathlib import Path

import msgspec

MANIFEST = "mmserve-manifest.jsonl"  # not `.json`, which users' globs would take for a document's
# Statuses besides those of pages.
PENDING = "pending"
UNREAD = "unread"
SKIPPED = "skipped"
LEFT_BEHIND = "an earlier output of mmserve, which is no longer kept up to date"


class Change(StrEnum):
    NEW = auto()
    CHANGED = auto()
    UNCHANGED = auto()
    GONE = auto()


class Entry(msgspec.Struct, omit_defaults=True, kw_only=True):
    source: str
    was: str | None = None  # its earlier source
    path: str  # relative to the output folder
    sha256: str | None = None
    change: Change | None = None
    status: str
    reason: str | None = None
    pages: int | None = None
    incomplete: list[int] | None = None
    outputs: dict[str, str | None] | None = None  # each file's SHA-256, as it was written


def as_text(path: str | os.PathLike[str]) -> str:
    """A file's name need not be UTF-8."""
    return os.fspath(path).encode(errors="replace").decode()


def read_manifest(folder: Path) -> list[Entry]:
    """Raises `OSError` or `msgspec.DecodeError`."""
    return msgspec.json.Decoder(Entry).decode_lines((folder / MANIFEST).read_bytes())


def listed_outputs(folder: Path) -> list[str]:
    """It still tells our files from the user's once the store is lost."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return [
            file
            for entry in read_manifest(folder)
            for file in ([entry.path] if entry.reason == LEFT_BEHIND else entry.outputs or ())
        ]
    return []


def write_manifest(folder: Path, entries: list[Entry], *, partial: Path) -> None:
    """Leaves the file alone if it already says the same."""
    data = msgspec.json.Encoder().encode_lines(entries)
    with suppress(FileNotFoundError):
        if (folder / MANIFEST).read_bytes() == data:
            return
    with partial.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    partial.replace(folder / MANIFEST)
