"""Which words a page gains, and where. The pool's children run this."""

import math
import re
import unicodedata
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from itertools import accumulate, pairwise

import numpy as np
from PIL.Image import Image

from mmserve.documents.boxes import Box
from mmserve.documents.confidence import WORD
from mmserve.documents.model import Block, Reading
from mmserve.documents.placement import PlacedWord, place_words
from mmserve.documents.searchable.layer import Layer, LayerWord, Line, as_level, make_layer
from mmserve.documents.source.document import FileDocument, PageSource
from mmserve.documents.source.glyphs import read_glyphs
from mmserve.documents.source.objects import read_objects
from mmserve.documents.source.page import Word
from mmserve.documents.source.pdf import read_markup
from mmserve.documents.source.views import paper_colour
from mmserve.documents.source.words import gather_words
from mmserve.documents.text import fold

# Of the characters that were read. With less, a page's own text is only a stamp or a heading over a scan.
MIN_TRUSTED_SHARE = 0.5
OUTER_MARKS = re.compile(r"^\W+(?=\w)|(?<=\w)\W+$")


def is_enough(own_text: str, blocks: list[Block]) -> bool:
    """LaTeX is much longer than what it sets, so formulas do not count against a page that has text."""
    read = "".join(block.text for block in blocks if block.type != "formula" or not own_text)
    return len(fold(own_text)) >= MIN_TRUSTED_SHARE * len(fold(read))


def staying_words(source: PageSource, number: int, *, with_unseen: bool) -> list[Word]:
    """All that a search finds on the page as it is, whether a viewer shows it or not."""
    if not (isinstance(source, FileDocument) and source.is_pdf):
        return []
    with source.open_pdf() as pdf, closing(pdf[number - 1]) as page:
        objects = read_objects(page)
        glyphs = read_glyphs(page, objects)
        staying = glyphs[glyphs.is_painted | with_unseen]
        return gather_words(staying, objects, read_markup(pdf, page), np.zeros((0, 4))).words


def search_key(word: str) -> str:
    return OUTER_MARKS.sub("", unicodedata.normalize("NFKC", word).casefold())


def without_doubles(
    placed: list[tuple[str, list[PlacedWord]]], staying: list[Word], rotation: int
) -> list[tuple[str, list[PlacedWord]]]:
    """Each word that the page has already stands in for the nearest of ours that is spelled like it."""
    ours = defaultdict(list)
    for index, (text, words) in enumerate(placed):
        for word in words:
            ours[search_key(text[word.start : word.end])].append((index, word))
    pieces = [" " * word.follows_space + word.text for word in staying]
    ends = list(accumulate(map(len, pieces)))
    for match in WORD.finditer("".join(pieces)):
        if alike := ours.get(search_key(match[0])):
            box = staying[bisect_right(ends, match.start())].box.turned(rotation)
            alike.remove(min(alike, key=lambda each: math.dist(each[1].box, box)))
    lacking = {each for alike in ours.values() for each in alike}
    return [
        (text, [word for word in words if (index, word) in lacking])
        for index, (text, words) in enumerate(placed)
    ]


def place_blocks(image: Image, blocks: list[Block]) -> list[tuple[str, list[PlacedWord]]]:
    """Blocks without a box are placed as one, on the ink that the others leave."""
    placed = [(block.text, place_words(image, block)) for block in blocks if block.box]
    if rest := "\n".join(block.text for block in blocks if not block.box):
        image, paper = image.copy(), paper_colour(image)
        for box in filter(None, (block.box for block in blocks)):
            image.paste(paper, box.in_pixels(*image.size))
        placed.append((rest, place_words(image, Block("text", None, rest))))
    return placed


def as_lines(text: str, words: list[PlacedWord], page: Box) -> Iterator[Line]:
    lines = defaultdict(list)
    for word in words:
        box = page.outer(word.box)
        lines[word.line].append(word._replace(box=as_level(box) if word.is_vertical else box))
    for line in lines.values():
        line.sort(key=lambda word: word.box.left)
        spaces = [word.end != after.start and word.start != after.end for word, after in pairwise(line)]
        own = [
            LayerWord(text[word.start : word.end], word.box, is_spaced)
            for word, is_spaced in zip(line, [*spaces, True], strict=True)
        ]
        yield Line(own, line[0].is_vertical)


def page_layer(source: PageSource, number: int, reading: Reading) -> Layer | None:
    """None if the page is to stay as it is. An old layer may hold what an incomplete reading lacks, so it stays."""
    page = source.render(number)
    if is_enough("".join(word.text for word in page.words if word.is_trusted), reading.blocks):
        return None
    image = page.image.rotate(-reading.rotation, expand=True)
    reading.move_boxes(lambda box: box.turned(reading.rotation))
    staying = staying_words(source, number, with_unseen=not reading.is_complete)
    placed = without_doubles(place_blocks(image, reading.blocks), staying, reading.rotation)
    size = image.width / page.scale, image.height / page.scale
    lines = [line for text, words in placed for line in as_lines(text, words, Box(0, 0, *size))]
    if not lines:
        return None
    return make_layer(lines, size, rotation=reading.rotation, replaces_unseen=reading.is_complete)
