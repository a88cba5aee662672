"""A PDF or an image file as pages, drawn in this process. The pool's children run this."""

import hashlib
import math
import os
import threading
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

import pypdfium2 as pdfium
from PIL import Image, UnidentifiedImageError

from mmserve.documents.source import tiff
from mmserve.documents.source.drawing import POINTS_PER_INCH, draw_page
from mmserve.documents.source.page import Page
from mmserve.documents.source.pdf import Bookmark, read_outline
from mmserve.errors import BadDocument, DocumentError, Fault
from mmserve_vision import images

HEAD_BYTES = 1024  # a PDF's signature may lie anywhere in these
SIGNATURES = {"TIFF": tiff.SIGNATURES, "PNG": (b"\x89PNG",), "JPEG": (b"\xff\xd8\xff",)}
MAX_STRIP_PIXELS = 32_000_000
# A fax's pixels are up to four times as tall as wide. A greater ratio is a mistake in the file.
MAX_PIXEL_ASPECT = 4.5
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)  # of EXIF
# PDFium keeps all that it has read until the file is closed.
PAGES_PER_OPENING = 200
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
            raise BadDocument(
                f"at {width:.0f}x{height:.0f} pixels it is too wide to be legible; split it", Fault.TOO_LARGE
            )
        return min(1, self.max_side / max(width, height))

    def pixels_per_point(self, width: float, height: float) -> float:
        scale = self.dpi / POINTS_PER_INCH
        if max(width, height) * scale < self.enlarged_side / 2:
            return self.enlarged_side / max(width, height)
        return scale * self.shrinkage(width * scale, height * scale)


@contextmanager
def as_document_errors() -> Iterator[None]:
    try:
        yield
    except pdfium.PdfiumError as error:
        raise BadDocument(f"it is a damaged PDF ({error}); repair it or fetch it again") from error
    except images.ImageError as error:
        raise BadDocument(f"as an image, {error}") from error
    except OSError as error:
        raise DocumentError(f"it cannot be read ({error.strerror or error})") from error


def load_pdf(path: Path, password: str | None) -> pdfium.PdfDocument:
    # The password is tried second: a file that needs none refuses one meant for other files.
    for attempt in [None, password.encode(errors="surrogateescape")] if password else [None]:
        # Not by `PdfDocument(path)`, which resolves the path, and so loses a file that has no name.
        if handle := pdfium.raw.FPDF_LoadDocument(os.fsencode(path), attempt):
            return pdfium.PdfDocument(handle)
    match pdfium.raw.FPDF_GetLastError():
        case pdfium.raw.FPDF_ERR_PASSWORD if password:
            raise BadDocument(
                "it is encrypted, and the password is wrong; give the right one", Fault.ENCRYPTED
            )
        case pdfium.raw.FPDF_ERR_PASSWORD:
            raise BadDocument("it is encrypted; give its password", Fault.ENCRYPTED)
        case pdfium.raw.FPDF_ERR_SECURITY:
            raise BadDocument(
                "it is locked by a certificate or by DRM; export an open copy", Fault.UNSUPPORTED
            )
    raise BadDocument("it is a damaged PDF; repair it or fetch it again")


def image_formats(head: bytes) -> tuple[str, ...]:
    """Pillow reads HEIC only with an extra."""
    if head[4:12] not in images.HEIF_BRANDS:
        return images.FORMATS
    try:
        import pi_heif
    except ImportError:
        if b"avif" in head[:64]:  # which shares a brand with it
            return images.FORMATS
        raise BadDocument(
            "it is HEIC, which needs pi-heif; in a checkout of mmserve, run: pip install '.[heic]'",
            Fault.UNSUPPORTED,
        ) from None
    pi_heif.register_heif_opener()
    return (*images.FORMATS, "HEIF")


def identify_image(file: BinaryIO, max_pixels: int) -> Image.Image:
    """Its pixels are not decoded yet."""
    head = file.read(HEAD_BYTES)
    file.seek(0)
    formats = image_formats(head)
    with images.decoding():
        try:
            image = Image.open(file, formats=formats)
            if image.width * image.height <= max_pixels:
                return image
            fault = Fault.TOO_LARGE
        except Image.DecompressionBombError:
            fault = Fault.TOO_LARGE
        except UnidentifiedImageError:
            fault = Fault.UNSUPPORTED
    if fault is Fault.TOO_LARGE:
        raise BadDocument(
            f"it has more than {max_pixels:,} pixels; scale it down, or raise --max-pixels", fault
        )
    for name, signature in SIGNATURES.items():
        if head.startswith(signature):
            raise BadDocument(f"it is a damaged {name}; export it or fetch it again")
    if "HEIF" in formats:
        raise BadDocument("it is a damaged HEIC; export it or fetch it again")
    raise BadDocument(
        f"it is not a PDF, and as an image, {images.advice_for_unknown(head)}; "
        "text needs a name that ends in .txt, .md, .csv, .html or .eml",
        fault,
    )


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class PageSource(Protocol):
    def render(self, number: int) -> Page:
        """Pages count from 1. Raises `DocumentError`."""


