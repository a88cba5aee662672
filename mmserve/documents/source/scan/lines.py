"""A scan's marks, gathered into words and lines."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import scipy  # which loads ndimage only when it is used
from numpy.typing import NDArray

from mmserve.documents.boxes import WHOLE_PAGE, Box, enclosing
from mmserve.documents.source.scan.marks import Marks, split_point

# In the page's glyph heights. A lower mark is a dot, a dash or a piece, and a higher one is a drawing.
MIN_GLYPH = 0.5
MAX_GLYPH = 4
MIN_LONE_GLYPH = 0.65
MAX_LONE_GLYPH = 1.6
MIN_DOT_WIDTH = 0.14
MAX_DASH = 1.6
MAX_STRAY = 3  # from the sides of the other print
MAX_SLENDERNESS = 7  # a mark's height over its width
MAX_PHRASES = 3000  # more are a texture
MIN_SLOPED_GLYPHS = 12
MIN_SOLID_GLYPHS = 3  # fewer may be dirt
# A glyph's core is a thin band through its middle. Those of a phrase touch, and those of two lines do not.
CORE_THICKNESS = 0.4
CORE_REACH = 0.8  # to either side, in the glyph's own height
# In a line's own height.
SPACE_RANGE = 0.22, 0.7
MIN_COLUMN_GAP = 1.6
MAX_OFFSET = 0.6  # between the middles of two phrases of one line
MARK_REACH = 0.3  # above and below, for a comma or an accent
MIN_DOT_AREA = 0.008

Indices = NDArray[np.int64]


@dataclass(kw_only=True, eq=False)
class Phrase:
    """Words that follow each other with no wide gap, in pixels."""

    marks: Indices
    left: int
    right: int
    height: float  # of most of its glyphs
    middle: float  # down the page, where its line meets the page's left edge
    slope: float  # paper that is not flat gives each phrase its own

    def middle_at(self, x: float) -> float:
        return self.middle + self.slope * x

    def distances(self, centres: NDArray[np.float64]) -> NDArray[np.float64]:
        """Of points above or below its middle. centres: [2, points]."""
        return np.asarray(np.abs(centres[1] - self.middle - self.slope * centres[0]))

    @property
    def centre(self) -> tuple[float, float]:
        x = (self.left + self.right) / 2
        return x, self.middle_at(x)

    def offset_from(self, other: "Phrase") -> float:
        """Down the page, between their facing ends. A slope is trusted for as far as its phrase is long."""
        x = float(np.clip(other.centre[0], self.left, self.right))
        width = other.right - other.left
        return abs(
            self.middle_at(x) - other.middle_at(float(np.clip(x, other.left - width, other.right + width)))
        )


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


def make_phrase(marks: Marks, members: Indices) -> Phrase:
    left, top, right, bottom = marks.edges[members].T
    x = (left + right) / 2
    slope = 0.0
    if len(members) >= MIN_SLOPED_GLYPHS:
        # Between glyphs half a phrase apart. The median leaves out descenders.
        order = np.argsort(x)
        first, second = order[: len(x) // 2], order[-(len(x) // 2) :]
        slope = float(np.median((bottom[second] - bottom[first]) / np.maximum(x[second] - x[first], 1)))
    head, foot = float(np.percentile(top - slope * x, 25)), float(np.median(bottom - slope * x))
    return Phrase(
        marks=members,
        left=int(left.min()),
        right=int(right.max()),
        height=max(foot - head, 1),
        middle=(head + foot) / 2,
        slope=slope,
    )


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
    numbers = scipy.ndimage.label(raster)[0][cores[:, 1], cores[:, 0]]
    return [make_phrase(marks, members) for members in groups(numbers, glyphs)]


def is_at_edge(marks: Marks, phrase: Phrase) -> bool:
    """As the sheet's own edge is, or a shadow."""
    height, width = marks.labels.shape
    edges = marks.edges[phrase.marks]
    return bool(((edges[:, :2] <= 1) | (edges[:, 2:] >= (width - 1, height - 1))).any(axis=1).all())


