"""Postal addresses, which a document seldom labels: they are known by their form."""

import re
from functools import cache
from itertools import islice, pairwise

from babel import Locale

from mmserve.documents.fields.labels import find_labels
from mmserve.documents.fields.phrases import Span
from mmserve.documents.fields.terms import is_known, terms_of
from mmserve.documents.fields.values import PATTERNS, find_dates
from mmserve.documents.fields.vocabulary import LEGAL_FORMS, STREET_WORDS
from mmserve.documents.fields.wording import ADDRESS_PARTS
from mmserve.documents.text import fold

# One or more in a row, as in "Co. (M) Sdn Bhd". Colorado's CO is none, nor that of "Co. No".
LEGAL_FORM = re.compile(
    r"(?:(?<=\S )|^(?=sdn|co\.|ltd|gmbh))(?-i:(?=[A-Z]))"
    rf"(?:(?:{LEGAL_FORMS})\b(?![. -]*(?:no|reg|op)| \d{{5}}(?:-\d{{4}})?(?![\d-]))"
    rf"[.,]* ?(?:(?:\(\w\)|&) (?=(?:{LEGAL_FORMS})\b))?)+"
    r"|公司|株式会社",
    re.IGNORECASE,
)
STREET = re.compile(rf"\b(?:{STREET_WORDS})\b|[路街道]", re.IGNORECASE)
HOUSE = re.compile(
    r"\b(?:no|lot|unit)\b[ .:]*[a-z]{0,4}-? ?\d|(?<!\S)#?[a-z]{0,2}-?\d{1,5}(?!\d)[\w/&-]{0,9}[, ]+(?=[^\W\d])",
    re.IGNORECASE,
)
POSTCODE = re.compile(
    r"(?<![\w#/-])(?<!\d\.)(?:(?:[A-Z]{1,2}-)?\d{5}(?:-\d{4})?|\d{6}"
    r"|[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}|[A-Z]\d[A-Z] \d[A-Z]\d"  # Britain's and Canada's
    r"|(?:\d{4} ?[A-Z]{2}|\d\d-\d{3}|^\d{4})(?= [A-Z])|(?<=[A-Z]{2} )\d{4}$)(?![\w/-]|\.\d)"
)
PRICE = re.compile(r"\d[.,]\d\d(?![\d,/.-])(?! ?[^\W\d]{3})")
REGISTERED = re.compile(
    r"(?:\d{5}[-\w ]{0,3}\)|\d{6}-[A-Z]\b)[\s,]*"
)  # a company's number, which ends its name
PIECE = re.compile(r"[^,\s](?:(?! - )[^,])*")
# No address and no name has one of these terms.
ENDINGS = frozenset(
    {"phone", "fax", "email", "url", "tax", "registration", "document", "date", "total", "cash", "iban"}
)
MAX_LINES = 6
MAX_CHARACTERS = 400
MAX_LOWER_CASE_SHARE = 0.5  # of a line's words; prose has more


def before_other_things(span: Span) -> Span:
    """Cut where a telephone number, a date, a labelled value or the like begins."""
    text = span.text
    phones = (each for each in PATTERNS["phone"].finditer(text) if re.search(r"^[+0(]|\d{7}", each[0]))
    others = [
        *find_dates(text),
        *PATTERNS["email"].finditer(text),
        *PATTERNS["url"].finditer(text),
        *(each for each in phones if not POSTCODE.fullmatch(each[0])),
        *(word for word in re.finditer(r"[^\W\d_]+", text) if ENDINGS.intersection(terms_of(word[0]))),
    ]
    starts = [each.start() for each in others]
    for label in find_labels(span.phrase):
        start, end = label.span.start - span.start, label.span.end - span.start
        is_house = label.terms[-1] == "number" and (len(label.terms) == 1 or STREET.search(label.span.text))
        is_speck = re.match(r":[^\W\d]", text[max(end, 0) :]) and not is_known(
            label.terms[-1]
        )  # misread as a colon
        if (
            label.has_colon
            and start >= 0
            and not is_speck
            and not (is_house and not re.match(r"\W*\d{6}", label.rest.text))
        ):
            starts.append(max(start, text.rfind(",", 0, end)))
    return span.part(0, min(starts, default=len(text))).stripped(
        " \t\n:\uff1a|-\u2013\u2022\u00b7", also_last="("
    )


def is_prose(text: str) -> bool:
    words = re.findall(r"[^\W\d_]{2,}", text)
    return len(words) > 3 and sum(map(str.islower, words)) > MAX_LOWER_CASE_SHARE * len(words)


def has_cue(text: str) -> bool:
    return bool(STREET.search(text) or POSTCODE.search(text) or HOUSE.match(text) or "," in text)


def is_place(text: str) -> bool:
    """Words that may be a town's name, since they are nothing else."""
    terms = set(terms_of(text)) - set(ADDRESS_PARTS)
    is_other = (
        any(map(is_known, terms)) or LEGAL_FORM.search(text) or re.search(r"(?i)^\(|\b(welcome|thank)", text)
    )
    return bool(re.search(r"[^\W\d]{2}", text)) and not is_other