class FileDocument:
    """It can be pickled while it is closed. Its first page opens it again, and it then stays open."""

    def __init__(
        self,
        path: Path,
        resolution: Resolution,
        *,
        password: str | None = None,
        max_pixels: int = images.MAX_PIXELS,
    ) -> None:
        self.key = uuid.uuid4().hex
        self.max_pixels = max_pixels
        self.frames: tiff.TiffFrames | None = None  # other formats' frames are animation or previews
        self.path = path
        self._resolution = resolution
        self.password = password
        self._pdf: pdfium.PdfDocument | None = None
        self._num_drawn = 0  # since it was opened
        with as_document_errors(), path.open("rb") as file:
            self._stamp = self._read_stamp()
            if not (head := file.read(HEAD_BYTES)):
                raise BadDocument("it is empty; fetch it again")
            if head.startswith(tiff.SIGNATURES):
                file.seek(0)
                with images.decoding():
                    self.frames = tiff.TiffFrames(file)
            self.is_pdf = not self.frames and b"%PDF-" in head
            self.num_pages = self._count_pages()
            self.digest = file_digest(path)

    def render(self, number: int) -> Page:
        """Pages count from 1."""
        with self.unchanged():
            if self.is_pdf:
                if self._num_drawn >= PAGES_PER_OPENING and self.path.exists():
                    self.close()
                self._num_drawn += 1
                return self._render_pdf(number)
            with self.open_image(number) as image:
                return image_page(number, image, self._resolution)

    def check_pixels(self) -> None:
        """An image that was cut short has a sound header, so only decoding it shows the damage."""
        with self.unchanged(), self.open_image(1) as image, images.decoding():
            image.draft(None, (1, 1))  # a JPEG is then decoded at an eighth of its size
            image.load()

    def outline(self) -> list[Bookmark]:
        if not self.is_pdf:
            return []
        with self.unchanged(), self.open_pdf() as pdf:
            return read_outline(pdf)

    def close(self) -> None:
        with PDFIUM_LOCK:
            if self._pdf is not None:
                self._pdf.close()
        self._pdf = None
        self._num_drawn = 0

    def _count_pages(self) -> int:
        if self.is_pdf:
            with self.open_pdf() as pdf:
                count = len(pdf)
        else:
            count = len(self.frames.page_offsets) if self.frames else 1
        if count < 1:
            raise BadDocument("it has no pages; export it or fetch it again")
        if not self.is_pdf:
            with self.open_image(1):  # so that a file that is no image is refused at once
                pass
        return count

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        with as_document_errors():
            # A file that is open can still be read once it has been moved. One that was only touched is the same.
            with suppress(FileNotFoundError):
                if (stamp := self._read_stamp()) != self._stamp and file_digest(self.path) != self.digest:
                    raise DocumentError("the file changed while it was being parsed; run again")
                self._stamp = stamp
            yield

    def _read_stamp(self) -> tuple[int, int]:
        status = self.path.stat()
        return status.st_size, status.st_mtime_ns

    @contextmanager
    def open_pdf(self) -> Iterator[pdfium.PdfDocument]:
        with PDFIUM_LOCK:
            if self._pdf is None:
                self._read_stamp()  # PDFium would call a missing file damaged
                self._pdf = load_pdf(self.path, self.password)
            yield self._pdf

    @contextmanager
    def open_image(self, number: int) -> Iterator[Image.Image]:
        frames = self.frames
        file = (
            tiff.TiffFromFrame(self.path, frames.page_offsets[number - 1]) if frames else self.path.open("rb")
        )
        with file, identify_image(file, self.max_pixels) as image:
            yield image

    def _render_pdf(self, number: int) -> Page:
        with self.open_pdf() as pdf:
            return draw_page(pdf, number - 1, self._resolution.pixels_per_point)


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
    with closing(FileDocument(path, Resolution())) as document:
        yield from map(document.render, range(1, document.num_pages + 1))
