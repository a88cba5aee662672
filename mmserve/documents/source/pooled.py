"""A document as the event loop sees it: its pages are drawn elsewhere."""

import asyncio
import io
import os
import shutil
import tempfile
from collections.abc import Callable
from functools import partial
from operator import methodcaller
from pathlib import Path
from typing import BinaryIO, TypeVar

from PIL import Image

from mmserve.documents.source.document import (
    FileDocument,
    PageSource,
    Resolution,
    as_document_errors,
    image_page,
    open_with_outline,
)
from mmserve.documents.source.page import Page
from mmserve.documents.source.pdf import Bookmark
from mmserve.documents.source.pool import PagePool
from mmserve_vision.images import MAX_PIXELS

# An image is bounded by its pixels already. Turning it and flattening its transparency take several copies.
BYTES_PER_PIXEL = 16
T = TypeVar("T")


class ImageDocument:
    """An image that the caller has already decoded, as a document of one page. It needs no child."""

    num_pages = 1

    def __init__(self, image: Image.Image, resolution: Resolution) -> None:
        self.outline: list[Bookmark] = []
        with as_document_errors():
            self._page = image_page(1, image, resolution)

    def render(self, number: int) -> Page:
        return self._page

    async def run(self, call: Callable[[PageSource], T]) -> T:
        return await asyncio.to_thread(call, self)

    def close(self) -> None:
        pass


class PooledDocument:
    """A file that only the pool's children read."""

    def __init__(
        self, pool: PagePool, file: FileDocument, outline: list[Bookmark], copy: BinaryIO | None
    ) -> None:
        self.file = file
        self.num_pages = file.num_pages
        self.outline = outline
        self._pool = pool
        self._copy = copy

    async def run(self, call: Callable[[PageSource], T]) -> T:
        """Calls it in a child, with the file as that child holds it open. Raises `DocumentError`."""
        extra_bytes = 0 if self.file.is_pdf else BYTES_PER_PIXEL * self.file.max_pixels
        return await self._pool.run(self, call, self.file, extra_bytes=extra_bytes)

    def close(self) -> None:
        """Has the children close the file, and frees the copy of a document that came as bytes."""
        self._pool.release(self.file)
        if self._copy:
            self._copy.close()


Document = ImageDocument | PooledDocument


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
    copy: BinaryIO | None = None,
) -> PooledDocument:
    # Absolute, since a child keeps the working folder that it started in.
    opening = partial(
        open_with_outline, path.absolute(), resolution, password=password, max_pixels=max_pixels
    )
    file, outline = await pool.run(opening, opening)
    if file.num_pages == 1 and not file.is_pdf:  # of several pages, a damaged one fails alone
        await pool.run(opening, file.check_pixels, extra_bytes=BYTES_PER_PIXEL * max_pixels)
    return PooledDocument(pool, file, outline, copy)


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
    open_path = partial(open_file, pool, resolution=resolution, password=password, max_pixels=max_pixels)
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
