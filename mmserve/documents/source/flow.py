"""A file whose text flows, such as Word's, as pages of blocks. The pool's children run this.

It is read once, when it is opened. Its pages and its attachments then wait, one after another, in a file that has
no name, where every child finds them.
"""

import gc
import hashlib
import uuid
from contextlib import closing
from dataclasses import dataclass, replace
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO, NamedTuple

import msgspec

from mmserve.documents.findings import Finding, Kind
from mmserve.documents.formats.content import Attachment, plain
from mmserve.documents.formats.endings import is_document
from mmserve.documents.formats.identify import MAX_UNPACKED_BYTES, is_drawn
from mmserve.documents.formats.libreoffice import NeedsFolder
from mmserve.documents.formats.read import read_content
from mmserve.documents.model import Block, Reading
from mmserve.documents.source.document import HEAD_BYTES, FileDocument, Resolution, as_document_errors
from mmserve.documents.source.nameless import nameless_copy, shared_path
from mmserve.documents.source.page import Page
from mmserve.documents.source.pdf import Bookmark
from mmserve.errors import BadDocument, DocumentError, Fault

MAX_ATTACHMENT_DEPTH = 8  # of mails within mails


@dataclass(frozen=True, kw_only=True)
class Opening:
    """A file, and how to open it."""

    path: Path
    name: str  # whose ending tells the text formats apart
    resolution: Resolution
    password: str | None
    max_pixels: int

    def as_drawn(self, path: Path) -> FileDocument:
        return FileDocument(path, self.resolution, password=self.password, max_pixels=self.max_pixels)


def open_drawn(opening: Opening) -> tuple[FileDocument, list[Bookmark]] | None:
    """None if it is no PDF or image. The file is left closed."""
    with as_document_errors(), opening.path.open("rb") as stream:
        if not is_drawn(stream.read(HEAD_BYTES), opening.name):
            return None
    with closing(opening.as_drawn(opening.path)) as file:
        return file, file.outline()


class AttachedPage(NamedTuple):
    """A page of a PDF or an image that is attached to a mail."""

    part: int
    number: int
    title: list[Block]  # the attachment's name, on its first page


class FlowDocument:
    """It can be pickled while it is closed."""

    is_pdf = False
    frames = None
    path: Path  # of the file that holds its parts, which whoever keeps that file sets

    def __init__(
        self, opening: Opening, digest: str, pages: list[int | AttachedPage], sizes: list[int]
    ) -> None:
        """A page that is not drawn is given by the index of its part. `sizes` are those of the parts."""
        self.key = uuid.uuid4().hex
        self.digest = digest
        self.resolution = opening.resolution
        self.max_pixels = opening.max_pixels
        self.num_pages = len(pages)
        self.num_bytes = sum(sizes)
        self.attached = {n: page for n, page in enumerate(pages, 1) if isinstance(page, AttachedPage)}
        self._parts = {n: page for n, page in enumerate(pages, 1) if isinstance(page, int)}
        self._offsets = list(accumulate(sizes, initial=0))
        self._opening = opening
        self._open: dict[int, tuple[BinaryIO, FileDocument]] = {}  # the attachment drawn last, by its part

    def reading(self, number: int) -> Reading:
        """Of a page that is not drawn. Its pictures are as the file holds them, and may be damaged."""
        return msgspec.msgpack.decode(self._read(self._parts[number]), type=Reading)

    def render(self, number: int) -> Page:
        if (page := self.attached.get(number)) is None:
            raise DocumentError("only a PDF or an image has pages that can be drawn")
        if page.part not in self._open:
            self.close()
            copy = nameless_copy([self._read(page.part)])
            self._open[page.part] = copy, self._opening.as_drawn(shared_path(copy))
        _, file = self._open[page.part]
        return replace(file.render(page.number), number=number)

    def close(self) -> None:
        while self._open:
            _, (copy, file) = self._open.popitem()
            file.close()
            copy.close()

    def _read(self, part: int) -> bytes:
        start, end = self._offsets[part : part + 2]
        with as_document_errors(), self.path.open("rb") as file:
            file.seek(start)
            return file.read(end - start)


def read_flow(opening: Opening, scratch: Path | None) -> tuple[FlowDocument, list[bytes]] | None:
    """With its parts. None if LibreOffice is needed, and has been given no `scratch` folder."""
    with as_document_errors():
        if opening.path.stat().st_size > MAX_UNPACKED_BYTES:
            raise BadDocument(
                f"it is larger than {MAX_UNPACKED_BYTES // 2**20} MiB; split it", Fault.TOO_LARGE
            )
        data = opening.path.read_bytes()
    reader = FlowReader(opening, scratch)
    gc.disable()  # it would walk a large sheet's cells again and again, for most of the time
    try:
        pages: list[int | AttachedPage] = [
            page if isinstance(page, AttachedPage) else reader.add_part(msgspec.msgpack.encode(page))
            for page in reader.pages_of(data, opening.name, 0)
        ]
    except NeedsFolder:
        return None
    finally:
        gc.enable()
    digest = hashlib.sha256(data).hexdigest()
    return FlowDocument(opening, digest, pages, list(map(len, reader.parts))), reader.parts


class FlowReader:
    def __init__(self, opening: Opening, scratch: Path | None) -> None:
        self.parts: list[bytes] = []
        self._opening = opening
        self._scratch = scratch

    def add_part(self, data: bytes) -> int:
        self.parts.append(data)
        return len(self.parts) - 1

    def pages_of(self, data: bytes, name: str, depth: int) -> list[Reading | AttachedPage]:
        content = read_content(data, name, self._scratch)
        first, *rest = (Reading(blocks=blocks, is_verified=True) for blocks in content.pages)
        first.findings = content.findings
        if depth:
            first.blocks.insert(0, plain("heading", name, level=1))
        pages: list[Reading | AttachedPage] = [first, *rest]
        for attachment in content.attachments:
            try:
                pages += self._attached_pages(attachment, depth + 1)
            except DocumentError as error:
                values = {"attachment": f"{attachment.name} ({error})"}
                first.findings.append(Finding(Kind.ATTACHMENT_NOT_READ, values=values))
        return pages

    def _attached_pages(self, attachment: Attachment, depth: int) -> list[Reading | AttachedPage]:
        """Empty for one that would be passed over in a folder too."""
        name, data = attachment
        if not (is_document(name) or data.startswith(b"%PDF-")):
            return []
        if depth > MAX_ATTACHMENT_DEPTH:
            raise BadDocument(f"it lies more than {MAX_ATTACHMENT_DEPTH} mails deep; save it by itself")
        if not data:
            raise BadDocument("it is empty, or only a link or an Outlook item; save it by itself")
        if not is_drawn(data[:HEAD_BYTES], name):
            return self.pages_of(data, name, depth)
        with nameless_copy([data]) as copy, closing(self._opening.as_drawn(shared_path(copy))) as file:
            numbers = range(1, file.num_pages + 1)
        part = self.add_part(data)
        title = [plain("heading", name, level=1)]
        return [AttachedPage(part, number, title * (number == 1)) for number in numbers]
