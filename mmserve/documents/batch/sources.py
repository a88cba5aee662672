"""Files, folders and globs as a list of documents, and of what was passed over."""

import glob
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from enum import Enum, auto
from itertools import takewhile
from pathlib import Path

import msgspec

from mmserve.documents.batch.manifest import MANIFEST, read_manifest
from mmserve.documents.batch.store import STORE_FOLDER, recorded_files
from mmserve.documents.formats.endings import (
    OWNER_FILE_PREFIX,
    UNREAD_ENDINGS,
    Format,
    format_by_ending,
    is_document,
)
from mmserve.documents.source.document import file_digest
from mmserve.errors import DocumentError

MAX_NAMED_IN_ERROR = 5


@dataclass(frozen=True, eq=False)
class Found:
    path: Path  # as the user would write it
    file: Path  # with links resolved
    root: Path  # the folder that was named, or else the file's own; with links resolved
    place: Path  # under the root
    is_searched: bool  # False if the root is only where a named file lies


class Notice(Enum):
    """How the user learns of a file that is passed over."""

    MANIFEST = auto()
    MESSAGE = auto()
    EXIT_CODE = auto()


@dataclass
class Sources:
    documents: list[Found] = field(default_factory=list)
    skipped: dict[Found, tuple[str, Notice]] = field(default_factory=dict)  # with the reason
    roots: set[Path] = field(default_factory=set)  # the folders that were named


def is_drawn(name: str) -> bool:
    return format_by_ending(name) in (Format.PDF, Format.IMAGE)


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `resolve` raises on a loop of links


def walk(top: Path) -> Iterator[Path]:
    """`top` and all under it that is not hidden. Links are followed, but into each folder only once."""
    seen = set()
    waiting = [top]
    while waiting:
        path = waiting.pop()
        if os.path.isdir(path):
            folder = real(path)
            leads_up = path != top and real(path.parent).is_relative_to(folder)
            if leads_up or folder in seen:
                continue
            seen.add(folder)
            waiting += [path / name for name in sorted(glob.glob("*", root_dir=path), reverse=True)]
        yield path


def match(root: Path, parts: tuple[str, ...]) -> Iterator[Path]:
    """Like the shell. Not `glob`'s own `**`, which goes round a loop of links."""
    if not parts:
        yield root
        return
    first, *rest = parts
    found = walk(root) if first == "**" else (root / name for name in sorted(glob.glob(first, root_dir=root)))
    for path in found:
        if not rest or os.path.isdir(path):
            yield from match(path, tuple(rest))


def search(pattern: Path) -> dict[Found, bool]:
    """All but the folders that can be read, each with whether it is hidden."""
    is_folder = pattern.is_dir()
    if pattern.is_file():
        return {Found(pattern, real(pattern), real(pattern.parent), Path(pattern.name), False): False}
    fixed = takewhile(lambda part: not glob.has_magic(part), pattern.parent.parts)
    top = pattern if is_folder else Path(*fixed)
    paths: set[Path] = set()
    for path in [pattern] if is_folder else match(Path(), pattern.parts):
        if path not in paths:
            paths.update(walk(path))
    folders = {path for path in paths if os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)}
    hidden = {path / name for path in folders for name in glob.glob(".*", root_dir=path)} - paths
    root = real(top)
    found = {}
    for path in sorted((paths - folders) | hidden):
        place = Path(*(part for part in path.relative_to(top).parts if part != ".."))
        found[Found(path, real(path), root, place, is_folder or len(place.parts) > 1)] = path in hidden
    return found


class OwnFiles:
    """What any release has written in `output`, or in another output folder that holds one of these files."""

    def __init__(self, files: list[Found], output: Path | None) -> None:
        self._output = output and real(output)
        nearest = {path.parent for each in files for path in (each.file, each.root / each.place)}
        folders = {real(above) for folder in nearest for above in (folder, *folder.parents)}
        self._files: dict[Path, tuple[Path, list[str]]] = {}  # each one's output folder and digests
        inner: dict[Path, Path] = {}
        for folder in [*folders, *filter(None, [self._output])]:
            for name, digests in recorded_files(folder).items():
                path = folder / name
                if path.parent not in inner:
                    inner[path.parent] = real(path.parent)
                self._files[inner[path.parent] / path.name] = folder, digests

    def __contains__(self, found: Found) -> bool:
        return found.file in self._files

    def is_foreign(self, found: Found) -> bool:
        return found in self and self._files[found.file][0] != self._output

    def is_edited(self, found: Found) -> bool:
        digests = self._files[found.file][1]
        with suppress(OSError):
            return bool(digests) and file_digest(found.file) not in digests
        return False


