"""What a page holds, in the same terms for every model. These are stored: see `store.FORMAT_VERSION`."""

from collections.abc import Iterable
from typing import Literal

import msgspec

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
# Left, top, right and bottom, as fractions of the page.
Box = tuple[float, float, float, float]


class Cell(msgspec.Struct):
    text: str
    row: int
    column: int
    row_span: int = 1
    column_span: int = 1


class Block(msgspec.Struct, omit_defaults=True):
    type: BlockType
    box: Box | None
    text: str
    level: int = 0  # of a heading, from 1
    language: str = ""  # of code
    cells: list[Cell] = []  # of a table
    file: str = ""  # of a saved figure, relative to the Markdown


class Reading(msgspec.Struct):
    """What came of one page. It is whole only if it has no problems."""

    blocks: list[Block] = []
    raw: list[str] = []  # the model's replies
    problems: list[str] = []


def make_box(corners: Iterable[str], scale: int) -> Box:
    """Models sometimes swap corners or overshoot the page."""
    x1, y1, x2, y2 = (min(int(value) / scale, 1.0) for value in corners)
    return min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
