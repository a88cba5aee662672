"""Names and addresses, which a document seldom labels: they are known by their form and their place."""

import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import islice
from typing import NamedTuple

from babel import Locale

from mmserve.documents.fields.labels import find_labels
from mmserve.documents.fields.sheet import Phrase, Span
from mmserve.documents.fields.terms import is_known, terms_of
from mmserve.documents.fields.values import PATTERNS, find_dates
from mmserve.documents.fields.vocabulary import LEGAL_FORMS, STREET_WORDS
from mmserve.documents.text import fold

LEGAL_FORM = re.compile(
    rf"(?:(?<=\S )|^(?=sdn|co\.|ltd|gmbh))(?:(?:{LEGAL_FORMS})\b[.,]*(?: |$|(?=\())(?:\(\w\) |& )?)+"
    r"|公司|株式会社",
    re.IGNORECASE,
)
STREET = re.compile(rf"\b(?:{STREET_WORDS})\b|[路街道号]", re.IGNORECASE)
HOUSE = re.compile(
    r"\b(?:(?:no|lot|unit)\b[ .:]*[a-z]{0,4}-? ?\d)|(?<!\S)[a-z]{0,2}-?\d[\w/&-]{0,9},? ?(?=[^\W\d])",
    re.IGNORECASE,
)
POSTCODE = re.compile(
    r"(?<![\w#/.-])(?:(?:[A-Z]{1,2}-)?\d{5}(?:-\d{4})?|\d{6}|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d"
    r"|\d{4} ?[A-Z]{2}(?= [A-Z])|\d\d-\d{3}(?= [A-Z])|^\d{4}(?= [A-Z])|(?<=[A-Z]{2} )\d{4}$)(?![\w/-]|\.\d)"
)
PERSON = re.compile(r"(?:mr|mrs|ms|miss|dr|herrn?|frau|mme|dhr|attn)\b", re.IGNORECASE)
PRICE = re.compile(r"\d[.,]\d\d(?![\d,/.-])(?! ?[^\W\d]{3})")
# A line that has one of these terms is no part of an address or of a name.
ENDINGS = frozenset(
    {"phone", "fax", "email", "url", "tax", "registration", "document", "date", "total", "cash", "iban"}
)
MAX_LINES = 6
MAX_LINES_AFTER_POSTCODE = 2  # for a state and a country
MAX_NAME_WORDS = 9
MAX_LOWER_CASE_SHARE = 0.4  # of an address's words; prose has more


class Party(NamedTuple):
    name: list[Span]
    address: list[Span]


def before_other_things(span: Span) -> Span:
    """Cut where a telephone number, a labelled value or the like begins."""
    text = span.text
    starts = [
        found.start()
        for found in (*find_dates(text), PATTERNS["email"].search(text), PATTERNS["url"].search(text))
        if found
    ]
    starts += [
        found.start()
        for found in PATTERNS["phone"].finditer(text)
        if re.search(r"^[+0(]|\d{7}", found[0]) and not POSTCODE.search(found[0])
    ]
    starts += [
        word.start() for word in re.finditer(r"[^\W\d_]+", text) if ENDINGS.intersection(terms_of(word[0]))
    ]
    for label in find_labels(span.phrase):
        is_house_number = (
            label.terms[-1] == "number"
            and (len(label.terms) == 1 or STREET.search(text))
            and re.match(r"\W*\w{0,2}\d{1,4}(?!\d)", label.rest.text)
        )
        if label.has_colon and label.span.start >= span.start and not is_house_number:
            starts.append(max(label.span.start - span.start, text.rfind(",", 0, label.span.end - span.start)))
    return span.part(0, min(starts, default=len(text))).stripped(" \t\n:\uff1a|(-\u2013\u2022\u00b7")


def is_prose(text: str) -> bool:
    words = re.findall(r"[^\W\d_]{2,}", text)
    return len(words) > 3 and sum(map(str.islower, words)) > MAX_LOWER_CASE_SHARE * len(words)


def is_address_line(text: str) -> bool:
    """It may follow another, whether or not it looks like an address by itself."""
    terms = terms_of(text)
    has_cue = STREET.search(text) or POSTCODE.search(text) or "," in text
    is_label = any(map(is_known, terms)) or re.search(r"(?i)\b(welcome|thank)", text)
    return bool(
        (has_cue or (terms and not is_label and re.search(r"[^\W\d]{2}", text)))
        and not (PRICE.search(text) or is_prose(text))
    )


def address_from(first: Span) -> list[Span]:
    """The lines of the address that starts here."""
    lines: list[Span] = []
    num_after_postcode = 0
    for whole in [first, *(each.whole for each in islice(first.phrase.stack(1), MAX_LINES - 1))]:
        line = before_other_things(whole)
        is_cut = bool(re.search(r"\w", whole.part(line.end - whole.start).text))
        has_cue = STREET.search(line.text) or POSTCODE.search(line.text) or "," in line.text
        if (
            not is_address_line(line.text)
            or (lines and (LEGAL_FORM.search(line.text) and not has_cue))
            or (is_cut and not has_cue)
        ):
            break
        num_after_postcode += any(POSTCODE.search(each.text, 3 * (each is lines[0])) for each in lines)
        if num_after_postcode > MAX_LINES_AFTER_POSTCODE:
            break
        lines.append(line)
        if is_cut:
            break
    return lines


