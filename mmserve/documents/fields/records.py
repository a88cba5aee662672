"""The items of an array of objects: the rows of the table whose header names their properties."""

import re
from collections.abc import Iterator
from itertools import accumulate, islice, pairwise
from typing import NamedTuple

from mmserve.documents.fields.columns import (
    Row,
    column_terms,
    header_score,
    header_spans,
    is_summary,
    is_total,
    rows_under,
    split_figures,
    words_in,
)
from mmserve.documents.fields.index import Index
from mmserve.documents.fields.phrases import Span
from mmserve.documents.fields.reader import Found, ValueReader
from mmserve.documents.fields.schema import ANY_TEXT, Field
from mmserve.documents.fields.terms import terms_of
from mmserve.documents.fields.wording import wordings
from mmserve.documents.text import fold

MAX_HEADER_ROW = 8  # a title may take a table's first rows
MAX_UNIT_WORDS = 2  # beside a figure in its cell; with more, the cell is text

Record = dict[Field, Found]
Columns = dict[Field, int]


class Grid(NamedTuple):
    header: tuple[str, ...]
    columns: Columns
    rows: list[Row]
    is_of_lines: bool  # so that a row may be the rest of the one before


class Item(NamedTuple):
    record: Record
    lines_after: list[list[Span]]  # that have no figures


