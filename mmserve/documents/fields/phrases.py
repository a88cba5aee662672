"""The pieces of text that values are cut from, and their neighbours."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol

from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.model import (
    BlockType,
)

MAX_LEADING = 1.6  # between a phrase and the one below it, in heights of the taller
MAX_ROWS_BETWEEN = 6  # which belong to other columns


class Rows(Protocol):
    """A page."""

    number: int
    rotation: int
    rows: list[list["Phrase"]]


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
    type: BlockType = "text"  # of the block that it is in
    block: int = -1  # that block's place on the page
    is_exact: bool = False  # the file gave its words' boxes, and it is one line of print
    is_column_header: bool = False
    # These are set by its sheet.
    sheet: Rows = field(init=False, repr=False)
    row: int = 0
    index: int = 0  # in its row

    @property
    def whole(self) -> "Span":
        return Span(self, 0, len(self.text))

    @property
    def order(self) -> tuple[int, int, int]:
        return self.sheet.number, self.row, self.index

    @property
    def before(self) -> "Phrase | None":
        """In its row."""
        return self.sheet.rows[self.row][self.index - 1] if self.index else None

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

    @property
    def order(self) -> tuple[int, ...]:
        return *self.phrase.order, self.start

    @property
    def frame(self) -> Box:
        """Its own, where its words' boxes are exact, or else its phrase's."""
        boxes = [word.box for word in self.words if word.box and self.phrase.is_exact]
        return enclosing(boxes) if boxes else self.phrase.frame

    def part(self, start: int, end: int | None = None) -> "Span":
        return Span(self.phrase, self.start + start, self.end if end is None else self.start + end)

    def stripped(self, edges: str = " \t\n:\uff1a#|=*_", *, also_last: str = "") -> "Span":
        start = len(self.text) - len(self.text.lstrip(edges))
        return self.part(start, start + len(self.text[start:].rstrip(edges + also_last)))
