"""Where each word of a block lies. A model gives only the block's box, so the words are fitted to the ink in it."""

import math
import re
import unicodedata
from bisect import bisect_right
from collections.abc import Iterator
from itertools import accumulate, groupby, product
from typing import NamedTuple

import numpy as np
import scipy  # which loads ndimage only when it is used
from msgspec.structs import replace
from PIL.Image import Image, Transpose, fromarray

from mmserve.documents.alignment import Span, Track, align
from mmserve.documents.boxes import WHOLE_PAGE, Box
from mmserve.documents.confidence import WORD
from mmserve.documents.model import Block, Cell, num_columns, table_rows, table_text
from mmserve.documents.source.scan.lines import lines_of
from mmserve.documents.source.scan.marks import find_marks
from mmserve.documents.source.scan.tilt import Tilt, find_tilt, levelled
from mmserve.documents.source.views import crop_image
from mmserve.documents.text import IS_CJK

# In shares of the page. A model's box is a little off, and a glyph that it cuts must be seen whole.
SLACK = 0.003
MARGIN = 0.015
MAX_STROKE = 0.003
MAX_GROUND_GREY = 160  # of a ground for light print
MIN_GROUND_SHARE = 0.7  # of its box; heavy dark type covers less
# In ems, as in most faces.
WIDTHS = {
    **dict.fromkeys("il.,:;'|!\u2019\u3001\u3002\uff0c\uff1a", 0.27),
    **dict.fromkeys("Ijtfr-()[]/", 0.35),
    **dict.fromkeys("mwMW@%\u2014", 0.83),
}
USUAL_WIDTH, CAPITAL_WIDTH = 0.53, 0.66
LINE_PITCH = 1.2
MIN_COLUMN_CHARACTERS = 2.5
MIN_LEADING = 0.15  # the share of a block that is clear between its lines
READ_SHARES = 1, 0.8  # of the ink, that the words are a reading of
GOOD_COST = 0.7  # for a word; nothing else is tried after such a fit

Lines = list[list[Box]]  # runs of ink, in pixels


class PlacedWord(NamedTuple):
    """A run of characters between spaces, or one CJK character."""

    start: int  # of its characters in the block's text
    end: int
    box: Box
    line: int  # words of a block that have the same lie on one line of print
    is_vertical: bool = False  # that line runs down the page


class Fit(NamedTuple):
    cost: float
    words: list[PlacedWord]  # in pixels


def direction(text: str) -> int:
    """Above 0 if most of its letters run from the left, and below if from the right."""
    kinds = list(map(unicodedata.bidirectional, text))
    return kinds.count("L") - kinds.count("R") - kinds.count("AL")


def width_of(char: str, *, is_monospaced: bool = False) -> float:
    if unicodedata.category(char) in ("Mn", "Me", "Cf"):
        return 0.01
    if char in WIDTHS and not is_monospaced:
        return WIDTHS[char]
    if unicodedata.east_asian_width(char) in "WF":
        return 1
    return CAPITAL_WIDTH if char.isupper() and not is_monospaced else USUAL_WIDTH


def dark_on_light(grey: Image, *, unit: int) -> Image:
    """Turns round each dark band with light print, such as a table's head. `unit` is a stroke's greatest width."""
    pixels = np.array(grey)
    is_dark = pixels < min(MAX_GROUND_GREY, 0.7 * pixels.max())
    solid = scipy.ndimage.grey_opening(is_dark, size=unit)
    bands = scipy.ndimage.grey_opening(
        scipy.ndimage.grey_closing(solid, size=4 * unit), size=(4 * unit, 8 * unit)
    )
    for band in scipy.ndimage.find_objects(scipy.ndimage.label(bands)[0]):
        if is_dark[band].mean() > MIN_GROUND_SHARE:
            turned = 255 - (pixels[band] - np.median(pixels[band])).clip(0)
            pixels[band] = np.where(bands[band], turned, pixels[band])
    return fromarray(pixels)


