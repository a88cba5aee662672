"""The decode step after the running one, planned while that runs, so that only its tokens are missing."""

from mmserve.scheduling.plan import Plan
from mmserve.scheduling.sequence import Sequence


class NextStep:
    """The same rows, each one token further on. It is launched before the running step is committed.

    If a reply turns out to have ended, it runs one token too far, and the next commit ignores that token.
    """

    def __init__(self, running: Plan, sequences: list[Sequence]) -> None:
        self._sequences = sequences
        self._bans = [
            (entry, sequence.ngram_ban) for entry, sequence in enumerate(sequences) if sequence.ngram_ban
        ]
        starts = [start + 1 for start in running.starts]
        self.plan = Plan(is_decode=True, rows=running.rows, starts=starts, blocks=running.blocks)

    @staticmethod
    def can_follow(running: Plan, sequences: list[Sequence]) -> bool:
        """Not after a draft, whose length is unknown, nor where a limit on a reply's length applies."""
        return running.width == 1 and all(
            sequence.min_new_tokens <= sequence.num_generated + 1 < sequence.max_new_tokens
            for sequence in sequences
        )

    def complete(self, chosen: list[list[int]]) -> Plan | None:
        """Fills in the running step's tokens. None if one of them leads to a ban, which needs a full plan."""
        for entry, ngrams in self._bans:
            if ngrams.would_ban_after(chosen[entry][0]):
                return None
        self.plan.tokens = chosen
        self.plan.uncounted = [(row, token) for row, [token] in zip(self.plan.rows, chosen, strict=True)]
        return self.plan

    def launched(self) -> None:
        for sequence in self._sequences:
            sequence.num_counted += 1
