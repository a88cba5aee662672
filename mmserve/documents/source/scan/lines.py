"""A scan's marks, gathered into words and lines."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from PIL.Image import Image
from scipy import ndimage

from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.source.scan.marks import Marks, find_marks, split_point

# In the page's glyph heights. A lower mark is a dot, a dash or a piece, and a higher one is a drawing.
MIN_GLYPH = 0.5
MAX_GLYPH = 4
MAX_LONE_GLYPH = 1.6
MIN_DOT_WIDTH = 0.1
MAX_STRAY = 3  # from the sides of the other print
MAX_SLENDERNESS = 7  # a mark's height over its width
MIN_SOLID_GLYPHS = 3  # fewer may be dirt
# A glyph's core is a thin band through its middle. Those of a phrase touch, and those of two lines do not.
CORE_THICKNESS = 0.4
CORE_REACH = 0.8  # to either side, in the glyph's own height
# In a line's own height.
SPACE_RANGE = 0.22, 0.7
MIN_COLUMN_GAP = 1.6
MARK_REACH = 0.3  # above and below, for a comma or an accent
MIN_DOT_AREA = 0.008

Indices = NDArray[np.int64]


@dataclass(kw_only=True, eq=False)
class Phrase:
    """Words that follow each other with no wide gap, in pixels."""

    marks: Indices
    left: int
    right: int
    top: float  # of most of its glyphs, as is `bottom`
    bottom: float

    @property
    def height(self) -> float:
        return self.bottom - self.top

    def is_level_with(self, other: "Phrase") -> bool:
        shared = min(self.bottom, other.bottom) - max(self.top, other.top)
        return shared > 0.5 * min(self.height, other.height)


@dataclass(kw_only=True, eq=False)
class InkLine:
    box: Box
    words: list[Box]  # from left to right
    phrases: list[Phrase]

    @property
    def height(self) -> float:
        """Of its glyphs, in pixels."""
        return max(self.phrases, key=lambda phrase: len(phrase.marks)).height


def is_glyph(marks: Marks) -> NDArray[np.bool_]:
    heights, widths = marks.heights, marks.widths
    is_sliver = (heights > MAX_LONE_GLYPH * marks.glyph_height) & (heights > MAX_SLENDERNESS * widths)
    return (
        (heights >= MIN_GLYPH * marks.glyph_height) & (heights <= MAX_GLYPH * marks.glyph_height) & ~is_sliver
    )


def groups(numbers: Indices, members: Indices) -> list[Indices]:
    order = np.argsort(numbers, kind="stable")
    return np.split(members[order], np.flatnonzero(np.diff(numbers[order])) + 1)


def find_phrases(marks: Marks, glyphs: Indices) -> list[Phrase]:
    if not len(glyphs):
        return []
    edges, heights = marks.edges[glyphs], marks.heights[glyphs]
    step = max(marks.glyph_height / 10, 1)  # of the raster that the cores are drawn on
    middles = (edges[:, 1] + edges[:, 3]) / 2
    half = CORE_THICKNESS / 2 * np.minimum(heights, marks.glyph_height)
    reach = CORE_REACH * heights
    cores = np.stack([edges[:, 0] - reach, middles - half, edges[:, 2] + reach, middles + half], axis=1)
    cores = (cores.clip(0) / step).round().astype(np.int64)
    cores[:, 3] = np.maximum(cores[:, 3], cores[:, 1] + 1)
    raster = np.zeros((cores[:, 3].max(), cores[:, 2].max()), bool)
    for left, top, right, bottom in cores.tolist():
        raster[top:bottom, left:right] = True
    return [
        Phrase(
            marks=members,
            left=int(marks.edges[members, 0].min()),
            right=int(marks.edges[members, 2].max()),
            top=float(np.percentile(marks.edges[members, 1], 25)),
            bottom=float(np.median(marks.edges[members, 3])),
        )
        for members in groups(ndimage.label(raster)[0][cores[:, 1], cores[:, 0]], glyphs)
    ]


def without_dirt(marks: Marks, phrases: list[Phrase]) -> list[Phrase]:
    """The sheet's edges, ticks and blots: marks that are at the image's edge, or alone and out of place."""
    height, width = marks.labels.shape
    is_inner = (marks.edges[:, :2] > 1).all(axis=1) & (marks.edges[:, 2:] < (width - 1, height - 1)).all(
        axis=1
    )
    phrases = [phrase for phrase in phrases if is_inner[phrase.marks].any()]
    solid = [phrase for phrase in phrases if len(phrase.marks) >= MIN_SOLID_GLYPHS] or phrases
    stray = MAX_STRAY * marks.glyph_height
    left = min((phrase.left for phrase in solid), default=0) - stray
    right = max((phrase.right for phrase in solid), default=0) + stray

    def is_in_place(phrase: Phrase) -> bool:
        is_dot = phrase.right - phrase.left < MIN_DOT_WIDTH * marks.glyph_height
        is_letter = phrase.height <= MAX_LONE_GLYPH * marks.glyph_height and not is_dot
        is_word = phrase.right - phrase.left > 2 * phrase.height  # whose letters touch
        return (is_letter or is_word) and left <= phrase.left and phrase.right <= right

    return [phrase for phrase in phrases if len(phrase.marks) >= MIN_SOLID_GLYPHS or is_in_place(phrase)]


def gather_rows(phrases: list[Phrase]) -> list[list[Phrase]]:
    """Long phrases go first. Each joins the row whose nearest phrase is most level with it, so a row may bend."""
    rows: list[list[Phrase]] = []
    spans = np.zeros((len(phrases), 2))  # the top and the bottom of each row
    for phrase in sorted(phrases, key=lambda each: -len(each.marks)):
        offsets = {}
        for index in np.flatnonzero((spans[:, 0] < phrase.bottom) & (spans[:, 1] > phrase.top)).tolist():
            near = min(rows[index], key=lambda each: max(each.left - phrase.right, phrase.left - each.right))
            if near.is_level_with(phrase):
                offsets[index] = abs(near.top + near.bottom - phrase.top - phrase.bottom)
        index = min(offsets, key=offsets.__getitem__, default=len(rows))
        if index == len(rows):
            rows.append([])
        rows[index].append(phrase)
        spans[index] = min(each.top for each in rows[index]), max(each.bottom for each in rows[index])
    return sorted(rows, key=lambda row: row[0].top + row[0].bottom)


def add_small_marks(marks: Marks, rows: list[list[Phrase]], small: Indices) -> None:
    """Each goes to the nearest phrase that it is level with, if that is near. Dashed rules and dust go to none."""
    x, y = ((marks.edges[small, :2] + marks.edges[small, 2:]) / 2).T
    phrases = [phrase for row in rows for phrase in row]
    nearest = np.full(len(small), np.inf)
    owners = np.full(len(small), -1)
    for index, phrase in enumerate(phrases):
        across = np.maximum(phrase.left - x, x - phrase.right).clip(0) / MIN_COLUMN_GAP
        down = np.maximum(phrase.top - y, y - phrase.bottom).clip(0) / MARK_REACH
        distance = np.maximum(across, down) / phrase.height
        is_nearer = distance < np.minimum(nearest, 1)
        nearest[is_nearer], owners[is_nearer] = distance[is_nearer], index
    for index, phrase in enumerate(phrases):
        phrase.marks = np.concatenate([phrase.marks, small[owners == index]])
        phrase.left = int(marks.edges[phrase.marks, 0].min())
        phrase.right = int(marks.edges[phrase.marks, 2].max())


def join_near(row: list[Phrase]) -> list[Phrase]:
    first, *rest = sorted(row, key=lambda phrase: phrase.left)
    joined = [first]
    for phrase in rest:
        last = joined[-1]
        main = max(last, phrase, key=lambda each: len(each.marks))
        if phrase.left - last.right < MIN_COLUMN_GAP * main.height:
            last.marks = np.concatenate([last.marks, phrase.marks])
            last.right, last.top, last.bottom = max(last.right, phrase.right), main.top, main.bottom
        else:
            joined.append(phrase)
    return joined


def gaps_in(marks: Marks, phrase: Phrase) -> NDArray[np.float64]:
    """Before each mark but the first, in the phrase's height. Its marks must be in order."""
    edges = marks.edges[phrase.marks]
    return np.asarray((edges[1:, 0] - np.maximum.accumulate(edges[:-1, 2])) / phrase.height)


