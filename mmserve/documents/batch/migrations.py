"""Brings the store of any release to today's format.

Format 1 kept each page's checked blocks, which may hold text that the PDF hides. Only the model's replies are kept.
"""

import html
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path

import msgspec

from mmserve.documents.batch.records import FORMAT_VERSION, OutputRecord, StoredPage, decode
from mmserve.documents.findings import Status
from mmserve.documents.model import Block, Reading
from mmserve.documents.options import SUFFIXES
from mmserve.documents.parsed import ParsedDocument, ParsedPage
from mmserve.documents.read.transcript import ChatReply
from mmserve.documents.render.markdown import page_markdown
from mmserve.documents.source.document import file_digest
from mmserve.documents.text import fold

# A page's key is a hash of the file's bytes, the model and the options.
SCHEMA = (
    "CREATE TABLE replies (key TEXT, number INT, page BLOB, PRIMARY KEY (key, number))",
    "CREATE TABLE IF NOT EXISTS outputs "
    "(folded_name TEXT PRIMARY KEY, name TEXT, source BLOB UNIQUE, digest TEXT, written BLOB)",
    "CREATE INDEX IF NOT EXISTS output_names ON outputs (name)",
)
# A row of `outputs` is an input. Its `source` is the file's path, and its `listing` the rest of an `Input`.
SINCE_FORMAT_3 = (
    "ALTER TABLE outputs ADD COLUMN listing TEXT",
    "ALTER TABLE outputs ADD COLUMN is_reported INT DEFAULT 0",
    "CREATE TABLE passed_over (path BLOB PRIMARY KEY, root BLOB, place BLOB, reason TEXT)",
)
# What format 1's readings do not tell of their Markdown: figures' names, comments, links and headings' levels.
NOT_IN_READINGS = re.compile(
    r"(?:!\[(?:\\.|[^\]])*\]\([^)]*\)|<!--.*?-->)\n*|\]\((?:https?|mailto):[^)]*\)|\\?[\[\]]|</?a\b[^>]*>|(?m:^#+)"
)


class OldReading(msgspec.Struct):
    """Of version 1 or 2, which differ only in how their blocks were made."""

    blocks: list[Block] = []
    raw: list[str] = []
    problems: list[str] = []
    repairs: list[str] = []
    rotation: int = 0

    @property
    def has_failed(self) -> bool:
        starts = ("failed:", "was cut off by the server", "has no layout")
        return any(problem.startswith(starts) for problem in self.problems)

    @property
    def has_layer_text(self) -> bool:
        lettering = (block.text for block in self.blocks if block.type == "figure")
        return bool(
            self.repairs or any("text layer" in problem for problem in self.problems) or any(lettering)
        )

    def as_page(self) -> StoredPage:
        """Why a reply ended was not kept. If one ended early, it was the longest."""
        was_cut = any(re.search("cut off|loop", note) for note in self.problems + self.repairs)
        cut = max(self.raw, key=len) if was_cut else None
        replies = [
            ChatReply(text=text, finish_reason="length" if text is cut else "stop") for text in self.raw
        ]
        return StoredPage(inherited=replies, inherited_rotation=self.rotation, is_settled=not self.problems)


class OldRecord(msgspec.Struct):
    key: str = ""  # empty unless every page was complete
    numbers: list[int] = []
    files: list[str] = []
    page_markers: bool = False
    # Releases before 1acbd48 wrote none of the rest.
    chunk_size: int = 0
    pages_key: str = ""
    input_digest: str = ""
    digests: dict[str, list[str]] | None = None


def files_of(written: bytes) -> dict[str, list[str]]:
    """Of a row of `outputs` in any format, each with the digests that are known."""
    record = decode(written, OldRecord)
    return {file: [] for file in record.files} | (record.digests or {})


def migrate(db: sqlite3.Connection, version: int, folder: Path, *, written_ns: int) -> None:
    """All or nothing. `written_ns` is when the store was last written."""
    if version == FORMAT_VERSION:
        return
    db.execute("PRAGMA secure_delete = ON")  # or the dropped blocks would stay in the file
    with db:
        db.execute("BEGIN IMMEDIATE")
        for statement in (*(SCHEMA if version < 2 else ()), *SINCE_FORMAT_3):
            db.execute(statement)
        if version == 1:
            FromFormat1(db, folder, written_ns).run()
        db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
    if version == 1:
        db.execute("VACUUM")  # rows that the earlier release replaced may still lie in free pages


