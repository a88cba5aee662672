"""Reads again the lines of a scanned page that its audit doubts, and keeps what the evidence favours."""

from itertools import groupby

from msgspec.structs import replace

from mmserve.documents.boxes import enclosing
from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Block, Reading, Source
from mmserve.documents.read.client import PageClient
from mmserve.documents.read.lines import WIDE, WIDE_LARGE, Line, Look, read_lines
from mmserve.documents.source.scan.cutouts import Cutout
from mmserve.documents.spans import concatenated, excerpt, spaced
from mmserve.documents.verify.audit import MIN_CONFIDENCE, MIN_LOST_WORDS, Audit, Passage, is_echo, num_words
from mmserve.documents.verify.order import insert_blocks
from mmserve.documents.verify.votes import mean_confidence, vote

LOOKS_AT_LOST = Look(WIDE, max_rows=3), Look(WIDE_LARGE, max_rows=1)
MAX_LOST_LINES = 24  # that get those looks, which are dear
MIN_COVERED = 0.5  # of the box of unread print, which has paper around it
MIN_NEW_CONFIDENCE = 0.7  # the mean of text that only a second look has read


def as_paragraph(lines: list[Line]) -> Block:
    """A hyphen at a line's end goes if a small letter follows."""
    whole, *rest = (line.voted() for line in lines)
    for block in rest:
        is_in_word = whole.text.endswith("-") and whole.text[-2:-1].isalpha() and block.text[0].islower()
        whole = concatenated([excerpt(whole, 0, -1), block]) if is_in_word else spaced([whole, block])
    return whole


def with_doubts_settled(block: Block, passage: Passage, lines: list[Line]) -> Block:
    read = [at for at in passage.doubted if lines[at].readings]
    runs = [[at for _, at in run] for _, run in groupby(enumerate(read), lambda pair: pair[1] - pair[0])]
    for run in reversed(runs):
        start, end = passage.doubted[run[0]].start, passage.doubted[run[-1]].stop
        again = as_paragraph([lines[at] for at in run])
        voted = vote(excerpt(block, start, end), [again], open_below=MIN_CONFIDENCE)
        block = concatenated([excerpt(block, 0, start), voted, excerpt(block, end)])
    return block


def with_lost_lines(block: Block, passage: Passage, lines: list[Line]) -> tuple[Block, list[Finding]]:
    had = num_words(block.text)
    read = [line for line in lines if line.readings]
    if read and all(line.readings or line.cutout.may_be_dirt for line in lines):
        again = as_paragraph(read)
        has = num_words(again.text)
        if has < had + MIN_LOST_WORDS:
            return block, []  # the ink was miscounted
        if (
            abs(has - passage.num_words) < passage.num_words - had
            and mean_confidence(again) >= MIN_NEW_CONFIDENCE
        ):
            mended = replace(block, text=again.text, confidences=again.confidences, source=Source.REREAD)
            unfit = [Finding(Kind.UNREAD_PRINT, line.cutout.box) for line in read if not line.is_read]
            return mended, [Finding(Kind.READ_AGAIN, block.box), *unfit]
    return block, [Finding(Kind.UNREAD_PRINT, block.box)]


def is_made_up_for(finding: Finding, strays: list[Cutout], new: list[Block]) -> bool:
    """Whether it is about unread print whose lines have now all been read."""
    if finding.kind is not Kind.UNREAD_PRINT or not finding.box:
        return False
    boxes = {line.box for line in strays if finding.box.holds_centre_of(line.box)}
    is_covered = bool(boxes) and enclosing(boxes).shared_area(finding.box) > MIN_COVERED * finding.box.area
    return is_covered and boxes <= {block.box for block in new}


async def look_again(reading: Reading, audit: Audit, client: PageClient | None) -> None:
    """Without a client, a loss is only flagged."""
    passages = [(passage, [Line(cutout) for cutout in passage.lines]) for passage in audit.passages]
    strays = [Line(cutout) for cutout in audit.strays]
    if client:
        wanted = [
            line
            for passage, lines in passages
            for at, line in enumerate(lines)
            if passage.is_short or at in passage.doubted
        ]
        every = [line for _, lines in passages for line in lines]
        await read_lines(wanted + strays, every + strays, client, [Look(WIDE_LARGE)])
        needed = [line for passage, lines in passages if passage.is_short for line in lines]
        for look in LOOKS_AT_LOST:
            lost = [line for line in needed if not (line.is_read or line.cutout.may_be_dirt)]
            if len(lost) <= MAX_LOST_LINES:
                await read_lines(lost, every, client, [look])
    blocks = list(audit.blocks)
    for passage, lines in passages:
        if passage.is_short:
            blocks[passage.index], findings = with_lost_lines(blocks[passage.index], passage, lines)
            reading.findings += findings
        else:
            blocks[passage.index] = with_doubts_settled(blocks[passage.index], passage, lines)
    read = [replace(line.voted(), source=Source.REREAD) for line in strays if line.readings]
    new = [each for each in read if mean_confidence(each) >= MIN_NEW_CONFIDENCE and not is_echo(each, blocks)]
    reading.findings = [each for each in reading.findings if not is_made_up_for(each, audit.strays, new)]
    reading.findings += [Finding(Kind.READ_AGAIN, block.box) for block in new]
    reading.blocks = insert_blocks(blocks, new)
