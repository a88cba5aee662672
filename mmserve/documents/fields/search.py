"""Chooses one field's value: the best labelled one, or else one that its form and place give away."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from itertools import islice, takewhile

from mmserve.documents.fields.labels import Label, find_labels
from mmserve.documents.fields.parties import (
    LEGAL_FORM,
    PERSON,
    Party,
    address_from,
    address_parts,
    address_start,
    find_parties,
    name_in,
    with_first_line,
)
from mmserve.documents.fields.reading import TICKED, UNTICKED, Found, ValueReader
from mmserve.documents.fields.schema import Field
from mmserve.documents.fields.sheet import Phrase, Sheet, Span
from mmserve.documents.fields.terms import is_known, terms_of
from mmserve.documents.fields.values import Conventions
from mmserve.documents.fields.wording import ADDRESS_PARTS, OPTIONAL, PARTIES, Wording, wordings

MIN_SCORE = 0.5
# How surely a value belongs to a label, by where it lies.
INLINE, BESIDE, BELOW = 1.0, 0.98, 0.85
SECTION_LINES = 8  # under a label such as "Bill to", which say whose the values there are
MAX_VALUE_LINES = 4
TOP_ROWS = 12  # of the first page, where a letterhead and a title are
MAX_ROUNDING = 0.1


class Search:
    def __init__(self, sheets: list[Sheet], schema: Field) -> None:
        self.sheets = sheets
        self.phrases = [phrase for sheet in sheets for phrase in sheet]
        self.conventions = Conventions(phrase.text for phrase in self.phrases)
        self._labels_of = {phrase: find_labels(phrase) for phrase in self.phrases}
        self.labels = [label for labels in self._labels_of.values() for label in labels]
        self._asked = {each.terms for leaf in schema.leaves() for each in wordings(leaf)}
        self._first_page = next((list(sheet) for sheet in sheets if sheet.rows), [])
        self._sections: dict[frozenset[str], set[Phrase]] = {}

    def find(self, field: Field) -> Found | None:
        asked = wordings(field)
        for way in self._by_label, self._by_form:
            for wording in asked:
                if found := way(wording, ValueReader(field, wording.kind, self.conventions)):
                    return found
        return None

    def candidates(self, wording: Wording, reader: ValueReader) -> Iterator[Found]:
        for label in self.labels:
            score = wording.score(label)
            if score < MIN_SCORE or not self._is_of_party(label.phrase, wording, label):
                continue
            if found := self._value_of(label, wording, reader):
                section = self._section(wording.context - OPTIONAL)
                is_placed = label.phrase in section or not wording.context.isdisjoint(label.terms)
                yield replace(found, label=label.span, score=score * found.score + 0.2 * is_placed)

    def is_label(self, phrase: Phrase) -> bool:
        first = next(iter(self._labels_of[phrase]), None)
        if not first or first.span.start > 2:
            return False
        is_named = (len(first.terms) > 1 and all(map(is_known, first.terms))) or frozenset(
            first.terms
        ) in self._asked
        return first.has_colon or (first.stands_alone and (is_named or phrase.is_column_header))

    def _by_label(self, wording: Wording, reader: ValueReader) -> Found | None:
        found = [each for each in self.candidates(wording, reader) if each.score >= MIN_SCORE]
        if wording.is_total:
            return self._total(found, reader)
        best = max(found, key=lambda each: each.score, default=None)
        # "Warehouse address" is not the address, if the letterhead has one.
        is_doubtful = best and best.score < BELOW - 0.1 and wording.kind in ("address", "name")
        return (is_doubtful and self._by_form(wording, reader)) or best

    def _value_of(self, label: Label, wording: Wording, reader: ValueReader) -> Found | None:
        """Its score says only how surely it belongs to the label."""
        phrase = label.phrase
        if reader.field.type == "boolean" and (
            box := re.search(f"({TICKED}|{UNTICKED}) ?$", phrase.text[: label.span.start])
        ):
            found = reader.text([Span(phrase, *box.span(1))])
            return found and replace(found, score=INLINE)
        beside = [each.whole for each in phrase.rest_of_row() if re.search(r"[^\s:\uff1a|.=-]", each.text)]
        below = phrase.neighbour(1) if label.stands_alone and label.span.start < 3 else None
        if not reader.is_text:
            inline = label.span._replace(end=label.rest.end) if reader.kind == "percent" else label.rest
            is_last = label.rest.end == len(phrase.text)
            options = [([inline, *beside * is_last], INLINE)]
            if below and not self._heads_column(below, reader):
                options.append(([below.whole], BELOW))
            return next(
                (
                    replace(found, score=score)
                    for spans, score in options
                    if (found := self._typed(spans, wording, reader))
                ),
                None,
            )
        if not label.stands_alone:
            return self._text(label.rest.stripped(), label, reader, INLINE) if label.has_colon else None
        places = [(span.phrase, BESIDE) for span in beside[:1]] + [(below, BELOW)] * bool(below)
        # A value is under its label if it is nearer there, as where two addresses stand side by side.
        if (
            beside
            and below
            and reader.kind in ("name", "address")
            and below.rest_of_row()
            and not self.is_label(below)
        ):
            places.reverse()
        return next(
            filter(
                None,
                (
                    self._text(each.whole.stripped(), label, reader, score)
                    for each, score in places
                    if each and not self.is_label(each)
                ),
            ),
            None,
        )

    def _heads_column(self, first: Phrase, reader: ValueReader) -> bool:
        second = first.neighbour(1)
        return reader.kind == "amount" and bool(
            second and reader.typed(second.whole) and not terms_of(re.sub(r"\d", "", second.text))
        )

    def _typed(self, spans: list[Span], wording: Wording, reader: ValueReader) -> Found | None:
        """Among the values that follow a label with no other words between."""
        values: list[Found] = []
        for span in spans:
            at = span.start
            for found in reader.typed(span):
                between = span.phrase.text[at : found.spans[0].start]
                if has_words(between, reader) and not (reader.kind == "percent" and span is spans[0]):
                    return pick(values, wording)
                values.append(found)
                at = found.spans[0].end
            if has_words(span.phrase.text[at : span.end], reader) and (values or reader.kind != "percent"):
                break
        return pick(values, wording)

    def _text(self, first: Span, label: Label, reader: ValueReader, score: float) -> Found | None:
        if reader.kind == "address":
            starts = [first, *(each.whole for each in islice(first.phrase.stack(1), 2))]
            spans = address_from(next(filter(None, map(address_start, starts)), first))
        elif reader.kind == "name":
            spans = list(
                filter(
                    None, [name_in(first) or (first if len(label.terms) == 1 and label.has_colon else None)]
                )
            )
        else:
            first = first._replace(
                end=min(
                    [
                        each.span.start
                        for each in self._labels_of[first.phrase]
                        if each.has_colon and each.span.start > first.start
                    ]
                    + [first.end]
                )
            )
            spans = [first.stripped(), *self._further_lines(first, label)]
            if reader.field.keywords.enum and re.search(f"{TICKED}|{UNTICKED}", first.text):
                spans += [each.whole for each in first.phrase.rest_of_row()]
        found = reader.text(spans) if spans else None
        return found and replace(found, score=score)

    def _further_lines(self, first: Span, label: Label) -> list[Span]:
        """Of a value that is wrapped in a column of its own, beside its label."""
        frame = first.phrase.frame

        def continues(each: Phrase) -> bool:
            row = each.sheet.rows[each.row]
            has_label = any(other.frame.shared_width(label.phrase.frame) > 0 for other in row)
            is_aligned = abs(each.frame.left - frame.left) < 0.01
            is_close = (
                each.frame.top - frame.bottom
                < 1.5 * frame.height * (each.row - first.phrase.row) - frame.height
            )
            return is_aligned and is_close and not has_label and not self.is_label(each)

        return [each.whole for each in islice(takewhile(continues, first.phrase.stack(1)), MAX_VALUE_LINES)]

    def _section(self, terms: frozenset[str]) -> set[Phrase]:
        """The phrases under each label that names just these terms, or an address of theirs."""
        if terms not in self._sections:
            section = self._sections[terms] = set()
            for label in self.labels if terms else []:
                if set(label.terms) - {"address", "name", "document"} == terms and label.span.start < 3:
                    beside = label.phrase.rest_of_row()[:1] if label.stands_alone else []
                    for start in [label.phrase, *(each for each in beside if not self.is_label(each))]:
                        for phrase in [
                            start,
                            *takewhile(self._is_no_party, islice(start.stack(1), SECTION_LINES)),
                        ]:
                            section.add(phrase)
        return self._sections[terms]

    def _is_no_party(self, phrase: Phrase) -> bool:
        return not any(
            set(label.terms) - {"address"} in [{each} for each in PARTIES]
            for label in self._labels_of[phrase]
        )

    def _is_of_party(self, phrase: Phrase, wording: Wording, label: Label | None = None) -> bool:
        """A value that names no party is the issuer's, unless it lies under the customer's name."""
        if label and wording.party in label.terms:
            return True
        if wording.party in ("customer", "shipping"):
            return phrase in self._section(frozenset({wording.party}))
        is_personal = wording.party or wording.kind == "address"
        return not (
            is_personal
            and any(phrase in self._section(frozenset({each})) for each in ("customer", "shipping"))
        )

    def _total(self, found: list[Found], reader: ValueReader) -> Found | None:
        """Documents print several totals: before tax, before rounding, of a section, of a summary of taxes."""
        settled = self._paid_less_change(reader)
        if settled and not any(abs(each.amount - settled.amount) < 0.005 for each in found):
            found = [*found, settled]
        for each in found:
            terms = terms_of(each.label.text) if each.label else ()
            each.score += 0.3 * ("final" in terms or "due" in terms) - 0.6 * (each.amount == 0)
            each.score += 0.6 * bool(settled and abs(each.amount - settled.amount) < 0.005)
            each.score -= 0.3 * (not (each.figure and each.figure.is_money))
        top = max((each.score for each in found), default=0)
        rivals = [each for each in found if each.score > top - 0.29]
        most = max((abs(each.amount) for each in rivals), default=0)
        return max(
            (each for each in rivals if abs(each.amount) > most - MAX_ROUNDING),
            key=lambda each: each.order,
            default=None,
        )

    def _paid_less_change(self, reader: ValueReader) -> Found | None:
        """An amount that the change proves to be the total, whatever its label says."""
        change = next(self.candidates(Wording(frozenset({"change"}), frozenset(), "amount"), reader), None)
        if not (change and change.amount):
            return None
        last = change.spans[0].phrase
        amounts = [
            each
            for row in last.sheet.rows[max(last.row - SECTION_LINES, 0) : last.row]
            for phrase in row
            for each in reader.typed(phrase.whole)
        ]
        paid = abs(amounts[-1].amount) if amounts else 0
        fitting = [each for each in amounts[:-1] if abs(paid - abs(change.amount) - each.amount) < 0.005]
        return replace(fitting[-1], score=MIN_SCORE) if fitting and fitting[-1].amount else None

    def _by_form(self, wording: Wording, reader: ValueReader) -> Found | None:
        part = next(filter(wording.terms.__contains__, ADDRESS_PARTS), None)
        if reader.field.keywords.enum and reader.is_text:
            return reader.option_in([each.whole for each in self._first_page if len(each.text.split()) <= 5])
        if part and wording.needed == {part} and reader.field.type == "string":
            whole = replace(
                wording, kind="address", terms=(wording.terms | wording.context | {"address"}) - {part}
            )
            as_text = ValueReader(
                replace(reader.field, keywords=type(reader.field.keywords)()), "address", self.conventions
            )
            address = self._by_label(whole, as_text) or self._by_form(whole, as_text)
            spans = address and address_parts(address.spans).get(part)
            return reader.text(spans) if spans else None
        if wording.terms - {"document"} == {"title"}:
            return next(
                (reader.text(heading_lines(each)) for each in self._first_page if each.is_heading), None
            )
        if wording.kind == "date" and wording.needed <= self._title_terms and not wording.party:
            return self._document_date(wording, reader)
        if wording.needed:
            return None
        if wording.kind == "address" or (wording.kind == "name" and wording.party):
            party = self._party(wording)
            spans = party and (party.name if wording.kind == "name" else party.address)
            spans = spans or (
                self._lone_name() if wording.kind == "name" and wording.party == "seller" else []
            )
            return reader.text(spans) if spans else None
        if wording.kind == "currency":
            return self._currency(reader)
        if wording.kind in ("email", "url", "iban", "time"):
            phrases = (each for each in self.phrases if self._is_of_party(each, wording))
            return next((found for each in phrases for found in reader.typed(each.whole)), None)
        return None

    @cached_property
    def _title_terms(self) -> set[str]:
        """An order's own date is its `order_date`."""
        titles = (each for each in self._first_page if each.row < TOP_ROWS and each.is_heading)
        return {term for each in titles for term in terms_of(each.text)}

    def _document_date(self, wording: Wording, reader: ValueReader) -> Found | None:
        """The first that no label gives to something else."""
        if wording.needed and (found := self._by_label(replace(wording, terms=frozenset({"date"})), reader)):
            return found
        for phrase in self._first_page:
            row = phrase.sheet.rows[phrase.row]
            for found in reader.typed(phrase.whole):
                start = found.spans[0].start
                own = [
                    each
                    for each in self._labels_of[phrase]
                    if each.span.end <= start and not re.search(r"\w", phrase.text[each.span.end : start])
                ]
                others = [] if start else [*row[: phrase.index][-1:], *filter(None, [phrase.neighbour(-1)])]
                labels = own or [
                    each for other in others for each in self._labels_of[other] if each.stands_alone
                ]
                is_other = any(
                    each.is_prose or {"due", "start", "end", "birth", "shipping", "order"} & set(each.terms)
                    for each in labels
                )
                if not is_other and len(phrase.text.split()) <= 12:
                    return found
        return None

    def _party(self, wording: Wording) -> Party | None:
        """The issuer comes first, and an addressee who has no label next."""
        own = [each for each in self._parties if self._is_of_party(each.address[0].phrase, wording)]
        if wording.party in ("customer", "shipping"):
            unlabelled = [
                each
                for each in self._parties
                if self._is_of_party(each.address[0].phrase, replace(wording, party="seller"))
                and each.address[0].phrase.frame.top < 0.4
            ]
            addressees = [
                each
                for at, each in enumerate(unlabelled)
                if each.name
                and (
                    is_person(each)
                    or (at == 1 and each.name[0].text not in unlabelled[0].address[0].phrase.text)
                )
            ]
            return next(iter(own or addressees * (wording.party == "customer")), None)
        return next((each for each in own if not (wording.party and is_person(each))), None)

    @cached_property
    def _parties(self) -> list[Party]:
        return list(find_parties(self._first_page))

    def _lone_name(self) -> list[Span]:
        """A company's name with no address under it."""
        seller = Wording(frozenset(), frozenset(), "name", "seller")
        for phrase in self._first_page:
            if (
                LEGAL_FORM.search(phrase.text)
                and self._is_of_party(phrase, seller)
                and (name := name_in(phrase.whole))
            ):
                return with_first_line(name)
        # A bill's first line is its issuer, but a letter's or a report's is not.
        is_bill = any(
            "total" in label.terms for label in self.labels if label.phrase.sheet is self._first_page[0].sheet
        ) and any(
            {"document", "cash", "change"} & set(label.terms) for label in self.labels if not label.is_prose
        )
        top = [
            each
            for each in self._first_page[:3]
            if is_bill and self._is_of_party(each, seller) and not self.is_label(each)
        ]
        return [name for each in top if (name := name_in(each.whole))][:1]

    def _currency(self, reader: ValueReader) -> Found | None:
        """That of most amounts. A code, such as USD, says which "$" is meant."""
        found = [
            each
            for phrase in self.phrases
            for each in reader.typed(phrase.whole)
            if each.text.isupper() or re.search(r"\d", phrase.text)
        ]
        votes = Counter(reading for each in found for reading in each.readings)
        return max(
            found,
            key=lambda each: (max(map(votes.__getitem__, each.readings)), -len(each.readings)),
            default=None,
        )


