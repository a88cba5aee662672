"""An array's items: the rows of a table whose header names their properties, or a list under its name."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile

from mmserve.documents.fields.reading import Found, ValueReader
from mmserve.documents.fields.schema import Field
from mmserve.documents.fields.search import MIN_SCORE, Search
from mmserve.documents.fields.sheet import Phrase, Span
from mmserve.documents.fields.terms import is_known, is_same, terms_of
from mmserve.documents.fields.values import find_figures
from mmserve.documents.fields.wording import wordings
from mmserve.documents.text import BULLET, fold

# In a header, these all mean the same.
COLUMN_TERMS = {
    "item": "description",
    "name": "description",
    "title": "description",
    "total": "amount",
    "subtotal": "amount",
    "code": "number",
    "percent": "price",
}
QUALIFIERS = frozenset({"untaxed", "gross", "net", "unit"})
# A row whose label has only these terms sums others up.
SUMMARY = frozenset(
    {
        "total",
        "subtotal",
        "tax",
        "discount",
        "rounding",
        "due",
        "paid",
        "cash",
        "change",
        "final",
        "amount",
        "percent",
        "quantity",
        "item",
        "price",
        "document",
        *QUALIFIERS,
    }
)
MAX_HEADER_WORDS = 6
MAX_HEADER_ROW = 8  # a title may take a table's first rows
MAX_ROW_GAP = 4  # in heights of a line; more ends a table

Row = dict[int, list[Span]]  # by column
Record = dict[Field, Found]
Columns = dict[Field, int]


def column_terms(terms: frozenset[str] | tuple[str, ...]) -> frozenset[str]:
    own = set(terms)
    if "percent" in own and len(own) > 1:
        own.remove("percent")  # alone it is a rate, which is a price
    own = {COLUMN_TERMS.get(term, term) for term in own}
    if "amount" in own and "total" in terms:
        own.discard("price")
    # "Line total" is a total, and "Item code" a code.
    return frozenset(own - {"description"} or own)


def header_score(wanted: frozenset[str], header: str) -> float:
    offered = {
        next((own for own in wanted if is_same(own, term)), term) for term in column_terms(terms_of(header))
    }
    needed = (wanted - QUALIFIERS - {"amount", "number"}) or (wanted - QUALIFIERS) or wanted
    if len(header.split()) > MAX_HEADER_WORDS or not offered:
        return 0
    if needed <= offered:
        foreign = [term for term in offered - wanted - QUALIFIERS - {"amount", "number"} if is_known(term)]
        return (
            0 if foreign and needed <= {"amount", "number"} else len(wanted & offered) / len(wanted | offered)
        )
    return 0.2 * (needed == {"price"} and offered - QUALIFIERS == {"amount"}) + 0.1 * (
        needed == {"amount"} and offered == {"price"}
    )


class Records:
    """The items of an array of objects."""

    def __init__(self, array: Field, search: Search) -> None:
        assert array.items
        self._search = search
        self._is_of_items = "item" in terms_of(" ".join(array.path[-1:])) or not array.path
        # A list of plain values is a column that has the list's name.
        skipped = len(array.path) if array.items.properties else max(len(array.path) - 1, 0)
        self._wordings = {
            leaf: asked for leaf in array.items.leaves() if (asked := wordings(leaf, skipped=skipped))
        }
        own = set(terms_of(" ".join(array.path[-1:])))  # `employee_name` among `employees` is a name
        self._terms = {
            leaf: [column_terms(terms) for each in asked for terms in (each.terms, each.terms - own) if terms]
            for leaf, asked in self._wordings.items()
        }
        self._readers = {
            leaf: ValueReader(leaf, asked[0].kind, search.conventions)
            for leaf, asked in self._wordings.items()
        }
        self._min_columns = min(2, len(self._wordings))

    def find(self) -> list[Record]:
        """Tables with the same header are one, as over several pages. That which fills most properties wins."""
        groups: dict[tuple[str, ...], list[Record]] = {}
        for key, columns, rows in (*self._in_cells(), *self._in_lines()):
            groups.setdefault(key, []).extend(self._records(columns, rows, joins_lines=key[0] == "lines"))

        def merit(key: tuple[str, ...]) -> tuple[int, int]:
            filled = [leaf for record in groups[key] for leaf in record]
            return len(set(filled)), len(filled)

        best = max(groups, key=merit, default=None)
        return (groups[best] if best else []) or self._without_header()

    def _columns(self, header: dict[int, str]) -> Columns:
        scores = [
            (
                max(header_score(terms, text) - 0.01 * at for at, terms in enumerate(wanted))
                + 0.05 * len(self._wordings[leaf][0].terms.intersection(terms_of(text))),
                leaf,
                column,
            )
            for leaf, wanted in self._terms.items()
            for column, text in header.items()
        ]
        columns: Columns = {}
        for score, leaf, column in sorted(scores, key=lambda each: -each[0]):
            if (
                score > 0.06
                and leaf not in columns
                and column not in columns.values()
                and any(header_score(terms, header[column]) for terms in self._terms[leaf])
            ):
                columns[leaf] = column
        return columns if len(columns) >= self._min_columns else {}

    def _in_cells(self) -> Iterator[tuple[tuple[str, ...], Columns, list[Row]]]:
        key: tuple[str, ...] = ()
        columns: Columns = {}
        for table in (table for sheet in self._search.sheets for table in sheet.tables):
            headers = [
                {column: cell.text for column, cell in row.items()} for row in table.rows[:MAX_HEADER_ROW]
            ]
            matched = [self._columns(header) for header in headers]
            first = max(range(len(matched)), key=lambda at: len(matched[at]))
            if matched[first]:
                key, columns = ("cells", *map(fold, headers[first].values())), matched[first]
            elif table.is_continuation:
                first = -1
            else:
                columns = {}
            if columns:
                yield (
                    key,
                    columns,
                    [
                        {column: [cell.whole] for column, cell in row.items()}
                        for row in table.rows[first + 1 :]
                    ],
                )

    def _in_lines(self) -> Iterator[tuple[tuple[str, ...], Columns, list[Row]]]:
        """Tables that no grid was found for, or a wrong one."""
        for sheet in self._search.sheets:
            for at, row in enumerate(sheet.rows):
                header = header_spans(row)
                if len(header) > 1 and not any(re.search(r"\d\d", each.text) for each in row):
                    texts = {column: span.text for column, span in enumerate(header)}
                    if len(columns := self._columns(texts)) > 1:
                        lines = lines_under(row, sheet.rows[at + 1 :])
                        yield (
                            ("lines", *map(fold, texts.values())),
                            columns,
                            [into_columns(line, header, columns, self._readers) for line in lines],
                        )

    def _without_header(self) -> list[Record]:
        """A receipt's lines, each of which ends in its amount."""
        columns = self._columns({0: "description", 1: "amount"}) if self._is_of_items else {}
        rows: list[Row] = []
        for line in (row for sheet in self._search.sheets[:1] for row in sheet.rows) if columns else []:
            if is_total([each.whole for each in line]):
                return self._records(columns, rows, joins_lines=False)
            words, figures = split_figures(line)
            if words and figures and re.search(r"[.,]\d\d$", figures[-1].text):
                rows.append({0: words, 1: figures[-1:]})
        return []

    def _records(self, columns: Columns, rows: list[Row], *, joins_lines: bool) -> list[Record]:
        typed = {leaf for leaf in columns if self._readers[leaf].kind in ("amount", "percent", "date")}
        worded = next(
            (leaf for leaf in columns if self._readers[leaf].is_text and leaf.type == "string"), None
        )
        records: list[Record] = []
        waiting: list[Span] = []  # a description on the line before its figures
        for row in rows:
            spans = [span for column in sorted(row) for span in row[column]]
            record = {
                leaf: found
                for leaf, column in columns.items()
                if column in row and (found := self._read(leaf, row[column]))
            }
            if is_summary(spans):
                if is_total(spans) and "subtotal" not in terms_of(" ".join(each.text for each in spans)):
                    break
            elif typed & record.keys() if typed else 2 * len(record) > len(columns) - (not joins_lines):
                if worded and worded not in record and (found := waiting and self._read(worded, waiting)):
                    record[worded] = found
                records.append(record)
                waiting = []
            elif (
                worded
                and records
                and (
                    worded not in records[-1]
                    or (
                        joins_lines
                        and worded in record
                        and not waiting
                        and is_wrapped(records[-1][worded], record[worded])
                    )
                )
            ):
                more = records[-1][worded].spans + record[worded].spans if worded in records[-1] else spans
                records[-1] |= {worded: found} if (found := self._read(worded, more)) else {}
            else:
                waiting = spans
        return [record for record in records if len(record) >= self._min_columns]

    def _read(self, leaf: Field, spans: list[Span]) -> Found | None:
        reader = self._readers[leaf]
        if reader.is_text or reader.kind == "number":
            return reader.text(spans)
        found = [each for span in spans for each in reader.typed(span)]
        is_figure = found and len(re.findall(r"[^\W\d]{3,}", " ".join(span.text for span in spans))) <= 2
        return found[0] if is_figure else None


