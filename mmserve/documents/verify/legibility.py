"""Whether a scan was probably misread as a whole, and why."""

from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Block, unsure_of
from mmserve.documents.source.scan.survey import Survey

MIN_WORDS = 10
MIN_GLYPH_PIXELS = 7  # smaller print runs together, for the model and for a count of its words
MIN_CONTRAST = 0.45
# Shares of a page's words that may be unsure: where its ink shows a cause, and where it shows none.
MAX_UNSURE_WITH_CAUSE = 0.12
MAX_UNSURE = 0.3
MIN_READ_SHARE = 0.5  # of its glyphs


def cause_of(survey: Survey) -> Finding | None:
    if survey.is_handwritten:
        return Finding(Kind.HANDWRITING)
    if 0 < survey.glyph_pixels < MIN_GLYPH_PIXELS:
        return Finding(Kind.SMALL_PRINT, values={"pixels": str(round(survey.glyph_pixels))})
    return Finding(Kind.FAINT_PRINT) if survey.contrast < MIN_CONTRAST else None


def judge_legibility(survey: Survey, blocks: list[Block]) -> list[Finding]:
    words = [word for block in blocks if block.type != "formula" for word in block.rated_words]
    unsure = len(unsure_of(words)) / len(words) if len(words) >= MIN_WORDS else 0
    if not (cause := cause_of(survey)):
        return [Finding(Kind.UNKNOWN_SCRIPT)] * (unsure > MAX_UNSURE)
    # A model takes what it cannot read for a picture, or writes a few sure words and stops.
    is_unread = sum(len(block.text) for block in blocks) < MIN_READ_SHARE * survey.num_glyphs
    return [cause] * (unsure > MAX_UNSURE_WITH_CAUSE or (survey.is_handwritten and (is_unread or not words)))
