"""Continuous batching over a paged cache.

A step takes three calls. `select` picks sequences and reserves their blocks, and may run while the
step before it is still on the device. `plan` fills in the tokens once that step is committed.
`commit` takes the step's result. Rows and blocks are freed at once, even under a running step: the
device runs steps in order, so their next owner cannot be overtaken.
"""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter

from mmserve.scheduling.blocks import BlockPool
from mmserve.scheduling.drafter import Draft
from mmserve.scheduling.next_step import NextStep
from mmserve.scheduling.plan import MAX_WIDTH, Plan
from mmserve.scheduling.sequence import Sequence
from mmserve.scheduling.time_budget import TimeBudget
from mmserve.scheduling.widths import WidthPolicy

# Blocks are reserved before the running step's tokens are known: room for those, and for the next row.
LOOKAHEAD = 2 * MAX_WIDTH
BY_RANK = attrgetter("rank")


@dataclass(slots=True)
class Selection:
    is_decode: bool
    sequences: list[Sequence]
    drafts: list[Draft] = field(default_factory=list)  # one for each sequence, or none at all


class Scheduler:
    def __init__(
        self, blocks: BlockPool, max_rows: int, time_budget: TimeBudget, widths: WidthPolicy
    ) -> None:
        self._widths = widths
        self.blocks = blocks
        self.time_budget = time_budget
        self.waiting: list[Sequence] = []
        self.running: list[Sequence] = []
        self.num_preemptions = 0
        self._free_rows = list(range(max_rows - 1, -1, -1))
        self._prefill_in_flight = False
        self._encoded_last = False

    def add(self, sequence: Sequence) -> None:
        insort(self.waiting, sequence, key=BY_RANK)

    def remove(self, sequence: Sequence) -> None:
        if sequence.row is None:
            self.waiting.remove(sequence)
            return
        self.running.remove(sequence)
        self._free_rows.append(sequence.row)
        self.blocks.release(sequence.blocks)
        sequence.row = None
        sequence.blocks = []
        sequence.num_launched = 0
        sequence.is_decoding = False

    def admit(self) -> list[Sequence]:
        """Give rows and blocks to waiting sequences, strictly by rank so that no long one starves."""
        admitted = []
        while self.waiting and self._free_rows:
            sequence = self.waiting[0]
            num_tokens = len(sequence.tokens) + LOOKAHEAD
            # A spare block for each running sequence, or the newcomer would soon be preempted.
            if self.blocks.blocks_for(num_tokens) + len(self.running) > self.blocks.num_free:
                break
            self.blocks.grow(sequence.blocks, num_tokens)
            sequence.row = self._free_rows.pop()
            sequence.num_counted = len(sequence.tokens)
            insort(self.running, self.waiting.pop(0), key=BY_RANK)
            admitted.append(sequence)
        return admitted

    def select(self) -> Selection | None:
        decoding = [sequence for sequence in self.running if sequence.is_decoding]
        if not decoding:
            self.time_budget.forgive()
        if not (decoding and (self.time_budget.decode_is_due or self._prefill_in_flight)) and (
            prefilling := self._prefilling()
        ):
            return Selection(False, prefilling)
        for sequence in decoding:
            self._reserve(sequence)
        return Selection(True, decoding) if decoding else None

    def may_encode(self) -> bool:
        """Encoding and prefill take turns at the time that decode leaves."""
        if self.time_budget.decode_is_due and any(sequence.is_decoding for sequence in self.running):
            return False
        return not (self._encoded_last and self._prefilling())

    def encoded(self, seconds: float) -> None:
        self._encoded_last = True
        self.time_budget.spent_encoding(seconds)

    def plan(self, selection: Selection) -> Plan | None:
        """Drops from `selection` whatever has ended or been preempted since, so the two stay parallel."""
        selection.sequences = [sequence for sequence in selection.sequences if sequence.row is not None]
        if not selection.sequences:
            return None
        return self._plan_decode(selection) if selection.is_decode else self._plan_prefill(selection)

    def next_step(self, running: Plan, sequences: list[Sequence]) -> NextStep | None:
        """In place of `plan`, where the selection is the sequences of the running decode step."""
        if NextStep.suits(running, sequences) and self._widths.passes(len(sequences)):
            return NextStep(running, sequences)
        return None

    def commit(
        self, selection: Selection, plan: Plan, chosen: list[list[int]], seconds: float
    ) -> list[tuple[int, Sequence, list[int]]]:
        """Take `chosen` [entry][place]; return (entry, sequence, new tokens) for each that got any."""
        if plan.is_decode:
            self.time_budget.spent_decoding(seconds)
            self._widths.observe(len(plan.rows), plan.width, seconds)
        else:
            self.time_budget.spent_prefilling(seconds, sum(map(len, plan.tokens)))
            self._prefill_in_flight = False
        progress = []
        for entry, sequence in enumerate(selection.sequences):
            # Otherwise it is in mid-prompt, or was aborted or preempted under the step.
            if sequence.is_decoding:
                tokens = sequence.accept(chosen[entry], selection.drafts[entry] if selection.drafts else [])
                progress.append((entry, sequence, tokens))
                if sequence.finish_reason:
                    self.remove(sequence)
        return progress

    def _prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not (sequence.is_decoding or sequence.awaits_images)]

    def _reserve(self, sequence: Sequence) -> None:
        """Make room for `sequence` to go on, preempting from the last in rank; that may be itself."""
        while sequence.row is not None and not self.blocks.grow(
            sequence.blocks, len(sequence.tokens) + LOOKAHEAD
        ):
            victim = self.running[-1]
            self.remove(victim)
            self.add(victim)
            self.num_preemptions += 1

    def _plan_decode(self, selection: Selection) -> Plan:
        width, selection.drafts = self._widths.propose(selection.sequences)
        plan = Plan(is_decode=True, width=width)
        for entry, sequence in enumerate(selection.sequences):
            draft = [guess.token for guess in selection.drafts[entry]] if selection.drafts else []
            row = self._add_entry(plan, sequence, len(sequence.tokens) - 1, sequence.tokens[-1:], draft)
            for token in sequence.tokens[sequence.num_counted :]:
                plan.uncounted.append((row, token))
            sequence.num_counted = len(sequence.tokens)
        return plan

    def _plan_prefill(self, selection: Selection) -> Plan:
        plan = Plan(is_decode=False)
        streams_are_live = any(sequence.is_decoding for sequence in self.running)
        budget = self.time_budget.prefill_tokens if streams_are_live else self.time_budget.max_prefill_tokens
        for sequence in selection.sequences:
            start = sequence.num_launched
            chunk = sequence.tokens[start : start + budget]
            self._add_entry(plan, sequence, start, chunk, [])
            sequence.num_launched += len(chunk)
            sequence.is_decoding = sequence.num_launched == len(sequence.tokens)
            budget -= len(chunk)
            if not budget:
                break
        del selection.sequences[len(plan.rows) :]
        self._prefill_in_flight = True
        self._encoded_last = False
        return plan

    @staticmethod
    def _add_entry(plan: Plan, sequence: Sequence, start: int, tokens: list[int], draft: list[int]) -> int:
        assert sequence.row is not None
        if sequence.ngram_ban or sequence.min_new_tokens:
            plan.bans += sequence.bans(draft, len(plan.rows) * plan.width)
        plan.rows.append(sequence.row)
        plan.starts.append(start)
        plan.tokens.append(tokens + draft)
        plan.blocks.append(sequence.blocks)
        return sequence.row
