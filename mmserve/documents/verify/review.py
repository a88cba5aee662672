"""One page's blocks as they are checked and added to, and what is still missing from them."""

from collections.abc import Callable, Iterable

from rapidfuzz import fuzz

from mmserve.documents.boxes import WHOLE_PAGE, Box
from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Attempt, Block, Reading, Source
from mmserve.documents.text import fold
from mmserve.documents.verify.account import Account, is_wanted
from mmserve.documents.verify.evidence import Evidence
from mmserve.documents.verify.gaps import is_page_underread, is_underread, unread_ink
from mmserve.documents.verify.lines import PrintedLine, layer_blocks, printed_lines
from mmserve.documents.verify.order import insert_blocks, reorder
from mmserve.documents.verify.tables import flag_cells, left_out, rebuild_tables
from mmserve.documents.verify.words import (
    confirm_words,
    correct_words,
    flag_words,
    invented_blocks,
    is_vouched_for,
    letter_figures,
    respace,
)

# In this order: those that repair, and then those that flag what is left.
CHECKS: tuple[Callable[[Account], Iterable[Finding]], ...] = (
    correct_words,
    correct_words,  # once invented words are gone, the same words that were lost elsewhere show
    rebuild_tables,
    flag_words,
    flag_cells,
)
# Up to this share of the words is taken from the text layer without asking the model again.
MAX_LAYER_SHARE = 0.1
MIN_DUPLICATE_SIMILARITY = 90
MAX_DUPLICATE_LENGTH = 1.2  # times that of the block which already says it
MIN_REPLACED_SHARE = 0.3  # of the box of a block that was cut off


def is_duplicate(block: Block, other: Block) -> bool:
    """Whether `other` already says what `block` says, in the same place."""
    if not (block.box and other.box) or other.box.shared_area(block.box) <= block.box.area / 2:
        return False
    ours = fold(block.text)
    theirs = fold(other.text)
    if not ours:
        return other.type == block.type
    is_no_longer = len(ours) <= MAX_DUPLICATE_LENGTH * len(theirs)
    return is_no_longer and fuzz.partial_ratio(ours, theirs) > MIN_DUPLICATE_SIMILARITY


def text_boxes(blocks: list[Block]) -> list[Box]:
    return [block.box for block in blocks if block.box and block.type != "figure"]


