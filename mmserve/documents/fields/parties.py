"""The parties to a document: each is an address, with the name that stands over it."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import NamedTuple

from mmserve.documents.fields.addresses import (
    LEGAL_FORM,
    MAX_CHARACTERS,
    address_from,
    address_start,
    before_other_things,
    is_address,
    is_prose,
)
from mmserve.documents.fields.index import Index
from mmserve.documents.fields.phrases import Phrase, Span
from mmserve.documents.fields.terms import is_known, terms_of

PERSON = re.compile(r"(?:mr|mrs|ms|miss|dr|herrn?|frau|mme|dhr|attn)\b", re.IGNORECASE)
REGISTRATION = re.compile(r"\((?=[^)]*\d{3})|(?<![^\s(])[^\s(]*\d{5}")
PREAMBLE = re.compile(r"^(?:[\d-]{5,} |(?:welcome to|thank you for \w+ at)\b\W*)", re.IGNORECASE)
MAX_NAME_WORDS = 9
LETTERHEAD_ROWS = 10  # lower on a page, a heading over an address is seldom a name
MAX_LINES_ABOVE = 6  # from an address up to its name, past slogans and numbers


class Party(NamedTuple):
    name: list[Span]
    address: list[Span]

    @property
    def phrase(self) -> Phrase:
        return self.address[0].phrase

    @property
    def is_person(self) -> bool:
        name = " ".join(line.text for line in self.name)
        return bool(PERSON.match(name) and not LEGAL_FORM.search(name))


def find_parties(index: Index) -> Iterator[Party]:
    """Those of the first page."""
    taken: set[Phrase] = set()
    for phrase in index.first_page:
        label = index.opening_label(phrase)
        whole = (
            label.rest.stripped() if label and label.has_colon and "address" in label.terms else phrase.whole
        )
        start = None if phrase in taken else address_start(whole)
        if start and is_address(lines := address_from(start)):
            taken.update(line.phrase for line in lines)
            yield Party(name_above(whole._replace(end=start.start)), lines)


def name_in(span: Span) -> Span | None:
    """Without a greeting or a serial number before it, or a registration's number and the like after it."""
    if len(span.text) > MAX_CHARACTERS:
        return None
    name = span.part(len(span.text) - len(PREAMBLE.sub("", span.text)))
    if number := REGISTRATION.search(name.text):
        name = name.part(0, number.start())
    legal = next(reversed(list(LEGAL_FORM.finditer(name.text))), None)
    if not legal:
        name = before_other_things(name)
    elif re.search(r"[\d:(]|^[-\u2013|]", span.phrase.text[name.start + legal.end() : span.end]) or legal[
        0
    ].rstrip().endswith(","):
        name = name.part(0, legal.end())
    name = name.stripped(" \t\n,:|*-\u2013", also_last="(")
    terms = terms_of(name.text)
    is_label = (
        all(map(is_known, terms)) or "number" in terms or re.search(r"(?i)details|information|^\(", name.text)
    )
    is_other = is_prose(name.text) or len(name.text.split()) > MAX_NAME_WORDS or re.search("[:©]", name.text)
    return name if re.search(r"[^\W\d_]{2}", name.text) and (legal or not is_label) and not is_other else None


def with_first_line(name: Span) -> list[Span]:
    """The second line of a name may have little but its legal form."""
    phrase = name.phrase
    above = phrase.neighbour(-1)
    first = above and name_in(above.whole)
    if not (above and first):
        return [name]
    if legal := LEGAL_FORM.search(name.text):
        is_rest = not re.search(r"\w\w", name.text[: legal.start()])
    else:
        is_rest = phrase.type == "heading" and above.block == phrase.block and not name.start
    return [first, name] if is_rest or "&" in (first.text[-1], name.text[0]) else [name]


def name_above(before: Span) -> list[Span]:
    """`before` is what stands before an address on its first line."""
    lines = [before, *(each.whole for each in islice(before.phrase.stack(-1), MAX_LINES_ABOVE))]
    names = list(filter(None, map(name_in, lines)))
    legal = [name for name in reversed(names) if LEGAL_FORM.search(name.text)]
    if before.phrase.row > LETTERHEAD_ROWS:
        names = [
            name
            for name in names
            if name.phrase in [line.phrase for line in lines[:2]] and name.phrase.type != "heading"
        ]
    headings = [name for name in names[:3] if name.phrase.type == "heading"]
    return next(map(with_first_line, [*legal, *headings, *names]), [])