def is_person(party: Party) -> bool:
    return bool(party.name and PERSON.match(party.name[0].text))


def heading_lines(first: Phrase) -> list[Span]:
    same = takewhile(
        lambda each: (
            each.is_heading
            and 0.85 < each.frame.height / first.frame.height < 1.15
            and each.frame.top > 1e-9
            and each.words[0].box is not None
        ),
        first.stack(1),
    )
    return [each.whole for each in (first, *islice(same, MAX_VALUE_LINES))]


def has_words(text: str, reader: ValueReader) -> bool:
    """A currency, a weekday before a date, or a tax's letter after an amount is none."""
    words = [term for term in terms_of(text) if len(term) > 1 or not term.isascii()]
    return len([word for word in words if not word.isdecimal()]) > (
        reader.kind == "date" and not any(map(is_known, words))
    )


def pick(values: list[Found], wording: Wording) -> Found | None:
    """Of several on a label's line, such as a count, a rate and an amount."""
    figures = [
        each for each in values if each.figure and each.figure.is_percent == (wording.kind == "percent")
    ]
    if wording.kind == "percent" or not figures:
        return next(iter(figures or values * (wording.kind != "percent" or len(values) == 1)), None)
    money = [
        each for each in figures if each.figure and each.figure.is_money and "quantity" not in wording.terms
    ]
    return (
        max(money or figures, key=lambda each: abs(each.amount))
        if wording.is_total
        else (money or figures)[0]
    )
