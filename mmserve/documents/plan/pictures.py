"""A picture in a file whose text flows: a figure, and perhaps print for the model too. The pool's children run this."""

import io
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageOps

from mmserve.documents.boxes import WHOLE_PAGE
from mmserve.documents.plan.figures import MIN_PICTURED_CHARACTERS, print_in
from mmserve.documents.plan.prepare import PreparedPage
from mmserve.documents.source.document import PageSource, image_page
from mmserve.documents.source.flow import FlowDocument
from mmserve.documents.source.page import Page
from mmserve_vision import images

MIN_SIDE_PIXELS = 24  # anything smaller is a bullet, a rule or a spacer
SEARCHED_SIDES = 300, 2400  # in pixels; the search for print expects about a page at 144 dpi


@dataclass
class Picture:
    data: bytes = b""  # a PNG or a JPEG that is known to decode; empty if the file's did not
    is_speck: bool = False
    print: PreparedPage | None = None


@dataclass
class OnePage:
    page: Page

    def render(self, number: int) -> Page:
        return self.page


def inked_part(grey: Image.Image) -> tuple[int, int, int, int]:
    """A receipt may lie on a whole sheet, with specks of dust far from it."""
    is_ink = np.asarray(grey) < 128
    totals = [is_ink.sum(axis).cumsum() for axis in (0, 1)]
    (left, right), (top, bottom) = (
        np.searchsorted(each, each[-1] * np.array([0.02, 0.98])).tolist() for each in totals
    )
    margin = max(right - left, bottom - top) // 10 + 1
    return (
        max(left - margin, 0),
        max(top - margin, 0),
        min(right + margin, grey.width),
        min(bottom + margin, grey.height),
    )


def shows_print(image: Image.Image) -> bool:
    """Nothing tells how large its letters are, so each size is tried, and it may lie on its side."""
    grey = ImageOps.autocontrast(image.convert("L"), cutoff=(0.1, 0))  # a receipt's print is faint
    grey = grey.crop(inked_part(grey))
    grey = grey.reduce(-(-max(grey.size) // SEARCHED_SIDES[1]))
    while True:
        views = (grey, grey.transpose(Image.Transpose.ROTATE_90))
        if any(print_in(Page(1, view), WHOLE_PAGE, MIN_PICTURED_CHARACTERS) for view in views):
            return True
        if max(grey.size) < 2 * SEARCHED_SIDES[0]:
            return False
        grey = grey.reduce(2)


def prepare_picture(
    source: PageSource, *, data: bytes, prepare: Callable[[PageSource], PreparedPage]
) -> Picture:
    """`prepare` is what would be done to it if it were a scan."""
    assert isinstance(source, FlowDocument)
    try:
        image = images.open_image(data, source.max_pixels)
        if min(image.size) < MIN_SIDE_PIXELS:
            return Picture(is_speck=True)
        upright = images.to_upright_rgb(image)
    except images.ImageError:  # such as a drawing in EMF or SVG
        return Picture()
    if image.format not in ("PNG", "JPEG") or images.orientation(image) != 1:
        upright.save(file := io.BytesIO(), "JPEG" if image.format in ("JPEG", "MPO") else "PNG", quality=95)
        data = file.getvalue()
    if not shows_print(upright):
        return Picture(data)
    prepared = prepare(OnePage(image_page(1, upright, source.resolution)))
    prepared.image = None
    return Picture(data, print=prepared)