def is_wrapped(before: Found, after: Found) -> bool:
    upper, lower = before.spans[-1].phrase.frame, after.spans[0].phrase.frame
    return lower.top - upper.bottom < 0.6 * lower.height


def leading_terms(spans: list[Span]) -> set[str]:
    return {
        term
        for term in terms_of(re.sub(r"\S*\d\S*", " ", " ".join(span.text for span in spans)))
        if len(term) > 1 or not term.isascii()
    }


def is_total(spans: list[Span]) -> bool:
    terms = leading_terms(spans)
    return (
        bool(terms & {"total", "subtotal"})
        and len(terms - SUMMARY) <= 1
        and any(re.search(r"\d", span.text) for span in spans)
    )


def is_summary(spans: list[Span]) -> bool:
    terms = leading_terms(spans)
    return is_total(spans) or (terms <= SUMMARY and bool(terms - {"item", "unit", "quantity"}))


def header_spans(row: list[Phrase]) -> list[Span]:
    """Narrow paper leaves only a space between two headers, as in "Qty Price Amount"."""
    spans = []
    for phrase in row:
        starts = [0]
        seen = False
        for word in phrase.words:
            is_head = bool(
                set(terms_of(phrase.text[word.start : word.end]))
                & {"quantity", "price", "amount", "total", "description"}
            )
            before = terms_of(phrase.text[starts[-1] : word.start])
            if (
                is_head
                and (seen or before == ("item",))
                and before[-1:] not in (("total",), ("unit",))
                and column_terms(before) != column_terms(terms_of(phrase.text[word.start : word.end]))
            ):
                starts.append(word.start)
            seen |= is_head
        spans += [
            Span(phrase, start, end).stripped()
            for start, end in zip(starts, [*starts[1:], len(phrase.text)], strict=True)
        ]
    return spans


