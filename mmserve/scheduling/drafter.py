"""Guesses a sequence's next tokens, from the caller's prediction and from the sequence's own text.

Two guessers run on every token, and each kind of guess keeps its own hit rate. The likelier guess
is drafted, and its rate tells the scheduler whether checking it is worth a wider step. Where the model's
format fixes the next token, that is the only guess.
"""

from bisect import bisect_left
from collections.abc import Hashable
from dataclasses import dataclass
from typing import NamedTuple

from mmserve.scheduling.template import NUMBER, OUTSIDE, Template

# Lengths of context, longest first. 16 spans a DocTags box, so it tells the four numbers apart.
ORDERS = (16, 8, 4, 2, 1)
SEARCH_ORDERS = (3, 2, 1)
SURE_RUN = 3  # matching this many tokens in a row means that the alignment is right
FIXED_PRIOR = 0.98
MIN_CHANCE = 0.1  # a draft ends where it is less likely than this to be right
MAX_CATCH_UP = 256  # the most tokens learnt in one call, since the device waits for it


@dataclass(frozen=True)
class Vocabulary:
    numbers: frozenset[int]  # all-digit tokens: in markup they vary while what surrounds them recurs
    bare: dict[int, int]  # " word" -> "word"
    line_breaks: frozenset[int]
    template: Template | None = None


class Alignment(NamedTuple):
    """The point in the prediction that the output has reached."""

    cursor: int = 0
    run: int = 0  # tokens matched just before the cursor
    anchor: int = 0  # the cursor when it was last sure; text resumes here after markup


class Prediction:
    """The caller's guess at the reply, indexed. Building one takes time, so it is done in the pool."""

    def __init__(self, tokens: list[int], vocabulary: Vocabulary) -> None:
        self._bare = vocabulary.bare
        self._line_breaks = vocabulary.line_breaks
        self._tokens = tokens
        self._keys = [vocabulary.bare.get(token, token) for token in tokens]
        self._ends: dict[tuple[int, ...], list[int]] = {}
        for order in SEARCH_ORDERS:
            for end in range(order, len(tokens) + 1):
                self._ends.setdefault(tuple(self._keys[end - order : end]), []).append(end)

    def guess(self, alignment: Alignment) -> int | None:
        """Line breaks are passed over, and text that follows markup has no leading space."""
        cursor = self._past_break(alignment.cursor)
        if cursor >= len(self._tokens):
            return None
        return self._tokens[cursor] if alignment.run else self._keys[cursor]

    def breaks_line(self, alignment: Alignment) -> bool:
        return alignment.run >= SURE_RUN and self._past_break(alignment.cursor) > alignment.cursor

    def advance(self, alignment: Alignment, recent: list[int]) -> Alignment:
        """`recent` ends with the token just written."""
        key = self._bare.get(recent[-1], recent[-1])
        for cursor in (alignment.cursor, self._past_break(alignment.cursor)):
            if cursor < len(self._keys) and self._keys[cursor] == key and key not in self._line_breaks:
                run = alignment.run + 1
                return Alignment(cursor + 1, run, cursor + 1 if run >= SURE_RUN else alignment.anchor)
        keys = tuple([self._bare.get(token, token) for token in recent[-SEARCH_ORDERS[0] :]])
        for order in SEARCH_ORDERS:
            if key not in self._line_breaks and (ends := self._ends.get(keys[-order:])):
                return Alignment(
                    ends[bisect_left(ends, alignment.anchor + 1) % len(ends)], order, alignment.anchor
                )
        return Alignment(alignment.anchor, 0, alignment.anchor)

    def _past_break(self, cursor: int) -> int:
        return cursor + (cursor < len(self._keys) and self._keys[cursor] in self._line_breaks)


class Guess(NamedTuple):
    token: int
    kind: Hashable  # guesses of one kind share a hit rate
    prior: float  # the hit rate to assume until there are results
    is_copied: bool  # from the prediction


class Drafted(NamedTuple):
    token: int
    chance: float  # that it and all before it in the draft are right
    is_copied: bool  # from the prediction


Draft = list[Drafted]


