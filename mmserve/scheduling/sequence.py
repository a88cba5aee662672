"""A request as the scheduler sees it: tokens, and how many of them the cache holds."""

from dataclasses import dataclass, field

from mmserve.request import FinishReason
from mmserve.scheduling.drafter import Draft, Drafter
from mmserve.scheduling.ngrams import NgramBan


@dataclass(eq=False, slots=True)
class Sequence:
    id: int  # rises with arrival
    tokens: list[int]  # the prompt, then the output
    max_new_tokens: int
    priority: int = 0
    min_new_tokens: int = 0
    stop_ids: frozenset[int] = frozenset()
    ngram_ban: NgramBan | None = None
    drafter: Drafter | None = None
    awaits_images: bool = False

    num_prompt: int = field(init=False)
    row: int | None = None  # its index in the device's per-request state, while it runs
    blocks: list[int] = field(default_factory=list)
    num_launched: int = 0  # prompt tokens (after preemption, output too) sent to prefill
    num_counted: int = 0  # tokens that the device's penalty counts hold
    is_decoding: bool = False
    finish_reason: FinishReason | None = None
    # Counts of the drafted tokens that came from the caller's prediction.
    num_accepted: int = 0
    num_rejected: int = 0

    def __post_init__(self) -> None:
        self.num_prompt = len(self.tokens)

    @property
    def rank(self) -> tuple[int, int]:
        """Lower runs first."""
        return self.priority, self.id

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.num_prompt

    def draft(self, limit: int) -> Draft:
        room = self.max_new_tokens - self.num_generated - 1
        return self.drafter.draft(self.tokens, min(limit, room)) if self.drafter else []

    def accept(self, chosen: list[int], draft: Draft) -> list[int]:
        """Appends the model's tokens up to the first that differs from the draft, and returns them."""
        start = len(self.tokens)
        self._append(chosen[0])
        for place, guess in enumerate(draft):
            if guess.token != chosen[place] or self.finish_reason:
                self.num_rejected += sum(later.is_copied for later in draft[place:])
                break
            self.num_accepted += guess.is_copied
            self._append(chosen[place + 1])
        return self.tokens[start:]

    def _append(self, token: int) -> None:
        self.tokens.append(token)
        if self.ngram_ban:
            self.ngram_ban.push(token)
        if token in self.stop_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) - self.num_prompt >= self.max_new_tokens:
            self.finish_reason = "length"

    def bans(self, draft: list[int], first_place: int) -> list[tuple[int, int]]:
        """The banned (place, token) pairs, for the next token and for the one after each token of `draft`."""
        bans: list[tuple[int, int]] = []
        if self.min_new_tokens:
            too_early = min(self.min_new_tokens - self.num_generated, len(draft) + 1)
            bans += [(first_place + ahead, token) for ahead in range(too_early) for token in self.stop_ids]
        if ngrams := self.ngram_ban:
            for place, drafted in enumerate(draft, first_place):
                bans += [(place, token) for token in ngrams.banned()]
                ngrams.push(drafted)
            bans += [(first_place + len(draft), token) for token in ngrams.banned()]
            for _ in draft:
                ngrams.pop()
        return bans
