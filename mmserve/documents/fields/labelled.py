"""The values that follow a field's labels: in the same phrase, beside it, or below it."""

import re
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, takewhile

from mmserve.documents.fields.addresses import address_from, address_start
from mmserve.documents.fields.index import Index
from mmserve.documents.fields.labels import Label
from mmserve.documents.fields.parties import name_in
from mmserve.documents.fields.phrases import Phrase, Span
from mmserve.documents.fields.reader import Found, ValueReader
from mmserve.documents.fields.terms import is_known, terms_of
from mmserve.documents.fields.values import CHECKBOX
from mmserve.documents.fields.wording import MONEY, Wording

MIN_SCORE = 0.5
# How surely a value belongs to a label, by where it lies.
INLINE, BESIDE, BELOW = 1.0, 0.98, 0.85
SECTION_BONUS = 0.3
MAX_VALUE_LINES = 4
# After a label. Without these, a long paragraph would be read again for each label in it.
MAX_VALUES, MAX_TYPED_CHARACTERS = 8, 300
MIN_WRAPPED_CHARACTERS = 30  # a shorter line was ended, not wrapped


class LabelSearch:
    def __init__(self, index: Index, wording: Wording, reader: ValueReader) -> None:
        self._index = index
        self._wording = wording
        self._reader = reader

    def candidates(self) -> Iterator[Found]:
        """In the document's order."""
        wording = self._wording
        for label in self._index.labels_with(wording.terms):
            score = wording.score(label)
            if score < MIN_SCORE:
                continue
            fit = self._index.fit_to_section(label.phrase, wording.owner)
            is_owned = wording.party in label.terms or self._index.may_belong(label.phrase, wording)
            found = self._value_of(label) if is_owned and (fit or not wording.needs_section) else None
            # "A total of 12 members" is no total.
            is_count = (
                found and label.is_prose and wording.needed <= MONEY and found.figure and not found.is_money
            )
            if found and score * found.score >= MIN_SCORE and not is_count:
                yield replace(found, label=label.span, score=score * found.score + SECTION_BONUS * fit)

    def _value_of(self, label: Label) -> Found | None:
        """Its score says only how surely it belongs to the label."""
        phrase = label.phrase
        if self._reader.field.type == "boolean" and (box := checkbox_before(label.span)):
            return scored(self._reader.text([box]), INLINE)
        beside = [each for each in phrase.rest_of_row() if re.search(r"[^\s:\uff1a|.=-]", each.text)]
        below = phrase.neighbour(1) if label.stands_alone and label.opens_phrase else None
        if not self._reader.is_text:
            return self._typed_value(label, beside, below)
        if not label.stands_alone:
            return scored(self._text(label.rest, label), INLINE) if label.has_colon else None
        if not (label.has_colon or label.opens_phrase):
            return None
        places = [(next(iter(beside), None), BESIDE), (below, BELOW)]
        # Two addresses may stand side by side, each under its label.
        if below and below.rest_of_row() and self._reader.kind in ("name", "address"):
            places.reverse()
        for place, score in places:
            if place and not self._index.is_label(place) and (found := self._text(place.whole, label)):
                return scored(found, score)
        return None

    def _typed_value(self, label: Label, beside: list[Phrase], below: Phrase | None) -> Found | None:
        if self._reader.kind == "percent":  # it may be inside its label, as in "VAT (20%) due"
            inside = self._reader.typed(label.span)
            if rate := next((each for each in inside if each.is_percent), None):
                return scored(rate, INLINE)
        others = [each.whole for each in beside] if label.rest.end == len(label.phrase.text) else []
        values = self._following([label.rest, *others])
        # In "Tax on 112.90    16.94", the amount is the one in the column.
        apart = [each for each in values if each.is_money and each.spans[0].phrase is not label.phrase]
        if found := self._pick(apart if apart and self._reader.kind == "amount" else values, label):
            return scored(found, INLINE)
        if below and not self._heads_column(label, below):
            return scored(self._pick(self._following([below.whole]), label), BELOW)
        return None

    def _heads_column(self, label: Label, first: Phrase) -> bool:
        """Under a table's header is the first of many amounts or dates."""
        if self._reader.kind not in ("amount", "date"):
            return False
        second = first.neighbour(1)
        row = label.phrase.sheet.rows[label.phrase.row]
        terms = {term for each in row for term in terms_of(each.text)} - self._wording.terms
        return bool(
            {"item", "description", "quantity"} & terms or (second and self._following([second.whole]))
        )

    def _following(self, spans: list[Span]) -> list[Found]:
        """The values up to the first other words."""
        values: list[Found] = []
        for whole in spans[:MAX_VALUES]:
            span = whole._replace(end=min(whole.end, whole.start + MAX_TYPED_CHARACTERS))
            at = span.start
            for found in self._reader.typed(span):
                if len(values) == MAX_VALUES or self._has_words(span.phrase.text[at : found.spans[0].start]):
                    return values
                values.append(found)
                at = found.spans[0].end
            if self._has_words(span.phrase.text[at : span.end]):
                break
        return values

    def _has_words(self, text: str) -> bool:
        """A currency, a tax's letter after an amount, or a weekday before a date is none."""
        terms = terms_of(re.sub("[#%]", "", text))
        words = [term for term in terms if not term.isdecimal() and (len(term) > 1 or not term.isascii())]
        return len(words) > (self._reader.kind == "date" and not any(map(is_known, words)))

    def _pick(self, values: list[Found], label: Label) -> Found | None:
        """Of several on a label's line, such as a count, a rate and an amount."""
        wants_rate = self._reader.kind == "percent"
        fitting = [each for each in values if each.is_percent == wants_rate]
        if not fitting:
            # A margin may be asked for as a plain number, but a tax's rate is not its amount.
            is_other = (
                "percent" not in label.terms
                if wants_rate
                else "tax" in self._wording.terms or self._wording.is_total
            )
            return (
                values[0]
                if len(values) == 1 and not (is_other and (values[0].is_money or values[0].is_percent))
                else None
            )
        money = [each for each in fitting if each.is_money and "quantity" not in self._wording.terms]
        if self._wording.is_total:
            return max(money or fitting, key=lambda each: abs(each.amount))
        return (money or fitting)[0]

    def _text(self, first: Span, label: Label) -> Found | None:
        reader = self._reader
        labels = self._index.labels_of[first.phrase]
        following = (each.span.start for each in labels if each.has_colon and each.span.start > first.start)
        own = first._replace(end=min([first.end, *following])).stripped()
        if reader.kind == "address":
            # A name may come first. Only under the word "address" is any text taken for one.
            lines = [first.stripped(), *(each.whole for each in islice(first.phrase.stack(1), 2))]
            start = next(filter(None, map(address_start, lines)), own if "address" in label.terms else None)
            spans = address_from(start) if start else []
        elif reader.kind == "name":
            spans = [name] if (name := name_in(own) or ("name" in label.terms and own)) else []
        elif reader.field.keywords.enum and CHECKBOX.search(first.text):
            spans = [
                first,
                *(each.whole for each in (*first.phrase.rest_of_row(), *self._wrapped(own, label))),
            ]
        else:
            spans = [own, *(each.whole for each in self._wrapped(own, label))]
        return reader.text(spans) if spans else None

    def _wrapped(self, first: Span, label: Label) -> Iterator[Phrase]:
        """The further lines of a value: those of its paragraph that have no label, and none beside them."""

        def continues(each: Phrase) -> bool:
            column = label.phrase.frame
            has_label = any(
                other.frame.shared_width(column) > 0
                for other in each.sheet.rows[each.row]
                if other is not each
            )
            above = each.neighbour(-1)
            is_next = (
                above
                and each.block == above.block
                and each.frame.top - above.frame.bottom < 0.5 * each.frame.height
            )
            is_full = (
                above and above.frame.right >= each.frame.right and len(above.text) > MIN_WRAPPED_CHARACTERS
            )
            return bool(
                is_next and is_full and not has_label and each.is_exact and not self._index.is_label(each)
            )

        is_last = first.end >= len(first.phrase.text)
        return islice(takewhile(continues, first.phrase.stack(1)), MAX_VALUE_LINES * is_last)


def checkbox_before(span: Span) -> Span | None:
    phrase = span.phrase
    before = Span(phrase, 0, span.start) if span.start or not phrase.before else phrase.before.whole
    box = CHECKBOX.search(before.text, max(len(before.text.rstrip()) - 3, 0))
    return before.part(*box.span()) if box else None


def scored(found: Found | None, score: float) -> Found | None:
    return found and replace(found, score=score)
