"""The step after a running decode step, planned in its shadow so that only the tokens are missing."""

from mmserve.scheduling.plan import Plan
from mmserve.scheduling.sequence import Sequence


class NextStep:
    """The same rows, each one token further on. It is launched before the running step is committed.

    A reply that turns out to have ended runs one place too far, which the next commit ignores.
    """

    def __init__(self, running: Plan, sequences: list[Sequence]) -> None:
        self._sequences = sequences
        self._bans = [
            (entry, sequence.ngram_ban) for entry, sequence in enumerate(sequences) if sequence.ngram_ban
        ]
        self.plan = Plan(
            True, 1, running.rows, [start + 1 for start in running.starts], blocks=running.blocks
        )

    @staticmethod
    def suits(running: Plan, sequences: list[Sequence]) -> bool:
        return running.width == 1 and all(
            sequence.min_new_tokens <= sequence.num_generated + 1 < sequence.max_new_tokens
            for sequence in sequences
        )

    def complete(self, chosen: list[list[int]]) -> Plan | None:
        """None if a token would bring a ban, which takes a full plan."""
        for entry, ngrams in self._bans:
            if ngrams.would_ban_after(chosen[entry][0]):
                return None
        self.plan.tokens = chosen
        self.plan.uncounted = [(row, token) for row, [token] in zip(self.plan.rows, chosen, strict=True)]
        return self.plan

    def launched(self) -> None:
        for sequence in self._sequences:
            sequence.num_counted += 1
