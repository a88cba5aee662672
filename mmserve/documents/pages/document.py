"""A PDF or an image file as pages."""

import math
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import pypdfium2 as pdfium
from PIL import Image

from mmserve.documents.pages.pdf import Bookmark, PdfLink, open_as_shown, read_links, read_outline
from mmserve.documents.pages.text_layer import predicted_text
from mmserve.documents.pages.words import Word, WordReader
from mmserve.errors import DocumentError
from mmserve_vision import images

POINTS_PER_INCH = 72
MAX_STRIP_PIXELS = 32_000_000
# A fax's pixels are up to four times as tall as wide. A greater ratio is a mistake in the file.
MAX_PIXEL_ASPECT = 4.5
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # of EXIF
TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# PDFium is one per process, and not thread-safe even across documents.
PDFIUM_LOCK = threading.Lock()


def is_strip(width: float, height: float) -> bool:
    """Too tall, in pixels, to be legible once a model has shrunk it."""
    return height > max(4 * width, 2560)


@dataclass(frozen=True, kw_only=True)
class Resolution:
    dpi: int = 144
    max_side: int = 4096
    # A PDF page that would come out at under half of this is drawn at this size instead.
    enlarged_side: int = 0

    def shrinkage(self, width: float, height: float) -> float:
        if is_strip(width, height):
            return min(1, math.sqrt(MAX_STRIP_PIXELS / (width * height)))
        if width > max(10 * height, 2 * self.max_side):
            raise DocumentError(f"at {width:.0f}x{height:.0f} pixels it is too wide to be legible; split it")
        return min(1, self.max_side / max(width, height))

    def pixels_per_point(self, width: float, height: float) -> float:
        scale = self.dpi / POINTS_PER_INCH
        if max(width, height) * scale < self.enlarged_side / 2:
            return self.enlarged_side / max(width, height)
        return scale * self.shrinkage(width * scale, height * scale)


@dataclass
class Page:
    number: int
    image: Image.Image
    text: str = ""  # from the PDF's text layer
    words: list[Word] = field(default_factory=list)  # the same, with places

    def as_prediction(self) -> dict[str, str] | None:
        return {"type": "content", "content": self.text} if self.text else None


def parse_page_ranges(text: str | None) -> list[range] | None:
    """Reads "1-3,7"."""
    if text is None:
        return None
    ranges = []
    for part in text.split(","):
        first, dash, last = (piece.strip() for piece in part.partition("-"))
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last)):
            raise DocumentError(f"{part!r} is not a page range; write pages like 1-3,7")
        ranges.append(range(int(first), int(last) + 1))
    return ranges


@contextmanager
def as_document_errors() -> Iterator[None]:
    try:
        yield
    except pdfium.PdfiumError as error:
        if error.err_code == pdfium.raw.FPDF_ERR_PASSWORD:
            raise DocumentError("it is encrypted; give its password with --password") from error
        raise DocumentError(f"it is a damaged PDF ({error}); repair it or fetch it again") from error
    except images.ImageError as error:
        raise DocumentError(f"as an image, {error}") from error
    except OSError as error:
        raise DocumentError(f"it cannot be read ({error.strerror or error})") from error


class Document(Protocol):
    num_pages: int

    def render(self, number: int) -> Page:
        """Pages count from 1. Raises `DocumentError`."""

    def links(self, number: int) -> list[PdfLink]: ...

    def outline(self) -> list[Bookmark]: ...


def select_pages(document: Document, ranges: list[range] | None) -> list[int]:
    numbers = [n for n in range(1, document.num_pages + 1) if not ranges or any(n in r for r in ranges)]
    if not numbers:
        raise DocumentError(f"it has {document.num_pages} page(s), and none of them is in --pages")
    return numbers


class ImageDocument:
    """An image in memory, as a document of one page."""

    num_pages = 1

    def __init__(self, image: Image.Image, resolution: Resolution) -> None:
        with as_document_errors():
            self._page = image_page(1, image, resolution)

    def render(self, number: int) -> Page:
        return self._page

    def links(self, number: int) -> list[PdfLink]:
        return []

    def outline(self) -> list[Bookmark]:
        return []


