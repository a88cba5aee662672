"""Continuous batching over a paged cache.

A step takes three calls. `select` picks sequences and reserves their blocks, and may run while the
step before it is still on the device. `plan` fills in the tokens once that step is committed.
`commit` takes the step's result. Rows and blocks are freed at once, even while a step uses them:
the device runs steps in order, so that step ends before their next owner writes to them.
"""

from bisect import bisect_right, insort
from itertools import accumulate
from operator import attrgetter
from typing import NamedTuple

from mmserve.scheduling.blocks import BlockPool
from mmserve.scheduling.head_start import HeadStart
from mmserve.scheduling.next_step import NextStep
from mmserve.scheduling.plan import MAX_WIDTH, Plan, Selection
from mmserve.scheduling.sequence import Sequence
from mmserve.scheduling.time_budget import TimeBudget
from mmserve.scheduling.widths import WidthPolicy

# Blocks are reserved before the running step's tokens are known, so they must hold two steps of full width.
LOOKAHEAD = 2 * MAX_WIDTH
# An eager prefill pass wastes less of the device than replayed ones, but it takes the host as long as the
# device needs for about this many of them.
EAGER_PREFILL_COST = 3
BY_RANK = attrgetter("rank")


class Accepted(NamedTuple):
    """The tokens that one step added to a sequence."""

    entry: int  # the sequence's index in the plan
    sequence: Sequence
    tokens: list[int]


class PrefillGraph(NamedTuple):
    """The largest prefill pass that the device can replay. It takes only prompts from their start."""

    num_tokens: int
    num_rows: int


