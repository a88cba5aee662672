"""Words' confidences as Mistral's OCR API gives them."""

from collections.abc import Iterable
from statistics import fmean

from mmserve.documents.confidence import WORD, paired_characters
from mmserve.documents.model import Block, WordConfidence
from mmserve.server.replies import Json


def scored_words(block: Block) -> list[WordConfidence]:
    """A word that the file gave was not read, and so cannot have been misread."""
    if block.reader == "file":
        return [WordConfidence(*word.span(), 1.0) for word in WORD.finditer(block.text)]
    return block.rated_words


def summary(blocks: Iterable[Block], of: str) -> Json | None:
    """`of` is "page" or "content", as in the fields' names. None without a word that has a confidence."""
    if not (scores := [word.confidence for block in blocks for word in scored_words(block)]):
        return None
    return {
        f"average_{of}_confidence_score": round(fmean(scores), 4),
        f"minimum_{of}_confidence_score": min(scores),
    }


def word_scores(blocks: list[Block], written: str) -> list[Json]:
    """Each word as it stands in what was `written` from these blocks, which has markup and escapes besides."""
    places = dict(paired_characters("\n".join(block.text for block in blocks), written))
    scores = []
    offset = 0
    for block in blocks:
        for word in scored_words(block):
            if found := [places[at] for at in range(offset + word.start, offset + word.end) if at in places]:
                text = written[min(found) : max(found) + 1]
                scores.append({"text": text, "confidence": word.confidence, "start_index": min(found)})
        offset += len(block.text) + 1
    return scores
