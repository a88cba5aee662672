"""A document as the event loop sees it: its pages are drawn elsewhere."""

import asyncio
import io
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import BinaryIO, TypeVar

from PIL import Image

from mmserve.documents.model import Block, Reading
from mmserve.documents.source.document import (
    FileDocument,
    Resolution,
    as_document_errors,
    image_page,
)
from mmserve.documents.source.flow import FlowDocument, Opening, open_drawn
from mmserve.documents.source.page import Page
from mmserve.documents.source.pdf import Bookmark
from mmserve.documents.source.pool import PagePool
from mmserve.errors import DocumentError
from mmserve_vision.images import MAX_PIXELS

# An image is bounded by its pixels already. Turning it and flattening its transparency take several copies.
BYTES_PER_PIXEL = 16
MEMORY_FOLDER = "/dev/shm"
MIN_FREE_BYTES = 2**30
T = TypeVar("T")


class ImageDocument:
    """An image that the caller has already decoded, as a document of one page. It needs no child."""

    num_pages = 1

    def __init__(self, image: Image.Image, resolution: Resolution) -> None:
        self.image = image
        self.outline: list[Bookmark] = []
        with as_document_errors():
            self._page = image_page(1, image, resolution)

    def is_drawn(self, number: int) -> bool:
        return True

    def title_of(self, number: int) -> list[Block]:
        return []

    def render(self, number: int) -> Page:
        return self._page

    async def run(self, call: Callable[..., T], *, extra_seconds: float = 0) -> T:
        return await asyncio.to_thread(call, self)

    def close(self) -> None:
        pass


def memory_folder() -> str | None:
    """None if it has too little room, as in a container by default."""
    is_usable = os.access(MEMORY_FOLDER, os.W_OK) and shutil.disk_usage(MEMORY_FOLDER).free >= MIN_FREE_BYTES
    return MEMORY_FOLDER if is_usable else None


class ScratchFolder:
    """It is deleted when it is closed or dropped, or else with the pool."""

    def __init__(self, pool: PagePool, *, is_in_memory: bool) -> None:
        try:
            self.path = pool.scratch.new_folder((is_in_memory and memory_folder()) or tempfile.gettempdir())
        except OSError as error:
            raise DocumentError(f"no temporary folder can be made ({error.strerror}); set TMPDIR") from None
        self.close = weakref.finalize(self, shutil.rmtree, self.path, ignore_errors=True)


class PooledDocument:
    """A file that only the pool's children read."""

    def __init__(
        self,
        pool: PagePool,
        file: FileDocument | FlowDocument,
        outline: list[Bookmark],
        copy: BinaryIO | ScratchFolder | None,
    ) -> None:
        self.file = file
        self.num_pages = file.num_pages
        self.outline = outline
        self._pool = pool
        self._copy = copy

    def is_drawn(self, number: int) -> bool:
        """False for a page whose text flows, which has no image."""
        return isinstance(self.file, FileDocument) or number in self.file.attached

    async def reading(self, number: int) -> Reading:
        """Of a page that is not drawn. It needs no child, since one has already read it."""
        assert isinstance(self.file, FlowDocument)
        return await asyncio.to_thread(self.file.reading, number)

    def title_of(self, number: int) -> list[Block]:
        """What goes before a drawn page's own blocks: the name of an attachment that starts there."""
        return [] if isinstance(self.file, FileDocument) else self.file.attached[number].title

    async def run(self, call: Callable[..., T], *, extra_seconds: float = 0) -> T:
        """Calls it in a child, with the file as that child holds it open. Raises `DocumentError`."""
        extra_bytes = 0 if self.file.is_pdf else BYTES_PER_PIXEL * self.file.max_pixels
        return await self._pool.run(
            self, call, self.file, extra_bytes=extra_bytes, extra_seconds=extra_seconds
        )

    def close(self) -> None:
        """Has the children close the file, and frees what was copied of it."""
        self._pool.release(self.file)
        if self._copy:
            self._copy.close()


Document = ImageDocument | PooledDocument


def call_alone(call: Callable[[], T], source: object) -> T:
    return call()


async def run_apart(document: Document, call: Callable[[], T]) -> T:
    """For work on a page that needs no file, and would hold the GIL that the device thread needs."""
    return await document.run(partial(call_alone, call))


async def render_page(document: Document, number: int) -> Page:
    """Pages count from 1."""
    page: Page = await document.run(methodcaller("render", number))
    return page


def nameless_file() -> BinaryIO:
    """It ends with this process, however that ends."""
    if hasattr(os, "memfd_create"):  # conda's Pythons lack it
        return open(os.memfd_create("document"), "w+b")
    return tempfile.TemporaryFile()


async def open_file(
    pool: PagePool,
    path: Path,
    resolution: Resolution,
    *,
    password: str | None,
    max_pixels: int,
    name: str = "",
    copy: BinaryIO | None = None,
) -> PooledDocument:
    # Absolute, since a child keeps the working folder that it started in.
    opening = Opening(
        path=path.absolute(),
        name=name or path.name,
        resolution=resolution,
        password=password,
        max_pixels=max_pixels,
    )
    owner = object()
    if drawn := await pool.run(owner, partial(open_drawn, opening)):
        file, outline = drawn
        if file.num_pages == 1 and not file.is_pdf:  # of several pages, a damaged one fails alone
            await pool.run(owner, file.check_pixels, extra_bytes=BYTES_PER_PIXEL * max_pixels)
        return PooledDocument(pool, file, outline, copy)
    scratch = ScratchFolder(pool, is_in_memory=copy is not None)  # as the file itself is
    try:
        flow = await pool.run(owner, partial(FlowDocument, opening, scratch.path))
    except BaseException:
        scratch.close()
        raise
    if copy:
        copy.close()
    return PooledDocument(pool, flow, [], scratch)


async def open_document(
    pool: PagePool,
    source: Path | bytes | BinaryIO | Image.Image,
    resolution: Resolution,
    *,
    name: str = "",
    password: str | None = None,
    max_pixels: int = MAX_PIXELS,
) -> Document:
    """Raises `BadDocument`. Bytes are copied once, to a file in memory that the children read in place.

    Only the ending of its `name` tells text, Markdown, CSV and e-mail apart.
    """
    if isinstance(source, Image.Image):
        return await asyncio.to_thread(ImageDocument, source, resolution)
    open_path = partial(
        open_file, pool, resolution=resolution, name=name, password=password, max_pixels=max_pixels
    )
    if isinstance(source, Path):
        return await open_path(source)
    copy = nameless_file()
    try:
        await asyncio.to_thread(
            shutil.copyfileobj, io.BytesIO(source) if isinstance(source, bytes) else source, copy
        )
        copy.flush()
        return await open_path(Path(f"/proc/{os.getpid()}/fd/{copy.fileno()}"), copy=copy)
    except BaseException:
        copy.close()
        raise
