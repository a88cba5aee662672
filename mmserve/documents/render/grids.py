"""A table as a plain grid with one header row, in which each value lies under all its headers."""

from itertools import takewhile

from msgspec.structs import replace

from mmserve.documents.model import Block, Cell, num_columns, table_text
from mmserve.documents.spans import concatenated, excerpt

# Longer text is no header or label, and every chunk would grow by it.
MAX_REPEATED_CHARACTERS = 5000
MAX_GUESSED_ROWS = 4
MAX_COPIED_CHARACTERS = 80


def has_label(row: list[Cell]) -> bool:
    return any(cell.text for cell in row if not cell.column)


def heads_groups(row: list[Cell], below: list[Cell]) -> bool:
    """Whether `below` names the columns of each group, though its reader did not mark it as a header."""
    if sum(bool(cell.text) for cell in below if cell.column) < 2:
        return False
    if any(cell.column and cell.text and cell.column_span > 1 for cell in row):
        return not (has_label(row) and has_label(below))
    return not has_label(below) and any(cell.column and not cell.text for cell in row)


def num_header_rows(rows: list[list[Cell]]) -> int:
    """The rows that are marked as a header, or else the first, and those that divide its groups of columns."""
    marked = len(list(takewhile(lambda row: any(cell.header == "column" for cell in row), rows)))
    count = marked if 0 < marked < len(rows) else 1
    while count < min(len(rows) - 1, MAX_GUESSED_ROWS) and heads_groups(rows[count - 1], rows[count]):
        count += 1
    size = sum(len(cell.text) + 1 for row in rows[:count] for cell in row)
    return count if count < len(rows) and size <= MAX_REPEATED_CHARACTERS else 0


def squares(cells: list[Cell]) -> list[list[Cell | None]]:
    """The cell that covers each."""
    width = num_columns(cells)
    grid: list[list[Cell | None]] = [[None] * width for _ in range(max(cell.row for cell in cells) + 1)]
    for cell in cells:
        for row in grid[cell.row : cell.row + cell.row_span]:
            row[cell.column : cell.column + cell.column_span] = [cell] * cell.column_span
    return grid


def headers_above(grid: list[list[Cell | None]], column: int) -> list[Cell]:
    """`grid` is the header's rows."""
    return list({id(cell): cell for row in grid if (cell := row[column]) and cell.text}.values())


def copy_for(cell: Cell | None, row: int, column: int, width: int) -> Cell:
    """A title or a label that runs across columns is written once, and a long text once in full."""
    if not cell or (column and not cell.column and (cell.header != "column" or cell.column_span == width)):
        return Cell("", row, column)
    if (cell.row, cell.column) != (row, column) and len(cell.text) > MAX_COPIED_CHARACTERS:
        return concatenated([excerpt(cell, 0, MAX_COPIED_CHARACTERS), Cell("…", row, column)])
    return cell


def flattened(table: Block, num_headers: int) -> Block:
    """With no merged cells, and the first `num_headers` rows as one."""
    grid = squares(table.cells)
    width = len(grid[0])
    rows = [
        [copy_for(cell, row, column, width) for column, cell in enumerate(line)]
        for row, line in enumerate(grid[num_headers:], num_headers)
    ]
    if num_headers:
        header = []
        for column in range(width):
            copies = (
                copy_for(cell, cell.row, column, width) for cell in headers_above(grid[:num_headers], column)
            )
            pieces = [piece for cell in copies if cell.text for piece in (Cell(" / ", 0, column), cell)]
            header.append(concatenated(pieces[1:] or [Cell("", 0, column)]))
        rows.insert(0, header)
    cells = [
        replace(cell, row=row, column=column, row_span=1, column_span=1, header=None)
        for row, line in enumerate(rows)
        for column, cell in enumerate(line)
    ]
    return replace(table, text=table_text(cells), cells=cells)
