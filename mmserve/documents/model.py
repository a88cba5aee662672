"""What a page holds, in the same terms for every reader. The JSON shows these fields by name."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Literal, NamedTuple, Self

import msgspec

from mmserve.documents.boxes import Box
from mmserve.documents.findings import Finding, Status, sentences

BlockType = Literal[
    "heading",
    "text",
    "list_item",
    "table",
    "formula",
    "code",
    "figure",
    "caption",
    "footnote",
    "header",
    "footer",
    "markdown",  # a reply without markup, kept as the model wrote it
]
StyleKind = Literal["bold", "italic", "struck", "raised", "lowered"]
MARGIN_TYPES = ("header", "footer")
MAX_LIST_DEPTH = 20  # deeper items are written at this depth
# A table is sparse if its grid has more squares than this, and than four for each of its cells.
MAX_SPARSE_SQUARES = 10_000
MIN_SURE = 0.75  # a word with less confidence is marked


class Source(StrEnum):
    MODEL = "model"
    REREAD = "reread"  # the model, in a further request
    TEXT_LAYER = "text_layer"
    # A file that states its structure, as Word does. Its blocks have no box, are whole, and have their true levels.
    FILE = "file"


class Correction(msgspec.Struct):
    was: str
    now: str


class Hyperlink(msgspec.Struct):
    url: str
    start: int  # of its characters in the text
    end: int


class Style(msgspec.Struct):
    kind: StyleKind
    start: int  # of its characters in the text
    end: int


class WordConfidence(msgspec.Struct):
    start: int  # of the word's characters in the text
    end: int
    confidence: float  # from 0 to 1


def unsure_of(words: list[WordConfidence]) -> list[WordConfidence]:
    return [word for word in words if word.confidence < MIN_SURE]


class Cell(msgspec.Struct):
    text: str
    row: int
    column: int
    row_span: int = 1
    column_span: int = 1
    header: Literal["column", "row"] | None = None  # what it is the header of
    links: list[Hyperlink] = []
    styles: list[Style] = []
    box: Box | None = None  # known only where the file gave the grid
    confidences: list[WordConfidence] = []

    @property
    def unsure(self) -> list[WordConfidence]:
        return unsure_of(self.confidences)


class PageStart(msgspec.Struct):
    page: int
    offset: int  # a character of the text, or a row of a table


class Part(msgspec.Struct):
    """Where a stretch of a block lies."""

    page: int
    box: Box | None
    offset: int  # of its start: a character of the text, or a row of a table


class Block(msgspec.Struct, omit_defaults=True):
    type: BlockType
    box: Box | None
    text: str
    level: int = 0  # of a heading, from 1
    language: str = ""  # of code
    cells: list[Cell] = []  # of a table
    file: str = ""  # of a saved figure, relative to the Markdown
    depth: int = 0  # of a list item: how many items it lies under
    label: str = ""  # a figure's class, such as bar_chart
    source: Source = Source.MODEL
    corrections: list[Correction] = []
    links: list[Hyperlink] = []
    styles: list[Style] = []
    confidences: list[WordConfidence] = []  # of each word that the model read; a table's are in its cells
    has_maths: bool = False  # the file's own text holds LaTeX between dollar signs
    picture: bytes = (
        b""  # a figure's PNG or JPEG, on a page that has no image to crop it from; not in the JSON
    )
    # Evidence for the document's structure, of which the JSON has only the first.
    type_size: float = 0  # of a heading that the file gave, in points
    continues_previous: bool = False  # its reader says that it goes on from the paragraph before
    # The rest is set when rendering, for a paragraph or a table that is in several parts.
    pages: list[int] = []  # of all the parts
    joined: "Block | None" = None  # on the first part: the whole
    continuation: bool = False  # on the other parts
    page_starts: list[PageStart] = []  # on the whole
    parts: list[Part] = []  # on the whole

    @property
    def rated_words(self) -> list[WordConfidence]:
        """The confidences by their places in `text`, for a table too."""
        if not self.cells:
            return self.confidences
        words = []
        offset = 0
        for row in table_rows(self.cells):
            for cell in row:
                words += [
                    WordConfidence(offset + word.start, offset + word.end, word.confidence)
                    for word in cell.confidences
                ]
                offset += len(cell.text) + 1
            offset += not row
        return words

    @property
    def unsure(self) -> list[WordConfidence]:
        return unsure_of(self.rated_words)

    @property
    def reader(self) -> Literal["file", "model"]:
        return "file" if self.source in (Source.TEXT_LAYER, Source.FILE) else "model"

    @property
    def may_hold_latex(self) -> bool:
        return self.has_maths or self.reader == "model"


class FileWord(NamedTuple):
    text: str
    box: Box  # on the upright page
    follows_space: bool


class Reading(msgspec.Struct):
    """What came of one page."""

    blocks: list[Block] = []
    raw: list[str] = []  # the model's replies
    findings: list[Finding] = []
    is_verified: bool = False
    rotation: int = 0  # degrees that the page was turned clockwise to be read
    words: list[FileWord] = []  # the file's own, with the places that blocks lose; kept if the image is

    @classmethod
    def joining(cls, parts: list[Self]) -> Self:
        """Of the sections or the regions of one page."""
        return cls(
            blocks=[block for part in parts for block in part.blocks],
            raw=[text for part in parts for text in part.raw],
            findings=[finding for part in parts for finding in part.findings],
            is_verified=all(part.is_verified for part in parts),
        )

    def move_boxes(self, move: Callable[[Box], Box]) -> None:
        cells = [cell for block in self.blocks for cell in block.cells]
        placed: list[Block | Cell | Finding] = [*self.blocks, *cells, *self.findings]
        for each in placed:
            each.box = each.box and move(each.box)

    @property
    def status(self) -> Status:
        unchallenged = Status.VERIFIED if self.is_verified else Status.UNVERIFIED
        return max([unchallenged, *(each.status for each in self.findings)], key=list(Status).index)

    @property
    def is_complete(self) -> bool:
        return self.status not in (Status.FLAGGED, Status.FAILED)

    @property
    def problems(self) -> list[str]:
        return sentences(self.findings, Status.FAILED, Status.FLAGGED)

    @property
    def repairs(self) -> list[str]:
        return sentences(self.findings, Status.REPAIRED)


@dataclass(kw_only=True)
class Attempt:
    """One reading of an image, which may take several requests."""

    blocks: list[Block] = field(default_factory=list)
    unfinished: list[Block] = field(default_factory=list)  # those of `blocks` that were cut off
    raw: list[str] = field(default_factory=list)
    cuts: list[Finding] = field(
        default_factory=list
    )  # why replies ended early, which a repair may make up for
    failures: list[Finding] = field(default_factory=list)  # of requests, which only another run can mend

    def as_it_is(self) -> Reading:
        return Reading(blocks=self.blocks, raw=self.raw, findings=self.failures + self.cuts)


def whole_blocks(blocks: list[Block]) -> Iterator[Block]:
    """What a reader follows: joined blocks in place of their parts, and nothing from the margins."""
    return (
        block.joined or block for block in blocks if not (block.continuation or block.type in MARGIN_TYPES)
    )


def table_rows(cells: list[Cell]) -> list[list[Cell]]:
    """A row that is all covered from above is kept, empty."""
    rows: list[list[Cell]] = [[] for _ in range(max((cell.row + 1 for cell in cells), default=0))]
    for cell in cells:
        rows[cell.row].append(cell)
    return rows


def table_text(cells: list[Cell]) -> str:
    return "\n".join("\t".join(cell.text for cell in row) for row in table_rows(cells))


def num_columns(cells: list[Cell]) -> int:
    return max((cell.column + cell.column_span for cell in cells), default=0)


def num_rows(cells: list[Cell]) -> int:
    return max((cell.row + cell.row_span for cell in cells), default=0)


def is_sparse(cells: list[Cell]) -> bool:
    """A garbled table can be both very wide and very long, with hardly a cell in it."""
    return num_rows(cells) * num_columns(cells) > max(MAX_SPARSE_SQUARES, 4 * len(cells))