class Scheduler:
    def __init__(
        self,
        blocks: BlockPool,
        max_rows: int,
        time_budget: TimeBudget,
        widths: WidthPolicy,
        prefill_graph: PrefillGraph | None = None,
        head_start: HeadStart | None = None,
    ) -> None:
        self._head_start = head_start or HeadStart(0)
        self._prefill_graph = prefill_graph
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
        self._head_start.add(sequence, is_idle=not (self.waiting or self.running))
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
        """Gives rows and blocks to waiting sequences, strictly by rank so that no long one starves."""
        admitted = []
        while self.waiting and (self._free_rows or self._make_room()):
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
            self.time_budget.reset()
        self._head_start.update(self.running, len(self.waiting))
        if not (decoding and (self._decode_is_due or self._prefill_in_flight)) and (
            prefilling := self._prefilling()
        ):
            return Selection(is_decode=False, sequences=prefilling)
        if decoding and self._head_start.skips_step(self.running):
            self.time_budget.reset()
            return None
        for sequence in decoding:
            self._reserve(sequence)
        decoding = [sequence for sequence in decoding if sequence.is_decoding]  # less the preempted
        return Selection(is_decode=True, sequences=decoding) if decoding else None

    def may_encode(self) -> bool:
        """Encoding and prefill alternate, in the time that is not owed to decode."""
        if self._decode_is_due and any(sequence.is_decoding for sequence in self.running):
            return False
        return not (self._encoded_last and self._prefilling())

    def encoded(self, seconds: float) -> None:
        self._encoded_last = True
        self.time_budget.spent_encoding(seconds)
        self._head_start.spent_on_others(seconds)

    def plan(self, selection: Selection) -> Plan | None:
        """Drops from `selection` whatever has ended or been preempted since, so the two stay parallel."""
        selection.sequences = [sequence for sequence in selection.sequences if sequence.row is not None]
        if not selection.sequences:
            return None
        return self._plan_decode(selection) if selection.is_decode else self._plan_prefill(selection)

    def allows(self, next_step: NextStep) -> bool:
        """Whether it can replace `plan`. A step with drafts needs the running one's tokens first."""
        return self._widths.skips_drafting(next_step.selection.sequences)

    def commit(
        self, selection: Selection, plan: Plan, chosen: list[list[int]], seconds: float
    ) -> list[Accepted]:
        """Appends a step's tokens to its sequences. chosen: [entry][place]."""
        if plan.is_decode:
            self.time_budget.spent_decoding(seconds)
            self._head_start.spent_decoding(seconds)
            self._widths.observe(len(plan.rows), plan.width, seconds)
        else:
            self.time_budget.spent_prefilling(seconds, sum(map(len, plan.tokens)))
            self._head_start.spent_on_others(seconds)
            self._prefill_in_flight = False
        accepted = []
        for entry, sequence in enumerate(selection.sequences):
            # The others are in mid-prompt, or were aborted or preempted while the step ran.
            if sequence.is_decoding:
                tokens = sequence.accept(chosen[entry], selection.drafts[entry] if selection.drafts else [])
                accepted.append(Accepted(entry, sequence, tokens))
                if sequence.finish_reason:
                    self.remove(sequence)
        return accepted

    @property
    def _decode_is_due(self) -> bool:
        return self.time_budget.decode_is_due or self._head_start.decode_is_due

    def _make_room(self) -> bool:
        """The first task takes a row from the last in rank, which loses nothing if it is still to be encoded."""
        last = self.running[-1]
        if not (
            self._head_start.is_first(self.waiting[0])
            and last.awaits_images
            and last.rank > self.waiting[0].rank
        ):
            return False
        self.remove(last)
        self.add(last)
        return True

    def _prefilling(self) -> list[Sequence]:
        return [sequence for sequence in self.running if not (sequence.is_decoding or sequence.awaits_images)]

    def _reserve(self, sequence: Sequence) -> None:
        """Finds blocks for `sequence` by preempting the last in rank, which may be `sequence` itself."""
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
        for sequence in selection.sequences:
            row = self._add_entry(plan, selection, sequence, len(sequence.tokens) - 1, sequence.tokens[-1:])
            for token in sequence.tokens[sequence.num_counted :]:
                plan.uncounted.append((row, token))
            sequence.num_counted = len(sequence.tokens)
        return plan

    def _plan_prefill(self, selection: Selection) -> Plan:
        plan = Plan(is_decode=False)
        streams_are_live = any(sequence.is_decoding for sequence in self.running)
        budget = self.time_budget.prefill_tokens if streams_are_live else self.time_budget.max_prefill_tokens
        for sequence in self._cut_to_graph(selection.sequences):
            start = sequence.num_launched
            chunk = sequence.tokens[start : start + budget]
            self._add_entry(plan, selection, sequence, start, chunk)
            sequence.num_launched += len(chunk)
            sequence.is_decoding = sequence.num_launched == len(sequence.tokens)
            budget -= len(chunk)
            if not budget:
                break
        del selection.sequences[len(plan.rows) :]
        self._prefill_in_flight = True
        self._encoded_last = False
        return plan

    def _cut_to_graph(self, sequences: list[Sequence]) -> list[Sequence]:
        """The first prompts that fit in a graph; or all, if none does or they are worth an eager pass."""
        graph = self._prefill_graph
        if graph is None or any(sequence.num_launched for sequence in sequences):
            return sequences
        ends = list(accumulate(len(sequence.tokens) for sequence in sequences))
        if ends[-1] >= EAGER_PREFILL_COST * graph.num_tokens:
            return sequences
        return sequences[: min(bisect_right(ends, graph.num_tokens), graph.num_rows)] or sequences

    @staticmethod
    def _add_entry(
        plan: Plan, selection: Selection, sequence: Sequence, start: int, tokens: list[int]
    ) -> int:
        assert sequence.row is not None
        entry = len(plan.rows)
        draft = selection.draft_of(entry)
        if sequence.rules.grammar:
            selection.is_masked = True
        elif sequence.rules.ban_rules:
            plan.bans += sequence.rules.bans(draft, entry * plan.width)
        plan.rows.append(sequence.row)
        plan.starts.append(start)
        plan.tokens.append(tokens + draft)
        plan.blocks.append(sequence.blocks)
        return sequence.row
