"""A searchable PDF, as the event loop sees it: the work is done in the document's children."""

import asyncio
import pickle
import tempfile
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path
from typing import BinaryIO, Self, TypeVar

from msgspec.structs import replace

from mmserve.documents.findings import Status
from mmserve.documents.model import Reading
from mmserve.documents.read.client import task_group
from mmserve.documents.searchable.layer import Layer
from mmserve.documents.searchable.pictures import Album, Picture, picture_of
from mmserve.documents.searchable.words import is_enough, page_layer
from mmserve.documents.source.document import FileDocument, PageSource
from mmserve.documents.source.nameless import nameless_file, no_room, shared_path, writing_end
from mmserve.documents.source.pooled import Document, ImageDocument, PooledDocument
from mmserve.errors import BadDocument, DocumentError, Fault
from mmserve.host.cores import count_cores

# Saving is one call for the whole file, so its limit on CPU time grows with the file.
SECONDS_PER_PAGE = 0.5
T = TypeVar("T")

Opener = Callable[[], BinaryIO]


@contextmanager
def scratch_file(*, is_in_memory: bool) -> Iterator[BinaryIO]:
    try:
        with nameless_file() if is_in_memory else tempfile.TemporaryFile() as file:
            yield file
    except OSError as error:
        raise no_room(error) from None


def create(path: Path) -> BinaryIO:
    return path.open("wb")


def check(file: FileDocument) -> None:
    from mmserve.documents.searchable.editing import check_pdf  # qpdf is loaded only where it is used

    with file.unchanged():
        check_pdf(file.path, file.password, file.num_pages)


def layer_of(source: PageSource, *, number: int, packed: bytes) -> Layer | None:
    return page_layer(source, number, pickle.loads(packed))


def picture_in(source: FileDocument | ImageDocument, *, number: int) -> Picture:
    if isinstance(source, ImageDocument):
        return picture_of(source.image)
    with source.unchanged(), source.open_image(number) as image:
        return picture_of(image)


def write(
    source: FileDocument | ImageDocument, *, album: Path | None, layers: dict[int, Layer], target: Opener
) -> None:
    from mmserve.documents.searchable.editing import write_pdf

    if album:
        write_pdf(album, None, source.num_pages, layers, target)
    elif isinstance(source, FileDocument):
        with source.unchanged():
            write_pdf(source.path, source.password, source.num_pages, layers, target)


class SearchablePdf:
    """`start` it before any page is read, `add` each page, and `save` it while the document is still open."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._is_pdf = isinstance(document, PooledDocument) and document.file.is_pdf
        self._readings: dict[int, bytes] = {}  # packed, since a long document's all wait for its end

    @classmethod
    async def start(cls, document: Document) -> Self:
        """Raises `DocumentError`, with the reason why this document can have none."""
        if isinstance(document, PooledDocument) and document.flows:
            raise BadDocument(
                "only a PDF or an image has pages to lay text over; this file's text can be searched as it is",
                Fault.UNSUPPORTED,
            )
        self = cls(document)
        if self._is_pdf:
            await document.run(check)
        return self

    def add(self, number: int, reading: Reading) -> None:
        """In any order. A page that is not added stays as it is."""
        own_text = "".join(block.text for block in reading.blocks if block.reader == "file")
        if reading.status is not Status.FAILED and not is_enough(own_text, reading.blocks):
            self._readings[number] = pickle.dumps(replace(reading, raw=[]))

    async def save(self, target: Path) -> None:
        """Raises `DocumentError`, and may then leave a part of the file."""
        await self._write(partial(create, target.absolute()), is_in_memory=False)

    async def as_bytes(self) -> bytes:
        """Leaves the disk alone, as a server must. Raises `DocumentError`."""
        with scratch_file(is_in_memory=True) as file:
            await self._write(writing_end(file), is_in_memory=True)
            return await asyncio.to_thread(file.read)

    async def _write(self, target: Opener, *, is_in_memory: bool) -> None:
        document = self._document
        calls = {
            number: partial(layer_of, number=number, packed=packed)
            for number, packed in self._readings.items()
        }
        layers = {number: layer async for number, layer in self._in_children(calls) if layer}
        with scratch_file(is_in_memory=is_in_memory) as file:
            if not self._is_pdf:
                await self._write_album(file)
            album = None if self._is_pdf else shared_path(file)
            call = partial(write, album=album, layers=layers, target=target)
            await document.run(call, extra_seconds=SECONDS_PER_PAGE * document.num_pages)

    async def _write_album(self, file: BinaryIO) -> None:
        numbers = range(1, self._document.num_pages + 1)
        album = Album(file)
        async for _, picture in self._in_children({n: partial(picture_in, number=n) for n in numbers}):
            await asyncio.to_thread(album.add, picture)
        await asyncio.to_thread(album.finish)

    async def _in_children(self, calls: Mapping[int, Callable[..., T]]) -> AsyncIterator[tuple[int, T]]:
        """By page, in order, with no more results held than there are cores."""

        async def run(number: int) -> tuple[int, T]:
            try:
                return number, await self._document.run(calls[number])
            except DocumentError as error:
                error.args = (f"page {number}: {error}",)
                raise

        numbers = iter(calls)
        while some := list(islice(numbers, count_cores())):
            async with task_group() as group:
                tasks = [group.create_task(run(number)) for number in some]
            for task in tasks:
                yield task.result()
