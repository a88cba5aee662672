"""What an output folder remembers between runs: finished pages, and which input owns which name."""

import os
import sqlite3
import unicodedata
from itertools import count
from pathlib import Path

import msgspec

from mmserve.documents.blocks import Reading
from mmserve.errors import DocumentError

FORMAT_VERSION = 1
STORE_FOLDER = ".mmserve"
FIGURES_SUFFIX = "_figures"
SUFFIXES = {"markdown": ".md", "json": ".json", "raw": ".raw.txt", "html": ".html"}
MAX_NAME_BYTES = 200
# A page's key is a hash of the file's bytes, the model and the options.
SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS pages (key TEXT, number INT, whole INT, reading BLOB, PRIMARY KEY (key, number));
CREATE TABLE IF NOT EXISTS outputs (
    folded_name TEXT PRIMARY KEY, name TEXT, source BLOB UNIQUE, digest TEXT, written BLOB
);
CREATE INDEX IF NOT EXISTS output_names ON outputs (name);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class OutputRecord(msgspec.Struct):
    """What a document's output files were last made from."""

    key: str = ""  # empty unless every page was whole
    numbers: list[int] = []
    files: list[str] = []
    page_markers: bool = False


class Store:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        (folder / STORE_FOLDER).mkdir(parents=True, exist_ok=True)
        path = folder / STORE_FOLDER / "pages.sqlite"
        try:
            self._db = sqlite3.connect(path, timeout=60)
            [version] = self._db.execute("PRAGMA user_version").fetchone()
            if version == 0:
                self._db.executescript(SCHEMA)
        except sqlite3.Error as error:
            raise DocumentError(
                f"{path} cannot be used ({error}); move it away or choose another -o"
            ) from None
        if version > FORMAT_VERSION:
            self.close()
            raise DocumentError(f"{path} is from a newer mmserve; upgrade, or choose another -o")

    def close(self) -> None:
        self._db.close()

    def whole_pages(self, key: str) -> set[int]:
        return {row[0] for row in self._db.execute("SELECT number FROM pages WHERE key = ? AND whole", [key])}

    def rename_key(self, *, old: str, new: str) -> None:
        """Moves pages to a new key. Their output files stay up to date, and so are not written again."""
        with self._db:
            moved = self._db.execute("UPDATE OR IGNORE pages SET key = ? WHERE key = ?", [new, old]).rowcount
        if moved:
            query = "SELECT name FROM outputs WHERE instr(CAST(written AS TEXT), ?)"
            for [name] in self._db.execute(query, [old]).fetchall():
                self.set_written(name, msgspec.structs.replace(self.written(name), key=new))

    def get(self, key: str, number: int) -> Reading | None:
        row = self._db.execute(
            "SELECT reading FROM pages WHERE key = ? AND number = ?", [key, number]
        ).fetchone()
        return msgspec.json.decode(row[0], type=Reading) if row else None

    def put(self, key: str, number: int, reading: Reading) -> None:
        """A second try that fares worse does not replace the first."""

        def rank(attempt: Reading) -> tuple[bool, int]:
            return not attempt.problems, sum(len(block.text) for block in attempt.blocks)

        if (earlier := self.get(key, number)) and rank(earlier) > rank(reading):
            return
        with self._db:
            row = [key, number, not reading.problems, msgspec.json.encode(reading)]
            self._db.execute("REPLACE INTO pages VALUES (?, ?, ?, ?)", row)

    def claim_name(self, path: Path, digest: str) -> str:
        """The stem, or `stem-2` and so on if another input or a file that is not ours has it."""
        # Relative, so that a tree which holds both inputs and outputs can be moved.
        source = os.fsencode(os.path.relpath(path.resolve(), self.folder.resolve()))
        stem = path.stem.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")  # another run may be claiming names too
            update = "UPDATE outputs SET digest = ? WHERE source = ?"
            self._db.execute(update, [digest, source])
            if row := self._db.execute("SELECT name FROM outputs WHERE source = ?", [source]).fetchone():
                return str(row[0])
            for number in count(1):
                name = stem if number == 1 else f"{stem}-{number}"
                folded = unicodedata.normalize("NFC", name).casefold()  # as some file systems compare
                query = "SELECT name, source, digest FROM outputs WHERE folded_name = ?"
                if owner := self._db.execute(query, [folded]).fetchone():
                    owner_name, owner_source, owner_digest = owner
                    has_moved = (
                        owner_digest == digest and not (self.folder / os.fsdecode(owner_source)).exists()
                    )
                    if has_moved:
                        self._db.execute(
                            "UPDATE outputs SET source = ? WHERE folded_name = ?", [source, folded]
                        )
                        return str(owner_name)
                elif not any(
                    (self.folder / (name + end)).exists() for end in (*SUFFIXES.values(), FIGURES_SUFFIX)
                ):
                    break
            self._db.execute("INSERT INTO outputs VALUES (?, ?, ?, ?, '{}')", [folded, name, source, digest])
            return name

    def written(self, name: str) -> OutputRecord:
        [data] = self._db.execute("SELECT written FROM outputs WHERE name = ?", [name]).fetchone()
        return msgspec.json.decode(data, type=OutputRecord)

    def set_written(self, name: str, written: OutputRecord) -> None:
        with self._db:
            self._db.execute(
                "UPDATE outputs SET written = ? WHERE name = ?", [msgspec.json.encode(written), name]
            )