def lines_under(header: list[Phrase], rows: list[list[Phrase]]) -> Iterator[list[Phrase]]:
    above = header[0].frame
    for row in rows:
        frame = row[0].frame
        if (
            frame.top - above.bottom > MAX_ROW_GAP * frame.height
            or is_total([each.whole for each in row])
            or [each.text for each in row] == [each.text for each in header]
        ):
            return
        yield row
        above = frame


def split_figures(line: list[Phrase]) -> tuple[list[Span], list[Span]]:
    """Its words, and the figures that end it."""
    words = [phrase.whole for phrase in line]
    figures: list[Span] = []
    while words:
        last = words[-1]
        figure = next(reversed(list(find_figures(last.text))), None)
        if figure and not re.search(r"\w\w", last.text[figure.end :]):
            figures.insert(0, last.part(figure.start, figure.end))
            rest = last.part(0, figure.start)
            rest = rest.part(
                0, len(re.sub(rf"(?:{re.escape(figure.currency)}\.?|(?<!\S)[xX@*])?\s*$", "", rest.text))
            )
        elif terms_of(last.text) and len(last.text) > 2:
            break
        else:
            rest = last.part(0, 0)
        words[-1:] = [rest.stripped()] * bool(rest.text.strip())
    return words, figures


def into_columns(
    line: list[Phrase], header: list[Span], columns: Columns, readers: dict[Field, ValueReader]
) -> Row:
    row: Row = {}
    if (len({span.phrase for span in header}) == len(header) and len(line) > 1) or (
        not split_figures(line)[1] and len({span.phrase for span in header}) == len(header)
    ):
        for phrase in line:
            column = max(
                range(len(header)), key=lambda at: header[at].phrase.frame.shared_width(phrase.frame)
            )
            row.setdefault(column, []).append(phrase.whole)
        return row
    # Where places say nothing, the last figures of a line are those of the last columns.
    words, figures = split_figures(line)
    worded = next(
        (at for at, span in enumerate(header) if column_terms(terms_of(span.text)) == {"description"}), 0
    )
    counted = [
        at
        for at, span in enumerate(header)
        if at > worded and set(terms_of(span.text)) & {"quantity", "price", "amount", "total", "discount"}
    ]
    if worded and words and (count := re.match(r"\d+\b ?", words[0].text)):
        row[worded - 1] = [words[0].part(0, count.end()).stripped()]
        words[:1] = [words[0].part(count.end())] * (count.end() < len(words[0].text))
    if words:
        row[worded] = words
    return row | {
        column: [figure] for column, figure in zip(reversed(counted), reversed(figures), strict=False)
    }


