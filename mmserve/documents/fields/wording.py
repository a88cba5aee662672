"""What a field asks for, as its name, title and description say it, and how well a label answers."""

import re
from dataclasses import dataclass, replace
from functools import cached_property

from mmserve.documents.fields.labels import Label
from mmserve.documents.fields.schema import Field
from mmserve.documents.fields.terms import Terms, is_known, is_same, terms_of, words_of
from mmserve.documents.fields.vocabulary import WEAK_WORDS

# These name a sort of value, which a label may leave unsaid. Of several, the first decides.
FORMS = ("email", "url", "phone", "iban", "currency", "date", "time", "address")
KINDS = (*FORMS, "percent", "number", "amount", "name")
ADDRESS_PARTS = ("street", "postcode", "city", "state", "country")
PARTIES = ("seller", "customer", "shipping")
DIRECTIONS = {"from": "seller", "to": "customer"}  # as labels by themselves
MONEY = frozenset({"total", "subtotal", "amount", "price", "discount", "tip", "change", "cash", "rounding"})
# A label need not have these to answer a field that has them.
OPTIONAL = frozenset({*KINDS, "document", "issue", "final", *WEAK_WORDS})
# And it may have these, though the field has not.
HARMLESS = frozenset(
    {"document", "issue", "name", "amount", "final", "gross", "net", "registration", *WEAK_WORDS}
)
HARMLESS_FOR = {
    "amount": {"total", "due", "payment", "price", "quantity"},
    "percent": {"total"},
    "date": {"time"},
    "time": {"date"},
    "phone": {"number"},
}
FORMATS = {"date": "date", "date-time": "date", "time": "time", "email": "email", "uri": "url", "url": "url"}
QUOTED = re.compile(r"""(?<!\w)["'\u2018\u201c`]([^"'\u2018-\u201d`]{2,40})["'\u2019\u201d`]""")
CLAUSE_END = re.compile(r"[,;(\n\uff0c\u3002]|\.\s| (?:that|which|who|where|when|as|if|in|e\.g) ")
MAX_WORDING_CHARACTERS = 200
WORD_COST = 0.35  # of each word in a label that the field does not ask for


@dataclass(frozen=True)
class Wording:
    terms: frozenset[str]
    kind: str  # one of KINDS, or "text"
    words: frozenset[str] = frozenset()  # as the schema spells them
    party: str = ""  # whose value it is
    owner: frozenset[str] = frozenset()  # the terms of the objects that it is in, if they are no party
    needs_section: bool = False  # its label fits anyone's value, so it counts only under its owner's

    @cached_property
    def needed(self) -> frozenset[str]:
        """What tells it from other values of its kind."""
        needed = self.terms - OPTIONAL - {self.party}
        return (needed - {"total", "quantity"}) or needed

    @property
    def is_total(self) -> bool:
        return self.kind == "amount" and self.needed == {"total"}

    @cached_property
    def _allowed(self) -> frozenset[str]:
        """The terms that its label may have."""
        allowed = self.terms | self.owner | HARMLESS | HARMLESS_FOR.get(self.kind, set())
        if self.kind == "text" and not self.party:
            allowed |= {"number"}  # as `order` is answered by "Order No"
        if "due" in self.terms:
            allowed |= {"payment"}
        return allowed - {"quantity"} if self.is_total else allowed

    def score(self, label: Label) -> float:
        """From 0, for the label of something else, to a little over 1."""
        offered = [next((own for own in self.terms if is_same(own, term)), term) for term in label.terms]
        shared = self.terms.intersection(offered)
        missing = self.needed - shared
        if (
            not shared
            or len(missing) > len(self.needed) // 3
            or not (self.needed or self._is_named(shared, label))
        ):
            return 0
        if self.needed <= set(DIRECTIONS) and self.needed and not (label.has_colon or label.stands_alone):
            return 0  # "to" is a label only by itself
        extra = [term for term in offered if term not in self._allowed]
        if any(map(is_known, extra)) and not label.is_prose:
            return 0
        # The last word says what a label is of: "Room charges" are no rooms, but "Vehicle colour" is a colour.
        trailing = [term for term in offered[max(map(offered.index, shared)) :] if term in extra]
        if trailing and self.kind != "date" and not (self.needed and self.needed <= MONEY | {"tax"}):
            return 0
        cost = WORD_COST * (len(extra) + len(trailing) + 2 * len(missing) + label.is_prose) / len(shared)
        spelled = len(self.words.intersection(words_of(label.span.text))) / len(self.words or {""})
        return 1 / (1 + cost) - 0.05 * len(self.terms - shared) + 0.05 * spelled

    def _is_named(self, shared: frozenset[str], label: Label) -> bool:
        """For a field that asks only for a kind of value, such as `date`, or for a party."""
        if self.kind == "number":
            return self.party in shared if self.party else "document" in label.terms or self.needs_section
        if self.kind == "name":
            return self.party in shared or set(label.terms) <= self.terms | self.owner
        return (
            self.kind in shared or (self.party in shared and self.kind == "address") or self.terms <= shared
        )


