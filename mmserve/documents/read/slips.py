"""A receipt or the like, with a block for each line, so that a label keeps its amount."""

import re

from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Block, Reading
from mmserve.documents.read.client import PageClient
from mmserve.documents.read.lines import NARROW, NARROW_LARGE, WIDE, WIDE_LARGE, Line, Look, read_lines
from mmserve.documents.source.scan.survey import Survey
from mmserve.documents.verify.order import insert_blocks
from mmserve.documents.verify.votes import DISPUTED, least_confidence

LOOKS = Look(NARROW), Look(WIDE_LARGE, 0.7), Look(NARROW_LARGE, 0.4), Look(WIDE)
MIN_READ_SHARE = 0.6
MIN_DIRT_CONFIDENCE = 0.5
ENDS_IN_AMOUNT = re.compile(r"\d[.,]\d\d(?![\d)])\D{0,4}$|\s\d{2,}[.,\d]*\D{0,2}$")
MIN_AMOUNTS = 2
O_BY_A_DIGIT = re.compile(r"O\d|\dO")


def with_codes_doubted(block: Block) -> Block:
    """A till's O is all but its zero, and the model is as sure of the one as of the other."""
    for word in block.confidences:
        if O_BY_A_DIGIT.search(block.text, word.start, word.end):
            word.confidence = min(word.confidence, DISPUTED)
    return block


async def read_slip(survey: Survey, client: PageClient) -> Reading | None:
    """None if it must be read as a page after all: it has no amounts, or this way of reading has failed."""
    lines = [Line(cutout) for cutout in survey.slip]
    if not await read_lines(lines, lines, client, LOOKS):
        return None
    blocks = []
    findings = []
    for line in lines:
        block = line.voted() if line.readings else None
        if block and not (line.cutout.may_be_dirt and least_confidence(block) < MIN_DIRT_CONFIDENCE):
            blocks.append(with_codes_doubted(block))
        elif not block and not line.cutout.may_be_dirt:
            findings.append(Finding(Kind.UNREAD_PRINT, line.cutout.box))
    num_amounts = sum(bool(ENDS_IN_AMOUNT.search(block.text)) for block in blocks)
    if len(findings) > (1 - MIN_READ_SHARE) * len(lines) or num_amounts < MIN_AMOUNTS:
        return None
    figures = [Block("figure", box, "") for box in survey.pictures]
    return Reading(blocks=insert_blocks(blocks, figures), findings=findings)
