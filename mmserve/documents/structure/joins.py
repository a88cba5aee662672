"""Joins paragraphs and tables that a column or page break has cut.

The parts stay on their pages. The first gets the whole as `joined`, and the rest are marked as continuations.
"""

from collections import deque
from collections.abc import Iterable, Iterator
from copy import copy
from itertools import pairwise

from msgspec.structs import replace

from mmserve.documents.model import MARGIN_TYPES, Block, PageStart, Reading, Source
from mmserve.documents.structure.paragraphs import continues_paragraph, join_paragraph
from mmserve.documents.structure.parts import BlockPart, Surroundings
from mmserve.documents.structure.tables import continues_table, is_notice, join_table, says_nothing_new

# These may lie between two parts of a table, and with figures and tables, between two parts of a paragraph.
ASIDE_TYPES = (*MARGIN_TYPES, "footnote", "caption")
# A paragraph's pages wait for its end. Text that runs on for longer has no paragraphs, and loses nothing by a cut.
MAX_PARAGRAPH_PAGES = 16

NumberedReading = tuple[int, Reading]


class BlockJoiner:
    """Takes a document's pages in order, and holds one back only while a later one may still continue it."""

    def __init__(self) -> None:
        self._held: deque[NumberedReading] = deque()
        self._next_page: int | None = None
        self._paragraph: list[BlockPart] = []
        self._table: list[BlockPart] = []
        self._caption = ""  # of the table's first part
        self._has_float_between = False
        self._last_blocks: list[Block] = []

    def add_page(self, number: int, reading: Reading) -> list[NumberedReading]:
        """Returns the pages that are now final. They have copies of the blocks, and the very list of findings."""
        reading = replace(reading, blocks=[copy(block) for block in reading.blocks])
        # Text may be missing at a page that was skipped, or at the end of one that is not whole.
        final = [] if number == self._next_page else self.finish()
        self._next_page = number + 1 if reading.is_complete else None
        self._add_blocks(number, reading)
        self._held.append((number, reading))
        first_open = min(
            (parts[0].page for parts in (self._paragraph, self._table) if parts), default=number + 1
        )
        while self._held and self._held[0][0] < first_open:
            final.append(self._held.popleft())
        return final

    def finish(self) -> list[NumberedReading]:
        self._close_paragraph()
        self._close_table()
        final = list(self._held)
        self._held.clear()
        return final

    def _add_blocks(self, number: int, reading: Reading) -> None:
        surroundings = Surroundings(self._last_blocks + reading.blocks)
        self._last_blocks = reading.blocks
        # A paragraph jumps over one page of figures at most, and a table over none.
        if (parts := self._paragraph) and (
            parts[-1].page < number - 2 or parts[0].page <= number - MAX_PARAGRAPH_PAGES
        ):
            self._close_paragraph()
        if self._table and self._table[-1].page < number - 1:
            self._close_table()
        for index, block in enumerate(reading.blocks):
            part = BlockPart(number, block, block.box and block.box.turned(reading.rotation), surroundings)
            if block.source is Source.FILE:
                self._close_table()
                self._close_paragraph()
            elif block.type == "table":
                self._add_table(part, reading.blocks[max(index - 1, 0) : index + 2])
                self._has_float_between = True
            elif block.type == "figure":
                self._close_table()
                self._has_float_between = True
            elif block.type not in ASIDE_TYPES and not (self._table and is_notice(block, self._caption)):
                self._close_table()
                self._add_paragraph(part)

    def _add_paragraph(self, part: BlockPart) -> None:
        parts = self._paragraph
        if not (parts and continues_paragraph(parts[-1], part, has_float_between=self._has_float_between)):
            self._close_paragraph()
        self._paragraph.append(part)
        self._has_float_between = False

    def _add_table(self, part: BlockPart, neighbours: list[Block]) -> None:
        parts = self._table
        # What follows a table as plain text speaks of the next page.
        notices = [block for block in neighbours[:1] if is_notice(block, self._caption)]
        captions = [block for block in neighbours if block.type == "caption" or block in notices]
        is_said_to = any(is_notice(block, self._caption) for block in captions)
        if (
            parts
            and parts[-1].page == part.page - 1
            and all(says_nothing_new(block.text, self._caption) for block in captions)
            and continues_table(parts[0], parts[-1], part, is_said_to=is_said_to)
        ):
            for block in captions:
                block.continuation = True
        else:
            self._close_table()
            self._caption = " ".join(block.text for block in captions)
        self._table.append(part)

    def _close_paragraph(self) -> None:
        if len(self._paragraph) > 1:
            mark_joined(self._paragraph, join_paragraph(self._paragraph))
        self._paragraph = []

    def _close_table(self) -> None:
        if len(self._table) > 1:
            mark_joined(self._table, join_table(self._table))
        self._table = []


def mark_joined(parts: list[BlockPart], whole: Block) -> None:
    whole.pages = sorted({part.page for part in parts})
    whole.page_starts = [
        PageStart(part.page, part.offset)
        for before, part in pairwise(whole.parts)
        if part.page != before.page
    ]
    whole.corrections = []
    parts[0].block.joined = whole
    for part in parts:
        part.block.pages = whole.pages
        part.block.continuation = part is not parts[0]


def join_pages(pages: Iterable[NumberedReading]) -> Iterator[NumberedReading]:
    joiner = BlockJoiner()
    for number, reading in pages:
        yield from joiner.add_page(number, reading)
    yield from joiner.finish()


def join_within_page(number: int, reading: Reading) -> Reading:
    [(_, joined)] = join_pages([(number, reading)])
    return joined
