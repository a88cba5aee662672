"""The filled cells of a sheet or a CSV file, as the titles, tables and notes that they make up."""

import re
from bisect import bisect_left
from collections.abc import Iterator
from itertools import groupby, pairwise
from operator import attrgetter

from mmserve.documents.formats.content import plain
from mmserve.documents.formats.tables import is_bold, table_of
from mmserve.documents.model import Block, Cell

IS_NUMBER = re.compile(r"\W*\d[\d\W]*").fullmatch
Row = list[Cell]


def bottom(cells: list[Cell]) -> int:
    return max(cell.row + cell.row_span for cell in cells)


def has_numbers(row: Row) -> bool:
    return any(IS_NUMBER(cell.text) for cell in row)


def is_all_bold(row: Row) -> bool:
    return all(is_bold(cell) for cell in row)


def starts_table(row: Row, above: Row, columns: set[int]) -> bool:
    """After empty rows, which people also leave within a table. `above` is the last full row of that table."""
    if not has_numbers(row):
        return (
            has_numbers(above)
            or (is_all_bold(row) and not is_all_bold(above))
            or row[0].column not in columns
        )
    return not any(cell.column in columns for cell in row)


def stacked(rows: list[Row]) -> Iterator[list[Row]]:
    """Parts that lie one under another. A lone cell after a gap goes with the table below it."""
    following: list[Row] = [[]]  # for each row from the last, the first from there on that has several cells
    for row in reversed(rows):
        following.append(row if len(row) > 1 else following[-1])
    part: list[Row] = []
    above: Row = []
    columns: set[int] = set()
    end = 0
    for row, full in zip(rows, reversed(following), strict=False):
        if above and row[0].row > end and (not full or starts_table(full, above, columns)):
            yield part
            part, above, columns = [], [], set()
        part.append(row)
        end = max(end, bottom(row))
        if len(row) > 1:
            above = row
            columns.update(cell.column for cell in row)
    yield part


def side_by_side(cells: list[Cell]) -> list[list[Cell]]:
    """An empty column may only be a spacer. What lies beyond is a table if it has a header and rows of its own."""
    used = sorted({column for cell in cells for column in range(cell.column, cell.column + cell.column_span)})
    for before, after in pairwise(used[1:-1]):
        if after > before + 1:
            left = [cell for cell in cells if cell.column < after]
            right = [cell for cell in cells if cell.column >= after]
            top = [cell for cell in right if cell.row == right[0].row]
            has_header = 1 < len(top) < len(right) and not has_numbers(top)
            starts_lower = right[0].row > left[0].row + 1 and has_numbers(right)
            if has_header and (starts_lower or abs(bottom(left) - bottom(right)) > 1):
                return [left, right]
    return [cells]


def close_up(cells: list[Cell]) -> list[Cell]:
    """Takes out the rows and columns in which no cell starts."""
    rows = sorted({cell.row for cell in cells})
    columns = sorted({cell.column for cell in cells})
    for cell in cells:
        row, column = bisect_left(rows, cell.row), bisect_left(columns, cell.column)
        cell.row_span = bisect_left(rows, cell.row + cell.row_span) - row
        cell.column_span = bisect_left(columns, cell.column + cell.column_span) - column
        cell.row, cell.column = row, column
    return cells


def part_blocks(rows: list[Row]) -> list[Block]:
    """Lone cells above a table are its titles, unless they head only its later columns."""
    left = min((row[0].column for row in rows if len(row) > 1), default=None)
    blocks: list[Block] = []
    for index, (first, *others) in enumerate(rows):
        heads_columns = (
            left is not None
            and first.column > left
            and bottom([first]) >= rows[min(index + 1, len(rows) - 1)][0].row
        )
        if others or heads_columns:
            return [
                *blocks,
                table_of(close_up([cell for row in rows[index:] for cell in row]), has_header=True),
            ]
        blocks.append(plain("text", first.text, links=first.links, styles=first.styles))
    return blocks


def sheet_blocks(cells: list[Cell]) -> list[Block]:
    """The cells come row by row."""
    if len(cells) > 2 and all(cell.column == cells[0].column for cell in cells):
        return [table_of(close_up(cells), has_header=True)]
    blocks = []
    for rows in stacked([list(row) for _, row in groupby(cells, attrgetter("row"))]):
        sides = side_by_side([cell for row in rows for cell in row])
        blocks += part_blocks(rows) if len(sides) == 1 else [*sheet_blocks(sides[0]), *sheet_blocks(sides[1])]
    return blocks
