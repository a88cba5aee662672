"""What an output folder remembers between runs: the model's replies, and which input owns which name."""

import fcntl
import json
import os
import sqlite3
import unicodedata
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import msgspec

from mmserve.documents.batch.journal import write_ahead_log
from mmserve.documents.batch.manifest import LEFT_BEHIND, Change, listed_outputs
from mmserve.documents.batch.migrations import files_of, migrate
from mmserve.documents.batch.records import (
    FORMAT_VERSION,
    Input,
    OutputRecord,
    PassedOver,
    StoredPage,
    decode,
)
from mmserve.errors import DocumentError

STORE_FOLDER = ".mmserve"
REPLACED_FOLDER = "replaced"  # in the store's folder, as are the partial files
PARTIAL_SUFFIX = ".partial"
BUSY_SECONDS = 60
SELECT_INPUTS = "SELECT name, source, digest, listing, is_reported FROM outputs"


def store_path(folder: Path) -> Path:
    return folder / STORE_FOLDER / "pages.sqlite"


def folded(name: str) -> str:
    """As some file systems compare names."""
    return unicodedata.normalize("NFC", name).casefold()


class Store:
    """Open it with `open_store`."""

    def __init__(self, folder: Path, connection: sqlite3.Connection) -> None:
        self.folder = folder
        self.home = folder.resolve()
        self.path = store_path(folder)
        self._db = connection
        with self.locked():
            [version] = self._db.execute("PRAGMA user_version").fetchone()
            if version > FORMAT_VERSION:
                raise DocumentError(f"{self.path} is from a newer mmserve; upgrade, or choose another -o")
            migrate(self._db, version, folder, written_ns=self.path.stat().st_mtime_ns)

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other runs on this folder waiting."""
        descriptor = os.open(self.path.parent, os.O_RDONLY)
        try:
            with suppress(OSError):  # some network file systems cannot lock a folder
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            yield
        finally:
            os.close(descriptor)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Changes to inputs and to the files passed over need one. An inner one is a part of the outer."""
        if self._db.in_transaction:
            yield
            return
        with self._db:
            self._db.execute("BEGIN IMMEDIATE")
            yield

    def get(self, key: str, number: int) -> StoredPage:
        query = "SELECT page FROM replies WHERE key = ? AND number = ?"
        row = self._db.execute(query, [key, number]).fetchone()
        return decode(row[0], StoredPage) if row else StoredPage()

    def put(self, key: str, number: int, page: StoredPage, *, owner: str) -> None:
        """`owner` is the name of the outputs that will be made from it."""
        with self.transaction():
            if key not in (record := self.written(owner)).unfinished_keys:
                record.unfinished_keys.append(key)
                self.set_written(owner, record)
            self._db.execute(
                "REPLACE INTO replies VALUES (?, ?, ?)", [key, number, msgspec.json.encode(page)]
            )

    def rename_key(self, *, old: str, new: str) -> None:
        with self._db:
            moved = self._db.execute(
                "UPDATE OR IGNORE replies SET key = ? WHERE key = ?", [new, old]
            ).rowcount
            if moved:
                self._db.execute(
                    "UPDATE outputs SET written = CAST(replace(CAST(written AS TEXT), ?, ?) AS BLOB) "
                    "WHERE instr(CAST(written AS TEXT), ?)",
                    [old, new, old],
                )

    def first_stamps(self, stamps: str) -> str | None:
        """The earliest that are known for a checkpoint with the same contents."""
        self._db.execute("CREATE TABLE IF NOT EXISTS checkpoints (stamps TEXT PRIMARY KEY, contents TEXT)")
        rows = self._db.execute(
            "SELECT stamps FROM checkpoints WHERE contents = (SELECT contents FROM checkpoints WHERE stamps = ?) "
            "ORDER BY rowid",
            [stamps],
        ).fetchall()
        return str(rows[0][0]) if rows else None

    def add_stamps(self, stamps: str, contents: str) -> None:
        with self.transaction():
            self._db.execute("INSERT OR IGNORE INTO checkpoints VALUES (?, ?)", [stamps, contents])

    def keep_only(self, keys: Collection[str]) -> int:
        """Deletes all other pages, and gives their space back. Returns their count."""
        unwanted = {row[0] for row in self._db.execute("SELECT DISTINCT key FROM replies")}.difference(keys)
        with self._db:
            deleted = self._db.executemany("DELETE FROM replies WHERE key = ?", [[key] for key in unwanted])
        self._db.execute("VACUUM")
        self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # only then does the file shrink
        return max(deleted.rowcount, 0)

    def relative(self, path: Path) -> str:
        """So that a tree which holds both inputs and outputs can be moved."""
        return os.path.relpath(path, self.home)

    def is_empty(self) -> bool:
        return not self._db.execute("SELECT 1 FROM outputs").fetchone()

    def inputs(self) -> list[Input]:
        return [self._input(*row) for row in self._db.execute(SELECT_INPUTS)]

    def input_of(self, file: Path) -> Input | None:
        row = self._db.execute(f"{SELECT_INPUTS} WHERE source = ?", [self._packed(file)]).fetchone()
        return self._input(*row) if row else None

    def has_name(self, name: str) -> bool:
        return bool(
            self._db.execute("SELECT 1 FROM outputs WHERE folded_name = ?", [folded(name)]).fetchone()
        )

    def add(self, new: Input) -> None:
        self._db.execute(
            "INSERT INTO outputs (folded_name, name, written) VALUES (?, ?, '{}')",
            [folded(new.name), new.name],
        )
        self.update(new)

    def update(self, known: Input) -> None:
        listing = {
            name: getattr(known, name) for name in ("is_searched", "source", "was", "change", "problem")
        }
        paths = [self.relative(known.root), str(known.place), known.home and str(known.home)]
        self._db.execute(
            "UPDATE outputs SET source = ?, digest = ?, listing = ?, is_reported = ? WHERE name = ?",
            # Not by msgspec, since a path need not be UTF-8.
            [
                self._packed(known.file),
                known.digest,
                json.dumps([paths, listing]),
                known.is_reported,
                known.name,
            ],
        )

    def mark_reported(self) -> None:
        with self.transaction():
            self._db.execute("UPDATE outputs SET is_reported = 1 WHERE NOT is_reported")

    def passed_over(self) -> list[PassedOver]:
        rows = self._db.execute("SELECT root, place, reason FROM passed_over")
        return [
            PassedOver(self._absolute(root), Path(os.fsdecode(place)), reason) for root, place, reason in rows
        ]

    def pass_over(self, files: list[PassedOver]) -> None:
        rows = [
            (self._packed(each.root / each.place), self._packed(each.root), bytes(each.place), each.reason)
            for each in files
        ]
        self._db.executemany("REPLACE INTO passed_over VALUES (?, ?, ?, ?)", rows)

    def forget(self, files: list[PassedOver]) -> None:
        paths = [[self._packed(each.root / each.place)] for each in files]
        self._db.executemany("DELETE FROM passed_over WHERE path = ?", paths)

    def release_name(self, name: str) -> None:
        """Forgets the input of that name, and its files."""
        with self.transaction():
            self._db.execute("DELETE FROM outputs WHERE name = ?", [name])

    def written(self, name: str) -> OutputRecord:
        row = self._db.execute("SELECT written FROM outputs WHERE name = ?", [name]).fetchone()
        return decode(row[0], OutputRecord) if row else OutputRecord()

    def records(self) -> list[tuple[str, OutputRecord]]:
        rows = self._db.execute("SELECT name, written FROM outputs")
        return [(name, decode(data, OutputRecord)) for name, data in rows]

    def set_written(self, name: str, written: OutputRecord) -> None:
        with self.transaction():
            self._db.execute(
                "UPDATE outputs SET written = ? WHERE name = ?", [msgspec.json.encode(written), name]
            )

    def names_with_hidden_text(self) -> list[str]:
        """Of the outputs of earlier releases that still exist, and that took text from a PDF's layer unseen."""
        return [
            name
            for name, record in self.records()
            if record.may_hold_hidden_text and any((self.folder / file).exists() for file in record.digests)
        ]

    def _packed(self, path: Path) -> bytes:
        return os.fsencode(self.relative(path))

    def _absolute(self, path: str | bytes) -> Path:
        return Path(os.path.normpath(os.path.join(self.home, os.fsdecode(path))))

    def _input(self, name: str, path: bytes, digest: str, listing: str | None, is_reported: int) -> Input:
        try:
            file = self._absolute(path)
            fields: Any = json.loads(listing) if listing else ([file.parent, file.name, None], {})
            [root, place, home], rest = fields
            return Input(
                name=name,
                file=file,
                digest=digest,
                root=self._absolute(root),
                place=Path(place),
                home=home and Path(home),
                is_reported=bool(is_reported),
                change=Change(rest.pop("change", Change.NEW)),
                **rest,
            )
        except (ValueError, TypeError) as error:
            raise sqlite3.DatabaseError(f"a row cannot be read: {error}") from None


