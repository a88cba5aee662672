"""Reads a value of a field's kind from a span, and holds it to the schema's limits."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

from mmserve.documents.fields.phrases import Span
from mmserve.documents.fields.schema import Field
from mmserve.documents.fields.terms import HAN, currencies, terms_of
from mmserve.documents.fields.values import (
    PATTERNS,
    TICKED,
    TIME,
    UNTICKED,
    Conventions,
    Figure,
    find_dates,
    find_figures,
    to_time,
)
from mmserve.documents.text import fold, line_separator, one_line

YES = re.compile(rf"(?:{TICKED}|(?:yes|true|ja|oui|sí|是|y$|x$)\b)", re.IGNORECASE)
NO = re.compile(rf"(?:{UNTICKED}|(?:no|false|nein|nee|non|否|n)\b(?![./]?\s*[\w/]))", re.IGNORECASE)
CURRENCY = re.compile(
    r"(?<![A-Za-z])[A-Z]{0,2}[$€£¥￥₹]|(?:\b|(?<=\d[.,]\d\d))(?:[A-Z][A-Za-z]{1,2}|zł)(?![A-Za-z])|[元円]"
)
ASKS_FOR_ISO = re.compile(r"\bISO\b|YYYY-MM-DD", re.IGNORECASE)
ORDERS = {"dmy": r"day.first|\bDD?[-./]MM?[-./]YY", "mdy": r"month.first|\bMM?[-./]DD?[-./]YY"}


@dataclass(kw_only=True)
class Found:
    spans: list[Span]
    readings: list[Any]  # what its words may mean; more than one if they are ambiguous
    figure: Figure | None = None
    amount: float = 0  # of the figure, to compare it with others
    label: Span | None = None
    score: float = 0

    @property
    def is_money(self) -> bool:
        return bool(self.figure and self.figure.is_money)

    @property
    def is_percent(self) -> bool:
        return bool(self.figure and self.figure.is_percent)

    @property
    def text(self) -> str:
        return text_of(self.spans)


def text_of(spans: list[Span]) -> str:
    text = ""
    for span in spans:
        text += line_separator(text, span.text) * bool(text) + one_line(span.text)
    return text


class ValueReader:
    def __init__(self, wanted: Field, kind: str, conventions: Conventions) -> None:
        self.field = wanted
        self.kind = kind
        self._keywords = wanted.keywords
        self._conventions = conventions

    @property
    def is_text(self) -> bool:
        return self.kind in ("text", "name", "address") or bool(
            self._keywords.enum and self.kind not in ("currency", "amount")
        )

    def typed(self, span: Span) -> list[Found]:
        """Each value of its kind in the span."""
        return [each for found in self._typed(span) if (each := self._limited(found))]

    def text(self, spans: list[Span]) -> Found | None:
        text = text_of(spans)
        if self.field.type == "boolean":
            readings = [answer for answer, pattern in ((True, YES), (False, NO)) if pattern.match(text)]
            return Found(spans=spans[:1], readings=readings) if readings else None
        if self._keywords.enum:
            return self.option_in(spans)
        if self.field.matches and len(spans) == 1 and not self.field.matches(text):
            words = (spans[0].part(*word.span()) for word in re.finditer(r"\S+", spans[0].text))
            return next(
                filter(None, (self._limited(Found(spans=[word], readings=[word.text])) for word in words)),
                None,
            )
        return self._limited(Found(spans=spans, readings=[text])) if re.search(r"\w", text) else None

    def option_in(self, spans: list[Span]) -> Found | None:
        """The one option that is ticked there, or the only one that is named."""
        named = []
        folded = text_of(spans).casefold()
        for option in self._keywords.enum:
            words = re.findall(r"[^\W_]+\+*", str(option)) if option is not None else []
            spelled = r"[\W_]{0,3}".join(map(re.escape, words))
            pattern = rf"({TICKED}|{UNTICKED})? ?(?<![^\W{HAN}])({spelled})(?![^\W{HAN}])"
            for span in spans if words and words[0].casefold() in folded else []:
                if match := re.search(pattern, span.text, re.IGNORECASE):
                    named.append(
                        (match[1] or "", Found(spans=[span.part(*match.span(2))], readings=[option]))
                    )
                    break
        if any(mark for mark, _ in named):
            named = [each for each in named if re.match(TICKED, each[0])]
        # "Credit card" also names "card".
        found = [
            each
            for _, each in named
            if not any(each is not other and fold(each.text) in fold(other.text) for _, other in named)
        ]
        return found[0] if len(found) == 1 else None

    def _typed(self, span: Span) -> Iterator[Found]:
        text = span.text
        if self.kind in ("amount", "percent"):
            yield from (self._number(span, figure) for figure in find_figures(text))
        elif self.kind == "date":
            yield from (self._date(span, match) for match in find_dates(text))
        elif self.kind == "currency":
            for match in CURRENCY.finditer(text):
                if codes := currencies().get(match[0]):
                    yield self._currency(span.part(*match.span()), codes)
        else:
            dates = find_dates(text)
            for match in PATTERNS[self.kind].finditer(text):
                if not any(each.start() <= match.start() and match.end() <= each.end() + 3 for each in dates):
                    is_converted = self._keywords.format == "time"
                    yield Found(
                        spans=[span.part(*match.span())],
                        readings=[to_time(match).isoformat() if is_converted else match[0]],
                    )

    def _number(self, span: Span, figure: Figure) -> Found:
        own = span.part(figure.start, figure.end)
        values = self._conventions.numbers(figure)
        readings: list[Any] = [own.text] * bool(values)
        if self.field.type != "string":
            readings = [int(value) if value == int(value) else float(value) for value in values]
        if self.field.type == "integer":
            readings = [each for each in readings if isinstance(each, int)]
        return Found(spans=[own], readings=readings, figure=figure, amount=float(min(values, default=0)))

    def _date(self, span: Span, match: re.Match[str]) -> Found:
        own = span.part(*match.span())
        description = self._keywords.description or ""
        if not (self._keywords.format in ("date", "date-time") or ASKS_FOR_ISO.search(description)):
            return Found(spans=[own], readings=[own.text])
        order = next(
            (name for name, pattern in ORDERS.items() if re.search(pattern, description, re.IGNORECASE)), ""
        )
        days = self._conventions.dates(match, order)
        clock = TIME.search(span.text, match.end())
        if self._keywords.format == "date-time" and clock and clock.start() <= match.end() + len(", at "):
            moments = [datetime.combine(day, to_time(clock)).isoformat() for day in days]
            return Found(spans=[span.part(match.start(), clock.end())], readings=moments)
        return Found(spans=[own], readings=[day.isoformat() for day in days])

    def _currency(self, sign: Span, codes: frozenset[str]) -> Found:
        options = self._keywords.enum
        if sign.text in options or "symbol" in terms_of(self.field.path[-1] if self.field.path else ""):
            return Found(spans=[sign], readings=[sign.text])
        if options:
            return Found(spans=[sign], readings=[each for each in options if str(each).upper() in codes])
        return Found(spans=[sign], readings=sorted(codes))

    def _limited(self, found: Found) -> Found | None:
        readings = [each for each in found.readings if is_allowed(each, self.field)]
        return replace(found, readings=readings) if readings else None


def is_allowed(value: str | float, field: Field) -> bool:
    limits = field.keywords
    if limits.enum and value not in limits.enum:
        return False
    if isinstance(value, str):
        is_short = limits.max_length is None or len(value) <= limits.max_length
        return is_short and len(value) >= limits.min_length and (not field.matches or field.matches(value))
    return (
        limits.minimum <= value <= limits.maximum
        and limits.exclusive_minimum < value < limits.exclusive_maximum
    )
