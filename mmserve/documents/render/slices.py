"""Cuts a block that is too long for a chunk: a table between rows, code between lines, prose between sentences."""

# ruff: noqa: RUF001 (the look-alike characters are meant)

import re
from bisect import bisect_left, bisect_right
from itertools import accumulate
from typing import Protocol

from msgspec.structs import replace

from mmserve.documents.latex import maths_spans
from mmserve.documents.model import Block, Cell, is_sparse, num_columns, table_rows, table_text
from mmserve.documents.render.grids import MAX_REPEATED_CHARACTERS, flattened, num_header_rows
from mmserve.documents.spans import excerpt

# The best place to cut comes first.
BREAKS = (
    re.compile(r"\n\s*\n"),
    re.compile(r"[.!?][\"'”’)]?\s|[。！？][”」』）]?"),
    re.compile(r"[\s，；、]"),
)
CODE_BREAKS = (re.compile(r"\n"), re.compile(r"\s"))
MAX_TITLE_CHARACTERS = 200


class Slicer(Protocol):
    """Positions are a table's rows, or else characters."""

    start: int
    end: int

    def reach(self, start: int, num_characters: int) -> int:
        """About where a slice of that length ends."""

    def cut(self, start: int, limit: int) -> int:
        """The best end for a slice. It passes `limit` only if nothing before that can be cut."""

    def slice(self, start: int, end: int) -> Block: ...


class TextSlicer:
    def __init__(self, block: Block) -> None:
        self._block = block
        self.start = 0
        self.end = len(block.text)
        # Stretches that stay whole.
        has_maths = block.may_hold_latex and block.type != "code"
        self._maths = [match.span() for match in maths_spans(block.text)] if has_maths else []
        if block.type == "formula":
            self._maths = [(0, self.end)]

    def reach(self, start: int, num_characters: int) -> int:
        return start + num_characters

    def cut(self, start: int, limit: int) -> int:
        if limit >= self.end:
            return self.end
        for pattern in CODE_BREAKS if self._block.type == "code" else BREAKS:
            # A break in the first half would leave too short a slice.
            ends = [match.end() for match in pattern.finditer(self._block.text, (start + limit) // 2, limit)]
            if end := next((end for end in reversed(ends) if not self._maths_around(end)), None):
                return end
        end = max(limit, start + 1)
        if maths := self._maths_around(end):
            return maths[0] if maths[0] > start else maths[1]
        return end

    def slice(self, start: int, end: int) -> Block:
        block = self._block
        kind = block.type if not start or block.type in ("code", "markdown", "figure") else "text"
        return replace(excerpt(block, start, end - block.text.endswith("\n", start, end)), type=kind)

    def _maths_around(self, position: int) -> tuple[int, int] | None:
        index = bisect_left(self._maths, (position, 0)) - 1
        return self._maths[index] if index >= 0 and position < self._maths[index][1] else None


def written_length(row: list[Cell]) -> int:
    """About what it takes in the Markdown. A good guess spares writing a slice out several times."""
    links = sum(len(link.url) + 4 for cell in row for link in cell.links)
    return 2 + links + sum(len(cell.text) + 3 for cell in row)


class TableSlicer:
    """Each slice is a plain grid, under the header and the title of the rows that it starts among."""

    def __init__(self, block: Block) -> None:
        self._block = block
        self._rows = table_rows(block.cells)
        # A garbled table's first row may be as large as all the others together, and its grid is mostly gaps.
        self._is_sparse = is_sparse(block.cells)
        self.start = 0 if self._is_sparse else num_header_rows(self._rows)
        self.end = len(self._rows)
        self._offsets = [0, *accumulate(map(written_length, self._rows))]
        self._from_above: list[list[Cell]] = [[] for _ in self._rows]
        for cell in block.cells:
            for row in range(cell.row + 1, min(cell.row + cell.row_span, self.end)):
                self._from_above[row].append(cell)
        width = num_columns(block.cells)
        lone = {row for row in range(self.start, self.end) if self._is_lone_label(row, width)}
        self._titles = sorted(row for row in lone if row + 1 not in lone and row + 1 < self.end)

    def reach(self, start: int, num_characters: int) -> int:
        return (
            bisect_right(self._offsets, self._offsets[start] + num_characters - self._offsets[self.start]) - 1
        )

    def cut(self, start: int, limit: int) -> int:
        end = min(max(limit, start + 1), self.end)
        ends_in_title = start + 1 < end and self._title_over(end - 1) == end - 1
        return end - ends_in_title

    def slice(self, start: int, end: int) -> Block:
        cells = [
            replace(cell, row_span=min(cell.row_span, self.start - cell.row), header="column")
            for row in self._rows[: self.start]
            for cell in row
        ]
        top = self.start
        if (title := self._title_over(start)) < start:
            cells += [replace(cell, row=top, header=None) for cell in self._rows[title]]
            top += 1
        repeated = [excerpt(cell, 0, MAX_REPEATED_CHARACTERS) for cell in self._from_above[start]]
        cells += [
            replace(
                cell,
                row=max(cell.row, start) - start + top,
                row_span=min(cell.row + cell.row_span, end) - max(cell.row, start),
                header=None,
            )
            for row in [repeated, *self._rows[start:end]]
            for cell in row
        ]
        cells.sort(key=lambda cell: (cell.row, cell.column))
        table = replace(self._block, text=table_text(cells), cells=cells)
        return table if self._is_sparse or not cells else flattened(table, self.start)

    def _is_lone_label(self, row: int, width: int) -> bool:
        """A short label that stands alone in its row, as "Women" over the rows for women."""
        filled = [cell for cell in self._rows[row] if cell.text]
        if len(filled) != 1 or self._from_above[row] or any(cell.row_span > 1 for cell in self._rows[row]):
            return False
        [label] = filled
        return (label.column_span > 1 or (width > 2 and not label.column)) and len(
            label.text
        ) <= MAX_TITLE_CHARACTERS

    def _title_over(self, row: int) -> int:
        """The last title at or above it, or else the table's end."""
        index = bisect_right(self._titles, row)
        return self._titles[index - 1] if index else self.end


def make_slicer(block: Block) -> Slicer:
    return TableSlicer(block) if block.cells else TextSlicer(block)