class RecordSearch:
    def __init__(self, array: Field, index: Index) -> None:
        assert array.items
        self._index = index
        self._own_terms = frozenset(terms_of(" ".join(array.path[-1:])))
        # A list of plain values is a column that has the list's name.
        skipped = len(array.path) - (not array.items.properties)
        asked = {leaf: wordings(leaf, skipped=skipped) for leaf in array.items.leaves()}
        self._wordings = {leaf: own for leaf, own in asked.items() if own}
        self._readers = {
            leaf: ValueReader(leaf, own[0].kind, index.conventions) for leaf, own in self._wordings.items()
        }
        self._min_columns = max(min(2, len(self._wordings)), 1)

    def find(self) -> list[Record]:
        """Tables with the same header are one, as over several pages. That which fills most properties wins."""
        tables: dict[tuple[object, ...], list[Record]] = {}
        for grid in *self._in_cells(), *self._in_lines():
            tables.setdefault((grid.is_of_lines, grid.header), []).extend(self._records(grid))

        def merit(records: list[Record]) -> tuple[int, int]:
            filled = [leaf for record in records for leaf in record]
            return len(set(filled)), len(filled)

        return max(tables.values(), key=merit, default=[]) or self._without_header()

    def _score(self, leaf: Field, header: str) -> float:
        scores = [0.0]
        for at, wording in enumerate(self._wordings[leaf]):
            # Among `employees`, `employee_name` is under "Name".
            for terms in filter(None, (wording.terms, wording.terms - self._own_terms)):
                if score := header_score(column_terms(terms), header):
                    scores.append(score + 0.05 * len(terms.intersection(terms_of(header))) - 0.01 * at)
        return max(scores)

    def _columns(self, header: dict[int, str]) -> Columns:
        scores = {
            (leaf, at): self._score(leaf, text) for leaf in self._wordings for at, text in header.items()
        }
        columns: Columns = {}
        for leaf, at in sorted(filter(scores.__getitem__, scores), key=scores.__getitem__, reverse=True):
            if leaf not in columns and at not in columns.values():
                columns[leaf] = at
        return columns if len(columns) >= self._min_columns else {}

    def _in_cells(self) -> Iterator[Grid]:
        header: dict[int, str] = {}
        for table in (table for sheet in self._index.sheets for table in sheet.tables):
            tops = [{at: cell.text for at, cell in row.items()} for row in table.rows[:MAX_HEADER_ROW]]
            best = max(tops, key=lambda each: len(self._columns(each)))
            is_headed = bool(self._columns(best))
            header = best if is_headed or not table.is_continuation else header
            if columns := self._columns(header):
                body = table.rows[tops.index(best) + 1 if is_headed else 0 :]
                rows = [{at: [cell.whole] for at, cell in row.items()} for row in body]
                yield Grid(tuple(map(fold, header.values())), columns, rows, is_of_lines=False)

    def _in_lines(self) -> Iterator[Grid]:
        """Tables for which no grid was found, or a wrong one."""
        for sheet in self._index.sheets:
            for at, row in enumerate(sheet.rows):
                header = [] if any(re.search(r"\d\d", each.text) for each in row) else header_spans(row)
                texts = [span.text for span in header]
                if len(header) > 1 and len(columns := self._columns(dict(enumerate(texts)))) > 1:
                    rows = list(rows_under(header, islice(sheet.rows, at + 1, None)))
                    yield Grid(tuple(map(fold, texts)), columns, rows, is_of_lines=True)

    def _without_header(self) -> list[Record]:
        """A receipt's lines, each of which ends in its amount. They are known by adding up to the first total."""
        columns = (
            self._columns({0: "description", 1: "amount"}) if self._own_terms <= {"item", "document"} else {}
        )
        rows: list[Row] = []
        for line in (row for sheet in self._index.sheets[:1] for row in sheet.rows) if columns else []:
            words, figures = split_figures(line)
            if is_total([each.whole for each in line]) and figures:
                sums = [
                    round(each, 2) for each in accumulate(self._amount(row[1][0]) for row in reversed(rows))
                ]
                total = self._amount(figures[-1])
                own = rows[-1 - sums.index(total) :] if total in sums else []
                return self._records(Grid((), columns, own, is_of_lines=False))
            if words and figures and re.search(r"[.,]\d\d\W?$", figures[-1].text):
                rows.append({0: words, 1: figures[-1:]})
        return []

    def _amount(self, figure: Span) -> float:
        reader = ValueReader(ANY_TEXT, "amount", self._index.conventions)
        return sum(each.amount for each in reader.typed(figure))

    def _records(self, grid: Grid) -> list[Record]:
        readers = {leaf: self._readers[leaf] for leaf in grid.columns}
        typed = {leaf for leaf, reader in readers.items() if reader.kind in ("amount", "percent", "date")}
        items: list[Item] = [Item({}, [])]  # the first only holds the lines before any
        for row in grid.rows:
            spans = [span for at in sorted(row) for span in row[at]]
            if is_total(spans) and "subtotal" not in words_in(spans):
                break
            if is_summary(spans):
                continue
            cells = {leaf: self._read(leaf, row[at]) for leaf, at in grid.columns.items() if at in row}
            record = {leaf: found for leaf, found in cells.items() if found}
            if typed & record.keys() or 2 * len(record) > len(readers) or not (typed or grid.is_of_lines):
                items.append(Item(record, []))
            else:
                items[-1].lines_after.append(spans)
        if worded := [leaf for leaf, reader in readers.items() if reader.is_text and leaf.type == "string"]:
            self._share_lines(items, worded[0], joins=grid.is_of_lines)
        return [item.record for item in items if len(item.record) >= self._min_columns]

    def _share_lines(self, items: list[Item], leaf: Field, *, joins: bool) -> None:
        """A line of words describes the figures after it or before it, or goes on from a description."""
        for before, item in pairwise(items):
            if leaf not in item.record and (before.lines_after or item.lines_after):
                line = before.lines_after.pop() if before.lines_after else item.lines_after.pop(0)
                self._describe(item.record, leaf, line)
        for record, lines in items if joins else []:
            for line in lines:
                if leaf not in record or len(line) > 1 or not is_wrapped(record[leaf].spans[-1], line[0]):
                    break
                self._describe(record, leaf, record[leaf].spans + line)

    def _describe(self, record: Record, leaf: Field, spans: list[Span]) -> None:
        if found := self._read(leaf, spans):
            record[leaf] = found

    def _read(self, leaf: Field, spans: list[Span]) -> Found | None:
        reader = self._readers[leaf]
        if reader.is_text or reader.kind == "number":
            return reader.text(spans)
        values = (each for span in spans for each in reader.typed(span))
        found = iter(sorted(values, key=lambda each: each.is_percent != (reader.kind == "percent")))
        return (
            None if reader.kind == "amount" and len(words_in(spans)) > MAX_UNIT_WORDS else next(found, None)
        )


def is_wrapped(before: Span, after: Span) -> bool:
    upper, lower = before.phrase.frame, after.phrase.frame
    return lower.shared_width(upper) > 0 and lower.top - upper.bottom < 0.6 * lower.height