def read_wording(field: Field, text: str, context: Terms) -> list[Wording]:
    terms = set(terms_of(text))
    words = frozenset(words_of(text))
    party = next((term for term in (*terms_of(text), *context[::-1]) if term in PARTIES), "")
    kind = kind_of(field, terms)
    if kind in ("amount", "date", "percent", "text", "number") and party == "shipping" and party in terms:
        party = ""  # a delivery's date or its cost is no party's
    if party and kind == "text" and terms <= {party}:
        kind = "name"
    owner = frozenset() if kind == "currency" else frozenset(context) - OPTIONAL - set(PARTIES)
    wording = Wording(frozenset(terms | {party} - {""}), kind, words, party, owner)
    if wording.needed or not owner:
        return [wording]
    # `subtotal.amount` is labelled "Subtotal", and `driver.name` "Driver", or "Name" under that heading.
    return [
        replace(wording, terms=wording.terms | owner, owner=frozenset()),
        replace(wording, needs_section=True),
    ]


def kind_of(field: Field, terms: set[str]) -> str:
    if field.type in ("number", "integer"):
        return "percent" if "percent" in terms and len(terms) > 1 else "amount"
    if field.type == "boolean":
        return "text"
    if kind := FORMATS.get(field.keywords.format or ""):
        return kind
    if "fax" in terms:
        return "phone"
    named = next((kind for kind in KINDS if kind in terms), "text")
    is_money = terms & MONEY or terms == {"tax"}
    return "amount" if named == "text" and is_money and "method" not in terms else named


def wordings(field: Field, *, skipped: int = 0) -> list[Wording]:
    """In the order in which to try them. The first `skipped` names of its path lead to its array."""
    *parents, name = field.path[skipped:] or [""]
    context = terms_of(" ".join(parents))
    description = field.keywords.description or ""
    texts = [*QUOTED.findall(description), name, field.keywords.title or "", CLAUSE_END.split(description)[0]]
    usable = (text for text in texts if words_of(text) and len(text) <= MAX_WORDING_CHARACTERS)
    found = [each for text in usable for each in read_wording(field, text, context)]
    found += [other for each in found for other in alternatives(each)]
    unique = {(each.terms, each.kind): each for each in reversed(found) if each.terms}
    return [each for each in found if unique.get((each.terms, each.kind)) is each]


def alternatives(wording: Wording) -> list[Wording]:
    """Other names that the same value goes by."""
    needed = wording.needed
    if wording.kind in ("name", "address") and not needed:
        others = [way for way, party in DIRECTIONS.items() if party == wording.party]
        return [replace(wording, terms=frozenset({way}), party="", needs_section=False) for way in others]
    if wording.kind == "date":
        others = ["from"] * (needed == {"start"}) + ["to"] * (needed == {"end"})
    elif wording.kind != "amount":
        others = []
    elif not needed:
        others = ["total"] * ("amount" in wording.terms and not wording.needs_section)
    elif needed == {"total"}:
        others = ["due", "amount", "net", "paid"]
    elif needed in ({"subtotal"}, {"untaxed"}, {"net"}):
        others = ["subtotal", "untaxed", "net"]
    elif (needed <= {"due", "gross"} and "balance" not in wording.words) or (
        "total" in wording.terms and needed <= {"paid", "price"}
    ):
        others = ["total", "due"]
    else:
        others = []
    return [replace(wording, terms=frozenset({other})) for other in others]
