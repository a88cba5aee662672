"""A page as rows of phrases. A label and its value are neighbours here, whichever blocks they are in."""

import re
from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from msgspec.structs import replace
from PIL.Image import Image

from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.confidence import WORD
from mmserve.documents.fields.phrases import Phrase, Word
from mmserve.documents.model import (
    Block,
    Cell,
    FileWord,
    Reading,
    num_columns,
    table_rows,
)
from mmserve.documents.placement import place_words
from mmserve.documents.text import fold

MIN_GAP = 1.2  # between two phrases of a file's words, in widths of a character
MIN_FILE_SHARE = 0.8  # of a block's letters; if the file has fewer there, the model has read something else
SPACED_WORDS = re.compile(r"\S+(?:[^\S\t]{1,2}\S+)*")


class Table(NamedTuple):
    rows: list[dict[int, Phrase]]  # each by its columns
    is_continuation: bool


class Sheet:
    def __init__(self, number: int, reading: Reading, image: Image | None) -> None:
        self.number = number
        self.rotation = reading.rotation
        self.tables: list[Table] = []
        self._depth = 0.0  # at which the next block without a box is put
        image = image.rotate(-self.rotation, expand=True) if image and self.rotation else image
        words = reading.words
        phrases: list[Phrase] = []
        blocks = [upright(block, self.rotation) for block in reading.blocks]
        for at, block in enumerate(blocks):
            # The file's words are better than its blocks, which have lost their lines.
            is_covered = bool(words) and (block.reader == "file" or is_in_file(block, words))
            if block.box and not is_covered:
                words = [word for word in words if not block.box.holds_centre_of(word.box)]
            if block.cells or not (is_covered or block.type == "formula"):
                own = self._phrases(block, at, word_boxes(block, None if is_covered else image))
                phrases += [] if is_covered else own
        self.rows = into_rows([*phrases, *with_blocks(file_phrases(words), blocks)])
        for at, row in enumerate(self.rows):
            for index, phrase in enumerate(row):
                phrase.sheet, phrase.row, phrase.index = self, at, index

    def __iter__(self) -> Iterator[Phrase]:
        return (phrase for row in self.rows for phrase in row)

    def _phrases(self, block: Block, at: int, boxes: Iterator[Box | None]) -> list[Phrase]:
        """A block's lines and cells keep to their order. Where their words lie is too unsure to say otherwise."""
        if block.cells:
            rows = table_rows(block.cells)
            width = num_columns(block.cells)
            lines = [
                [Piece(c, 0, len(c.text), c.column / width, (c.column + c.column_span) / width) for c in row]
                for row in rows
            ]
        else:
            lines = [list(pieces_of(block, line)) for line in re.finditer(r"\S[^\n]*", block.text)]
        area = block.box or Box(0, self._depth + 1, 1, self._depth + 1 + len(lines))
        self._depth += len(lines)
        table: list[dict[int, Phrase]] = [{} for _ in lines]
        for row, line in enumerate(lines):
            for index, piece in enumerate(line):
                if words := words_of(piece, boxes, 1.0 if block.reader == "file" else None):
                    cell = piece.holder if isinstance(piece.holder, Cell) else None
                    phrase = table[row][cell.column if cell else index] = Phrase(
                        text=piece.holder.text[piece.start : piece.end],
                        words=words,
                        frame=area.outer(
                            Box(piece.left, row / len(lines), piece.right, (row + 1) / len(lines))
                        ),
                        type=block.type,
                        block=at,
                        is_column_header=bool(cell and cell.header == "column"),
                    )
                    phrase.sheet = self
        if block.cells:
            self.tables.append(Table(table, block.continuation))
        return [phrase for row in table for phrase in row.values()]


class Piece(NamedTuple):
    holder: Block | Cell
    start: int  # of its characters in the holder's text
    end: int
    left: float  # in shares of the block's width
    right: float


