"""Commits that do not wait for the disk, since the store is written from the event loop."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

# Runs share SQLite's write-ahead log through memory, which those on two machines cannot.
LOCAL_FILE_SYSTEMS = ("ext3", "ext4", "xfs", "btrfs", "zfs", "f2fs", "tmpfs", "overlay")


def is_local(folder: Path) -> bool:
    import psutil

    mounts = {Path(each.mountpoint): each.fstype for each in psutil.disk_partitions(all=True)}
    home = folder.resolve()
    return next((mounts[path] for path in (home, *home.parents) if path in mounts), "") in LOCAL_FILE_SYSTEMS


@contextmanager
def write_ahead_log(db: sqlite3.Connection, folder: Path) -> Iterator[None]:
    """A commit survives `kill -9`. A power cut may undo the last few, and damages nothing."""
    with suppress(sqlite3.OperationalError):  # another run is writing; commits are then only slower
        if is_local(folder) and db.execute("PRAGMA journal_mode=WAL").fetchone() == ("wal",):
            db.execute("PRAGMA synchronous=NORMAL")
            db.execute("PRAGMA user_version").fetchone()  # opens the log, so that no other run can end it
    try:
        yield
    finally:
        with suppress(sqlite3.Error):  # the last run to end leaves one file, which can be moved anywhere
            db.execute("PRAGMA busy_timeout=0")
            db.execute("PRAGMA journal_mode=DELETE")