class FromFormat1:
    def __init__(self, db: sqlite3.Connection, folder: Path, written_ns: int) -> None:
        self._db = db
        self._folder = folder
        self._written_ns = written_ns

    def run(self) -> None:
        db = self._db
        for key, number, data in db.execute("SELECT key, number, reading FROM pages"):
            reading = decode(data, OldReading)
            if reading.raw and not reading.has_failed:  # a failed page was to be read again anyway
                page = msgspec.json.encode(reading.as_page())
                db.execute("INSERT INTO replies VALUES (?, ?, ?)", [key, number, page])
        rows = db.execute("SELECT name, digest, written FROM outputs").fetchall()
        olds = [(name, digest, decode(data, OldRecord)) for name, digest, data in rows]
        named = {key for _, _, old in olds for key in (old.key, old.pages_key)}
        unnamed = [key for [key] in db.execute("SELECT DISTINCT key FROM pages") if key not in named]
        unclaimed = unnamed
        for name, digest, old in reversed(olds):
            record = self._record(name, old, unnamed)
            record.input_digest = old.input_digest or digest
            if not record.pages_key or old.input_digest not in ("", digest):
                # A run was cut short, and nothing says which replies are whose. Its last document keeps them all.
                record.unfinished_keys, unclaimed = unclaimed, []
            db.execute("UPDATE outputs SET written = ? WHERE name = ?", [msgspec.json.encode(record), name])
        db.execute("DROP TABLE pages")

    def _readings(self, key: str, numbers: list[int]) -> Iterator[tuple[int, OldReading]]:
        wanted = set(numbers)
        query = "SELECT number, reading FROM pages WHERE key = ? ORDER BY number"
        for number, data in self._db.execute(query, [key]):
            if number in wanted:
                yield number, decode(data, OldReading)

    def _record(self, name: str, old: OldRecord, unnamed: list[str]) -> OutputRecord:
        record = OutputRecord(
            pages_key=old.pages_key or old.key,
            numbers=old.numbers,
            page_markers=old.page_markers,
            chunk_size=old.chunk_size,
            digests={file: (old.digests or {}).get(file, []) for file in old.files},
            is_inherited=True,
        )
        if old.digests is None:
            self._recognise_files(name + SUFFIXES["markdown"], record, [old.key] if old.key else unnamed)
        for number, reading in self._readings(record.pages_key, record.numbers):
            record.may_hold_hidden_text |= reading.has_layer_text
            if reading.problems:
                record.incomplete[number] = Status.FAILED if reading.has_failed else Status.FLAGGED
        return record

    def _recognise_files(self, markdown: str, record: OutputRecord, keys: list[str]) -> None:
        """Without digests, the Markdown must say what some key's pages do. It was written after the other files."""
        paths = {file: self._folder / file for file in record.digests if (self._folder / file).is_file()}
        if markdown not in paths:
            return
        times = {file: path.stat().st_mtime_ns for file, path in paths.items()}
        found = NOT_IN_READINGS.sub("", paths[markdown].read_text("utf-8", errors="replace"))
        # The first release escaped and spaced in another way, so a file older than the store may differ in that.
        is_old = times[markdown] <= self._written_ns
        for key in keys:
            if any(
                found.rstrip("\n") == text.rstrip("\n") or (is_old and letters(found) == letters(text))
                for text in self._markdowns(key, record.numbers)
            ):
                record.pages_key = key
                record.unproven = [file for file in paths if times[file] <= times[markdown]]
                record.digests |= {file: [file_digest(paths[file])] for file in record.unproven}
                return

    def _markdowns(self, key: str, numbers: list[int]) -> Iterator[str]:
        """With blocks joined across breaks, and without, as the first release wrote them."""
        pages = [
            ParsedPage(number, None, Reading(old.blocks)) for number, old in self._readings(key, numbers)
        ]
        if pages and len(pages) == len(numbers):
            yield NOT_IN_READINGS.sub("", ParsedDocument(pages).markdown)
            yield NOT_IN_READINGS.sub(
                "", "\n\n".join(page_markdown(page.number, page.reading) for page in pages)
            )


def letters(markdown: str) -> str:
    return fold(html.unescape(re.sub(r"</?t\w*\b[^>]*>", "", markdown)))
