"""Cells that hold blocks, as one table."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby, pairwise, takewhile
from operator import attrgetter

from mmserve.documents.formats.content import joined, marked, plain
from mmserve.documents.model import Block, Cell, is_sparse, num_columns, num_rows, table_rows, table_text
from mmserve.documents.text import HAS_MARKER


@dataclass(slots=True)
class FileCell:
    blocks: list[Block]
    row: int
    column: int
    row_span: int = 1
    column_span: int = 1
    is_header: bool = False


def is_bold(holder: Cell) -> bool:
    return any(each.kind == "bold" and each.end - each.start == len(holder.text) for each in holder.styles)


def has_digits(cell: Cell) -> bool:
    return any(map(str.isdigit, cell.text))


def as_lines(block: Block) -> list[Block]:
    """A cell can hold only text. A table within it becomes a line for each row."""
    if block.type == "list_item" and not HAS_MARKER.match(block.text):
        return [marked("•", block)]
    if block.type == "formula":
        return [plain("text", f"${block.text}$", has_maths=True)]
    if block.type != "table":
        return [] if block.type == "figure" else [block]
    rows = [[cell for cell in row if cell.text] for row in table_rows(block.cells)]
    return [
        joined(
            [
                plain("text", each.text, links=each.links, styles=each.styles, has_maths=block.has_maths)
                for each in row
            ],
            " | ",
        )
        for row in rows
        if row
    ]


def as_cell(given: FileCell) -> Cell:
    whole = joined([line for block in given.blocks for line in as_lines(block)])
    return Cell(
        whole.text.replace("\t", " "),
        given.row,
        given.column,
        given.row_span,
        given.column_span,
        header="row" if given.is_header else None,
        links=whole.links,
        styles=whole.styles,
    )


def filled(cells: list[Cell]) -> list[Cell]:
    """In order, with an empty cell in each square that has none, unless there are far too many."""
    is_full = len(cells) == num_rows(cells) * num_columns(cells)
    if not (is_full or is_sparse(cells)):
        covered: dict[int, set[int]] = defaultdict(set)
        for cell in cells:
            for row in range(cell.row, cell.row + cell.row_span):
                covered[row].update(range(cell.column, cell.column + cell.column_span))
        columns = set(range(num_columns(cells)))
        cells += [
            Cell("", row, column) for row in range(num_rows(cells)) for column in columns - covered[row]
        ]
    return sorted(cells, key=attrgetter("row", "column"))


def count_header_rows(cells: list[Cell], has_header: bool) -> int:
    """The rows that the file marks, or else the first. A merged header has the row below it as its second part."""
    rows = table_rows(cells)
    is_marked = (
        any(each.header for each in row) and all(each.header or not each.text for each in row) for row in rows
    )
    value, leading = next(groupby(is_marked))
    if value:
        count = len(list(leading))
        # A cell that reaches down into the body heads rows.
        reaching = (cell.row for row in rows[1:count] for cell in row if cell.row + cell.row_span > count)
        return min(reaching, default=count)
    if not (has_header or all(is_bold(cell) for cell in rows[0] if cell.text)):
        return 0
    count = max(cell.row_span for cell in rows[0])
    if count == 1 and len(rows) > 2:
        is_merged = any(cell.column_span > 1 and cell.text for cell in rows[0])
        # CSV has no merged cells, and leaves the rest of a group empty.
        has_gap = any(one.text and not other.text for one, other in pairwise(rows[0]))
        is_grouped = is_merged or (
            has_gap and all(cell.text for cell in rows[1][1:]) and any(map(has_digits, rows[2]))
        )
        count += is_grouped and all(is_bold(cell) or not has_digits(cell) for cell in rows[1])
    return count if count < len(rows) else 1


def table_of(cells: list[Cell], *, has_header: bool) -> Block:
    """`has_header` says that its first row is one."""
    cells = filled(cells)
    count = count_header_rows(cells, has_header)
    for cell in takewhile(lambda cell: cell.row < count, cells):
        cell.header = "column"
    return plain("table", table_text(cells), cells=cells)


def table(given: list[FileCell], *, has_header: bool = False) -> list[Block]:
    """The table, and then the figures in its cells."""
    inner = [block for cell in given for block in cell.blocks]
    figures = [block for block in inner if block.type == "figure"]
    cells = list(map(as_cell, given))
    if not any(cell.text for cell in cells):
        return figures
    whole = table_of(cells, has_header=has_header)
    whole.has_maths = any(block.has_maths or block.type == "formula" for block in inner)
    return [whole, *figures]