def make_line(marks: Marks, phrases: list[Phrase], space: float) -> InkLine:
    height, width = marks.labels.shape
    words = []
    for phrase in phrases:
        starts = [0, *(np.flatnonzero(gaps_in(marks, phrase) > space) + 1), len(phrase.marks)]
        for start, end in pairwise(starts):
            edges = marks.edges[phrase.marks[start:end]] / (width, height, width, height)
            words.append(Box(*edges[:, :2].min(axis=0).tolist(), *edges[:, 2:].max(axis=0).tolist()))
    return InkLine(box=enclosing(words), words=words, phrases=phrases)


def lines_of(marks: Marks, box: Box | None = None) -> list[InkLine]:
    """Top down, of the marks whose centres are in the box. A line goes across every column that is in it."""
    height, width = marks.labels.shape
    left, top, right, bottom = box.in_pixels(width, height) if box else (0, 0, width, height)
    x, y = ((marks.edges[:, :2] + marks.edges[:, 2:]) / 2).T
    is_inside = (x >= left) & (x <= right) & (y >= top) & (y <= bottom) & (marks.glyph_height > 0)
    is_small = marks.heights < MIN_GLYPH * marks.glyph_height
    is_small &= marks.areas >= MIN_DOT_AREA * marks.glyph_height**2
    rows = gather_rows(without_dirt(marks, find_phrases(marks, np.flatnonzero(is_inside & is_glyph(marks)))))
    if not rows:
        return []
    add_small_marks(marks, rows, np.flatnonzero(is_inside & is_small))
    rows = [join_near(row) for row in rows]
    phrases = [phrase for row in rows for phrase in row]
    for phrase in phrases:
        phrase.marks = phrase.marks[np.argsort(marks.edges[phrase.marks, 0])]
    gaps = np.concatenate([[0, 1], *(gaps_in(marks, phrase).clip(0, 1) for phrase in phrases)])
    space = float(np.clip(split_point(gaps), *SPACE_RANGE))
    return [make_line(marks, row, space) for row in rows]


def find_lines(image: Image) -> list[InkLine]:
    """The image must be upright and level."""
    return lines_of(find_marks(image))
