"""A request as the scheduler sees it: tokens, and how many of them the cache holds."""

from dataclasses import dataclass, field

from mmserve.request import FinishReason
from mmserve.scheduling.drafter import Draft, Drafted, Drafter
from mmserve.scheduling.rules import Rules


@dataclass(eq=False, slots=True)
class Sequence:
    id: int  # rises with arrival
    tokens: list[int]  # the prompt, then the output
    max_new_tokens: int
    priority: int = 0
    started_at: float = 0.0  # its arrival, or the start of its task
    is_in_task: bool = False  # one of the requests that a piece of work takes, such as a page
    rules: Rules = field(default_factory=Rules)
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
    def rank(self) -> tuple[int, float, int]:
        """Lower runs first."""
        return self.priority, self.started_at, self.id

    @property
    def num_generated(self) -> int:
        return len(self.tokens) - self.num_prompt

    def draft(self, limit: int) -> Draft:
        """What a grammar forces is a sure draft, and a guess is cut where the grammar rules it out."""
        limit = min(limit, self.max_new_tokens - self.num_generated - 1)
        grammar = self.rules.grammar
        if grammar and (forced := grammar.forced()):
            draft = [Drafted(token, chance=1.0, is_copied=False) for token in forced[:limit]]
        else:
            draft = self.drafter.draft(self.tokens, limit) if self.drafter else []
        return draft[: grammar.count_allowed([guess.token for guess in draft])] if grammar else draft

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
        if self.rules.push(token):
            self.finish_reason = "stop"
        elif len(self.tokens) - self.num_prompt >= self.max_new_tokens:
            self.finish_reason = "length"