class FileDocument:
    """Opens its file anew for each page: PDFium keeps all that it has read until the file is closed."""

    def __init__(self, path: Path, resolution: Resolution, password: str | None = None) -> None:
        self.path = path
        self._resolution = resolution
        self._password = password
        with as_document_errors():
            self._stamp = self._read_stamp()
            with path.open("rb") as file:
                head = file.read(1024)
            if not head:
                raise DocumentError("it is empty; fetch it again")
            self._is_tiff = head.startswith(TIFF_SIGNATURES)
            self._is_pdf = not self._is_tiff and b"%PDF-" in head
            if self._is_pdf:
                with self._open_pdf() as pdf:
                    self.num_pages: int = len(pdf)
            else:
                with self._open_image() as image, images.decoding():
                    # Only a TIFF's frames are pages; other formats' are animation or previews.
                    self.num_pages = getattr(image, "n_frames", 1) if self._is_tiff else 1

    def render(self, number: int) -> Page:
        with self._unchanged():
            return self._render_pdf(number) if self._is_pdf else self._render_image(number)

    def links(self, number: int) -> list[PdfLink]:
        if not self._is_pdf:
            return []
        with self._unchanged(), self._open_pdf() as pdf, closing(pdf[number - 1]) as page:
            return read_links(pdf, page)

    def outline(self) -> list[Bookmark]:
        if not self._is_pdf:
            return []
        with self._unchanged(), self._open_pdf() as pdf:
            return read_outline(pdf)

    @contextmanager
    def _unchanged(self) -> Iterator[None]:
        with as_document_errors():
            if self._read_stamp() != self._stamp:
                raise DocumentError("the file changed while it was being parsed; run again")
            yield

    def _read_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def _open_pdf(self) -> Iterator[pdfium.PdfDocument]:
        with PDFIUM_LOCK:
            try:
                pdf = pdfium.PdfDocument(self.path)
            except pdfium.PdfiumError:
                # The password is tried second: a file that needs none refuses one meant for other files.
                pdf = pdfium.PdfDocument(self.path, self._password)
            with closing(pdf):
                yield pdf

    def _open_image(self) -> Image.Image:
        if not self._is_tiff:
            # The size is checked when the page is drawn.
            return images.open_image(self.path.read_bytes(), sys.maxsize)
        with images.decoding():
            return Image.open(self.path, formats=["TIFF"])  # not from bytes: it may hold a thousand pages

    def _render_pdf(self, number: int) -> Page:
        with self._open_pdf() as pdf, closing(open_as_shown(pdf, number - 1)) as page:
            scale = self._resolution.pixels_per_point(*page.get_size())
            with closing(page.render(scale=scale)) as bitmap:
                image = bitmap.to_pil().convert("RGB")
            with closing(page.get_textpage()) as layer:
                return Page(
                    number, image, predicted_text(layer.get_text_range()), WordReader(page, layer).read()
                )

    def _render_image(self, number: int) -> Page:
        with self._open_image() as image:
            with images.decoding():
                image.seek(number - 1)
            if image.width * image.height > images.MAX_PIXELS:
                raise DocumentError(f"it has more than {images.MAX_PIXELS:,} pixels; scale it down")
            return image_page(number, image, self._resolution)


def pixel_aspect(image: Image.Image) -> float:
    """A pixel's height over its width, once the image is upright."""
    x_dpi, y_dpi = map(float, image.info.get("dpi") or image.info.get("resolution") or (1, 1))
    aspect = x_dpi / y_dpi if y_dpi else 1
    if not 1 / MAX_PIXEL_ASPECT < aspect < MAX_PIXEL_ASPECT:
        return 1
    return 1 / aspect if images.orientation(image) in SIDEWAYS_ORIENTATIONS else aspect


def image_page(number: int, image: Image.Image, resolution: Resolution) -> Page:
    aspect = pixel_aspect(image)
    image = images.to_upright_rgb(image)
    width = round(image.width * max(1 / aspect, 1))
    height = round(image.height * max(aspect, 1))
    scale = resolution.shrinkage(width, height)
    size = math.ceil(width * scale), math.ceil(height * scale)
    return Page(number, image.resize(size, Image.Resampling.LANCZOS))  # a copy, even at the same size


def read_pages(path: Path) -> Iterator[Page]:
    """Every page, at 144 dpi."""
    document = FileDocument(path, Resolution())
    return map(document.render, select_pages(document, None))