def find_values(array: Field, search: Search) -> list[Found]:
    """The items of an array of plain values."""
    assert array.items
    if not array.path:
        return []
    if column := [found for record in Records(array, search).find() for found in record.values()]:
        return column
    for wording in wordings(array.items):
        reader = ValueReader(array.items, wording.kind, search.conventions)
        if not wording.needed and wording.kind in ("email", "url", "iban", "date"):
            found = [each for phrase in search.phrases for each in reader.typed(phrase.whole)]
            return list({each.text: each for each in reversed(found)}.values())[::-1]
        for label in (each for each in search.labels if wording.score(each) >= MIN_SCORE):
            lines = (
                list(takewhile(lambda each: each.is_item, label.phrase.stack(1)))
                if label.stands_alone
                else []
            )
            items = list_items(lines)
            if not items and reader.is_text:
                whole = next(
                    search.candidates(
                        wording,
                        ValueReader(
                            replace(array.items, keywords=array.keywords), "text", search.conventions
                        ),
                    ),
                    None,
                )
                items = [
                    [span.part(*piece.span()).stripped(" .")]
                    for span in (whole.spans if whole else [])
                    for piece in re.finditer(r"[^,;\u3001\uff0c\uff1b\u2022\u00b7]+", span.text)
                ]
            read = [
                reader.text(each) if reader.is_text else next(iter(reader.typed(each[0])), None)
                for each in items
            ]
            if found := [replace(each, label=label.span) for each in read if each] or (
                [] if reader.is_text else reader.typed(label.rest)
            ):
                return found
    return []


def list_items(lines: list[Phrase]) -> list[list[Span]]:
    """A line without a bullet goes on from the one before, if others have them."""
    items: list[list[Span]] = []
    bullets = [BULLET.match(line.text) for line in lines]
    for line, bullet in zip(lines, bullets, strict=True):
        if bullet or not items or not any(bullets):
            items.append([])
        items[-1].append(line.whole.part(bullet.end() if bullet else 0))
    return items
