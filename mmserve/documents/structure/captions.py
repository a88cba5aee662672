"""Which table, figure or listing each caption belongs to."""

# ruff: noqa: RUF001 (the look-alike characters are meant)

import re

from mmserve.documents.model import Block

OWNER_TYPES = ("table", "figure", "code")
NAMES = {"table": re.compile(r"(?i)tab|таб|表"), "figure": re.compile(r"(?i)fig|chart|abb|рис|[图圖図]")}
ASIDE = re.compile(r"[(\[（].{1,100}[)\]）]|单位[:：].{1,30}")  # such as "(in thousands)"
MAX_SUBTITLES = 2
MAX_SUBTITLE_CHARACTERS = 300
MAX_LABEL_CHARACTERS = 14  # "Exhibit A-12." has its title in the next block


def gap(one: Block, other: Block) -> float:
    """Whichever way up the page is."""
    if not (one.box and other.box):
        return 0
    return -min(one.box.shared_height(other.box), one.box.shared_width(other.box))


def is_subtitle(block: Block, caption: Block) -> bool:
    is_title = block.type == "heading" and len(caption.text) <= MAX_LABEL_CHARACTERS
    return (is_title or block.type == "text") and len(block.text) <= MAX_SUBTITLE_CHARACTERS


def owner_of(blocks: list[Block], index: int) -> int | None:
    """The neighbour of the kind that the caption names, or else the nearer, or else the later."""
    caption = blocks[index]
    end = index + 1
    while end <= min(index + MAX_SUBTITLES, len(blocks) - 1) and is_subtitle(blocks[end], caption):
        end += 1
    named = next((kind for kind, name in NAMES.items() if name.match(caption.text)), None)
    choices = [
        (blocks[other].type != named, abs(other - index) > 1, gap(caption, blocks[other]), -other)
        for other in (index - 1, end)
        if 0 <= other < len(blocks) and blocks[other].type in OWNER_TYPES
    ]
    return -min(choices)[-1] if choices else None


def caption_spans(blocks: list[Block]) -> dict[int, range]:
    """For each table, figure or listing, by its index: the blocks that it and its captions take up."""
    spans = {}
    for index, block in enumerate(blocks):
        if block.type in OWNER_TYPES:
            has_aside = index and blocks[index - 1].type == "text" and ASIDE.fullmatch(blocks[index - 1].text)
            spans[index] = range(index - bool(has_aside), index + 1)
    for index, block in enumerate(blocks):
        if block.type == "caption" and (owner := owner_of(blocks, index)) is not None:
            spans[owner] = range(min(spans[owner].start, index), max(spans[owner].stop, index + 1))
    return spans