def recorded_files(folder: Path) -> dict[str, list[str]]:
    """Those that any release has written in an output folder, each with the digests that are known."""
    files: dict[str, list[str]] = {}
    if os.path.isfile(path := store_path(folder)):
        # Opened for writing, so that SQLite can undo what a killed run began.
        uri = f"{path.absolute().as_uri()}?mode=rw"
        with suppress(sqlite3.Error), closing(sqlite3.connect(uri, uri=True, timeout=BUSY_SECONDS)) as db:
            for [data] in db.execute("SELECT written FROM outputs"):
                files |= files_of(data)
            for [place] in db.execute("SELECT place FROM passed_over WHERE reason = ?", [LEFT_BEHIND]):
                files[os.fsdecode(place)] = []
    return files or {file: [] for file in listed_outputs(folder)}


def is_damage(error: sqlite3.Error) -> bool:
    """As opposed to a disk that is full, locked or read-only. A missing table gives the plain error code."""
    return not isinstance(error, sqlite3.OperationalError) or (
        getattr(error, "sqlite_errorcode", sqlite3.SQLITE_ERROR) == sqlite3.SQLITE_ERROR
    )


@contextmanager
def open_store(folder: Path) -> Iterator[Store]:
    """Damage may show at any query, so SQLite's errors are explained for as long as the store is open."""
    path = store_path(folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=BUSY_SECONDS)) as connection:
            with suppress(PermissionError):  # some file systems have no modes
                path.parent.chmod(0o700)
                path.chmod(0o600)
            store = Store(folder, connection)  # first, since a migration goes by the file's time
            with write_ahead_log(connection, path.parent):
                yield store
    except sqlite3.Error as error:
        if is_damage(error):
            raise DocumentError(
                f"{path} is damaged ({error}); move it away and run again, or choose another -o. Pages are "
                "then read again; the outputs that are there stay, and new ones go beside them as <stem>-2"
            ) from None
        raise DocumentError(
            f"pages cannot be kept in {path} ({error}); check its disk and permissions"
        ) from None
