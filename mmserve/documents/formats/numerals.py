"""The numbers of list items, in the styles that Word names."""

ROMAN = {"m": 1000, "cm": 900, "d": 500, "cd": 400, "c": 100, "xc": 90, "l": 50, "xl": 40}
ROMAN |= {"x": 10, "ix": 9, "v": 5, "iv": 4, "i": 1}
HAN_DIGITS = ["", *"一二三四五六七八九"]


def roman(number: int) -> str:
    text = ""
    for letters, value in ROMAN.items():
        times, number = divmod(number, value)
        text += letters * times
    return text


def numeral(number: int, style: str) -> str:
    """In digits if the style is another."""
    if style in ("lowerLetter", "upperLetter", "lowerRoman", "upperRoman") and 0 < number < 4000:
        times, letter = divmod(number - 1, 26)
        text = roman(number) if style.endswith("Roman") else chr(ord("a") + letter) * (times + 1)
        return text.upper() if style.startswith("upper") else text
    if "Counting" in style and not style.startswith("korean") and 0 < number < 100:
        tens, units = divmod(number, 10)
        return HAN_DIGITS[tens] * (tens > 1) + "十" * (tens > 0) + HAN_DIGITS[units]
    if style.startswith("decimalEnclosedCircle") and 0 < number <= 20:
        return chr(ord("①") + number - 1)
    return f"{number:02}" if style == "decimalZero" else str(number)
