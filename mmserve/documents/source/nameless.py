"""Files that have no name, and so end with their process, however that ends."""

import os
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import BinaryIO

from mmserve.errors import DocumentError


def nameless_file() -> BinaryIO:
    if hasattr(os, "memfd_create"):  # conda's Pythons lack it
        return open(os.memfd_create("document"), "w+b")
    return tempfile.TemporaryFile()


def nameless_copy(parts: Iterable[bytes]) -> BinaryIO:
    try:
        file = nameless_file()
        file.writelines(parts)
        file.flush()
    except OSError as error:
        raise no_room(error) from None
    return file


def no_room(error: OSError) -> DocumentError:
    cause = error.strerror or error
    return DocumentError(f"a temporary file cannot be written ({cause}); make room, or set TMPDIR")


def shared_path(file: BinaryIO) -> Path:
    """Where a child finds it. Only to read: once it is closed, the same path leads to another file."""
    return Path(f"/proc/{os.getpid()}/fd/{file.fileno()}")


def writing_end(file: BinaryIO) -> Callable[[], BinaryIO]:
    """For a child to open it with. A child outlives a cancelled call for a moment, and must then spoil nothing."""
    return partial(open_same, shared_path(file), os.fstat(file.fileno()))


def open_same(path: Path, status: os.stat_result) -> BinaryIO:
    file = path.open("r+b")
    if not os.path.samestat(status, os.fstat(file.fileno())):
        file.close()
        raise FileNotFoundError("it has been closed")
    return file