def pieces_of(block: Block, line: re.Match[str]) -> Iterator[Piece]:
    """A line is parted at tabs, and at runs of spaces."""
    found = list(SPACED_WORDS.finditer(block.text, *line.span()))
    return (
        Piece(block, *each.span(), at / len(found), (at + 1) / len(found)) for at, each in enumerate(found)
    )


def words_of(piece: Piece, boxes: Iterator[Box | None], unrated: float | None) -> list[Word]:
    rated = [each for each in piece.holder.confidences if each.start < piece.end and piece.start < each.end]
    words = []
    for word in WORD.finditer(piece.holder.text, piece.start, piece.end):
        own = (each.confidence for each in rated if each.start < word.end() and word.start() < each.end)
        words.append(
            Word(
                word.start() - piece.start,
                word.end() - piece.start,
                next(boxes, None),
                min(own, default=unrated),
            )
        )
    return words


def upright(block: Block, rotation: int) -> Block:
    if not rotation:
        return block
    cells = [replace(cell, box=cell.box and cell.box.turned(rotation)) for cell in block.cells]
    return replace(block, box=block.box and block.box.turned(rotation), cells=cells)


def word_boxes(block: Block, image: Image | None) -> Iterator[Box | None]:
    """For each word in turn: its own where the image can tell, or else its cell's or its block's."""
    if image and block.box:
        return (word.box for word in place_words(image, block))
    holders: list[Block | Cell] = [*chain(*table_rows(block.cells))] or [block]
    return (holder.box or block.box for holder in holders for _ in WORD.finditer(holder.text))


def is_in_file(block: Block, words: list[FileWord]) -> bool:
    there = "".join(word.text for word in words if block.box and block.box.holds_centre_of(word.box))
    return len(fold(there)) >= MIN_FILE_SHARE * len(fold(block.text))


def is_level(box: Box, other: Box) -> bool:
    return box.shared_height(other) > 0.5 * min(box.height, other.height)


def goes_on(phrase: Phrase, word: FileWord) -> bool:
    frame, box = phrase.frame, word.box
    character = (frame.width + box.width) / len(phrase.text + word.text)
    return is_level(frame, box) and frame.left < box.left < frame.right + MIN_GAP * character


def file_phrases(words: list[FileWord]) -> list[Phrase]:
    phrases: list[Phrase] = []
    for word in words:
        if phrases and goes_on(phrases[-1], word):
            phrases[-1].text += " " * word.follows_space + word.text
            phrases[-1].frame = enclosing([phrases[-1].frame, word.box])
        else:
            phrases.append(Phrase(text=word.text, words=[], frame=word.box, is_exact=True))
        end = len(phrases[-1].text)
        phrases[-1].words.append(Word(end - len(word.text), end, word.box, 1.0))
    return phrases


def with_blocks(phrases: list[Phrase], blocks: list[Block]) -> list[Phrase]:
    for phrase in phrases:
        holders = (
            at for at, block in enumerate(blocks) if block.box and block.box.holds_centre_of(phrase.frame)
        )
        phrase.block = next(holders, -1)
        phrase.type = blocks[phrase.block].type if phrase.block >= 0 else "text"
    return phrases


def into_rows(phrases: list[Phrase]) -> list[list[Phrase]]:
    rows: list[list[Phrase]] = []
    for phrase in sorted(phrases, key=lambda each: each.frame.top + each.frame.bottom):
        frame = phrase.frame
        ends = [rows[-1][0].frame, rows[-1][-1].frame] if rows else []
        # A model's boxes of two lines may overlap.
        is_beside = (
            is_level(end, frame) and end.shared_width(frame) <= 0.5 * min(end.width, frame.width)
            for end in ends
        )
        if not (rows and all(is_beside)):
            rows.append([])
        rows[-1].append(phrase)
    return [sorted(row, key=lambda each: each.frame.left) for row in rows]