def ink_in(image: Image, box: Box) -> Lines:
    window = Box(*box.padded(MARGIN, MARGIN).in_pixels(*image.size))
    if min(window.width, window.height) < 1:
        return []
    grey = dark_on_light(image.crop(window).convert("L"), unit=max(round(min(image.size) * MAX_STROKE), 2))
    inner = window.inner(Box(*box.padded(SLACK, SLACK).in_pixels(*image.size)))
    marks = find_marks(grey)
    if not (degrees := find_tilt(marks)):
        return [list(map(window.outer, line.words)) for line in lines_of(marks, inner)]
    level = levelled(grey.convert("RGB"), degrees)
    tilt = Tilt(degrees=degrees, given_size=grey.size, level_size=level.size)
    lines = (
        filter(inner.holds_centre_of, map(tilt.as_given, line.words)) for line in lines_of(find_marks(level))
    )
    return [runs for line in lines if (runs := list(map(window.outer, line)))]


def even_lines(box: Box, text: str) -> Lines:
    """For print that cannot be made out: as many lines as the text needs to fill the box."""
    needed = math.sqrt(USUAL_WIDTH * len(text) * box.height / (LINE_PITCH * box.width))
    count = max(round(needed), len(text.splitlines()))
    return [[box.outer(Box(0, at / count, 1, (at + 1) / count))] for at in range(count)]


def as_printed(words: list[re.Match[str]], way: int) -> list[re.Match[str]]:
    """Neighbours that run against the `way` of their text lie in the reverse order."""
    stretches = groupby(words, lambda word: direction(word[0]) * way < 0)
    return [word for is_against, group in stretches for word in list(group)[:: -1 if is_against else 1]]


def fit(text: str, pieces: list[range], lines: Lines) -> Fit:
    """Each piece of the text starts a line."""
    words: list[re.Match[str]] = []
    firsts = set()
    way = -1 if sum(direction(text[piece.start : piece.stop]) for piece in pieces) < 0 else 1
    for piece in pieces:
        firsts.add(len(words))
        words += as_printed(list(WORD.finditer(text, piece.start, piece.stop)), way)
    if not (words and lines):
        return Fit(math.inf if words else 0, [])

    def mirrored(box: Box) -> Box:
        return box if way > 0 else Box(-box.right, box.top, -box.left, box.bottom)

    lines = [list(map(mirrored, line[::way])) for line in lines]
    fits = []
    for share, is_monospaced in product(READ_SHARES, (False, True)):
        spans = [
            Span(
                ems=sum(width_of(char, is_monospaced=is_monospaced) for char in word[0]),
                follows_space=not text[word.start() - 1 : word.start()].strip(),
                starts_line=index in firsts,
            )
            for index, word in enumerate(words)
        ]
        track = Track(lines, sum(span.ems for span in spans) / share)
        cost, found = align(spans, track)
        places = zip(words, track.place(spans, found), strict=True)
        fits.append(
            Fit(cost, [PlacedWord(*word.span(), mirrored(box), line) for word, (line, box) in places])
        )
        if cost < GOOD_COST * len(words):
            break
    return min(fits)


