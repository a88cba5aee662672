"""Headings' levels over a document: from its outline, or else their numbering, or else the size of their type."""

# ruff: noqa: RUF001 (the look-alike characters are meant)

import math
import re
from collections import defaultdict
from statistics import median

from rapidfuzz import fuzz

from mmserve.documents.model import Block, Source
from mmserve.documents.source.pdf import Bookmark
from mmserve.documents.text import fold

# Level 1 is the document's title.
TOP_LEVEL = 2
MIN_SIMILARITY = 85
SIZE_TOLERANCE = 0.04  # rounding and scaling differ by less, and two levels of heading by more
# A size that is estimated from a box is in points, as if the page's prose had this many.
PROSE_POINTS = 10
ESTIMATE_TOLERANCE = 0.25  # headings of one level differ by less, with their letters' widths and coarse boxes
MIN_PROSE_CHARACTERS = 60
MIN_TITLE_POINTS = 14
MIN_TITLE_LEAD = 1.2  # over the page's other headings
MAX_KICKER_CHARACTERS = 100  # of a line above a title, such as a date or a journal's name
HAN_NUMBER = r"[\d一二三四五六七八九十百]+"
DOTTED = re.compile(r"(?:\d{1,2}|[A-Z])((?:\.\d{1,2})+)\.?(?![\d.%])")
ROMAN = re.compile(r"[IVX]{1,5}\.\s")
LETTER = re.compile(r"[A-H]\.\s")
ARABIC = re.compile(r"\d{1,2}(?:[.)、]|\s)\s*[^\W\d]")
FIRST_NUMBER = re.compile(r"0?1\D")
# From the outermost in. A style's depth is the number of outer styles that the document has used.
STYLES = (
    re.compile(rf"(?i:part)\s+[\dIVX]+\b|第{HAN_NUMBER}[编篇部]"),
    re.compile(rf"(?i:chapter|appendix)\s+(?:[\dIVX]+|[A-Z])\b|第{HAN_NUMBER}章"),
    re.compile(rf"第{HAN_NUMBER}节"),
    ROMAN,
    re.compile(r"[一二三四五六七八九十]+、"),
    re.compile(r"[(（][一二三四五六七八九十]+[)）]"),
    LETTER,
    ARABIC,
)


def bare_title(text: str) -> str:
    """An outline often leaves out the number."""
    return fold(text).lstrip("0123456789")


def is_numbered(text: str) -> bool:
    return any(style.match(text) for style in (DOTTED, *STYLES))


def estimated_sizes(blocks: list[Block]) -> dict[int, float]:
    """Of the headings that a model read, by index: from the area that a character takes, against the prose's."""

    def side(block: Block) -> float:
        return math.sqrt(block.box.area / len(block.text)) if block.box and block.text else 0

    prose = [side(each) for each in blocks if each.type == "text" and len(each.text) >= MIN_PROSE_CHARACTERS]
    if not (usual := median(filter(None, prose)) if any(prose) else 0):
        return {}
    return {
        index: PROSE_POINTS * side(block) / usual
        for index, block in enumerate(blocks)
        if block.type == "heading" and block.reader == "model" and block.box and not block.type_size
    }


def evident_title(blocks: list[Block], sizes: dict[int, float]) -> int | None:
    """The index of a first heading that comes before all prose, and is much larger than all else."""
    for index, block in enumerate(blocks):
        if block.type == "heading":
            others = (MIN_TITLE_LEAD * size for other, size in sizes.items() if other != index)
            return index if sizes.get(index, 0) >= max([MIN_TITLE_POINTS, *others]) else None
        if block.type == "text" and len(block.text) > MAX_KICKER_CHARACTERS:
            break
    return None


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
        self._number_depth = 0  # how far below their style's level the current Arabic numbers lie
        self._is_first_page = True
        self._is_first = True
        self._has_title = False

    def assign(self, number: int, blocks: list[Block]) -> None:
        estimates = estimated_sizes(blocks)
        title = evident_title(blocks, estimates) if self._is_first_page else None
        self._is_first_page &= not blocks
        for index, block in enumerate(blocks):
            if block.type == "heading" and block.source is not Source.FILE:
                if index == title and not is_numbered(block.text):
                    block.level = 1
                size = block.type_size or estimates.get(index, 0)
                block.level = (
                    self._of_sized(number, block) if block.type_size else self._of_read(number, block, size)
                )
                self._is_first = False
                self._has_title |= block.level == 1
                self._path = [(level, size) for level, size in self._path if level < block.level]
                if size and block.level >= TOP_LEVEL:
                    self._path.append((block.level, size))

    def _of_read(self, number: int, block: Block, size: float) -> int:
        """Models give nearly every heading the top level, so there its size says more."""
        by_size = self._from_size(size, ESTIMATE_TOLERANCE) if size else TOP_LEVEL
        numbered = self._from_numbering(block.text, by_size) if block.level > 1 else None
        return (
            self._from_outline(number, block)
            or numbered
            or (by_size if block.level == TOP_LEVEL else block.level)
        )

    def _of_sized(self, number: int, block: Block) -> int:
        """Any page's largest type may look like a title, but only the document's first heading can be one."""
        by_size = self._from_size(block.type_size, SIZE_TOLERANCE)
        numbered = self._from_numbering(block.text, by_size)
        if numbered or not self._is_first:
            block.level = TOP_LEVEL
        level = self._from_outline(number, block) or numbered or (1 if block.level == 1 else by_size)
        return max(level, TOP_LEVEL) if self._has_title else level

    def _from_size(self, size: float, tolerance: float) -> int:
        """Beside the outermost open heading of its size, or else under the last that is larger."""
        level = TOP_LEVEL
        for open_level, open_size in self._path:
            if math.isclose(size, open_size, rel_tol=tolerance):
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

    def _from_numbering(self, text: str, by_size: int) -> int | None:
        """Numbers that start from 1 under a larger heading all lie under it, until they start again."""
        if dotted := DOTTED.match(text):
            return TOP_LEVEL + dotted[1].count(".") + self._number_depth * text[0].isdecimal()
        for index, style in enumerate(STYLES):
            # Without Roman numerals above it, a letter is an appendix or an initial.
            if style.match(text) and (style is not LETTER or ROMAN in self._styles_seen):
                self._styles_seen.add(style)
                level = TOP_LEVEL + len(self._styles_seen.intersection(STYLES[:index]))
                if style is not ARABIC:
                    return level
                if FIRST_NUMBER.match(text):
                    self._number_depth = max(by_size - level, 0)
                return level + self._number_depth
        return None
