"""Chooses one field's value: the best labelled one, or else one that its form and place give away."""

from dataclasses import replace

from mmserve.documents.fields.addresses import address_parts
from mmserve.documents.fields.index import Index
from mmserve.documents.fields.labelled import LabelSearch
from mmserve.documents.fields.reader import Found, ValueReader
from mmserve.documents.fields.schema import ANY_TEXT, Field
from mmserve.documents.fields.terms import terms_of
from mmserve.documents.fields.totals import choose_total
from mmserve.documents.fields.unlabelled import FormSearch
from mmserve.documents.fields.wording import ADDRESS_PARTS, Wording, wordings

MIN_SURE_SCORE = 0.75  # a label with less has words of its own, as "Warehouse address" has


class Search:
    def __init__(self, index: Index) -> None:
        self._index = index
        self._by_form = FormSearch(index)

    def find(self, field: Field) -> Found | None:
        asked = wordings(field)
        # An order's own date is its `order_date`.
        is_own = (each for each in asked if each.kind == "date" and each.needed <= self._by_form.title_terms)
        asked += [Wording(frozenset({"date"}), "date") for each in is_own if each.needed]
        return self._find(field, asked) or self._as_text(field, asked[:1])

    def _as_text(self, field: Field, asked: list[Wording]) -> Found | None:
        """A string's name may promise a form that its value lacks, as in "Due date: on receipt"."""
        for wording in asked if field.type == "string" and not field.keywords.format else []:
            reader = ValueReader(field, "text", self._index.conventions)
            for found in LabelSearch(self._index, wording, reader).candidates():
                label = found.label
                is_named = (
                    label
                    and wording.terms == set(terms_of(label.text))
                    and found.spans[0].phrase is label.phrase
                )
                if is_named and not wording.is_total:
                    return found
        return None

    def _find(self, field: Field, asked: list[Wording]) -> Found | None:
        ways = [self._labelled, self._part_of_address, self._by_form.find]
        if field.keywords.enum and any(self._is_answered(each) for each in asked):
            ways.pop()  # with something that is no option
        for way in ways:
            for wording in asked:
                if found := way(wording, ValueReader(field, wording.kind, self._index.conventions)):
                    return found
        return None

    def _is_answered(self, wording: Wording) -> bool:
        labels = self._index.labels_with(wording.terms)
        return any(each.has_colon and wording.score(each) >= MIN_SURE_SCORE for each in labels)

    def _labelled(self, wording: Wording, reader: ValueReader) -> Found | None:
        found = list(LabelSearch(self._index, wording, reader).candidates())
        if wording.is_total:
            return choose_total(found, self._index, reader)
        # Of equal labels the first wins, but the subtotal of all is greater than those of sections.
        is_sum = wording.needed == {"subtotal"}
        best = max(found, key=lambda each: (round(each.score, 2), each.amount * is_sum), default=None)
        if best and best.score < MIN_SURE_SCORE and wording.kind in ("address", "name", "date"):
            return self._by_form.find(wording, reader) or best
        return best

    def _part_of_address(self, wording: Wording, reader: ValueReader) -> Found | None:
        part = next((each for each in ADDRESS_PARTS if wording.needed == {each}), None)
        if not (part and reader.field.type == "string"):
            return None
        terms = (wording.terms - {part}) | {"address"}
        whole = replace(wording, kind="address", terms=terms, needs_section=bool(wording.owner))
        address = self._find(ANY_TEXT, [whole])
        spans = address and address_parts(address.spans).get(part)
        return reader.text(spans) if spans else None
