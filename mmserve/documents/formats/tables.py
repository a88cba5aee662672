"""Cells that hold blocks, as one table."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import groupby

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


def is_bold(holder: Block | Cell) -> bool:
    return any(each.kind == "bold" and each.end - each.start == len(holder.text) for each in holder.styles)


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
    if not is_sparse(cells):
        covered: dict[int, set[int]] = defaultdict(set)
        for cell in cells:
            for row in range(cell.row, cell.row + cell.row_span):
                covered[row].update(range(cell.column, cell.column + cell.column_span))
        columns = set(range(num_columns(cells)))
        cells += [
            Cell("", row, column) for row in range(num_rows(cells)) for column in columns - covered[row]
        ]
    return sorted(cells, key=lambda cell: (cell.row, cell.column))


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
    is_grouped = any(cell.column_span > 1 and cell.text for cell in rows[0])
    if count == 1 and is_grouped and len(rows) > 2:
        count += all(
            not cell.text or is_bold(cell) or not any(map(str.isdigit, cell.text)) for cell in rows[1]
        )
    return count if count < len(rows) else 1


def table(given: list[FileCell], *, has_header: bool = False) -> list[Block]:
    """The table, and then the figures in its cells. `has_header` says that its first row is one."""
    figures = [block for cell in given for block in cell.blocks if block.type == "figure"]
    cells = list(map(as_cell, given))
    if not any(cell.text for cell in cells):
        return figures
    cells = filled(cells)
    count = count_header_rows(cells, has_header)
    for cell in cells:
        if cell.row < count:
            cell.header = "column"
    has_maths = any(block.has_maths or block.type == "formula" for cell in given for block in cell.blocks)
    return [plain("table", table_text(cells), cells=cells, has_maths=has_maths), *figures]
