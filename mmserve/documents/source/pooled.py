"""A document as the event loop sees it: its pages are drawn elsewhere."""

import asyncio
import io
import shutil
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
from mmserve.documents.source.flow import FlowDocument, Opening, open_drawn, read_flow
from mmserve.documents.source.nameless import nameless_copy, nameless_file, shared_path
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


class PooledDocument:
    """A file that only the pool's children read."""

    def __init__(
        self,
        pool: PagePool,
        file: FileDocument | FlowDocument,
        outline: list[Bookmark],
        copy: BinaryIO | None,
    ) -> None:
        self.file = file
        self.num_pages = file.num_pages
        self.outline = outline
        self._pool = pool
        self._copy = copy

    @property
    def flows(self) -> bool:
        return isinstance(self.file, FlowDocument)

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
    if not (read := await pool.run(owner, partial(read_flow, opening, None))):
        with pool.scratch.folder(is_in_memory=copy is not None) as scratch:  # as the file itself is
            read = await pool.run(owner, partial(read_flow, opening, scratch))
    assert read
    flow, parts = read
    if copy:
        copy.close()
    copy = await asyncio.to_thread(nameless_copy, parts)
    flow.path = shared_path(copy)
    return PooledDocument(pool, flow, [], copy)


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
        return await open_path(shared_path(copy), copy=copy)
    except BaseException:
        copy.close()
        raise
