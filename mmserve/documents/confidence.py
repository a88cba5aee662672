"""How sure the model was of each word: from its tokens to a reply's characters, and from those to blocks.

A reply's confidences are one byte for each of its characters: the probability of its token, in percent.
"""

import codecs
import math
import re
from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol

from rapidfuzz.distance import Levenshtein

from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Block, Cell, Reading, WordConfidence
from mmserve.documents.text import CJK

CERTAIN = 100
MIN_SPELT_SHARE = 0.5  # tokens that spell less of a reply than this are not its tokens
WORD = re.compile(rf"[{CJK}]|[^\s{CJK}]+")
PIECE = re.compile(rf"[^\W{CJK}]+|\S")
# Tags, and the labels and boxes between them. Doubt about where a block lies is no doubt about its words.
MARKUP = re.compile(
    r"<\|(box|ref)_start\|>[^<]*|</?[\w|-]+/?>|<\w+ [\w-]+=[^<>]{0,200}>|!\[[\w+-]+\]\([\d, ]+\)"
)


class ScoredToken(Protocol):
    @property
    def token_bytes(self) -> bytes: ...

    @property
    def logprob(self) -> float: ...


class RatedText(Protocol):
    text: str
    confidences: bytes | None


def matches(ours: Sequence[Hashable], theirs: Sequence[Hashable]) -> Iterator[tuple[int, int]]:
    """The indices of the equal items that an alignment pairs."""
    # The hint keeps the time linear for sequences that are much alike.
    for run in Levenshtein.opcodes(ours, theirs, score_hint=64).as_matching_blocks():
        yield from zip(range(run.a, run.a + run.size), range(run.b, run.b + run.size), strict=True)


def rate_characters(text: str, tokens: Sequence[ScoredToken]) -> bytes | None:
    """None if the tokens are missing. They may spell more than the text, such as special tokens that it lacks."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    pieces = []
    percents = bytearray()
    least = CERTAIN
    for token in tokens:
        percent = round(CERTAIN * math.exp(min(token.logprob, 0)))
        least = min(least, percent)
        if piece := decoder.decode(token.token_bytes):
            # The first character may have begun in earlier tokens.
            percents += bytes([least] + [percent] * (len(piece) - 1))
            pieces.append(piece)
            least = percent if decoder.getstate()[0] else CERTAIN
    spelt = "".join(pieces)
    if spelt.startswith(text):
        return bytes(percents[: len(text)])
    found = {ours: percents[theirs] for ours, theirs in paired_characters(text, spelt)}
    if len(found) < MIN_SPELT_SHARE * len("".join(MARKUP.sub("", text).split())) or not tokens:
        return None
    return bytes(found.get(index, CERTAIN) for index in range(len(text)))


def paired_characters(text: str, source: str) -> Iterator[tuple[int, int]]:
    """For the characters of a text that was made from `source`, where they came from.

    Whole words are paired first. What is left has been moved, as a caption is, or parted by markup.
    """
    ours, theirs = (
        list(PIECE.finditer(MARKUP.sub(lambda tag: " " * len(tag[0]), each))) for each in (text, source)
    )
    pairs = dict(matches([piece[0] for piece in ours], [piece[0] for piece in theirs]))
    for one, other in pairs.items():
        yield from zip(range(*ours[one].span()), range(*theirs[other].span()), strict=True)
    our_rest, their_rest = (
        [at for index, piece in enumerate(pieces) if index not in paired for at in range(*piece.span())]
        for pieces, paired in ((ours, set(pairs)), (theirs, set(pairs.values())))
    )
    for one, other in matches([text[at] for at in our_rest], [source[at] for at in their_rest]):
        yield our_rest[one], their_rest[other]


def rate_words(blocks: Sequence[Block], *replies: RatedText) -> None:
    """Gives each word of blocks that were made from these replies the least probability of its tokens."""
    if any(reply.confidences is None for reply in replies):
        return
    source = "\n".join(reply.text for reply in replies)
    percents = bytes([CERTAIN]).join(reply.confidences or b"" for reply in replies)
    holders: list[Block | Cell] = []
    for block in blocks:
        holders += (block.cells or [block]) if block.reader == "model" else []
    origins = dict(paired_characters("\n".join(holder.text for holder in holders), source))
    offset = 0
    for holder in holders:
        holder.confidences = []
        for word in WORD.finditer(holder.text):
            places = range(offset + word.start(), offset + word.end())
            # A word that the reply lacks, such as the number that we gave a list's item, has no confidence.
            if found := [percents[origins[at]] for at in places if at in origins]:
                holder.confidences.append(WordConfidence(*word.span(), min(found) / CERTAIN))
        offset += len(holder.text) + 1


def vouch_for_words(holder: Block | Cell, doubted: Sequence[range]) -> None:
    """Makes every word certain but those that touch these characters, which keep what the model gave them."""
    before = {at: word.confidence for word in holder.confidences for at in range(word.start, word.end)}
    left_open = {at for span in doubted for at in span}
    holder.confidences = []
    for word in WORD.finditer(holder.text):
        places = range(*word.span())
        if left_open.isdisjoint(places):
            holder.confidences.append(WordConfidence(*word.span(), 1.0))
        elif found := [before[at] for at in places if at in before]:
            holder.confidences.append(WordConfidence(*word.span(), min(found)))


def note_unrated(reading: Reading) -> None:
    """Without this, a page that has no confidences would look like one that has no unsure word."""
    if not reading.is_verified and any(
        block.reader == "model"
        and block.type != "figure"
        and not block.rated_words
        and MARKUP.sub("", block.text).strip()
        for block in reading.blocks
    ):
        reading.findings.append(Finding(Kind.NO_CONFIDENCE))