def without_dirt(rows: list[list[Phrase]], glyph_height: float) -> list[list[Phrase]]:
    """Ticks, blots and scratches stand alone, and have another size or place than print."""
    phrases = [phrase for row in rows for phrase in row]
    solid = [phrase for phrase in phrases if len(phrase.marks) >= MIN_SOLID_GLYPHS] or phrases
    left = min((phrase.left for phrase in solid), default=0) - MAX_STRAY * glyph_height
    right = max((phrase.right for phrase in solid), default=0) + MAX_STRAY * glyph_height

    def is_print(phrase: Phrase, row: list[Phrase]) -> bool:
        usual = max([glyph_height, *(each.height for each in row if len(each.marks) >= MIN_SOLID_GLYPHS)])
        width = phrase.right - phrase.left
        is_letter = MIN_LONE_GLYPH * glyph_height <= phrase.height <= MAX_LONE_GLYPH * usual
        is_letter &= width >= MIN_DOT_WIDTH * glyph_height
        is_word = width > 2 * phrase.height  # whose letters touch
        is_in_place = left <= phrase.left and phrase.right <= right
        return len(phrase.marks) >= MIN_SOLID_GLYPHS or ((is_letter or is_word) and is_in_place)

    return [kept for row in rows if (kept := [phrase for phrase in row if is_print(phrase, row)])]


def gather_rows(phrases: list[Phrase], glyph_height: float) -> list[list[Phrase]]:
    """Long phrases go first. Each joins the row whose nearest phrase is most level with it, so a row may bend."""
    rows: list[list[Phrase]] = []
    middles = np.full(len(phrases), np.inf)  # of each row's first phrase
    for phrase in sorted(phrases, key=lambda each: -len(each.marks)):
        offsets = {}
        for index in np.flatnonzero(np.abs(middles - phrase.centre[1]) < MAX_GLYPH * glyph_height).tolist():
            near = min(rows[index], key=lambda each: max(each.left - phrase.right, phrase.left - each.right))
            offset = phrase.offset_from(near)
            if offset < MAX_OFFSET * max(min(phrase.height, near.height), glyph_height):
                offsets[index] = offset
        index = min(offsets, key=offsets.__getitem__, default=len(rows))
        if index == len(rows):
            rows.append([])
            middles[index] = phrase.centre[1]
        rows[index].append(phrase)
    return sorted(rows, key=lambda row: row[0].centre[1])


def add_small_marks(marks: Marks, rows: list[list[Phrase]], small: Indices) -> None:
    """Each goes to the nearest phrase that it is level with, if that is near. Dashed rules and dust go to none."""
    centres = marks.centres[:, small]
    phrases = [phrase for row in rows for phrase in row]
    nearest = np.full(len(small), np.inf)
    owners = np.full(len(small), -1)
    for index, phrase in enumerate(phrases):
        across = np.maximum(phrase.left - centres[0], centres[0] - phrase.right).clip(0) / MIN_COLUMN_GAP
        down = (phrase.distances(centres) - phrase.height / 2).clip(0) / MARK_REACH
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
            last.right = max(last.right, phrase.right)
            last.height, last.middle, last.slope = main.height, main.middle, main.slope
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


def centres_in(marks: Marks, box: Box) -> NDArray[np.bool_]:
    left, top, right, bottom = box.in_pixels(*marks.labels.shape[::-1])
    x, y = marks.centres
    return np.asarray((x >= left) & (x <= right) & (y >= top) & (y <= bottom))


def lines_of(marks: Marks, box: Box = WHOLE_PAGE, *, outside: Sequence[Box] = ()) -> list[InkLine]:
    """Top down, of the marks whose centres are in the box. A line goes across every column that is in it."""
    is_inside = centres_in(marks, box) & (marks.glyph_height > 0)
    for each in outside:
        is_inside &= ~centres_in(marks, each)
    is_small = marks.heights < MIN_LONE_GLYPH * marks.glyph_height
    is_small &= marks.widths <= MAX_DASH * marks.glyph_height
    is_small &= marks.areas >= MIN_DOT_AREA * marks.glyph_height**2
    phrases = find_phrases(marks, np.flatnonzero(is_inside & is_glyph(marks)))
    if len(phrases) > MAX_PHRASES:
        return []
    rows = gather_rows([phrase for phrase in phrases if not is_at_edge(marks, phrase)], marks.glyph_height)
    rows = without_dirt([join_near(row) for row in rows], marks.glyph_height)
    if not rows:
        return []
    is_small[np.concatenate([phrase.marks for row in rows for phrase in row])] = False
    add_small_marks(marks, rows, np.flatnonzero(is_inside & is_small))
    rows = [join_near(row) for row in rows]
    phrases = [phrase for row in rows for phrase in row]
    for phrase in phrases:
        phrase.marks = phrase.marks[np.argsort(marks.edges[phrase.marks, 0])]
    gaps = np.concatenate([[0, 1], *(gaps_in(marks, phrase).clip(0, 1) for phrase in phrases)])
    is_space = gaps > split_point(gaps)
    space = float(np.clip((gaps[is_space].mean() + gaps[~is_space].mean()) / 2, *SPACE_RANGE))
    return [make_line(marks, row, space) for row in rows]
