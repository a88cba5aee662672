"""Tables in OTSL, the notation that DocTags and MinerU share: one token a grid square, row by row."""

import re
from collections.abc import Callable
from itertools import groupby

from mmserve.documents.blocks import Block, Box, Cell

SQUARE = re.compile(r"<(fcel|ecel|ched|rhed|srow|lcel|ucel|xcel)>")
# Where a merged square finds its cell: to the left, or above.
MERGES = {"lcel": (0, -1), "ucel": (-1, 0), "xcel": (-1, 0)}


def read_table(otsl: str, box: Box | None) -> Block:
    cells: list[Cell] = []
    owners: dict[tuple[int, int], Cell] = {}
    for row, line in enumerate(filter(str.strip, otsl.split("<nl>"))):
        stray, *pieces = SQUARE.split(line)
        pieces = ["fcel", stray, *pieces] if stray.strip() else pieces
        for column, (token, text) in enumerate(zip(pieces[::2], pieces[1::2], strict=True)):
            up, left = MERGES.get(token, (0, 0))
            if cell := owners.get((row + up, column + left)):
                cell.row_span = max(cell.row_span, row - cell.row + 1)
                cell.column_span = max(cell.column_span, column - cell.column + 1)
                cell.text = f"{cell.text} {text}".strip()
            else:
                cells.append(cell := Cell(text.strip(), row, column))
            owners[row, column] = cell
    text = "\n".join("\t".join(cell.text for cell in row) for row in rows(cells))
    return Block("table", box, text, cells=cells)


def rows(cells: list[Cell]) -> list[list[Cell]]:
    """A row that is all covered from above is kept, empty."""
    found = {row: list(group) for row, group in groupby(cells, lambda cell: cell.row)}
    return [found.get(row, []) for row in range(max(found, default=-1) + 1)]


def html_table(cells: list[Cell], escape: Callable[[str], str]) -> str:
    def tag(cell: Cell) -> str:
        spans = {"rowspan": cell.row_span, "colspan": cell.column_span}
        attributes = "".join(f' {name}="{span}"' for name, span in spans.items() if span > 1)
        return f"<td{attributes}>{escape(' '.join(cell.text.split()))}</td>"

    return "\n".join(["<table>", *(f"<tr>{''.join(map(tag, row))}</tr>" for row in rows(cells)), "</table>"])


def pipe_table(cells: list[Cell], escape: Callable[[str], str]) -> str:
    grid = [[escape(cell.text).replace("|", r"\|") for cell in row] for row in rows(cells)]
    width = max(map(len, grid))
    grid.insert(1, ["---"] * width)
    return "\n".join(f"| {' | '.join(row + [''] * (width - len(row)))} |" for row in grid)
