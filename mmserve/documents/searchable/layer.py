"""Words with their boxes, as the operators of invisible text."""

import re
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

from mmserve.documents.boxes import Box, enclosing
from mmserve.documents.searchable import font
from mmserve.documents.source.bidi import kind_of

FONT_KEY = "/MmserveText"
# In the size of the type. PDF engines go by gaps and overlaps, and not only by the spaces that a file has.
MIN_SPACE = 0.22
MIN_ADVANCE = 0.2
MAX_LINE_HEIGHT = 1.4  # over its usual word's; a line that takes more is tilted, or touches the next
MIN_POINTS = 0.05
# Of `kind_of`'s letters: what readers leave in its order, which is Latin, digits and the signs that touch them.
STRETCH = re.compile(r"[,$%]?[L9][L9,$%]*|.")


class LayerWord(NamedTuple):
    text: str
    box: Box  # in points, from the top left of the upright page
    is_spaced: bool  # from the word on its right


class Line(NamedTuple):
    words: list[LayerWord]  # from the left
    is_vertical: bool  # its boxes are then those of `as_level`


@dataclass(kw_only=True)
class Layer:
    operators: bytes  # deflated
    characters: str  # those of the codes 1, 2 and so on; the first is a space
    size: tuple[float, float]  # of the upright page
    rotation: int  # degrees that the page as shown was turned clockwise to be upright
    replaces_unseen: bool  # the invisible text that the page has must go


def as_level(box: Box) -> Box:
    """Turned about the page's top left corner, so that a line that ran down runs to the right."""
    return Box(box.top, -box.right, box.bottom, -box.left)


def from_the_left(word: str) -> str:
    """A PDF lists glyphs as they lie, and its readers turn Hebrew and Arabic round again."""
    kinds = "".join(map(kind_of, word))
    if "R" not in kinds:
        return word
    return "".join(reversed([word[each.start() : each.end()] for each in STRETCH.finditer(kinds)]))


def spaced_out(line: list[LayerWord]) -> Iterator[LayerWord]:
    """With the room that each is to fill. A tilted line goes in steps, since poppler splits a slanted word."""
    boxes = [word.box for word in line]
    height = min(enclosing(boxes).height, MAX_LINE_HEIGHT * median(box.height for box in boxes))
    bottom = min(boxes, key=lambda box: abs(box.height - height)).bottom
    for word, following in zip(line, [*line[1:], None], strict=True):
        left, top, right, lowest = word.box
        bottom = median([bottom, lowest, top + height])  # it moves no more than this word needs
        end = following.box.left if following else right + MIN_SPACE * height
        right = min(right, max(end - MIN_SPACE * height, (left + end) / 2)) if word.is_spaced else end
        yield word._replace(box=Box(left, bottom - height, right, bottom))


def make_layer(
    lines: list[Line], size: tuple[float, float], *, rotation: int, replaces_unseen: bool
) -> Layer:
    codes = {" ": 1}
    operators = ["BT 3 Tr"]
    words = ((word, line.is_vertical) for line in lines for word in spaced_out(line.words))
    for (text, box, is_spaced), is_vertical in words:
        advance = max(box.width / len(text), MIN_POINTS)
        points = max(min(box.height, advance / MIN_ADVANCE), MIN_POINTS)
        stretch = 100 * advance / (points * font.WIDTH / font.EM)
        baseline = box.bottom + box.height * font.DESCENT / font.EM
        axes, x, y = ("0 -1 1 0", -baseline, box.left) if is_vertical else ("1 0 0 1", box.left, baseline)
        text = from_the_left(text) + " " * is_spaced
        shown = "".join(f"{codes.setdefault(char, len(codes) + 1):04X}" for char in text)
        operators.append(
            f"{FONT_KEY} {points:.2f} Tf {stretch:.1f} Tz {axes} {x:.2f} {size[1] - y:.2f} Tm <{shown}> Tj"
        )
    return Layer(
        operators=zlib.compress("\n".join([*operators, "ET"]).encode()),
        characters="".join(codes),
        size=size,
        rotation=rotation,
        replaces_unseen=replaces_unseen,
    )
