"""A bill prints several totals: of a section, before tax, before rounding, of a summary of its taxes."""

from dataclasses import replace

from mmserve.documents.fields.index import Index
from mmserve.documents.fields.labelled import MIN_SCORE, LabelSearch
from mmserve.documents.fields.reader import Found, ValueReader
from mmserve.documents.fields.terms import terms_of
from mmserve.documents.fields.wording import Wording

CHANGE = Wording(frozenset({"change"}), "amount")
MIN_PLAIN_SCORE = 0.8  # of a label that has no words of its own
MAX_ROUNDING = 0.1
MAX_AMOUNTS_BEFORE_PAYMENT = 6  # between the total and what was handed over
STEP = 0.3  # of score, for each piece of evidence; labels that differ by less are as good as each other


def choose_total(found: list[Found], index: Index, reader: ValueReader) -> Found | None:
    """Of those with the best evidence, the greatest, or a later one that rounds it."""
    settled = paid_less_change(index, reader)

    def is_settled(each: Found) -> bool:
        return bool(settled and round(each.amount - settled.amount, 2) == 0)

    def merit(each: Found) -> float:
        is_final = bool(each.label and {"final", "due"}.intersection(terms_of(each.label.text)))
        return each.score + STEP * (
            is_final + 3 * is_settled(each) - 2 * (not each.amount) - (not each.is_money)
        )

    # "Total employees 314" is the total of something else.
    found = [each for each in found if each.is_money or each.score > MIN_PLAIN_SCORE]
    if settled and not any(map(is_settled, found)):
        found = [*found, settled]
    top = max(map(merit, found), default=0)
    rivals = [each for each in found if merit(each) > top - STEP + 0.01]
    most = max((abs(each.amount) for each in rivals), default=0)
    close = (each for each in rivals if abs(each.amount) > most - MAX_ROUNDING)
    return max(close, key=lambda each: each.spans[0].order, default=None)


def paid_less_change(index: Index, reader: ValueReader) -> Found | None:
    """An amount that the change given proves to be the total, even if its label is lost or misread."""
    labels = [label for label in index.labels_with(CHANGE.terms) if CHANGE.score(label) >= MIN_SCORE]
    if not labels:
        return None
    change = next(LabelSearch(index, CHANGE, reader).candidates(), None)
    sheet = (change.spans[0] if change else labels[0].span).phrase.sheet
    amounts = [
        each for row in sheet.rows for phrase in row for each in reader.typed(phrase.whole) if each.is_money
    ]
    for at in reversed(range(2, len(amounts))):
        # If the change has come apart from its label, it may be any of them.
        if not change or amounts[at].spans == change.spans:
            due = abs(amounts[at - 1].amount) - abs(amounts[at].amount)
            for each in reversed(amounts[max(at - 1 - MAX_AMOUNTS_BEFORE_PAYMENT, 0) : at - 1]):
                if due > 0 and round(each.amount - due, 2) == 0:
                    return replace(each, score=MIN_SCORE)
    return None
