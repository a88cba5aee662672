"""Temporary folders that end with this process, however that ends."""

import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mmserve.documents.source.nameless import no_room

# It reads a pipe that nobody writes to, and which the kernel closes even after `kill -9`.
JANITOR = 'trap "" TERM; read -r line; rm -rf -- "$0"'
MEMORY_FOLDER = "/dev/shm"
MIN_FREE_BYTES = 2**30


def memory_folder() -> str | None:
    """None if it has too little room, as in a container by default."""
    is_usable = os.access(MEMORY_FOLDER, os.W_OK) and shutil.disk_usage(MEMORY_FOLDER).free >= MIN_FREE_BYTES
    return MEMORY_FOLDER if is_usable else None


class ScratchSpace:
    def __init__(self) -> None:
        self._roots: dict[str, str] = {}  # by the folder that each lies in
        self._janitors: list[subprocess.Popen[bytes]] = []

    @contextmanager
    def folder(self, *, is_in_memory: bool) -> Iterator[Path]:
        try:
            path = self.new_folder((is_in_memory and memory_folder()) or tempfile.gettempdir())
        except OSError as error:
            raise no_room(error) from None
        try:
            yield path
        finally:
            shutil.rmtree(path, ignore_errors=True)

    def new_folder(self, within: str) -> Path:
        if not os.path.isdir(self._roots.get(within, "")):  # the system clears old ones away
            root = self._roots[within] = tempfile.mkdtemp(prefix="mmserve-", dir=within)
            command = ["/bin/sh", "-c", JANITOR, root]
            self._janitors.append(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        return Path(tempfile.mkdtemp(dir=self._roots[within]))

    def close(self) -> None:
        while self._janitors:
            self._janitors.pop().communicate(b"\n")
