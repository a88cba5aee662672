"""A value as a sheet shows it under its number format, with English names and separators."""

import re
from datetime import date, datetime, time, timedelta
from decimal import ROUND_HALF_UP, Context, Decimal
from fractions import Fraction
from functools import lru_cache
from operator import eq, ge, gt, le, lt, ne

TOKEN = re.compile(
    r'(?i)"[^"]*"?|[\\_*].|\[[^\]]*\]|general|am/pm|a/p|上午/下午|e[+-]|y+|m+|d+|h+|s+|a{3,4}|.', re.DOTALL
)
IS_DATE_PART = re.compile(r"(?i)[ymdhs]+|\[[hms]+\]").fullmatch
CONDITION = re.compile(r"\[(<=|>=|<>|<|>|=)\s*(-?[\d.]+)\]")
COMPARISONS = {"<": lt, "<=": le, ">": gt, ">=": ge, "=": eq, "<>": ne}
DIGITS = ("0", "#", "?")
MONTHS = "January February March April May June July August September October November December"
DAYS = "Monday Tuesday Wednesday Thursday Friday Saturday Sunday"
EPOCH = datetime(1899, 12, 30)
LAST_DAY = 2_958_465  # 9999-12-31
ARITHMETIC = Context(prec=400, rounding=ROUND_HALF_UP)
Tokens = list[str]


@lru_cache(256)
def sections(code: str) -> list[Tokens]:
    """For positive numbers, negative ones, zero and text."""
    found: list[Tokens] = [[]]
    for token in TOKEN.findall(code):
        if token == ";":
            found.append([])
        else:
            found[-1].append(token)
    return found


def literal(token: str) -> str:
    """Padding becomes a space, and a colour or a locale nothing."""
    match token[0]:
        case '"':
            return token.strip('"')
        case "\\":
            return token[1:]
        case "_" | "*":
            return " "
        case "[":
            return token[2:-1].partition("-")[0] if token.startswith("[$") else ""
    return token


def general(number: float) -> str:
    return f"{number:.15g}".upper()


def rounded(number: Decimal, places: int) -> tuple[str, str]:
    """The digits before and after the point."""
    whole, _, part = f"{number.quantize(Decimal(1).scaleb(-places), context=ARITHMETIC):f}".partition(".")
    return whole.lstrip("0"), part


def fill_whole(tokens: Tokens, digits: str) -> str:
    """From the right. The first place takes all the digits that are left."""
    places = [index for index, token in enumerate(tokens) if token in DIGITS]
    if not places:
        return "".join(map(literal, tokens)) + digits
    first, last = places[0], places[-1]
    digits = digits.zfill(sum(index >= tokens.index("0") for index in places) if "0" in tokens else 0)
    if "," in tokens[first:last]:
        grouped = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits)
        return "".join([*map(literal, tokens[:first]), grouped, *map(literal, tokens[last + 1 :])])
    shown = list(map(literal, tokens))
    for index in reversed(places):
        digits, shown[index] = (digits[:-1], digits[-1:]) if index > first else ("", digits)
    return "".join(shown)


def fill_part(tokens: Tokens, digits: str) -> str:
    zeros = [token for token in tokens if token in DIGITS]
    least = max((count for count, token in enumerate(zeros, 1) if token == "0"), default=0)
    left = iter(digits.rstrip("0").ljust(least, "0"))
    return "".join(next(left, "") if token in DIGITS else literal(token) for token in tokens)


def fraction_text(number: Decimal, tokens: Tokens) -> str:
    bar = tokens.index("/")
    top = next((at for at in range(bar, 0, -1) if tokens[at - 1] not in DIGITS), 0)
    end = next(
        (at for at in range(bar + 1, len(tokens)) if not re.fullmatch(r"[\d#?]", tokens[at])), len(tokens)
    )
    below = "".join(tokens[bar + 1 : end])
    if below.isdecimal() and int(below):
        denominator = int(below)
    else:
        denominator = Fraction(number).limit_denominator(max(10 ** len(below) - 1, 1)).denominator
    numerator = int(rounded(number * denominator, 0)[0] or 0)
    whole = ""
    if any(token in DIGITS for token in tokens[:top]):
        units, numerator = divmod(numerator, denominator)
        whole = str(units) if units or not numerator else ""
    part = "" if whole and not numerator else f"{numerator}/{denominator}"
    return fill_whole(tokens[:top], whole) + part + "".join(map(literal, tokens[end:]))


