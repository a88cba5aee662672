"""A PDF or an image file as pages."""

from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import pypdfium2 as pdfium
from PIL import Image, ImageSequence

from mmserve.documents.text_layer import predicted_text
from mmserve.vision import images

PIXELS_PER_POINT = 2  # 144 dpi
MAX_SIDE_PIXELS = 4096
# Inclusive (first, last) pairs, counted from 1.
PageRanges = list[tuple[int, int]]


class DocumentError(ValueError):
    """The file cannot be parsed; the message says why."""


@dataclass
class Page:
    number: int
    image: Image.Image
    text: str = ""  # from the PDF's text layer

    def as_prediction(self) -> dict[str, str] | None:
        return {"type": "content", "content": self.text} if self.text else None


def parse_page_ranges(text: str) -> PageRanges:
    """Reads "1-3,7"."""
    ranges = []
    for part in text.split(","):
        first, dash, last = (piece.strip() for piece in part.partition("-"))
        last = last if dash else first
        if not (first.isdecimal() and last.isdecimal() and 1 <= int(first) <= int(last)):
            raise DocumentError(f"{part!r} is not a page range; write pages like 1-3,7")
        ranges.append((int(first), int(last)))
    return ranges


def select_pages(count: int, ranges: PageRanges | None) -> list[int]:
    numbers = [
        n for n in range(1, count + 1) if not ranges or any(first <= n <= last for first, last in ranges)
    ]
    if not numbers:
        raise DocumentError(f"it has {count} page(s), and none of them is in --pages")
    return numbers


def read_pages(path: Path, ranges: PageRanges | None = None) -> Iterator[Page]:
    """Renders one page at a time. PDFium is not thread-safe: drive all such iterators from one thread."""
    try:
        with path.open("rb") as file:
            is_pdf = b"%PDF-" in file.read(1024)
        yield from read_pdf(path, ranges) if is_pdf else read_image(path, ranges)
    except OSError as error:
        raise DocumentError(f"it cannot be read ({error.strerror or error})") from error
    except pdfium.PdfiumError as error:
        raise DocumentError(f"it is a damaged or password-protected PDF: {error}") from error
    except images.ImageError as error:
        raise DocumentError(f"it is not a PDF, and as an image {error}") from error


def read_pdf(path: Path, ranges: PageRanges | None) -> Iterator[Page]:
    with closing(pdfium.PdfDocument(path)) as pdf:
        pdf.init_forms()
        for number in select_pages(len(pdf), ranges):
            with closing(pdf[number - 1]) as page:
                scale = min(PIXELS_PER_POINT, MAX_SIDE_PIXELS / max(page.get_size()))
                with closing(page.render(scale=scale)) as bitmap:
                    image = bitmap.to_pil().convert("RGB")
                with closing(page.get_textpage()) as layer:
                    text = predicted_text(layer.get_text_range())
            yield Page(number, image, text)


def read_image(path: Path, ranges: PageRanges | None) -> Iterator[Page]:
    image = images.open_image(path.read_bytes())
    # Only a TIFF's frames are pages; other formats' are animation or previews.
    count = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
    frames = ImageSequence.Iterator(image)
    for number in select_pages(count, ranges):
        yield Page(number, images.to_upright_rgb(frames[number - 1]).copy())
