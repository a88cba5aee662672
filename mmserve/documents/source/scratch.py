"""Temporary folders that end with this process, however that ends."""

import os
import subprocess
import tempfile
from pathlib import Path

# It reads a pipe that nobody writes to, and which the kernel closes even after `kill -9`.
JANITOR = 'trap "" TERM; read -r line; rm -rf -- "$0"'


class ScratchSpace:
    def __init__(self) -> None:
        self._roots: dict[str, str] = {}  # by the folder that each lies in
        self._janitors: list[subprocess.Popen[bytes]] = []

    def new_folder(self, within: str) -> Path:
        if not os.path.isdir(self._roots.get(within, "")):  # the system clears old ones away
            root = self._roots[within] = tempfile.mkdtemp(prefix="mmserve-", dir=within)
            command = ["/bin/sh", "-c", JANITOR, root]
            self._janitors.append(subprocess.Popen(command, stdin=subprocess.PIPE, start_new_session=True))
        return Path(tempfile.mkdtemp(dir=self._roots[within]))

    def close(self) -> None:
        while self._janitors:
            self._janitors.pop().communicate(b"\n")
