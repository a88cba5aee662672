"""Finds numbers, dates and other typed values in text, and converts them."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, time
from decimal import Decimal
from functools import cache
from itertools import chain

from babel.dates import get_month_names

from mmserve.documents.fields.terms import HAN, currencies
from mmserve.documents.text import fold, without_accents

LANGUAGES = ("en", "de", "fr", "es", "it", "pt", "nl", "sv", "da", "pl", "tr", "ru", "id", "ms")
MIN_MAJORITY = 0.8  # of the evidence for a convention; one misread comma should not unsettle a document
# A year of two digits in this range is as likely to be a birth as an expiry.
EITHER_CENTURY = range(40, 70)
SCALES = {"thousand": 3, "million": 6, "billion": 9, "bn": 9, "trillion": 12, "mio": 6, "万": 4, "亿": 8}

LETTER = rf"[^\W\d_{HAN}]"
DAY = r"(?P<d>\d{1,2})(?:st|nd|rd|th|er|\.)?"
MONTH = rf"(?P<month>{LETTER}{{3,12}})\.?"
YEAR = r"(?P<y>\d{4}|\d\d(?![:.,]\d))(?!\d)"
DATES = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"(?<![\d/.])(?<!\d-)(?P<a>\d{4}|\d\d?)(?P<mark>[-./]) ?(?P<b>\d\d?)(?P=mark) ?"
        r"(?P<c>\d{4}|\d\d?)(?!\d|[-./]\d+[-./\s]*$)",
        r"(?P<y>\d{4}) ?[年년] ?(?P<m>\d\d?) ?[月월] ?(?P<d>\d\d?) ?[日일]?",
        rf"(?<![\d.,]){DAY}(?: day)?(?: of| de)?[-/ ]?{MONTH}(?: de)?[-/, ]{{0,3}}{YEAR}",
        rf"(?<!{LETTER}){MONTH}[-/ ]?{DAY}[-/, ]{{1,3}}{YEAR}",
        rf"(?<!\d)(?P<y>\d{{4}})[-/ ]{MONTH}[-/ ]{DAY}(?!\d)",
    )
]
PLAIN_NUMBER = re.compile(r"\W?[\d,]+(?:\.\d+)?")  # most of a spreadsheet, and quickly told from a date
TIME = re.compile(
    r"(?<![\d:])([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?(?!\d)(?: ?([ap])\.?m\b)?", re.IGNORECASE
)
# A plain space groups digits only before a decimal comma or by itself: "2 100.00" is a count and a price.
NUMBER = re.compile(
    r"(?P<open>\()?(?P<minus>(?<![\w-])[-\u2212\u2013](?!\s\d))?"
    rf"(?P<currency>(?<!{LETTER})(?:{LETTER}{{2,3}}\.?|[A-Z]{{0,2}}[$€£¥￥₹]) ?)?(?P<late_minus>(?<=[ $€£])-)?"
    r"(?<!\d)(?<!\d[-/:.,])(?P<digits>"
    r"\d{1,3}(?: \d{3})+(?:,\d+|(?![.,]?\d))"
    r"|(?:\d{1,3}(?:(?:,\d\d)*[,.'\u2019\xa0\u202f]\d{3})+|\d+)(?:[.,]\d+)?"
    r"|(?<![\w.])\.\d+"
    rf")(?![-/:.,]?\d)(?: ?(?P<scale>{'|'.join(SCALES)})(?![a-z]))?(?P<percent> ?%)?(?P<close>\)|-(?!\S))?",
)
TICKED = r"[☒☑✓✔✅]|\[[xX✓]\]"
UNTICKED = r"[☐□]|\[ ?\]"
CHECKBOX = re.compile(f"{TICKED}|{UNTICKED}")
PATTERNS = {
    "time": TIME,
    "email": re.compile(r"(?<![\w.+-])[\w.+-]{1,64}@[\w-]+(?:\.[\w-]+)+", re.ASCII),
    "url": re.compile(r"(?:https?://|www\.)[^\s,;|]*[\w/]", re.IGNORECASE),
    "phone": re.compile(r"(?<![\d+])\+?\(?\d(?:[-.() ]{0,3}\d){6,14}(?!\d)"),
    "iban": re.compile(r"\b[A-Z]{2}\d\d(?: ?[A-Z\d]{4}){2,7}(?: ?\d{1,3})?\b", re.ASCII),
    # A code may go on after a space, with more digits.
    "number": re.compile(
        rf"(?:[A-Z]{{1,4}} )?[^\s:,;#°º{HAN}]{{0,40}}\d(?:[^\s,;{HAN}]*[^\W{HAN}])?(?: \d+(?![^\s,;]))*"
    ),
}


def find_dates(text: str) -> list[re.Match[str]]:
    found: list[re.Match[str]] = []
    if not re.search(r"\d\d", text) or PLAIN_NUMBER.fullmatch(text):
        return found
    text = re.sub("[\xa0\u202f]", " ", text)
    for match in sorted(chain(*(each.finditer(text) for each in DATES)), key=re.Match.start):
        if not (found and match.start() < found[-1].end()) and date_readings(match):
            found.append(match)
    return found


@cache
def months() -> dict[str, int]:
    names = {"sept": 9}
    for language in reversed(LANGUAGES):
        for width in "abbreviated", "wide":
            listed = get_month_names(width, locale=language).items()
            names |= {fold(without_accents(name)): number for number, name in listed}
    return names


def date_readings(match: re.Match[str]) -> list[tuple[str, date]]:
    """Each order of day, month and year that makes a date of it, with that date."""
    parts = match.groupdict()
    if "a" in parts:
        a, b, c = match.group("a", "b", "c")
        if parts["mark"] == "." and len(a + b + c) < 6:
            return []  # a version, or a section
        orders = {"ymd": (a, b, c), "dmy": (c, b, a), "mdy": (c, a, b)}
    else:
        month = parts.get("m") or months().get(fold(without_accents(parts["month"])), 0)
        orders = {"": (parts["y"], str(month), parts["d"])}
    readings = []
    for order, (year, month, day) in orders.items():
        for full_year in years(year):
            with suppress(ValueError):
                readings.append((order, date(full_year, int(month), int(day))))
    return readings


def years(digits: str) -> list[int]:
    year = int(digits)
    if len(digits) != 2:
        return [year] if 1500 <= year < 2200 else []
    return [1900 + year] * (year >= EITHER_CENTURY.start) + [2000 + year] * (year < EITHER_CENTURY.stop)


def is_iban(text: str) -> bool:
    """By its check digits, since many a reference has the same form."""
    plain = text.replace(" ", "")
    return int("".join(str(int(char, 36)) for char in plain[4:] + plain[:4])) % 97 == 1


def to_time(match: re.Match[str]) -> time:
    hour = int(match[1])
    if match[4]:
        hour = hour % 12 + 12 * (match[4].lower() == "p")
    return time(hour, int(match[2]), int(match[3] or 0))


@dataclass(frozen=True)
class Figure:
    """A number as it is printed."""

    start: int  # of its sign or its first digit
    end: int
    digits: str
    factor: int  # its sign, and a word such as "million"
    currency: str
    is_percent: bool

    @property
    def is_money(self) -> bool:
        return not self.is_percent and bool(self.currency or re.search(r"[.,]\d\d$", self.digits))


def find_figures(text: str) -> Iterator[Figure]:
    """The numbers that are no part of a date, a time or a code."""
    characters = list(text)
    for taken in (*find_dates(text), *TIME.finditer(text)):
        characters[taken.start() : taken.end()] = "|" * len(taken[0])
    text = "".join(characters)
    for match in NUMBER.finditer(text):
        start, end = match.start("digits"), max(match.end(part) for part in ("digits", "scale", "percent"))
        sign = (match["currency"] or "").strip(". ")
        currency = next((each for each in (sign, sign.upper(), sign.title()) if each in currencies()), "")
        if len(match["digits"]) > 30 or (
            not currency and re.search(rf"{LETTER}[-/]?$", text[max(start - 2, 0) : start])
        ):
            continue
        # Accountants bracket a loss, but "(2)" is a note or a count.
        is_bracketed = (
            match["open"]
            and match["close"] == ")"
            and not match["digits"].isdecimal()
            and not match["percent"]
        )
        is_negative = is_bracketed or match["minus"] or match["late_minus"] or match["close"] == "-"
        if is_negative:
            start = match.start(
                "open"
                if is_bracketed
                else "minus"
                if match["minus"]
                else "late_minus"
                if match["late_minus"]
                else "digits"
            )
            end = match.end() if is_bracketed or match["close"] == "-" else end
        factor = (-1 if is_negative else 1) * 10 ** SCALES.get(match["scale"], 0)
        yield Figure(start, end, match["digits"], factor, currency, bool(match["percent"]))


def number_readings(digits: str) -> dict[str, Decimal]:
    """Its value under each decimal mark that fits it."""
    readings = {}
    for mark, group in ".,", ",.":
        whole, _, fraction = re.sub(r"[\s'\u2019]", "", digits).partition(mark)
        is_grouped_well = re.fullmatch(rf"\d*|(?!0)\d{{1,3}}(?:[{group}]\d{{2,3}})*[{group}]\d{{3}}", whole)
        if is_grouped_well and (fraction.isdecimal() or not fraction):
            readings[mark] = Decimal(f"{whole.replace(group, '') or 0}.{fraction or 0}")
    return readings


def majority(votes: Counter[str]) -> str:
    return next((choice for choice, count in votes.items() if count >= MIN_MAJORITY * votes.total()), "")


class Conventions:
    """How one document writes its numbers and dates, as far as those that have one reading show."""

    def __init__(self, texts: Iterable[str]) -> None:
        marks: Counter[str] = Counter()
        orders: Counter[str] = Counter()
        self._may_lead_with_year = False
        for text in texts:
            self._may_lead_with_year |= bool(re.search(f"[{HAN}]", text))
            if not re.search(r"\d[-/.,] ?\d", text):
                continue
            for figure in find_figures(text):
                # "3.1" may be a section in any language.
                if len(readings := number_readings(figure.digits)) == 1 and not re.fullmatch(
                    r"\d+\.\d", figure.digits
                ):
                    marks.update(list(readings))
            for match in find_dates(text):
                possible = {order for order, _ in date_readings(match)} - {""}
                self._may_lead_with_year |= possible == {"ymd"}
                if len(possible := possible - {"ymd"}) == 1:
                    orders.update(possible)
        self._mark = majority(marks)
        # No country with a decimal comma puts the month first.
        self._order = majority(orders) if orders else "dmy" if self._mark == "," else ""

    def numbers(self, figure: Figure) -> list[Decimal]:
        """More than one if it is ambiguous."""
        readings = number_readings(figure.digits)
        mark = self._mark or ("." if figure.currency in tuple("$£¥￥₹") and "," in figure.digits else "")
        values = [readings[mark]] if mark in readings else readings.values()
        return sorted({value * figure.factor for value in values})

    def dates(self, match: re.Match[str], order: str = "") -> list[date]:
        """More than one if it is ambiguous. `order` is the user's, for a document that does not show its own."""
        readings = date_readings(match)
        likely = [each for each in readings if each[0] != "ymd" or self._may_lead_with_year] or readings
        settled = [each for each in likely if each[0] == (self._order or order)]
        return sorted({value for _, value in settled or likely})