def in_columns(lines: Lines, count: int) -> list[Lines]:
    """From the left, parted at the gutters that the most lines leave clear for the longest."""
    left = math.floor(min(line[0].left for line in lines))
    crossing = np.zeros(math.ceil(max(line[-1].right for line in lines)) - left + 1)
    for run in (run for line in lines for run in line):
        crossing[int(run.left) - left : math.ceil(run.right) - left] += 1
    gutters: dict[float, float] = {}  # by their middles
    for most in range(len(lines) // 3 + 1):
        clear = np.flatnonzero(np.diff(crossing <= most, prepend=False, append=False)).reshape(-1, 2)
        for start, end in clear.tolist():
            if start and end < len(crossing):
                known = [middle for middle in gutters if start <= middle - left <= end]
                middle = max(known, key=gutters.__getitem__, default=left + (start + end) / 2)
                gutters[middle] = gutters.get(middle, 0) + end - start
    edges = sorted(sorted(gutters, key=gutters.__getitem__, reverse=True)[: count - 1])
    columns: list[Lines] = [[] for _ in range(count)]
    for line in lines:
        for column, runs in groupby(line, lambda run: bisect_right(edges, (run.left + run.right) / 2)):
            columns[column].append(list(runs))
    return columns


def cell_pieces(block: Block) -> Iterator[tuple[Cell, range]]:
    start = 0
    for row in table_rows(block.cells):
        for cell in row:
            yield cell, range(start, start + len(cell.text))
            start += len(cell.text) + 1
        start += not row


def together(fits: list[Fit]) -> Fit:
    words = [
        word._replace(line=word.line * len(fits) + at) for at, each in enumerate(fits) for word in each.words
    ]
    return Fit(sum(each.cost for each in fits), words)


def fit_table(block: Block, lines: Lines, page: Box) -> Fit:
    """Where cells hold several lines, only a cell or a column has its words in the order of its ink."""
    if all(cell.box for cell in block.cells):
        fits = []
        for cell, piece in cell_pieces(block):
            box = page.outer(cell.box or WHOLE_PAGE)
            own = [list(filter(box.holds_centre_of, line)) for line in lines]
            fits.append(fit(block.text, [piece], [line for line in own if line] or [[box]]))
        return together(fits)
    pieces: list[list[range]] = [[] for _ in range(num_columns(block.cells))]
    for cell, piece in cell_pieces(block):
        pieces[cell.column].append(piece)
    columns = in_columns(lines, len(pieces))[:: -1 if direction(block.text) < 0 else 1]
    return together([fit(block.text, *each) for each in zip(pieces, columns, strict=True)])


def is_vertical(image: Image, block: Block) -> bool:
    """Chinese and Japanese may be set in columns, which then have more room between them than the characters."""
    text = "".join(block.text.split())
    if block.cells or not block.box or 2 * len(list(filter(IS_CJK, text))) <= len(text):
        return False
    grey = np.asarray(crop_image(image, block.box).convert("L"))
    ink = grey < (int(grey.min()) + int(grey.max())) / 2
    if not ink.any():
        return False
    rows, columns = (np.trim_zeros(np.asarray(ink.any(axis=axis))) for axis in (1, 0))
    if len(rows) > MIN_COLUMN_CHARACTERS * len(columns):
        return True
    is_tall = len(rows) > MIN_COLUMN_CHARACTERS * math.sqrt(len(rows) * len(columns) / len(text))
    return is_tall and bool((~columns).mean() > max(2 * (~rows).mean(), MIN_LEADING))


def place_words(image: Image, block: Block) -> list[PlacedWord]:
    """Every word of the block, in the text's order. The image must be upright, and the block's box on it."""
    if not (block.box and is_vertical(image, block)):
        return place_in_lines(image, block)
    turned = place_in_lines(image.transpose(Transpose.ROTATE_90), replace(block, box=block.box.turned(-90)))
    return [word._replace(box=word.box.turned(90), is_vertical=True) for word in turned]


def place_in_lines(image: Image, block: Block) -> list[PlacedWord]:
    text = block.text
    if not text.strip():
        return []
    page = Box(0, 0, *image.size)
    box = (block.box or WHOLE_PAGE).padded(0, 0)
    lines = ink_in(image, box) or even_lines(page.outer(box.padded(SLACK, SLACK)), text)
    ends = [0, *accumulate(map(len, text.splitlines(keepends=True)))]
    best = fit(text, list(map(range, ends, ends[1:])), lines)
    if 1 < num_columns(block.cells) <= len(block.cells) and text == table_text(block.cells):
        best = min(best, fit_table(block, lines, page))
    return sorted(word._replace(box=page.inner(word.box).rounded()) for word in best.words)
