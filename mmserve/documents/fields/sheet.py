"""A page as rows of phrases. A label and its value are neighbours here, whichever blocks they are in."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, groupby, pairwise
from typing import NamedTuple

from msgspec.structs import replace
from PIL.Image import Image

from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.model import Block, Cell, FileWord, Reading, num_columns, num_rows, table_rows
from mmserve.documents.placement import WORD, PlacedWord, place_words
from mmserve.documents.text import fold

MIN_GAP = 1.5  # between phrases, in widths of a character
MAX_LEADING = 1.6  # between a phrase and the one below it, in heights of the lower of them
MAX_ROWS_BETWEEN = 6  # which belong to other columns
MIN_FILE_SHARE = 0.8  # of a block's letters; if the file has fewer there, the model has read something else
SKIPPED_TYPES = ("formula",)


class Word(NamedTuple):
    start: int  # of its characters in the phrase
    end: int
    box: Box | None  # on the upright page
    confidence: float | None  # None if the model's server gave none


@dataclass(eq=False, kw_only=True)
class Phrase:
    """Words on one line with no wide gap between them, or a table's cell."""

    text: str
    words: list[Word]
    frame: Box  # its place among the others; made up where the file has no boxes
    is_heading: bool = False
    is_item: bool = False  # of a list
    is_column_header: bool = False
    # These are set by its sheet.
    sheet: "Sheet" = field(init=False, repr=False)
    row: int = 0
    index: int = 0  # in its row

    @property
    def whole(self) -> "Span":
        return Span(self, 0, len(self.text))

    @property
    def order(self) -> tuple[int, int, int]:
        return self.sheet.number, self.row, self.index

    def rest_of_row(self) -> list["Phrase"]:
        return self.sheet.rows[self.row][self.index + 1 :]

    def neighbour(self, way: int) -> "Phrase | None":
        """The phrase close below it if `way` is 1, and above it if -1."""
        for row in range(self.row + way, self.row + way * (MAX_ROWS_BETWEEN + 1), way):
            for other in self.sheet.rows[row] if 0 <= row < len(self.sheet.rows) else []:
                if other.frame.shared_width(self.frame) > 0:
                    reach = MAX_LEADING * max(self.frame.height, other.frame.height)
                    return other if -other.frame.shared_height(self.frame) <= reach else None
        return None

    def stack(self, way: int) -> Iterator["Phrase"]:
        """Its neighbour, that one's neighbour, and so on."""
        phrase = self.neighbour(way)
        while phrase:
            yield phrase
            phrase = phrase.neighbour(way)


class Span(NamedTuple):
    """Characters of a phrase. Every value is made from these, which is why none can be invented."""

    phrase: Phrase
    start: int
    end: int

    @property
    def text(self) -> str:
        return self.phrase.text[self.start : self.end]

    @property
    def words(self) -> list[Word]:
        return [word for word in self.phrase.words if word.start < self.end and self.start < word.end]

    def part(self, start: int, end: int | None = None) -> "Span":
        return Span(self.phrase, self.start + start, self.end if end is None else self.start + end)

    def stripped(self, edges: str = " \t\n:\uff1a#|=*_") -> "Span":
        start = len(self.text) - len(self.text.lstrip(edges))
        return self.part(start, start + len(self.text.strip(edges)))


class Table(NamedTuple):
    rows: list[dict[int, Phrase]]  # each by its columns
    is_continuation: bool


