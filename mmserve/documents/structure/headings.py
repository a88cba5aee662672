"""Headings' levels over a document: from its outline, or else their numbering, or else the size of their type."""

# ruff: noqa: RUF001 (the look-alike characters are meant)

import math
import re
from collections import defaultdict

from rapidfuzz import fuzz

from mmserve.documents.model import Block, Source
from mmserve.documents.source.pdf import Bookmark
from mmserve.documents.text import fold

# Level 1 is the document's title.
TOP_LEVEL = 2
MIN_SIMILARITY = 85
SIZE_TOLERANCE = 0.04  # rounding and scaling differ by less, and two levels of heading by more
HAN_NUMBER = r"[\d一二三四五六七八九十百]+"
DOTTED = re.compile(r"(?:\d{1,2}|[A-Z])((?:\.\d{1,2})+)\.?(?![\d.%])")
ROMAN = re.compile(r"[IVX]{1,5}\.\s")
LETTER = re.compile(r"[A-H]\.\s")
# From the outermost in. A style's depth is the number of outer styles that the document has used.
STYLES = (
    re.compile(rf"(?i:part)\s+[\dIVX]+\b|第{HAN_NUMBER}[编篇部]"),
    re.compile(rf"(?i:chapter|appendix)\s+(?:[\dIVX]+|[A-Z])\b|第{HAN_NUMBER}章"),
    re.compile(rf"第{HAN_NUMBER}节"),
    ROMAN,
    re.compile(r"[一二三四五六七八九十]+、"),
    re.compile(r"[(（][一二三四五六七八九十]+[)）]"),
    LETTER,
    re.compile(r"\d{1,2}(?:[.)、]|\s)\s*[^\W\d]"),
)


def bare_title(text: str) -> str:
    """An outline often leaves out the number."""
    return fold(text).lstrip("0123456789")


def is_same_size(size: float, other: float) -> bool:
    return math.isclose(size, other, rel_tol=SIZE_TOLERANCE)


def lies_under(heading: Block, earlier: Block) -> bool:
    """A title that proves no larger than a later heading was only that of the first section."""
    is_rival = earlier.level == 1 and earlier.type_size and heading.type_size >= earlier.type_size
    return earlier.level < heading.level and not is_rival


class HeadingLevels:
    """Give it a document's pages in order."""

    def __init__(self, outline: list[Bookmark]) -> None:
        self._bookmarks: dict[int, list[Bookmark]] = defaultdict(list)
        for bookmark in outline:
            self._bookmarks[bookmark.page].append(bookmark)
        has_one_root = len(outline) > 1 and sum(bookmark.depth == 0 for bookmark in outline) == 1
        self._root_level = TOP_LEVEL - 1 if has_one_root else TOP_LEVEL
        self._styles_seen: set[re.Pattern[str]] = set()
        self._path: list[tuple[int, float]] = []  # the level and type size of each open section's heading
        self._is_first = True
        self._has_title = False

    def assign(self, number: int, blocks: list[Block]) -> None:
        for block in blocks:
            if block.type == "heading" and block.source is not Source.FILE:
                block.level = (
                    self._of_sized(number, block) if block.type_size else self._of_read(number, block)
                )
                self._is_first = False
                self._has_title |= block.level == 1
                self._path = [(level, size) for level, size in self._path if level < block.level]
                if block.type_size and block.level >= TOP_LEVEL:
                    self._path.append((block.level, block.type_size))

    def _of_read(self, number: int, block: Block) -> int:
        numbered = self._from_numbering(block.text) if block.level > 1 else None
        return self._from_outline(number, block) or numbered or block.level

    def _of_sized(self, number: int, block: Block) -> int:
        """Any page's largest type may look like a title, but only the document's first heading can be one."""
        numbered = self._from_numbering(block.text)
        if numbered or not self._is_first:
            block.level = TOP_LEVEL
        level = self._from_outline(number, block) or numbered
        level = level or (1 if block.level == 1 else self._from_size(block.type_size))
        return max(level, TOP_LEVEL) if self._has_title else level

    def _from_size(self, size: float) -> int:
        """Beside the outermost open heading of its size, or else under the last that is larger."""
        level = TOP_LEVEL
        for open_level, open_size in self._path:
            if is_same_size(size, open_size):
                return open_level
            if open_size < size:
                break
            level = open_level + 1
        return level

    def _from_outline(self, number: int, block: Block) -> int | None:
        def similarity(bookmark: Bookmark) -> float:
            bare = fuzz.ratio(bare_title(block.text), bare_title(bookmark.title)) - 1
            return max(fuzz.ratio(fold(block.text), fold(bookmark.title)), bare)

        best = max(self._bookmarks[number], key=similarity, default=None)
        if best is None or similarity(best) < MIN_SIMILARITY:
            return None
        is_title = block.level == 1 and best.depth == 0
        return 1 if is_title else self._root_level + best.depth

    def _from_numbering(self, text: str) -> int | None:
        if dotted := DOTTED.match(text):
            return TOP_LEVEL + dotted[1].count(".")
        for index, style in enumerate(STYLES):
            # Without Roman numerals above it, a letter is an appendix or an initial.
            if style.match(text) and (style is not LETTER or ROMAN in self._styles_seen):
                self._styles_seen.add(style)
                return TOP_LEVEL + len(self._styles_seen.intersection(STYLES[:index]))
        return None