class Drafter:
    def __init__(self, vocabulary: Vocabulary, prediction: Prediction | None, start: int) -> None:
        """It learns from the sequence's tokens from index `start` on."""
        self._vocabulary = vocabulary
        self._prediction = prediction
        self._num_read = start
        self._alignment = Alignment()
        self._place = OUTSIDE  # in the template
        self._recent: list[int] = []
        self._shapes: tuple[int, ...] = ()  # the recent tokens, with all numbers alike
        self._followers: dict[int, tuple[int, int]] = {}  # context's hash -> (last follower, times in a row)
        self._scores: dict[Hashable, tuple[float, float]] = {}  # kind -> (hits, tries)

    def draft(self, tokens: list[int], limit: int) -> Draft:
        """Up to `limit` tokens to follow `tokens`."""
        for token in tokens[max(self._num_read, len(tokens) - MAX_CATCH_UP) :]:
            self._learn(token)
        self._num_read = len(tokens)
        state = self._alignment, self._place, self._recent, self._shapes
        draft: Draft = []
        chance = 1.0
        while len(draft) < limit and (guesses := self._guesses(self._contexts())):
            rate, token = max((self._rate(guess), guess.token) for guess in guesses)
            if (chance := chance * rate) < MIN_CHANCE:
                break
            draft.append(Drafted(token, chance, guesses[-1].is_copied and guesses[-1].token == token))
            self._advance(token)
        self._alignment, self._place, self._recent, self._shapes = state
        return draft

    def is_promising(self, tokens: list[int]) -> bool:
        """Whether a draft would probably be sure. It takes far less time than making one."""
        template = self._vocabulary.template
        return template is not None and template.may_go_on(tokens[-2:])

    def _contexts(self) -> list[int]:
        # Where the prediction breaks a line, the model writes what it wrote at the last such place.
        if self._at_line_break():
            return [hash((*self._shapes[-1:], None)), hash(None)]
        return [hash(self._shapes[-order:]) for order in ORDERS]

    def _at_line_break(self) -> bool:
        return self._prediction is not None and self._prediction.breaks_line(self._alignment)

    def _guesses(self, contexts: list[int]) -> list[Guess]:
        """At most two: one from the sequence's own text, then one from the prediction."""
        if (template := self._vocabulary.template) and (fixed := template.fixed_at(self._place)) is not None:
            # Whether a box comes depends on the tag, and whether a number has ended on its length.
            clues = self._shapes[-1], self._shapes[-3:].count(NUMBER)
            return [Guess(fixed, ("fixed", self._place, clues), FIXED_PRIOR, is_copied=False)]
        guesses = []
        own = None
        for level, context in enumerate(contexts):
            if seen := self._followers.get(context):
                own, streak = seen
                is_number = own in self._vocabulary.numbers
                kind = (len(contexts), level, min(streak, 3), is_number)
                prior = 0.15 if is_number else min(0.9, 0.3 * streak + 0.3 - 0.12 * level)
                guesses.append(Guess(own, kind, prior, is_copied=False))
                break
        if self._prediction and (copied := self._prediction.guess(self._alignment)) is not None:
            run = min(self._alignment.run, 5)
            # Whether text resumes after markup depends on the markup's last token.
            clue = self._at_line_break() if run else self._shapes[-1:]
            prior = min(0.9, 0.15 + 0.22 * run)
            guesses.append(Guess(copied, ("copy", run, clue, copied == own), prior, is_copied=True))
        return guesses

    def _rate(self, guess: Guess) -> float:
        hits, tries = self._scores.get(guess.kind, (0.0, 0.0))
        return (hits + 2 * guess.prior) / (tries + 2)

    def _learn(self, token: int) -> None:
        contexts = self._contexts()
        for guess in self._guesses(contexts):
            hits, tries = self._scores.get(guess.kind, (0.0, 0.0))
            self._scores[guess.kind] = (0.98 * hits + (guess.token == token), 0.98 * tries + 1)
        for context in set(contexts):
            follower, streak = self._followers.get(context, (token, 0))
            self._followers[context] = (token, streak + 1 if follower == token else 1)
        self._advance(token)

    def _advance(self, token: int) -> None:
        self._recent = [*self._recent[1 - SEARCH_ORDERS[0] :], token]
        self._shapes = (
            *self._shapes[1 - ORDERS[0] :],
            NUMBER if token in self._vocabulary.numbers else token,
        )
        if template := self._vocabulary.template:
            self._place = template.advance(self._place, self._shapes[-1])
        if self._prediction:
            self._alignment = self._prediction.advance(self._alignment, self._recent)
