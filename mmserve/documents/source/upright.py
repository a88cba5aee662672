"""Turns a page so that its text is upright, which is the only way that models can read it."""

from collections import Counter

import numpy as np

from mmserve.documents.source.orientation import detect_rotation
from mmserve.documents.source.page import Page, Role
from mmserve.documents.source.views import turn_page

# With less text than this, the words may be only a stamp on a scan.
MIN_CHARACTERS = 200
MIN_MAJORITY = 0.6
MIN_EDGE_CONTRAST = 40


def words_hold_most_ink(page: Page) -> bool:
    """Ink is counted by its edges, so that a flat colour is none."""
    grey = np.asarray(page.image.convert("L").reduce(2), np.int16)
    edges = np.abs(np.diff(grey, axis=1)) > MIN_EDGE_CONTRAST
    total = np.count_nonzero(edges)
    for word in page.words:
        left, top, right, bottom = word.box.padded(0, 0).in_pixels(*grey.shape[::-1])
        edges[top:bottom, left:right] = False
    return bool(2 * np.count_nonzero(edges) <= total)


def words_speak_for(page: Page) -> bool:
    """Whether the page's words are its text, and not a stamp on a scan."""
    count = sum(len(word.text) for word in page.words if word.role is not Role.WATERMARK)
    return count >= MIN_CHARACTERS or (count > 0 and words_hold_most_ink(page))


def text_rotation(page: Page) -> int:
    """A watermark is no guide, nor is OCR: run on a sideways scan, it writes its nonsense upright."""
    characters: Counter[int] = Counter()
    for word in page.words:
        if word.role is not Role.WATERMARK:
            characters[-word.angle % 360] += len(word.text)
    if not words_speak_for(page) and (seen := detect_rotation(page.image)) is not None:
        return seen
    return next((turn for turn, count in characters.items() if count > MIN_MAJORITY * characters.total()), 0)


def turn_upright(page: Page) -> tuple[Page, int]:
    """The upright page, and by how many degrees it was turned clockwise."""
    rotation = text_rotation(page)
    return turn_page(page, rotation), rotation
