"""A file whose text flows, such as Word's, as pages of blocks. The pool's children run this.

It is read once, when it is opened. Its pages then wait in a scratch folder, where every child finds them, and
where a folder of thousands of files takes no memory.
"""

import gc
import hashlib
import uuid
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import msgspec

from mmserve.documents.findings import Finding, Kind
from mmserve.documents.formats.content import Attachment, plain
from mmserve.documents.formats.endings import is_document
from mmserve.documents.formats.identify import MAX_UNPACKED_BYTES, is_drawn
from mmserve.documents.formats.read import read_content
from mmserve.documents.model import Block, Reading
from mmserve.documents.source.document import HEAD_BYTES, FileDocument, Resolution, as_document_errors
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

    file: FileDocument
    number: int
    title: list[Block]  # the attachment's name, on its first page


class FlowDocument:
    """It can be pickled while it is closed."""

    is_pdf = False
    frames = None

    def __init__(self, opening: Opening, scratch: Path) -> None:
        self.key = uuid.uuid4().hex
        self.resolution = opening.resolution
        self.max_pixels = opening.max_pixels
        self.attached: dict[int, AttachedPage] = {}
        self._scratch = scratch
        with as_document_errors():
            if opening.path.stat().st_size > MAX_UNPACKED_BYTES:
                raise BadDocument(
                    f"it is larger than {MAX_UNPACKED_BYTES // 2**20} MiB; split it", Fault.TOO_LARGE
                )
            data = opening.path.read_bytes()
        self.digest = hashlib.sha256(data).hexdigest()
        gc.disable()  # it would walk a large sheet's cells again and again, for most of the time
        try:
            pages = self._pages_of(opening, data, opening.name, 0)
            for number, page in enumerate(pages, 1):
                if isinstance(page, AttachedPage):
                    self.attached[number] = page
                else:
                    (scratch / str(number)).write_bytes(msgspec.msgpack.encode(page))
        except OSError as error:
            raise DocumentError(
                f"{scratch.parent} cannot be written ({error.strerror}); make room there, or set TMPDIR"
            ) from None
        finally:
            gc.enable()
        self.num_pages = len(pages)

    def reading(self, number: int) -> Reading:
        """Of a page that is not drawn. Its pictures are as the file holds them, and may be damaged."""
        with as_document_errors():
            return msgspec.msgpack.decode((self._scratch / str(number)).read_bytes(), type=Reading)

    def render(self, number: int) -> Page:
        if (page := self.attached.get(number)) is None:
            raise DocumentError("only a PDF or an image has pages that can be drawn")
        return replace(page.file.render(page.number), number=number)

    def close(self) -> None:
        for page in self.attached.values():
            page.file.close()

    def _pages_of(self, opening: Opening, data: bytes, name: str, depth: int) -> list[Reading | AttachedPage]:
        content = read_content(data, name, self._scratch)
        first, *rest = (Reading(blocks=blocks, is_verified=True) for blocks in content.pages)
        first.findings = content.findings
        if depth:
            first.blocks.insert(0, plain("heading", name, level=1))
        pages: list[Reading | AttachedPage] = [first, *rest]
        for attachment in content.attachments:
            try:
                pages += self._attached_pages(opening, attachment, depth + 1)
            except DocumentError as error:
                values = {"attachment": f"{attachment.name} ({error})"}
                first.findings.append(Finding(Kind.ATTACHMENT_NOT_READ, values=values))
        return pages

    def _attached_pages(
        self, opening: Opening, attachment: Attachment, depth: int
    ) -> list[Reading | AttachedPage]:
        """Empty for one that would be passed over in a folder too."""
        name, data = attachment
        if not (is_document(name) or data.startswith(b"%PDF-")):
            return []
        if depth > MAX_ATTACHMENT_DEPTH:
            raise BadDocument(f"it lies more than {MAX_ATTACHMENT_DEPTH} mails deep; save it by itself")
        if not data:
            raise BadDocument("it is empty, or only a link or an Outlook item; save it by itself")
        if not is_drawn(data[:HEAD_BYTES], name):
            return self._pages_of(opening, data, name, depth)
        (path := self._scratch / uuid.uuid4().hex).write_bytes(data)
        file = opening.as_drawn(path)
        file.close()
        title = [plain("heading", name, level=1)]
        return [AttachedPage(file, number, title * (number == 1)) for number in range(1, file.num_pages + 1)]
