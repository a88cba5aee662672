"""A whole document, ready to be searched: its phrases, its labels, and whose each part of a page is."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from mmserve.documents.fields.labels import Label, find_labels
from mmserve.documents.fields.phrases import Phrase
from mmserve.documents.fields.schema import Field
from mmserve.documents.fields.sheet import Sheet
from mmserve.documents.fields.terms import is_known, is_same
from mmserve.documents.fields.values import Conventions
from mmserve.documents.fields.vocabulary import WEAK_WORDS
from mmserve.documents.fields.wording import DIRECTIONS, PARTIES, Wording, wordings

PARTY_LINES = 8  # under a label such as "Bill to", which are that party's
SECTION_LINES = 16  # under any other heading


class Index:
    def __init__(self, sheets: list[Sheet], schema: Field) -> None:
        self.sheets = sheets
        self.phrases = [phrase for sheet in sheets for phrase in sheet]
        self.first_page = next((list(sheet) for sheet in sheets if sheet.rows), [])
        self.conventions = Conventions(phrase.text for phrase in self.phrases)
        self.labels_of = {phrase: find_labels(phrase) for phrase in self.phrases}
        self._by_term: dict[str, list[Label]] = defaultdict(list)
        for labels in self.labels_of.values():
            for label in labels:
                for term in label.terms:
                    self._by_term[term].append(label)
        self._asked = {each.terms for leaf in schema.leaves() for each in wordings(leaf)}

    def labels_with(self, terms: frozenset[str]) -> list[Label]:
        """Those that have any of them, in the document's order."""
        alike = (own for own in self._by_term if any(is_same(own, term) for term in terms))
        found = {label for own in alike for label in self._by_term[own]}
        return sorted(found, key=lambda label: label.span.order)

    def opening_label(self, phrase: Phrase) -> Label | None:
        return next((label for label in self.labels_of[phrase][:1] if label.opens_phrase), None)

    def is_label(self, phrase: Phrase) -> bool:
        """So that it is not taken for the value of the label beside or above it."""
        label = self.opening_label(phrase)
        if not label or label.has_colon:
            return bool(label)
        is_common = len(label.terms) > 1 and all(map(is_known, label.terms))
        is_asked = frozenset(label.terms) in self._asked
        return label.stands_alone and (is_common or is_asked or phrase.is_column_header)

    def party_of(self, phrase: Phrase) -> str:
        """One of `PARTIES`, or "" if no label says."""
        for label in self._governing(phrase, PARTY_LINES):
            terms = (
                {DIRECTIONS.get(term, term) for term in label.terms}
                - {"address", "name", "document"}
                - WEAK_WORDS
            )
            if len(terms) == 1 and terms <= set(PARTIES) and (label.has_colon or label.stands_alone):
                return terms.pop()
        return ""

    def may_belong(self, phrase: Phrase, wording: Wording) -> bool:
        """What no label gives to a party is the issuer's."""
        if wording.terms <= set(DIRECTIONS):
            return True
        if wording.party in ("customer", "shipping"):
            return self.party_of(phrase) == wording.party
        return not (wording.party or wording.kind == "address") or self.party_of(phrase) in ("", "seller")

    def fit_to_section(self, phrase: Phrase, owner: frozenset[str]) -> float:
        """From 0 to 1: how well a heading over it, or the start of its row, names the object that is asked for."""
        if not owner:
            return 0
        first = phrase.sheet.rows[phrase.row][0]
        labels = [*self.labels_of[phrase], *self._governing(first, SECTION_LINES)]
        fits = (
            len(owner.intersection(label.terms)) / len(owner) * 0.99**distance
            for distance, label in enumerate(labels)
            if label.phrase is phrase or (label.stands_alone and len(label.terms) <= len(owner) + 1)
        )
        return max(fits, default=0)

    def _governing(self, phrase: Phrase, num_lines: int) -> Iterator[Label]:
        """The labels that it lies under or beside, from the nearest."""
        for each in phrase, *islice(phrase.stack(-1), num_lines):
            own = self.opening_label(each)
            left = self.opening_label(each.before) if each.before else None
            if own:
                yield own
            # A label with lines under it heads a column of its own.
            under = left and left.phrase.neighbour(1)
            is_beside = (
                left
                and left.stands_alone
                and not (own and own.has_colon)
                and (not under or self.is_label(under))
            )
            if left and (is_beside or (own and own.terms == ("address",))):
                yield left