class PageReview:
    def __init__(self, evidence: Evidence, attempt: Attempt) -> None:
        self._evidence = evidence
        self._was_cut = bool(attempt.cuts)
        self._partial: list[Block] = []  # used only if nothing better comes
        self._dropped: list[Block] = []
        self.unread: list[Box] = []  # ink that neither a block nor the text layer accounts for
        self._compare(self._whole_blocks(attempt.blocks, attempt.unfinished))

    @property
    def has_text(self) -> bool:
        return any(block.type != "figure" for block in self._account.blocks)

    def gaps(self) -> list[Box]:
        """What the model should read again; nothing if the text layer is enough."""
        evidence = self._evidence
        undrawn = {word.box for word in evidence.undrawn}
        lost = [
            line
            for line in self._account.lost
            if not evidence.is_in_margin(line.box) and undrawn.isdisjoint(word.box for word in line.words)
        ]
        is_much = sum(len(line.words) for line in lost) > MAX_LAYER_SHARE * len(evidence.shown)
        needs_model = any(line.doubtful or line.paragraph.type == "formula" for line in lost)
        if not (self.unread or is_much or needs_model):
            return []
        gaps = self.unread + [line.box for line in lost]
        # A table or a paragraph is shown whole, with its rules.
        around = dict.fromkeys(text_boxes(self._partial + self._dropped))
        return gaps + [box for box in around if any(box.holds_centre_of(gap) for gap in gaps)]

    def add_rereading(self, attempt: Attempt, gaps: list[Box]) -> None:
        kept = self._account.blocks
        wanted = [
            block
            for block in attempt.blocks
            if (any(map(block.box.shared_area, gaps)) if block.box else not kept)
        ]
        for block in wanted:
            if block.source is Source.MODEL:
                block.source = Source.REREAD
        new = [
            block
            for block in self._whole_blocks(wanted, attempt.unfinished)
            if not any(is_duplicate(block, other) for other in kept)
        ]
        self._compare(insert_blocks(kept, new))

    def finish(self) -> tuple[Reading, list[Box]]:
        """The page, checked and completed from the text layer, and the places where it lacks something."""
        account = self._account
        findings = [
            Finding(Kind.READ_AGAIN, each.box) for each in account.blocks if each.source is Source.REREAD
        ]
        findings += [Finding(Kind.DROPPED, each.box, {"was": each.text}) for each in self._dropped]
        letter_figures(account)
        respace(account)
        findings += [finding for check in CHECKS for finding in check(account)]
        confirm_words(account)
        missing = {*account.lost, *filter(is_wanted, left_out(account))}
        lost = [line for line in self._evidence.lines if line in missing]
        taken = self._layer_blocks(lost)
        taken += self._layer_blocks(self._ocr_lines(text_boxes(account.blocks + taken)))
        findings += [Finding(Kind.TAKEN_FROM_LAYER, block.box) for block in taken]
        blocks = insert_blocks(account.blocks, taken)
        lacking = self.unread + [
            word.box for line in lost if not self._evidence.is_in_margin(line.box) for word in line.doubtful
        ]
        for block in sorted(self._partial, key=lambda block: -len(block.text)):
            if block.text.strip() and not self._is_replaced(block, blocks):
                blocks = insert_blocks(blocks, [block])
                lacking.append(block.box or WHOLE_PAGE)
        if is_page_underread(blocks, self._evidence):
            lacking.append(WHOLE_PAGE)
        if ordered := reorder(blocks, self._evidence.position):
            blocks = ordered
            findings.append(Finding(Kind.REORDERED))
        is_verified = not lacking and is_vouched_for(account)
        return Reading(blocks=blocks, findings=findings, is_verified=is_verified), lacking

    def _whole_blocks(self, blocks: list[Block], unfinished: list[Block]) -> list[Block]:
        whole: list[Block] = []
        for block in blocks:
            # Where there is a text layer, it is a better judge than the ink.
            is_short = self._evidence.position(block) is None and is_underread(block, self._evidence)
            if is_short or any(block is each for each in unfinished):
                self._partial.append(block)
            elif not any(other.text == block.text and is_duplicate(block, other) for other in whole):
                whole.append(block)
        return whole

    def _compare(self, blocks: list[Block]) -> None:
        evidence = self._evidence
        self._account = Account(evidence, blocks)
        if invented := invented_blocks(self._account):
            self._dropped += invented
            blocks = [block for block in blocks if not any(block is each for each in invented)]
            self._account = Account(evidence, blocks)
        self.unread = unread_ink(blocks, evidence, was_cut=self._was_cut)

    def _ocr_lines(self, covered: list[Box]) -> list[PrintedLine]:
        """OCR text over unread ink. It is better than nothing, but not good enough to clear the page."""
        page = self._evidence.page
        return [
            line
            for line in printed_lines(page, page.ocr if self.unread else [], has_margins=False)
            if line.is_legible
            and any(map(line.box.shared_area, self.unread))
            and not any(box.holds_centre_of(line.box) for box in covered)
        ]

    def _layer_blocks(self, lines: list[PrintedLine]) -> list[Block]:
        tables = text_boxes([block for block in self._partial + self._dropped if block.type == "table"])
        return layer_blocks(self._evidence.page, lines, tables)

    def _is_replaced(self, partial: Block, blocks: list[Block]) -> bool:
        if not (box := partial.box):
            return bool(blocks)
        if sum(map(box.shared_area, text_boxes(blocks))) > MIN_REPLACED_SHARE * box.area:
            return True
        if self._evidence.position(partial) is not None:
            return not any(map(box.shared_area, self.unread))
        return not (self._evidence.is_tiny or self._evidence.ink.count(box))
