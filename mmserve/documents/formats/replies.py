"""A reply of any model as blocks."""

import re

from mmserve.documents.blocks import READING_VERSION, Block, Reading
from mmserve.documents.formats import doctags, mineru

BLOCK_END = re.compile(r"(</\w+>|<\|md_end\|>)\s*(<(un)?ordered_list>)?$")


def read_reply(text: str) -> list[Block]:
    """Detects the markup in the reply itself, since the user's prompt may change it."""
    if mineru.BLOCK.search(text):
        return list(mineru.read_mineru2(text))
    if doctags.is_doctags(text):
        return list(doctags.read_doctags(text))
    return [Block("markdown", None, text.strip())] if text.strip() else []


def upgrade(reading: Reading) -> Reading:
    """Reads an older store's reply again, for what that version lost: nesting, header cells and classes."""
    if reading.version < READING_VERSION and len(reading.raw) == 1:
        blocks = read_reply(reading.raw[0])
        # The boxes differ if the reply was for a section of a strip, or was only a layout.
        if {block.box for block in blocks if block.box} & {block.box for block in reading.blocks}:
            reading.blocks = blocks
    return reading


def ends_between_blocks(text: str) -> bool:
    return bool(BLOCK_END.search(text[-100:]))
