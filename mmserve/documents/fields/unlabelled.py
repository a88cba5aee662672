"""Values that need no label: a letterhead's name and address, a document's own date, its title, its currency."""

import re
from collections import Counter
from functools import cached_property

from mmserve.documents.fields.addresses import LEGAL_FORM
from mmserve.documents.fields.index import Index
from mmserve.documents.fields.parties import Party, find_parties, name_in, with_first_line
from mmserve.documents.fields.phrases import Span
from mmserve.documents.fields.reader import Found, ValueReader
from mmserve.documents.fields.terms import is_known, terms_of
from mmserve.documents.fields.values import is_iban
from mmserve.documents.fields.wording import Wording

HEAD_ROWS = 12  # of the first page, where its title is
MAX_ADDRESSEE_TOP = 0.4  # of the page
MAX_OPTION_WORDS = 5  # of a phrase in which an enum's option stands for itself
MAX_DATE_LINE_WORDS = 12  # a longer line is prose
OWN_DATE = frozenset({"date", "time", "document", "issue", "number", "cash", "paid", "payment"})
SELLER = Wording(frozenset({"seller"}), "name", party="seller")


class FormSearch:
    def __init__(self, index: Index) -> None:
        self._index = index

    @cached_property
    def title_terms(self) -> frozenset[str]:
        """What sort of document it says that it is."""
        titles = (each for each in self._index.first_page if each.row < HEAD_ROWS and each.type == "heading")
        terms = (
            term
            for each in titles
            if len(each.text.split()) <= MAX_OPTION_WORDS
            for term in terms_of(each.text)
        )
        return frozenset(term for term in terms if term in ("order", "contract") or not is_known(term))

    def find(self, wording: Wording, reader: ValueReader) -> Found | None:
        page = self._index.first_page
        if reader.field.keywords.enum and reader.is_text:
            return reader.option_in(
                [each.whole for each in page if len(each.text.split()) <= MAX_OPTION_WORDS]
            )
        if wording.needs_section or reader.field.type == "boolean":
            return None
        if wording.needed == {"title"} and not wording.party and reader.is_text:
            return self._title(reader)
        if wording.needed:
            return None
        match wording.kind:
            case "date" if not wording.party:
                return self._own_date(reader)
            case "currency":
                return self._currency(reader)
            case "address":
                party = self._party(wording)
                return party and reader.text(party.address)
            case "name" if wording.party:
                party = self._party(wording)
                name = (party and party.name) or (self._lone_name() if wording.party == "seller" else [])
                return reader.text(name) if name else None
            case "email" | "url" | "iban" | "time":
                found = (each for phrase in self._index.phrases for each in reader.typed(phrase.whole))
                found = (each for each in found if wording.kind != "iban" or is_iban(each.text))
                return next(
                    (each for each in found if self._index.may_belong(each.spans[0].phrase, wording)), None
                )
        return None

    def _title(self, reader: ValueReader) -> Found | None:
        """The tallest of the first headings."""
        page = self._index.first_page
        headings = [each for each in page if each.type == "heading" and each.row < HEAD_ROWS]
        top = max(headings, key=lambda each: round(each.frame.height, 3), default=None)
        return reader.text([each.whole for each in page if each.block == top.block]) if top else None

    def _own_date(self, reader: ValueReader) -> Found | None:
        """The first that no label gives to something else."""
        for phrase in self._index.first_page:
            for found in (
                reader.typed(phrase.whole) if len(phrase.text.split()) <= MAX_DATE_LINE_WORDS else []
            ):
                if not self._is_claimed(found.spans[0]):
                    return found
        return None

    def _is_claimed(self, date: Span) -> bool:
        phrase = date.phrase
        labels_of = self._index.labels_of
        labels = [each for each in labels_of[phrase] if each.rest.stripped().start == date.start]
        if not date.start:
            others = filter(None, [phrase.before, phrase.neighbour(-1)])
            labels = [each for other in others for each in labels_of[other] if each.stands_alone]
            # A date often stands under a name or an address, which is no label.
            labels = [
                each
                for each in labels
                if each.has_colon or all(map(is_known, each.terms)) or "date" in each.terms
            ]
        return any(
            each.is_prose
            or any(term not in OWN_DATE and (is_known(term) or "date" in each.terms) for term in each.terms)
            for each in labels
        )

    @cached_property
    def _parties(self) -> list[Party]:
        return list(find_parties(self._index))

    def _party(self, wording: Wording) -> Party | None:
        """Of those that have no label, the issuer comes first and the addressee next."""
        own = [each for each in self._parties if self._index.may_belong(each.phrase, wording)]
        if wording.party == "customer" and not own:
            high = [each for each in self._parties if each.phrase.frame.top < MAX_ADDRESSEE_TOP and each.name]
            high = [each for each in high if self._index.may_belong(each.phrase, SELLER)]
            others = [each for each in high[1:2] if each.name[0].text != high[0].name[0].text]
            own = [each for each in high if each.is_person] or others
        return next((each for each in own if not (wording.party == "seller" and each.is_person)), None)

    def _lone_name(self) -> list[Span]:
        """An issuer's name with no address under it."""
        index = self._index
        phrases = [each for each in index.first_page if index.may_belong(each, SELLER)]
        for phrase in phrases:
            if LEGAL_FORM.search(phrase.text) and (name := name_in(phrase.whole)):
                return with_first_line(name)
        # A bill's first line is its issuer, but a letter's or a report's is not.
        terms = {
            term
            for each in phrases
            for label in index.labels_of[each]
            if all(map(is_known, label.terms))
            for term in label.terms
        }
        is_bill = "total" in terms and ("document" in terms or {"cash", "change"} <= terms)
        top = [each for each in phrases[:3] if is_bill and not index.is_label(each)]
        return [
            name
            for each in top
            if (name := name_in(each.whole)) and not set(terms_of(each.text)) & {"document"}
        ][:1]

    def _currency(self, reader: ValueReader) -> Found | None:
        """That of most amounts. A code, such as USD, says which "$" is meant."""
        priced = (each for each in self._index.phrases if re.search(r"\d", each.text) or len(each.text) < 30)
        found = [each for phrase in priced for each in reader.typed(phrase.whole)]
        votes = Counter(reading for each in found for reading in each.readings)
        return max(
            found,
            key=lambda each: (max(votes[one] for one in each.readings), -len(each.readings)),
            default=None,
        )
