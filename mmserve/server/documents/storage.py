"""Where a job's parts lie: in memory, or in a folder of its own below `--jobs-folder`."""

import fcntl
import logging
import os
import re
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

from mmserve.documents.batch.store import PARTIAL_SUFFIX, STORE_FOLDER, Store, store_path
from mmserve.errors import LoadError
from mmserve.server.replies import Refusal

logger = logging.getLogger(__name__)

JOB_FOLDER = re.compile(r"job-(?P<slot>[0-9a-f]{64})(?P<removed>\.removed)?")


def disk_failure(error: OSError | sqlite3.Error) -> Refusal:
    """Only the log has the path."""
    logger.error("a job cannot be kept: %s", error)
    cause = error.strerror if isinstance(error, OSError) else error
    message = f"the job cannot be kept ({cause}); check the disk of --jobs-folder"
    return Refusal(507, message, reason="disk_failed")


@contextmanager
def page_store(folder: Path) -> Iterator[Store]:
    """One job's own. It is written from the event loop, so a commit must not wait for the disk."""
    try:
        store_path(folder).parent.mkdir(0o700, exist_ok=True)
    except OSError as error:
        raise disk_failure(error) from None
    try:
        with closing(sqlite3.connect(store_path(folder))) as db:
            # Exclusive, since a shared log does not work on a network file system.
            db.executescript(
                "PRAGMA locking_mode=EXCLUSIVE; PRAGMA journal_mode=WAL; PRAGMA synchronous=NORMAL"
            )
            yield Store(folder, db)
    except sqlite3.Error as error:
        raise disk_failure(error) from None


class InMemory:
    folder = None

    def __init__(self) -> None:
        self._parts: dict[str, bytes] = {}

    def read(self, name: str) -> bytes:
        if name not in self._parts:
            raise FileNotFoundError(name)
        return self._parts[name]

    def write(self, name: str, data: bytes) -> None:
        self._parts[name] = data

    def drop(self, name: str) -> None:
        self._parts.pop(name, None)

    def remove(self) -> None:
        self._parts.clear()


class InFolder:
    """Its methods block. A part is there whole or not at all, however the process ends."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def sizes(self) -> dict[str, int]:
        files = (path for path in self.folder.iterdir() if path.is_file() and path.suffix != PARTIAL_SUFFIX)
        return {path.name: path.stat().st_size for path in files}

    def read(self, name: str) -> bytes:
        return (self.folder / name).read_bytes()

    def write(self, name: str, data: bytes) -> None:
        partial = self.folder / (name + PARTIAL_SUFFIX)
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(self.folder / name)

    def drop(self, name: str) -> None:
        if name == STORE_FOLDER:
            shutil.rmtree(self.folder / name, ignore_errors=True)
        else:
            (self.folder / name).unlink(missing_ok=True)

    def remove(self) -> None:
        """Renamed first, so that neither a late write nor a restart finds half a job."""
        with suppress(FileNotFoundError):
            shutil.rmtree(self.folder.rename(self.folder.with_suffix(".removed")), ignore_errors=True)


Storage = InMemory | InFolder


class JobsFolder:
    """One server's, for as long as this object lives. Whatever else lies in it is left alone."""

    def __init__(self, path: str) -> None:
        self._path = Path(path).expanduser().absolute()
        try:
            self._path.mkdir(0o700, parents=True, exist_ok=True)
            self._lock = (self._path / "jobs.lock").open("wb")
        except OSError as error:
            raise LoadError(
                f"--jobs-folder {path} cannot be written ({error.strerror}); name another"
            ) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise LoadError(f"another server uses --jobs-folder {path}; stop it, or name another") from None
        except OSError:
            pass  # some network file systems have no locks

    def close(self) -> None:
        self._lock.close()

    def create(self, slot: str) -> InFolder:
        (folder := self._path / f"job-{slot}").mkdir(0o700)
        return InFolder(folder)

    def find_all(self) -> dict[str, InFolder]:
        """By slot. Also ends the removals that were cut short."""
        found = {}
        for path in self._path.iterdir():
            if (name := JOB_FOLDER.fullmatch(path.name)) and name["removed"]:
                shutil.rmtree(path, ignore_errors=True)
            elif name:
                found[name["slot"]] = InFolder(path)
        return found