class Sheet:
    def __init__(self, number: int, reading: Reading, image: Image | None) -> None:
        self.number = number
        self.rotation = reading.rotation
        self.tables: list[Table] = []
        self._image = image and image.rotate(-self.rotation, expand=True)
        self._depth = 0.0  # at which the next block without a box is put
        phrases: list[Phrase] = []
        words = reading.words
        for block in reading.blocks:
            box = block.box and block.box.turned(self.rotation)
            is_covered = bool(words) and (block.reader == "file" or is_in_file(block, box, words))
            if box and not is_covered:
                words = [word for word in words if not box.holds_centre_of(word.box)]
            if block.cells:
                own = self._add_table(block, box)
            else:
                own = [] if is_covered or block.type in SKIPPED_TYPES else self._lines(block, box)
            phrases += [] if is_covered else own
        self.rows = into_rows([*phrases, *self._marked(list(file_phrases(words)), reading.blocks)])
        for at, row in enumerate(self.rows):
            for index, phrase in enumerate(row):
                phrase.sheet, phrase.row, phrase.index = self, at, index
        self._image = None  # a long document's sheets are all held until its end

    def __iter__(self) -> Iterator[Phrase]:
        return (phrase for row in self.rows for phrase in row)

    def _marked(self, phrases: list[Phrase], blocks: list[Block]) -> list[Phrase]:
        for block in blocks:
            if block.box and block.type in ("heading", "list_item"):
                box = block.box.turned(self.rotation)
                for phrase in (each for each in phrases if box.holds_centre_of(each.frame)):
                    phrase.is_heading, phrase.is_item = block.type == "heading", block.type == "list_item"
        return phrases

    def _place(self, block: Block, box: Box | None) -> list[PlacedWord]:
        if not (box and self._image):
            return []
        upright = replace(block, box=box, cells=[replace(cell, box=None) for cell in block.cells])
        return place_words(self._image, upright)

    def _frames(self, box: Box | None, count: int) -> list[Box]:
        """Of a block's lines, if they are evenly spaced."""
        if box is None:
            box = Box(0, self._depth + 1, 1, self._depth + 1 + count)
            self._depth += count
        return [box.outer(Box(0, at / count, 1, (at + 1) / count)) for at in range(count)]

    def _lines(self, block: Block, box: Box | None) -> list[Phrase]:
        lines = list(re.finditer(r"[^\n]*\S[^\n]*", block.text))
        placed = self._place(block, box)
        phrases = []
        for line, frame in zip(lines, self._frames(box, len(lines)), strict=True):
            own = [word for word in placed if line.start() <= word.start < line.end()]
            if not own:
                pieces = list(re.finditer(r"\S+(?: {1,2}\S+)*", line[0]))
                for at, piece in enumerate(pieces):
                    words = [
                        Word(line.start() + w.start(), line.start() + w.end(), box, None)
                        for w in WORD.finditer(line[0], *piece.span())
                    ]
                    place = frame.outer(Box(at / len(pieces), 0, (at + 1) / len(pieces), 1))
                    phrases.append(make_phrase(block, block, words, place))
            # A block that keeps its line breaks knows them better than the ink does.
            for _, group in groupby(own, lambda word: word.line * (len(lines) == 1)):
                words = [Word(word.start, word.end, word.box, None) for word in group]
                level = middle_word(words)
                for run in split_at_gaps(words):
                    ink = enclosing(word.box for word in run if word.box)
                    phrases.append(
                        make_phrase(block, block, run, ink._replace(top=level.top, bottom=level.bottom))
                    )
        for phrase in phrases:
            phrase.is_heading, phrase.is_item = block.type == "heading", block.type == "list_item"
        return phrases

    def _add_table(self, block: Block, box: Box | None) -> list[Phrase]:
        """Its cells keep to their grid, however the print lies."""
        placed = (word.box for word in ([] if block.cells[0].box else self._place(block, box)))
        frames = self._frames(box, num_rows(block.cells))
        width = num_columns(block.cells)
        rows: list[dict[int, Phrase]] = [{} for _ in table_rows(block.cells)]
        for cell in chain(*table_rows(block.cells)):
            known = cell.box.turned(self.rotation) if cell.box else box
            words = [Word(*w.span(), next(placed, known), None) for w in WORD.finditer(cell.text)]
            if words:
                frame = frames[cell.row].outer(
                    Box(cell.column / width, 0, (cell.column + cell.column_span) / width, 1)
                )
                phrase = rows[cell.row][cell.column] = make_phrase(block, cell, words, frame)
                phrase.sheet, phrase.is_column_header = self, cell.header == "column"
        self.tables.append(Table(rows, block.continuation))
        return [phrase for row in rows for phrase in row.values()]


def make_phrase(block: Block, holder: Block | Cell, words: list[Word], frame: Box) -> Phrase:
    """`words` have their places in the holder's text, and no confidence yet."""
    start = words[0].start

    def confidence(word: Word) -> float | None:
        found = (
            each.confidence for each in holder.confidences if each.start < word.end and word.start < each.end
        )
        return min(found, default=1.0 if block.reader == "file" else None)

    own = [Word(word.start - start, word.end - start, word.box, confidence(word)) for word in words]
    return Phrase(text=holder.text[start : words[-1].end], words=own, frame=frame)


def is_in_file(block: Block, box: Box | None, words: list[FileWord]) -> bool:
    there = "".join(word.text for word in words if box and box.holds_centre_of(word.box))
    return len(fold(there)) >= MIN_FILE_SHARE * len(fold(block.text))


def middle_word(words: list[Word]) -> Box:
    boxes = sorted((word.box for word in words if word.box), key=lambda box: box.top + box.bottom)
    return boxes[len(boxes) // 2]


def are_apart(left: Box, right: Box, num_characters: int) -> bool:
    return -left.shared_width(right) > MIN_GAP * (left.width + right.width) / num_characters


def split_at_gaps(words: Sequence[Word]) -> list[list[Word]]:
    runs = [[words[0]]]
    for before, word in pairwise(words):
        if (
            before.box
            and word.box
            and are_apart(before.box, word.box, before.end - before.start + word.end - word.start)
        ):
            runs.append([])
        runs[-1].append(word)
    return runs


def is_level(box: Box, other: Box) -> bool:
    return box.shared_height(other) > 0.5 * min(box.height, other.height)


def file_phrases(words: Iterable[FileWord]) -> Iterator[Phrase]:
    phrase = None
    for text, box, follows_space in words:
        if (
            phrase
            and is_level(phrase.frame, box)
            and box.left > phrase.frame.left
            and not are_apart(phrase.frame, box, len(phrase.text + text))
        ):
            phrase.text += " " * follows_space + text
            phrase.frame = enclosing([phrase.frame, box])
        else:
            yield from filter(None, [phrase])
            phrase = Phrase(text=text, words=[], frame=box)
        phrase.words.append(Word(len(phrase.text) - len(text), len(phrase.text), box, 1.0))
    yield from filter(None, [phrase])


def into_rows(phrases: list[Phrase]) -> list[list[Phrase]]:
    rows: list[list[Phrase]] = []
    for phrase in sorted(phrases, key=lambda each: each.frame.top + each.frame.bottom):
        if not (
            rows and is_level(rows[-1][0].frame, phrase.frame) and is_level(rows[-1][-1].frame, phrase.frame)
        ):
            rows.append([])
        rows[-1].append(phrase)
    return [sorted(row, key=lambda each: each.frame.left) for row in rows]