def address_start(span: Span) -> Span | None:
    """From where an address would start in it. A name may stand before that."""
    if len(span.text) > MAX_CHARACTERS:
        return None
    legal = LEGAL_FORM.search(span.text)
    if legal and not (HOUSE.match(span.text) and STREET.search(span.text, 0, legal.start())):
        span = span.part(legal.end() + len(re.split(r"[^\s,\u2013|-]", span.text[legal.end() :])[0]))
    street = STREET.search(span.text)
    numbers = list(REGISTERED.finditer(span.text, 0, street.start() if street else MAX_CHARACTERS))
    span = span.part(numbers[-1].end() if numbers else 0)
    text = span.text
    house, street = HOUSE.search(text), STREET.search(text)
    if (
        house
        and street
        and house.end() <= street.start()
        and re.fullmatch(r"(?:[^\s,\d]+ ){2,}", text[: house.start()])
    ):
        return span.part(house.start())
    is_listed = "," in text and re.search(r"\d|,$", text)
    return span if street or HOUSE.match(text) or is_listed else None


def address_from(first: Span) -> list[Span]:
    """The lines of the address that starts here."""
    lines: list[Span] = []
    for whole in first, *(each.whole for each in islice(first.phrase.stack(1), MAX_LINES - 1)):
        line = before_other_things(whole._replace(end=min(whole.end, whole.start + MAX_CHARACTERS)))
        is_cut = re.search(r"\w", whole.phrase.text[line.end : whole.end])
        if (
            PRICE.search(line.text)
            or is_prose(line.text)
            or not (has_cue(line.text) or (is_place(line.text) and not is_cut))
        ):
            break
        lines.append(line)
        if is_cut:
            break
    # A state and a country may follow the postcode, but so may anything else.
    end = 1 + max((at for at, line in enumerate(lines) if POSTCODE.search(line.text)), default=0)
    gaps = [lower.phrase.frame.top - upper.phrase.frame.bottom for upper, lower in pairwise(lines)]
    has_postcode = any(POSTCODE.search(line.text) for line in lines)
    for at in range(end, len(lines)):
        above, line = lines[at - 1], lines[at]
        is_close = (
            gaps[at - 1]
            < max(gaps[: at - 1], default=0.5 * line.phrase.frame.height) + 0.4 * line.phrase.frame.height
        )
        is_open = not (
            re.search(r"\w\w\w\.$", above.text) or (has_postcode and (at > end or line.text[-1].isdigit()))
        )
        if not (above.text.endswith(",") or is_country(line.text) or (is_close and is_open)):
            return lines[:at]
    return lines


def is_address(lines: list[Span]) -> bool:
    """For lines that no label calls one."""
    texts = [line.text for line in lines]
    text = "\n".join(texts)
    if len(text.split()) + len(re.findall("[路街道号市区]", text)) <= 3:
        return False
    # "99 Ranch" and "Harbour Street Cafe" are names, if a house's number follows.
    is_named = (
        len(texts) > 1
        and (HOUSE.match(texts[1]) or texts[1].lower().startswith("lot "))
        and STREET.search(texts[1])
        and "," not in texts[0]
    )
    if (
        is_named
        and not (STREET.search(texts[0]) and re.search(r"\d", texts[0]))
        and not POSTCODE.match(texts[1], endpos=7)
    ):
        return False
    if sum(map(str.isdecimal, text)) > sum(map(str.isalpha, text)):
        return False
    # Four digits may as well be a year.
    codes = [code[0] for each in texts for code in POSTCODE.finditer(each) if len(code[0]) > 4]
    has_street = any(STREET.search(each) and re.search(r"\d", text) and "(" not in each for each in texts)
    is_in_parts = len(texts) > 1 or re.search("[,号]", text)
    return bool((codes and has_street) or (is_in_parts and (codes or has_street)))


@cache
def countries() -> frozenset[str]:
    listed = (Locale(language).territories.items() for language in ("en", "de", "fr", "es", "nl", "zh"))
    names = (fold(name) for each in listed for code, name in each if code.isalpha())
    return frozenset({"uk", "usa", "us", "uae", *names})


def is_country(text: str) -> bool:
    return fold(text) in countries()


def address_parts(lines: list[Span]) -> dict[str, list[Span]]:
    """Those of `ADDRESS_PARTS` that its commas and lines make plain."""
    pieces = [line.part(*each.span()).stripped(" .-") for line in lines for each in PIECE.finditer(line.text)]
    parts: dict[str, list[Span]] = {}
    for at, piece in reversed(list(enumerate(pieces))):
        if (code := POSTCODE.search(piece.text)) and (at or code.start()):
            parts["postcode"] = [piece.part(*code.span())]
            pieces[at : at + 1] = (
                piece.part(0, code.start()).stripped(" .-"),
                piece.part(code.end()).stripped(" .-"),
            )
            break
    pieces = [piece for piece in pieces if piece.text]
    if pieces and is_country(pieces[-1].text):
        parts["country"] = [pieces.pop()]
    if len(pieces) > 1 and (state := re.search(r"(?<!\S)[A-Z]{2}$", pieces[-1].text)):
        last = pieces.pop()
        parts["state"] = [last.part(state.start())]
        pieces += [last.part(0, state.start()).stripped()] * bool(state.start())
    streets = [each for each in pieces if STREET.search(each.text) or re.search(r"\d", each.text)]
    places = pieces[pieces.index(streets[-1]) + 1 :] if streets else pieces
    if len(places) == 1:  # of several, only a gazetteer knows which is the city
        parts["city"] = places
    if streets and (len(places) <= 1 or STREET.search(streets[-1].text)):
        *others, line = (line for line in lines if line.phrase.order <= streets[-1].phrase.order)
        parts["street"] = [*others, line._replace(end=streets[-1].end)]
    return parts
