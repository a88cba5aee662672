"""Gives each label of an invoice or a form its value again, where the model has read them as two columns."""

import re
from itertools import groupby

from msgspec.structs import replace
from PIL.Image import Image

from mmserve.documents.boxes import enclosing
from mmserve.documents.model import Block
from mmserve.documents.placement import place_words
from mmserve.documents.spans import excerpt, spaced

LINE_TYPES = ("text", "heading", "list_item")
AMOUNT = re.compile(r"[^\d\s]{0,3}\s?[-(]?\d[\d.,' ]*\)?\s?[^\d\s]{0,3}")
COLONS = (":", "\uff1a")
MAX_WORDS = 7  # on a line; longer ones are prose


def is_amounts(text: str) -> bool:
    return not AMOUNT.sub("", text).strip()


def split_lines(image: Image, block: Block) -> list[Block]:
    groups = [list(words) for _, words in groupby(place_words(image, block), lambda word: word.line)]
    return [
        replace(excerpt(block, words[0].start, words[-1].end), box=enclosing(word.box for word in words))
        for words in groups
    ]


def is_left_of(one: Block, other: Block) -> bool:
    """And level with it."""
    if not (one.box and other.box):
        return False
    is_level = one.box.shared_height(other.box) > 0.5 * min(one.box.height, other.box.height)
    return is_level and one.box.right <= other.box.left + 0.1 * other.box.width


def nearest_left(block: Block, others: list[Block]) -> Block | None:
    level = [other for other in others if is_left_of(other, block)]
    return max(level, key=lambda other: other.box.right if other.box else 0, default=None)


def labels_beside(values: Block, blocks: list[Block]) -> list[Block]:
    if values.type not in LINE_TYPES or not values.text.strip():
        return []
    beside = [block for block in blocks if is_left_of(block, values)]
    is_pair = is_amounts(values.text) or any(each.text.endswith(COLONS) for each in beside)
    return beside if is_pair else []


def may_have_pairs(blocks: list[Block]) -> bool:
    return any(labels_beside(block, blocks) for block in blocks)


def paired(image: Image, values: Block, blocks: list[Block]) -> list[Block] | None:
    """The blocks with each line of `values` behind its label; None unless every one has a label."""
    if not (beside := labels_beside(values, blocks)):
        return None
    lines = {
        id(block): split_lines(image, block) if block.type in LINE_TYPES else [block] for block in beside
    }
    labels = [line for own in lines.values() for line in own]
    joined: dict[int, Block] = {}
    for value in split_lines(image, values):
        label = nearest_left(value, labels)
        if not (label and label.box and value.box) or label.type not in LINE_TYPES or id(label) in joined:
            return None
        is_short = max(len(each.text.split()) for each in (label, value)) <= MAX_WORDS
        if not (is_short and (is_amounts(value.text) or label.text.endswith(COLONS))):
            return None
        box = enclosing([label.box, value.box])
        joined[id(label)] = replace(spaced([label, value]), type="text", level=0, box=box)
    result = []
    for block in blocks:
        own = lines.get(id(block), [])
        if any(id(line) in joined for line in own):
            result += [joined.get(id(line), line) for line in own]
        elif block is not values:
            result.append(block)
    return result if joined else None


def pair_amounts(image: Image, blocks: list[Block]) -> list[Block]:
    """From the left, so that a line gathers its quantity, its price and its amount in turn."""
    candidates = [block for block in blocks if block.type in LINE_TYPES and block.box and block.text.strip()]
    for values in sorted(candidates, key=lambda block: block.box.left if block.box else 0):
        if any(block is values for block in blocks):
            blocks = paired(image, values, blocks) or blocks
    return blocks
