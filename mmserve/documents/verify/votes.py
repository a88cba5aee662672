"""Several readings of the same print, to one: each word goes to the reading that the evidence favours."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace
from rapidfuzz.distance import Levenshtein

from mmserve.documents.confidence import WORD
from mmserve.documents.model import Block, WordConfidence
from mmserve.documents.spans import concatenated, excerpt

MIN_LIKENESS = 0.5  # a reading that is less like the first is of other print, or invented
DISPUTED = 0.6  # the most confidence that a word keeps without a majority, which marks it
MAX_GROWTH = 3  # characters that a variant may add to a word, if the word has fewer itself


class Variant(NamedTuple):
    """What one reading has in a word's place."""

    words: Block

    @property
    def key(self) -> str:
        return "".join(self.words.text.split())

    @property
    def confidence(self) -> float:
        return least_confidence(self.words)


def least_confidence(block: Block) -> float:
    return min((word.confidence for word in block.confidences), default=1)


def mean_confidence(block: Block) -> float:
    words = block.rated_words
    return sum(word.confidence for word in words) / len(words) if words else 1


def variants(words: list[str], other: Block) -> Iterator[Variant | None]:
    """For each word, the other reading's; None where it has nothing to say. Spacing does not count."""
    places = [at for at, char in enumerate(other.text) if not char.isspace()]
    ours, theirs = "".join(words), "".join(other.text[at] for at in places)
    word_at = [index for index, word in enumerate(words) for _ in word]
    found: list[list[int]] = [[] for _ in words]
    is_alike = Levenshtein.normalized_similarity(ours, theirs) >= MIN_LIKENESS
    for step in Levenshtein.opcodes(ours, theirs) if is_alike else ():
        inserted = places[step.dest_start : step.dest_end]
        if step.tag == "insert":
            # What touches the word before belongs to it.
            starts_word = other.text[inserted[0] - 1 : inserted[0]].isspace()
            found[word_at[min(max(step.src_start - (not starts_word), 0), len(ours) - 1)]] += inserted
        else:
            for index, at in zip(word_at[step.src_start : step.src_end], inserted, strict=False):
                found[index].append(at)
    for word, own in zip(words, found, strict=True):
        is_plausible = 0 < len(own) <= len(word) + max(len(word), MAX_GROWTH)
        yield Variant(excerpt(other, own[0], own[-1] + 1)) if is_plausible else None


def support(agreeing: Sequence[Variant]) -> float:
    return 1 - math.prod(1 - variant.confidence for variant in agreeing)


def elect(candidates: list[Variant]) -> Block:
    camps: dict[str, list[Variant]] = {}
    for variant in candidates:
        camps.setdefault(variant.key, []).append(variant)
    winners = max(camps.values(), key=lambda camp: sum(variant.confidence for variant in camp))
    losers = [variant for variant in candidates if variant.key != winners[0].key]
    confidence = support(winners) * (1 - support(losers) / 2)
    if len(winners) <= len(losers):
        confidence *= DISPUTED
    words = winners[0].words
    rated = [WordConfidence(*word.span(), round(confidence, 2)) for word in WORD.finditer(words.text)]
    return replace(words, confidences=rated)


def vote(first: Block, others: Sequence[Block], *, open_below: float = math.inf) -> Block:
    """Agreement clears a doubt, and a word that is disputed without a majority is unsure.

    A word of the first reading whose confidence is not below `open_below` stays as it is.
    """
    words = list(WORD.finditer(first.text))
    others = [other for other in others if other.confidences]
    if not (first.confidences and others and words):
        return first
    columns = zip(*(variants([word[0] for word in words], other) for other in others), strict=True)
    pieces = [excerpt(first, 0, words[0].start())]
    ends = [*(word.start() for word in words[1:]), len(first.text)]
    for word, end, column in zip(words, ends, columns, strict=True):
        own = Variant(excerpt(first, *word.span()))
        pieces.append(elect([own, *filter(None, column)]) if own.confidence < open_below else own.words)
        pieces.append(excerpt(first, word.end(), end))
    return concatenated(pieces)
