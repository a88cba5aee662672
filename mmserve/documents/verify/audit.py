"""Holds a scan's blocks against its ink, line by line, and cuts out the lines that need a second look.

The pool's children run this.
"""

import re
from dataclasses import dataclass, field

from PIL.Image import Image
from rapidfuzz import fuzz

from mmserve.documents.boxes import Box
from mmserve.documents.model import Block
from mmserve.documents.placement import place_words
from mmserve.documents.source.scan.cutouts import Cutout, cut_out
from mmserve.documents.source.scan.lines import InkLine, lines_of
from mmserve.documents.source.scan.marks import Marks, find_marks
from mmserve.documents.text import IS_CJK, fold
from mmserve.documents.verify.amounts import pair_amounts
from mmserve.documents.verify.evidence import BODY

PROSE_TYPES = ("text", "list_item", "heading", "caption", "footnote")
MIN_CONFIDENCE = 0.5  # of a word that is spared a second look
MAX_DOUBTED_LINES = 12  # of a page, which fill one sheet
SLACK = 0.003  # of the page; a model's box is a little off
# A block has lost a line if it is short by this share of a line's words, and by more than miscounting explains.
MIN_LOST_SHARE = 0.6
MISCOUNT = 0.03
MIN_LOST_WORDS = 3
MAX_HYPHEN_HEIGHT = 0.35  # of its line, and of twice its own width
FALSE_SPACE = re.compile(r"1\d|\d[.,:]\d")  # a narrow glyph on a digit's width
CJK_PITCH = 1.1  # in glyph heights
MIN_STRAY_GLYPHS = 8
STRAY_HEIGHTS = 0.7, 2  # in glyph heights
MIN_ECHO = 85  # a stray line that is so like a block beside it has been read, and only the box is short


@dataclass(kw_only=True)
class Passage:
    """A block whose lines are cut out."""

    index: int
    lines: list[Cutout]
    num_words: int  # by its ink
    is_short: bool
    doubted: dict[int, range] = field(default_factory=dict)  # lines, each with its characters of the text


@dataclass(kw_only=True)
class Audit:
    blocks: list[Block]
    passages: list[Passage]
    strays: list[Cutout]  # lines that lie in no block


def num_words(text: str) -> int:
    """In CJK, characters."""
    return len(fold(text)) if is_cjk(text) else len(text.split())


def is_cjk(text: str) -> bool:
    return 2 * sum(bool(IS_CJK(char)) for char in text) > len(text)


def ends_in_hyphen(marks: Marks, line: InkLine) -> bool:
    last = line.phrases[-1].marks[-1]
    return bool(marks.heights[last] < MAX_HYPHEN_HEIGHT * min(line.height, 2 * marks.widths[last]))


def count_ink(marks: Marks, lines: list[InkLine], text: str) -> int:
    if is_cjk(text):
        phrases = [phrase for line in lines for phrase in line.phrases]
        return round(sum((each.right - each.left) / each.height for each in phrases) / CJK_PITCH**2)
    return sum(len(line.words) - ends_in_hyphen(marks, line) for line in lines) - len(
        FALSE_SPACE.findall(text)
    )


def doubted_lines(image: Image, block: Block, lines: list[InkLine]) -> dict[int, range]:
    """A word at a line's end may be half on the next, so that line goes with it."""
    doubts = [word.start for word in block.confidences if word.confidence < MIN_CONFIDENCE]
    spans: dict[int, range] = {}
    for word in place_words(image, block) if doubts else ():
        at = max(range(len(lines)), key=lambda at: lines[at].box.shared_height(word.box))
        spans[at] = range(spans[at].start if at in spans else word.start, word.end)
    chosen = set()
    for at, span in spans.items():
        for start in filter(span.__contains__, doubts):
            is_last = not any(map(str.isspace, block.text[start : span.stop]))
            chosen |= {at, at - (start == span.start), at + is_last}
    return {at: spans[at] for at in sorted(chosen) if at in spans}


def stray_lines(marks: Marks, blocks: list[Block]) -> list[InkLine]:
    def is_lost(line: InkLine) -> bool:
        is_print = STRAY_HEIGHTS[0] <= line.height / marks.glyph_height <= STRAY_HEIGHTS[1]
        num_glyphs = max(len(phrase.marks) for phrase in line.phrases)
        return is_print and num_glyphs >= MIN_STRAY_GLYPHS and BODY.holds_centre_of(line.box)

    covered = [block.box.padded(SLACK, SLACK) for block in blocks if block.box]
    return list(filter(is_lost, lines_of(marks, outside=covered)))


def is_echo(line: Block, blocks: list[Block]) -> bool:
    assert line.box
    around = line.box.padded(2 * line.box.height, 2 * line.box.height)
    near = (block for block in blocks if block.box and block.box.shared_area(around))
    return any(fuzz.partial_ratio(fold(line.text), fold(block.text)) >= MIN_ECHO for block in near)


def is_alone(box: Box, blocks: list[Block]) -> bool:
    return sum(block.box.shared_area(box) for block in blocks if block.box) < 1.1 * box.area


def counted_lines(marks: Marks, block: Block, blocks: list[Block]) -> list[InkLine]:
    # A listing has no maths, and a formula's ink cannot be counted in words.
    if block.type not in PROSE_TYPES or "$" in block.text or not (block.box and is_alone(block.box, blocks)):
        return []
    return lines_of(marks, block.box.padded(SLACK, 0))


def shortfall(marks: Marks, lines: list[InkLine], text: str) -> int:
    """In words, if it is as much as a line. Below 0 if the text has more than its ink."""
    expected = count_ink(marks, lines, text)
    missing = expected - num_words(text)
    needed = max(MIN_LOST_SHARE * expected / len(lines), MISCOUNT * expected, MIN_LOST_WORDS)
    return missing if abs(missing) >= needed else 0


def audit_scan(image: Image, blocks: list[Block]) -> Audit:
    blocks = pair_amounts(image, blocks)
    marks = find_marks(image)
    counted = {at: lines for at, block in enumerate(blocks) if (lines := counted_lines(marks, block, blocks))}
    shortfalls = {at: shortfall(marks, lines, blocks[at].text) for at, lines in counted.items()}
    # Where the boxes are off, the words that one block seems to lack are in another.
    has_loss = 2 * sum(shortfalls.values()) > sum(count for count in shortfalls.values() if count > 0)
    passages = []
    room = MAX_DOUBTED_LINES
    for index, lines in counted.items():
        block = blocks[index]
        expected = count_ink(marks, lines, block.text)
        is_short = has_loss and len(lines) > 1 and shortfalls[index] > 0
        doubted = {} if is_short or room <= 0 else doubted_lines(image, block, lines)
        room -= len(doubted)
        if is_short or doubted:
            cutouts = [cut_out(marks, line) for line in lines]
            passages.append(
                Passage(index=index, lines=cutouts, num_words=expected, is_short=is_short, doubted=doubted)
            )
    is_placed = all(block.box for block in blocks)
    strays = [cut_out(marks, line) for line in stray_lines(marks, blocks)] if is_placed else []
    return Audit(blocks=blocks, passages=passages, strays=strays)