def digits_text(number: Decimal, tokens: Tokens) -> str:
    places = [index for index, token in enumerate(tokens) if token in DIGITS]
    if "/" in tokens and tokens.index("/") - 1 in places:
        return fraction_text(number, tokens)
    if marks := [index for index, token in enumerate(tokens) if token.lower() in ("e+", "e-")]:
        mantissa, mark = tokens[: marks[0]], tokens[marks[0]]
        point = mantissa.index(".") if "." in mantissa else len(mantissa)
        step = max(sum(token in DIGITS for token in mantissa[:point]), 1)
        power = number.adjusted() // step * step if number else 0
        if len(rounded(number.scaleb(-power), sum(each in DIGITS for each in mantissa[point:]))[0]) > step:
            power += step
        sign = "-" if power < 0 else mark[1].strip("-")
        exponent = fill_whole(tokens[marks[0] + 1 :], str(abs(power)))
        return digits_text(number.scaleb(-power), mantissa) + mark[0] + sign + exponent
    point = tokens.index(".") if "." in tokens else len(tokens)
    # Each comma that no digit follows divides by a thousand.
    scales = []
    for end in {places[-1], max((index for index in places if index < point), default=places[-1])}:
        while tokens[end + 1 : end + 2] == [","]:
            scales.append(end := end + 1)
    whole, part = rounded(
        number.scaleb(2 * tokens.count("%") - 3 * len(scales)), sum(at > point for at in places)
    )
    tokens = ['""' if index in scales else token for index, token in enumerate(tokens)]
    return (
        fill_whole(tokens[:point], whole) + "." * (point < len(tokens)) + fill_part(tokens[point + 1 :], part)
    )


def date_text(days: float, tokens: Tokens) -> str:
    kinds = [token.lower().strip("[]")[:1] if IS_DATE_PART(token) else "" for token in tokens]
    places = tokens.count("0") if "s" in kinds else 0
    seconds, part = divmod(round(days * 86400 * 10 ** (places or 3)), 10 ** (places or 3))
    seconds += not places and "s" in kinds and part >= 500
    moment = EPOCH + timedelta(seconds=seconds)
    is_halved = any("/" in token[1:] and token[0] not in '"\\[' for token in tokens)
    month, day = MONTHS.split()[moment.month - 1], DAYS.split()[moment.weekday()]
    half = moment.hour >= 12
    names = {"mmm": month[:3], "mmmm": month, "mmmmm": month[0], "ddd": day[:3], "dddd": day}
    names |= {"am/pm": ("AM", "PM")[half], "a/p": "AP"[half], "上午/下午": ("上午", "下午")[half]}
    names |= {"aaa": (han_day := "一二三四五六日"[moment.weekday()]), "aaaa": f"星期{han_day}"}
    decimals = iter(f"{part:0{places}}" if places else "")
    shown = []
    for index, (token, kind) in enumerate(zip(tokens, kinds, strict=True)):
        if token.lower() in names or not kind:
            shown.append(
                names.get(token.lower()) or (next(decimals, "0") if token == "0" else literal(token))
            )
        elif token[0] == "[":
            shown.append(f"{seconds // {'h': 3600, 'm': 60, 's': 1}[kind]:0{len(token) - 2}}")
        elif kind == "y":
            shown.append(str(moment.year) if len(token) > 2 else f"{moment.year % 100:02}")
        else:
            is_minute = "".join(kinds[:index]).endswith("h") or "".join(kinds[index + 1 :]).startswith("s")
            hour = (moment.hour - 1) % 12 + 1 if is_halved else moment.hour
            values = {
                "m": moment.minute if is_minute else moment.month,
                "d": moment.day,
                "h": hour,
                "s": moment.second,
            }
            shown.append(f"{values[kind]:0{min(len(token), 2)}}")
    return "".join(shown)


def choose_section(number: float, parts: list[Tokens]) -> tuple[Tokens, bool]:
    """And whether it shows a minus sign, which a section for negative numbers writes in its own way."""
    parts = [part for part in parts[:3] if "@" not in part] or [["General"]]
    usual = [(">" if len(parts) > 2 else ">=", "0"), ("<", "0")]
    for index, part in enumerate(parts[:-1]):
        stated = next(filter(None, map(CONDITION.fullmatch, part)), None)
        sign, limit = stated.groups() if stated else usual[index]
        if COMPARISONS[sign](number, float(limit)):
            return part, number < 0 and not (sign in ("<", "<=", "=") and float(limit) <= 0)
    is_conditional = any(map(CONDITION.fullmatch, parts[0]))
    return parts[-1], number < 0 and (len(parts) == 1 or is_conditional)


def format_number(number: float, code: str) -> str:
    tokens, is_signed = choose_section(number, sections(code))
    if any(map(IS_DATE_PART, tokens)):
        text = date_text(abs(number), tokens) if abs(number) <= LAST_DAY else general(abs(number))
    elif any(token in DIGITS for token in tokens):
        text = digits_text(Decimal(general(abs(number))), tokens)
        is_signed = is_signed and any(digit in text for digit in "123456789")
    else:
        text = "".join(
            general(abs(number)) if each.lower() == "general" else literal(each) for each in tokens
        )
    return "-" * (is_signed and bool(text)) + " ".join(text.split())


def format_value(value: object, code: str) -> str:
    match value:
        case bool():
            return str(value).upper()
        case int() | float():
            return general(value) if code == "General" else format_number(value, code)
        case date() | time() | timedelta():
            if isinstance(value, time):
                value = datetime.combine(EPOCH, value)
            elif isinstance(value, date) and not isinstance(value, datetime):
                value = datetime.combine(value, time())
            days = (value if isinstance(value, timedelta) else value - EPOCH) / timedelta(days=1)
            return format_number(days, "yyyy-mm-dd" if code == "General" else code)
    parts = sections(code)
    if len(parts) < 4 and "@" not in parts[-1]:
        return str(value)
    return "".join(str(value) if token == "@" else literal(token) for token in parts[-1])
