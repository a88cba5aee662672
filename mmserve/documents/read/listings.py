"""Lines of print, set on a sheet as a listing, which a DocTags model reads line for line and with no boxes.

What works was found by trial with granite-docling: close lines of soft, wide type, and a reply that is begun for the
model. On one tile, in wide spacing or with a box forced for each line, it invents.
"""

import math
import re
from dataclasses import dataclass
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageChops, ImageFilter
from rapidfuzz import fuzz

from mmserve.documents.model import Block
from mmserve.documents.plan.crops import TILE_PIXELS
from mmserve.documents.source.scan.cutouts import GLYPH_PIXELS, Cutout

PROMPT = "Convert code to text."
OPENING = "<code><loc_0><loc_0><loc_500><loc_500><_SQL_>"  # lines keep their ends only if a language is named
NO_BLANK_ROWS = r"( ?[^\s][^\n]*\n)+"  # after one, the model starts again or writes only more of them
MARGIN = 12
BLANK_ROWS = 2  # one above and one below
MIN_TILES, MAX_TILES = 2, 4
# The model learnt from enlarged images. With edges as sharp as a good scan's, it makes three times the mistakes.
BLUR_PIXELS = 0.8
MIN_WIDENING, MAX_WIDENING = 0.75, 1.5  # of the type's own shape; a line that would be narrower is broken
ROW = re.compile(r"[^\n]*\S[^\n]*")
# The reply has ended, or has gone astray: markup, blank lines, or the same line again and again.
END = re.compile(r"</code>|</?doctag>|<loc_|\s{40}|\n{6}|^([^\n]*\S[^\n]*\n)\s*(?:\1\s*){3}", re.MULTILINE)
SPARE_ROWS = 1
MAX_ROW_CHARACTERS = 120
MIN_PROSE_WORDS = 7  # in a row
MIN_PROSE_WIDTH = 36  # in glyph heights
MIN_WORD_FIT = 0.8  # the correlation of its words' lengths with their widths
# The costs of pairing a reply's rows with the sheet's, beside the logarithm of their lengths' ratio.
SKIP_COST = 0.4
MAX_MISFIT = 0.5
MAX_SURE_MISFIT = 0.2
SLACK = 3  # characters, added to both lengths so that a short row is judged less strictly
MIN_LIKENESS = 0.8  # of the pixels of two rows that say the same


class Setting(NamedTuple):
    glyph_pixels: int
    rows_per_tile: int  # so that none is cut by a tile's edge
    columns: int  # of tiles

    @property
    def room(self) -> int:
        return self.columns * TILE_PIXELS - 2 * MARGIN

    @property
    def natural_scale(self) -> float:
        return self.glyph_pixels / GLYPH_PIXELS


@dataclass(eq=False)
class Row:
    """A line, or a part of one that was too long."""

    line: Cutout
    image: Image.Image
    width: int  # in the cutout's pixels
    num_glyphs: int
    word_widths: list[int]
    expected: str = ""  # what an earlier look has read

    @property
    def is_prose(self) -> bool:
        return len(self.word_widths) >= MIN_PROSE_WORDS and self.width > MIN_PROSE_WIDTH * GLYPH_PIXELS


class Found(NamedTuple):
    block: Block
    misfit: float  # of its length to the ink's


def scale_across(lines: list[Cutout], setting: Setting) -> float:
    """Such that all but the longest lines fill the sheet. Lines that must be broken keep their shape."""
    widening = (
        float(setting.room / np.percentile([line.image.width for line in lines], 90)) / setting.natural_scale
    )
    return setting.natural_scale * (1 if widening < MIN_WIDENING else min(widening, MAX_WIDENING))


def set_rows(line: Cutout, setting: Setting, scale: float) -> list[Row]:
    width = line.image.width
    needed = width * setting.natural_scale / setting.room
    count = math.ceil(needed) if line.spaces and needed * MIN_WIDENING > 1 else 1
    breaks = {min(line.spaces, key=lambda x: abs(x - width * part / count)) for part in range(1, count)}
    rows = []
    for left, right in pairwise([0, *sorted(breaks), width]):
        size = min(max(round((right - left) * scale), 1), setting.room), 2 * setting.glyph_pixels
        image = line.image.resize(size, Image.Resampling.LANCZOS, (left, 0, right, line.image.height))
        word_widths = np.diff([left, *(x for x in line.spaces if left < x < right), right]).tolist()
        rows.append(Row(line, image, right - left, sum(left <= x < right for x in line.glyphs), word_widths))
    return rows


