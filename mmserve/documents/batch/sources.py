"""Files, folders and globs as a list of files."""

import glob
from pathlib import Path

from mmserve.documents.batch.store import FIGURES_SUFFIX, STORE_FOLDER
from mmserve.errors import DocumentError

SUFFIXES = {".pdf", ".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}


def is_document(path: Path) -> bool:
    """Leaves out the figures of an earlier run, since the output folder may lie inside an input folder."""
    is_figure = path.parent.name.endswith(FIGURES_SUFFIX) and (path.parent.parent / STORE_FOLDER).is_dir()
    return path.suffix.lower() in SUFFIXES and not path.is_dir() and not is_figure


def expand(pattern: str) -> list[Path]:
    """Like the shell, `glob` passes over hidden files and folders."""
    files = []
    for match in sorted(map(Path, glob.glob(pattern, recursive=True))):
        if match.is_dir():
            files += sorted(match / name for name in glob.glob("**", root_dir=match, recursive=True))
        else:
            files.append(match)
    return list(filter(is_document, files))


def find_documents(inputs: list[Path]) -> list[Path]:
    """In the order given, each once. A file that is named outright may have any suffix."""
    found: dict[Path, Path] = {}
    for path in map(Path.expanduser, inputs):
        files = [path] if path.is_file() else expand(glob.escape(str(path)) if path.is_dir() else str(path))
        if not files:
            raise DocumentError(
                f"{path} is not a file, nor a folder or glob with PDFs or images in it; check the name"
            )
        for file in files:
            found.setdefault(file.resolve(), file)
    return list(found.values())
