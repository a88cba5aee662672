"""A document's tables as data."""

import csv
import io
import os
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from mmserve.documents.model import Block, Cell, is_sparse, table_rows
from mmserve.documents.render.grids import headers_above, num_header_rows, squares
from mmserve.documents.render.html import inline_html, run_html
from mmserve.documents.render.tables import html_table
from mmserve.documents.structure.captions import caption_spans
from mmserve.documents.structure.tables import FIGURE
from mmserve.documents.text import one_line
from mmserve.errors import DocumentError

FORMULA_START = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]")  # with their full-width forms
SIGNED_NUMBER = re.compile(r"[+-][$€£¥]?[\d.,\s]*(?:%|[eE][+-]?\d+)?")  # or a dash alone


def as_spreadsheet_text(text: str) -> str:
    """A spreadsheet would run it as a formula, but for the apostrophe."""
    return f"'{text}" if FORMULA_START.match(text) and not SIGNED_NUMBER.fullmatch(text) else text


@dataclass(repr=False)
class Table:
    """Joined across its pages. A merged cell's text is in each square that it covers."""

    block: Block
    caption: str
    pages: list[int]

    @property
    def columns(self) -> list[str]:
        """Each one's headers, from the top, or else its number. No two are the same."""
        grid = self._grid()
        header = grid[: self._num_headers()]
        names = []
        seen: Counter[str] = Counter()
        for column in range(len(grid[0])):
            name = " / ".join(one_line(cell.text) for cell in headers_above(header, column)) or str(
                column + 1
            )
            seen[name] += 1
            names.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
        return names

    @property
    def rows(self) -> list[list[str]]:
        """Those under the header."""
        return [[cell.text if cell else "" for cell in row] for row in self._grid()[self._num_headers() :]]

    def to_pandas(self) -> Any:
        """A DataFrame of text, since only the caller knows what 007 or 1.234 means. Needs pandas."""
        try:
            import pandas
        except ImportError:
            raise DocumentError("a DataFrame needs pandas; run: pip install pandas") from None
        return pandas.DataFrame(self.rows, columns=self.columns)

    def to_csv(self, path: str | os.PathLike[str] | None = None) -> str:
        """Also writes it to `path`, with the mark by which Excel knows UTF-8."""
        text = io.StringIO()
        rows = [self.columns, *self.rows] if self._num_headers() else self.rows
        csv.writer(text).writerows(map(as_spreadsheet_text, row) for row in rows)
        if path is not None:
            Path(path).expanduser().write_text(text.getvalue(), "utf-8-sig", errors="replace", newline="")
        return text.getvalue()

    def __repr__(self) -> str:
        return f"Table(caption={self.caption!r}, pages={self.pages})"

    def _repr_html_(self) -> str:
        return html_table(self.block, partial(inline_html, write=run_html))

    def _grid(self) -> list[list[Cell | None]]:
        if is_sparse(self.block.cells):
            raise DocumentError(
                f"the table on page {self.pages[0]} is garbled, and has no grid; see its block's cells"
            )
        return squares(self.block.cells)

    def _num_headers(self) -> int:
        rows = table_rows(self.block.cells)
        is_marked = any(cell.header == "column" for cell in rows[0])
        is_data = not is_marked and any(FIGURE.fullmatch(cell.text) for cell in rows[0])
        return 0 if is_data else num_header_rows(rows)


def find_tables(placed: list[tuple[int, Block]]) -> Iterator[Table]:
    """`placed` is a document's whole blocks, each with the page that it starts on."""
    blocks = [block for _, block in placed]
    for index, span in caption_spans(blocks).items():
        page, block = placed[index]
        if block.cells:
            caption = " ".join(one_line(blocks[other].text) for other in span if other != index)
            yield Table(block, caption, block.pages or [page])