def share_out(rows: list[Row], setting: Setting, max_rows: int) -> list[list[Row]]:
    """Evenly, over the fewest sheets."""
    capacity = min(MAX_TILES // setting.columns * setting.rows_per_tile - BLANK_ROWS, max_rows)
    size = math.ceil(len(rows) / math.ceil(len(rows) / capacity))
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def set_sheet(rows: list[Row], setting: Setting) -> Image.Image:
    down = max(math.ceil((len(rows) + BLANK_ROWS) / setting.rows_per_tile), MIN_TILES // setting.columns)
    sheet = Image.new("L", (setting.columns * TILE_PIXELS, down * TILE_PIXELS), 255)
    left = (sheet.width - max(row.image.width for row in rows)) // 2
    for index, row in enumerate(rows, 1):
        top = round((index + 0.5) * TILE_PIXELS / setting.rows_per_tile) - setting.glyph_pixels
        area = left, top, left + row.image.width, top + row.image.height
        sheet.paste(ImageChops.darker(sheet.crop(area), row.image), area)
    return sheet.filter(ImageFilter.GaussianBlur(BLUR_PIXELS)).convert("RGB")


def end_of_listing(text: str, *, rows: list[Row]) -> int | None:
    """The model tends to start again after the last row."""
    written = list(ROW.finditer(text))
    ends = [row.start() for row in written[len(rows) + SPARE_ROWS :][:1]]
    if end := END.search(text):
        ends.append(end.end(1) if end[1] else end.start())
    if not any(row.is_prose for row in rows):
        ends += [row.start() for row in written if len(row[0]) > MAX_ROW_CHARACTERS]
    elif len(text) > (
        limit := sum(row.width for row in rows) // (GLYPH_PIXELS // 2) + MAX_ROW_CHARACTERS // 4
    ):
        ends.append(limit)
    return min(ends, default=None)


def is_spelt_by(row: Row, words: list[str]) -> bool:
    lengths = [len(word) for word in words]
    if len(lengths) != len(row.word_widths) or len(set(lengths)) < 2 or len(set(row.word_widths)) < 2:
        return len(lengths) == len(row.word_widths)
    return bool(np.corrcoef(lengths, row.word_widths)[0, 1] >= MIN_WORD_FIT)


def read_listing(text: str, rows: list[Row]) -> list[Block]:
    """The model runs rows of prose together. They are parted again, for as long as the words fit their ink."""
    read: list[list[str]] = []
    for words in map(str.split, ROW.findall(text)):
        rest = rows[len(read) :]
        if rest and rest[0].is_prose and len(rest[0].word_widths) < len(words) - 1:
            while rest and is_spelt_by(rest[0], words[: (count := len(rest[0].word_widths))]):
                read.append(words[:count])
                words, rest = words[count:], rest[1:]
        read += [words] * bool(words)
    return [Block("text", None, " ".join(words)) for words in read]


def misfits(rows: list[Row], read: list[Block]) -> NDArray[np.float64]:
    """[row, block]. A row's glyphs may touch or be broken, and its type may be wider, but seldom both."""
    lengths = np.array([len(block.text) for block in read])
    letters = np.array([len(block.text.replace(" ", "")) for block in read])
    widths = np.array([row.width for row in rows])
    num_glyphs = np.array([row.num_glyphs for row in rows])
    count = min(len(rows), len(read))
    pitch = np.median(np.sort(widths[:count]) / np.sort(lengths[:count]))
    by_width = np.abs(np.log((lengths + SLACK) / (widths[:, None] / pitch + SLACK)))
    by_glyphs = np.abs(np.log((letters + SLACK) / (num_glyphs[:, None] + SLACK)))
    return np.asarray(0.7 * np.minimum(by_width, by_glyphs) + 0.3 * by_width)


def look_alike(one: Row, other: Row) -> bool:
    size = max(one.image.width // 4, 2), 8
    shapes = [np.asarray(row.image.resize(size, Image.Resampling.BOX)).ravel() for row in (one, other)]
    return one is other or bool(np.corrcoef(shapes)[0, 1] >= MIN_LIKENESS)


def pair_rows(rows: list[Row], read: list[Block]) -> dict[Row, Found]:
    """Each row's reading, where it has one. Either side may have rows to spare."""
    if not read:
        return {}
    misfit = misfits(rows, read)
    costs = misfit.copy()
    for index, row in enumerate(rows):
        if row.expected:
            likeness = np.array([fuzz.ratio(row.expected, block.text) / 100 for block in read])
            costs[index] += SKIP_COST * (1 - 2 * likeness).clip(-1, 0.5)
    # The least cost, and its pairs, for the rows so far and each number of blocks.
    best: list[tuple[float, list[tuple[int, int]]]] = [(at * SKIP_COST, []) for at in range(len(read) + 1)]
    for index, row in enumerate(rows):
        skip = SKIP_COST / 4 if row.line.may_be_dirt else SKIP_COST
        above, best = best, [(best[0][0] + skip, [])]
        for at in range(len(read)):
            paired = above[at][0] + costs[index, at], [*above[at][1], (index, at)]
            row_skipped = above[at + 1][0] + skip, above[at + 1][1]
            best.append(min(paired, row_skipped, (best[at][0] + SKIP_COST, best[at][1])))
    found: dict[Row, Found] = {}
    first_rows: dict[str, Row] = {}
    for index, at in min(best)[1]:
        row, block = rows[index], read[at]
        # Where the model has lost its place, it says a row again for another one.
        is_echo = not look_alike(first_rows.setdefault(block.text, row), row)
        # All rows of prose have much the same length, so only their words tell them apart.
        is_other = row.is_prose and not is_spelt_by(row, block.text.split())
        if misfit[index, at] <= MAX_MISFIT and not is_echo:
            found[row] = Found(block, float(misfit[index, at]) + MAX_SURE_MISFIT * is_other)
    return found