def address_start(span: Span) -> Span | None:
    """From where an address would start in it."""
    text = span.text
    legal = LEGAL_FORM.search(text)
    after = re.compile(r"\s*(?:\([^)]*\))?[\s,\u2013|-]*").match(text, legal.end()) if legal else None
    if after and not STREET.search(text, 0, after.start()):
        span = span.part(after.end())
    house = HOUSE.search(span.text)
    street = STREET.search(span.text)
    if not (street or (house and house.start() == 0) or ("," in span.text and re.search(r"\d", span.text))):
        return None
    # Words before the house's number are a name, unless the street is among them.
    return (
        span.part(house.start())
        if house
        and street
        and house.end() <= street.start()
        and "," not in span.text[: house.start() - 2]
        and not POSTCODE.match(span.text, house.start())
        and len(span.text[: house.start()].split()) > 1
        else span
    )


def find_parties(phrases: Iterable[Phrase]) -> Iterator[Party]:
    """Each address that has a street and a postcode or a number, with the name above it."""
    taken: set[Phrase] = set()
    for phrase in phrases:
        labels = [
            label for label in find_labels(phrase)[:1] if label.has_colon and label.terms != ("number",)
        ]
        whole = labels[0].rest.stripped() if labels and "address" in labels[0].terms else phrase.whole
        start = None if phrase in taken else address_start(whole)
        lines = address_from(start) if start else []
        text = "\n".join(line.text for line in lines)
        has_postcode = any(POSTCODE.search(line.text) for line in lines)
        has_street = STREET.search(text) and (HOUSE.match(text) or (re.search(r"\d", text) and "," in text))
        if not (
            start
            and (has_postcode or has_street)
            and len(text.split()) + len(re.findall("[路街道号市区]", text)) > 3
        ):
            continue
        # A name that starts with a number, such as "99 Ranch", is not the house's.
        if (
            len(lines) > 2
            and not STREET.search(lines[0].text)
            and "," not in lines[0].text
            and HOUSE.match(lines[1].text)
            and not POSTCODE.match(lines[1].text)
        ):
            continue
        taken.update(line.phrase for line in lines)
        yield Party(name_above(whole.part(0, start.start - whole.start)), lines)


def name_in(span: Span) -> Span | None:
    """Without a registration's number, or whatever else follows it."""
    text = span.text
    legal = LEGAL_FORM.search(text)
    other = re.search(r"\((?=[^)]*\d{3})|\S*\d{5}", text)
    name = span.part(0, min((legal.end() if legal else len(text)), other.start() if other else len(text)))
    name = (name if legal else before_other_things(name)).stripped(" \t\n,:|*(-\u2013")
    terms = terms_of(name.text)
    is_name = (legal or not all(map(is_known, terms))) and re.search(r"[^\W\d_]{2}", name.text)
    return (
        name
        if is_name
        and len(name.text.split()) <= MAX_NAME_WORDS
        and not is_prose(name.text)
        and ":" not in name.text
        else None
    )


def with_first_line(name: Span) -> list[Span]:
    """A name that is broken over two lines has little but its legal form on the second."""
    above = name.phrase.neighbour(-1)
    first = above and name_in(above.whole)
    legal = LEGAL_FORM.search(name.text)
    is_rest = legal and not re.search(r"\w\w", name.text[: legal.start()])
    return (
        [first, name] if first and (is_rest or first.text.endswith("&") or name.text[0] in "&(") else [name]
    )


def name_above(before: Span) -> list[Span]:
    """`before` is what stands before an address on its first line."""
    lines = [before, *(each.whole for each in islice(before.phrase.stack(-1), MAX_LINES))]
    names = list(filter(None, map(name_in, lines)))
    best = next((name for name in names if LEGAL_FORM.search(name.text)), names[0] if names else None)
    return with_first_line(best) if best else []


@cache
def countries() -> frozenset[str]:
    names = (Locale(language).territories.items() for language in ("en", "de", "fr", "es", "nl", "zh"))
    return frozenset(
        {"uk", "usa", "us", "uae", *(fold(name) for each in names for code, name in each if code.isalpha())}
    )


def address_parts(lines: list[Span]) -> dict[str, list[Span]]:
    """Those of a street, a postcode, a city, a state and a country that its commas and lines make plain."""
    pieces = [
        line.part(*piece.span()).stripped(" .-")
        for line in lines
        for piece in re.finditer(r"(?:(?! - )[^,])*\w(?:(?! - )[^,])*", line.text)
    ]
    parts: dict[str, list[Span]] = {}
    for at, piece in reversed(list(enumerate(pieces))):
        if (code := POSTCODE.search(piece.text)) and (at or code.start()):
            parts["postcode"] = [piece.part(*code.span())]
            sides = (piece.part(0, code.start()).stripped(" .-"), piece.part(code.end()).stripped(" .-"))
            pieces[at : at + 1] = [side for side in sides if side.text]
            break
    if pieces and fold(pieces[-1].text) in countries():
        parts["country"] = [pieces.pop()]
    if len(pieces) > 1 and (state := re.search(r"(?<!\S)[A-Z]{2,3}$", pieces[-1].text)):
        last = pieces.pop()
        parts["state"] = [last.part(state.start())]
        pieces += [last.part(0, state.start()).stripped()] * bool(state.start())
    num_street = max(
        (
            at + 1
            for at, piece in enumerate(pieces)
            if STREET.search(piece.text) or re.search(r"\d", piece.text)
        ),
        default=0,
    )
    if num_street:
        last = pieces[num_street - 1]
        parts["street"] = [
            line._replace(end=last.end) if line.phrase is last.phrase else line
            for line in lines
            if line.phrase.order <= last.phrase.order
        ]
    if len(pieces) == num_street + 1:  # of several places, only a gazetteer knows which is the city
        parts["city"] = pieces[-1:]
    return parts