def reason_to_skip(
    found: Found, is_wanted: Callable[[str], bool], *, is_named: bool, is_hidden: bool
) -> tuple[str, Notice] | None:
    """A file that is named outright may have any ending."""
    path = found.path
    if is_hidden:
        return "it is hidden", Notice.MANIFEST
    if path.name.startswith(OWNER_FILE_PREFIX) and not is_named:
        return "it is Office's lock on an open file", Notice.MANIFEST
    if os.path.isdir(path):
        return "the folder cannot be read; check its permissions", Notice.EXIT_CODE
    if os.path.exists(path) and not os.path.isfile(path):
        return "it is a pipe or a device", Notice.MESSAGE
    if is_named or is_wanted(path.name):
        return None
    if path.suffix.lower() in UNREAD_ENDINGS:
        return "mmserve does not read this kind of document; export it as PDF", Notice.EXIT_CODE
    return "not a document, by its ending", Notice.MESSAGE


def was_parsed_into(output: Path | None, folder: Path) -> bool:
    """If so, a folder with no documents is no mistake: they are gone."""
    with suppress(OSError, ValueError, msgspec.DecodeError):
        if output and folder.is_dir():
            home, root = real(output), real(folder)
            paths = (home / entry.path for entry in read_manifest(home) if entry.change)
            return any(Path(os.path.normpath(path)).is_relative_to(root) for path in paths)
    return False


def nothing_found(path: Path, others: list[Found]) -> DocumentError:
    names = ", ".join(repr(each.path.name) for each in others[:MAX_NAMED_IN_ERROR])
    advice = f"export the {len(others)} other file(s) there ({names}) as PDF" if others else "check the name"
    return DocumentError(f"{path} is not a file, nor a folder or glob with documents in it; {advice}")


def find_documents(
    inputs: list[Path], output: Path | None = None, is_wanted: Callable[[str], bool] = is_document
) -> Sources:
    """In the order given, each once."""
    searches = {path: search(path) for path in map(Path.expanduser, inputs)}
    # Stores are read last. Another run notes each file before it writes it, so none is missed.
    ours = OwnFiles([each for found in searches.values() for each in found], output)
    # A shell's `*` names our outputs too, but along with their inputs.
    wants_outputs = all(path.is_file() and ours.is_foreign(*found) for path, found in searches.items())
    documents: dict[Path, Found] = {}
    skipped: dict[Found, tuple[str, Notice]] = {}
    for path, found in searches.items():
        is_named = path.is_file()
        for each, is_hidden in found.items():
            if each.path.name in (STORE_FOLDER, MANIFEST):
                continue
            reason = reason_to_skip(each, is_wanted, is_named=is_named, is_hidden=is_hidden)
            if each in ours and not wants_outputs:
                if not reason and ours.is_edited(each):
                    text = "it is an output of mmserve that has been edited; to have it read, rename it"
                    skipped[each] = text, Notice.MESSAGE
                elif ours.is_foreign(each):
                    skipped[each] = (
                        "it is an output of mmserve",
                        Notice.MESSAGE if is_named else Notice.MANIFEST,
                    )
            elif reason:
                skipped[each] = reason
            else:
                documents.setdefault(each.file, each)
        if not any(each.file in documents or each in ours for each in found) and not (
            is_named or was_parsed_into(output, path)
        ):
            raise nothing_found(path, [each for each, is_hidden in found.items() if not is_hidden])
    if not documents and not any(was_parsed_into(output, path) for path in searches):
        raise DocumentError(
            f"{inputs[0]} is or holds only what mmserve wrote; to read such a file, name it and give another -o"
        )
    return Sources(
        list(documents.values()),
        {each: why for each, why in skipped.items() if each.file not in documents},
        {real(path) for path in searches if path.is_dir()},
    )
