"""Words with their boxes, as the operators of invisible text."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.searchable import font
from mmserve.documents.source.bidi import LEFT_TO_RIGHT, kind_of

FONT_KEY = "/MmserveText"
# In the size of the type. PDF engines go by gaps and overlaps, and not only by the spaces that a file has.
MIN_SPACE = 0.22
MAX_SPACE = 1
MIN_ADVANCE = 0.2
MAX_LINE_HEIGHT = 1.2  # over its tallest word's; a line that takes more is tilted
MIN_POINTS = 0.05


class LayerWord(NamedTuple):
    text: str
    box: Box  # in points, from the top left of the upright page
    is_spaced: bool  # from the word on its right


@dataclass(kw_only=True)
class Layer:
    operators: bytes  # deflated
    characters: str  # those of the codes 1, 2 and so on
    size: tuple[float, float]  # of the upright page
    rotation: int  # degrees that the page as shown was turned clockwise to be upright
    replaces_unseen: bool  # the invisible text that the page has must go


def from_the_left(word: str) -> str:
    """A PDF lists glyphs as they lie, and its readers turn Hebrew and Arabic round again."""
    kinds = "".join(map(kind_of, word))
    if "R" not in kinds:
        return word
    stretches = re.finditer(f"{LEFT_TO_RIGHT.pattern}|.", kinds)
    return "".join(reversed([word[each.start() : each.end()] for each in stretches]))


def runs_of(line: list[LayerWord]) -> Iterator[tuple[str, Box]]:
    """Its words and spaces, each with the room that it is to fill. They are level, for engines split slanted words."""
    height = min(
        enclosing(word.box for word in line).height, MAX_LINE_HEIGHT * max(word.box.height for word in line)
    )
    bottom = max(line, key=lambda word: word.box.height).box.bottom
    for word, following in zip(line, [*line[1:], None], strict=True):
        left, top, right, lowest = word.box
        bottom = min(max(bottom, lowest), top + height)
        end = following.box.left if following else right + MIN_SPACE * height
        right = min(right, max(end - MIN_SPACE * height, (left + end) / 2)) if word.is_spaced else end
        yield from_the_left(word.text), Box(left, bottom - height, right, bottom)
        if word.is_spaced:
            yield " ", Box(right, bottom - height, min(end, right + MAX_SPACE * height), bottom)


def make_layer(
    lines: list[list[LayerWord]], size: tuple[float, float], *, rotation: int, replaces_unseen: bool
) -> Layer:
    """Each line's words are from the left."""
    codes: dict[str, int] = {}
    operators = ["BT 3 Tr"]
    for text, box in (run for line in lines for run in runs_of(line)):
        advance = max(box.width / len(text), MIN_POINTS)
        points = max(min(box.height, advance / MIN_ADVANCE), MIN_POINTS)
        stretch = 100 * advance / (points * font.WIDTH / font.EM)
        baseline = size[1] - box.bottom - box.height * font.DESCENT / font.EM
        shown = "".join(f"{codes.setdefault(char, len(codes) + 1):04X}" for char in text)
        operators.append(
            f"{FONT_KEY} {points:.2f} Tf {stretch:.1f} Tz 1 0 0 1 {box.left:.2f} {baseline:.2f} Tm <{shown}> Tj"
        )
    return Layer(
        operators=zlib.compress("\n".join([*operators, "ET"]).encode()),
        characters="".join(codes),
        size=size,
        rotation=rotation,
        replaces_unseen=replaces_unseen,
    )
