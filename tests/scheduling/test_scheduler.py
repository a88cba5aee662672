"""The scheduler against a made-up device, whose next token depends on all that its cache holds."""

from dataclasses import dataclass

from hypothesis import given, settings
from hypothesis import strategies as st

from mmserve.scheduling.blocks import SCRATCH_BLOCK, BlockPool
from mmserve.scheduling.drafter import Drafted
from mmserve.scheduling.ngrams import NgramBan
from mmserve.scheduling.scheduler import LOOKAHEAD, Scheduler
from mmserve.scheduling.sequence import Sequence
from mmserve.scheduling.time_budget import TimeBudget
from mmserve.scheduling.widths import StepCost, WidthPolicy

BLOCK = 4
MAX_TOKENS = 60


def next_token(history):
    return hash(tuple(history)) % 1000


def continuation(tokens, count):
    tokens = list(tokens)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens


@dataclass
class Guesser:
    """Right for `num_right` tokens, then wrong."""

    num_right: int
    chance: float = 0.9

    def draft(self, tokens, limit):
        guesses = continuation(tokens, self.num_right)[len(tokens) :] + [-5] * limit
        return [Drafted(token, self.chance, True) for token in guesses[:limit]]


class Simulation:
    def __init__(
        self, spare_blocks=100, rows=4, chunk=16, overlap=False, share=0.1, seconds=lambda plan: 0.01
    ):
        pool = BlockPool((MAX_TOKENS + LOOKAHEAD) // BLOCK + 1 + spare_blocks, BLOCK)
        self.scheduler = Scheduler(
            pool, rows, TimeBudget(share, 1.0, chunk), WidthPolicy(lambda rows: [4, 8])
        )
        self.overlap = overlap
        self.seconds = seconds
        self.cache = {}
        self.in_flight = None
        self.plans = []

    def device(self, plan):
        chosen = []
        for start, tokens, blocks in zip(plan.starts, plan.tokens, plan.blocks, strict=True):
            padded = tokens + [0] * (plan.width - len(tokens))
            slots = [(blocks[index // BLOCK], index % BLOCK) for index in range(start + len(padded))]
            self.cache.update(zip(slots[start:], padded, strict=True))
            history = [self.cache[slot] for slot in slots]
            ends = range(start + 1, len(slots) + 1) if plan.is_decode else [len(slots)]
            chosen.append([next_token(history[:end]) for end in ends])
        return chosen

    def finish(self):
        if self.in_flight:
            self.scheduler.commit(*self.in_flight, self.seconds(self.in_flight[1]))
        self.in_flight = None

    def turn(self):
        self.scheduler.admit()
        selection = self.scheduler.select()
        self.finish()
        if selection and (plan := self.scheduler.plan(selection)):
            self.plans.append(plan)
            self.in_flight = selection, plan, self.device(plan)
        if not self.overlap:
            self.finish()
        running = self.scheduler.running
        pool = self.scheduler.blocks
        held = [block for sequence in running for block in sequence.blocks]
        assert len(set(held)) == len(held) == pool.capacity - pool.num_free
        assert SCRATCH_BLOCK not in held
        assert len({sequence.row for sequence in running}) == len(running)

    def drain(self):
        for _ in range(5000):
            if not (self.scheduler.running or self.scheduler.waiting):
                return
            self.turn()
        raise AssertionError("somebody starved")


requests = st.fixed_dictionaries(
    {
        "prompt": st.integers(1, 30),
        "output": st.integers(1, 30),
        "priority": st.integers(-1, 1),
        "arrives": st.integers(0, 25),
        "aborted_after": st.none() | st.integers(0, 14),
        "drafter": st.none() | st.builds(Guesser, st.integers(0, 7)),
    }
)


@settings(max_examples=150)
@given(
    st.lists(requests, min_size=1, max_size=8),
    st.integers(0, 12),
    st.integers(1, 5),
    st.integers(1, 40),
    st.booleans(),
)
def test_everyone_gets_the_right_tokens_and_no_block_leaks(specs, spare_blocks, rows, chunk, overlap):
    simulation = Simulation(spare_blocks, rows, chunk, overlap)
    scheduler = simulation.scheduler
    aborted = set()
    sequences = [
        Sequence(index, [index] * spec["prompt"], spec["output"], spec["priority"], drafter=spec["drafter"])
        for index, spec in enumerate(specs)
    ]
    for turn in range(40):
        for spec, sequence in zip(specs, sequences, strict=True):
            if turn == spec["arrives"]:
                scheduler.add(sequence)
            if turn - spec["arrives"] == spec["aborted_after"] and not sequence.finish_reason:
                scheduler.remove(sequence)
                aborted.add(sequence)
        simulation.turn()
    simulation.drain()
    assert scheduler.blocks.num_free == scheduler.blocks.capacity
    for spec, sequence in zip(specs, sequences, strict=True):
        count = sequence.num_generated if sequence in aborted else spec["output"]
        assert sequence.tokens == continuation([sequence.id] * spec["prompt"], count)


def test_a_long_prompt_is_not_passed_over_by_a_stream_of_short_ones():
    simulation = Simulation(spare_blocks=0)
    long = Sequence(5, [1] * 55, 5)
    for index in range(200):
        simulation.scheduler.add(long if index == 5 else Sequence(index, [index], 4))
        simulation.turn()
    assert long.finish_reason == "length"


def test_lower_priority_runs_first():
    simulation = Simulation(rows=1)
    for index, priority in enumerate([3, -2, 0, -2]):
        simulation.scheduler.add(Sequence(index, [index], 2, priority))
    simulation.drain()
    assert [plan.tokens[0][0] for plan in simulation.plans if not plan.is_decode] == [1, 3, 2, 0]


def test_decode_keeps_its_share_while_prompts_come_in():
    simulation = Simulation(chunk=2, share=0.75, seconds=lambda plan: 1.0)
    simulation.scheduler.add(Sequence(0, [0], 59))
    simulation.turn()
    simulation.scheduler.add(Sequence(1, [1] * 40, 1))
    simulation.turn()
    simulation.plans.clear()
    for _ in range(40):
        simulation.turn()
    assert sum(plan.is_decode for plan in simulation.plans) == 30


def test_prefill_passes_shrink_to_their_time_budget():
    share = TimeBudget(0.1, prefill_seconds=0.2, max_prefill_tokens=512)
    share.spent_prefilling(seconds=1.0, num_tokens=500)
    assert share.prefill_tokens == 100


def mean_width(cost_per_place, chance):
    policy = WidthPolicy(lambda rows: [4, 8])
    sequence = Sequence(0, [0], 99, drafter=Guesser(0, chance))
    widths = []
    for _ in range(600):
        widths.append(policy.propose([sequence])[0])
        policy.observe(1, widths[-1], 10 * (1 + cost_per_place * (widths[-1] - 1)))
    return sum(widths) / len(widths)


def test_width_follows_cost_and_acceptance():
    assert mean_width(cost_per_place=0.05, chance=0.4) > 7.5
    assert mean_width(cost_per_place=0.8, chance=0.4) < 1.1
    assert mean_width(cost_per_place=0.1, chance=0.02) == 1


def test_step_cost_recovers_a_line():
    cost = StepCost()
    for width in [1, 8, 4] * 30:
        cost.observe(width, 20 + 3 * width)
    assert abs(cost.seconds(6) - 38) < 0.1


@given(st.integers(1, 4), st.lists(st.integers(0, 3), max_size=30), st.lists(st.integers(0, 3), max_size=7))
def test_ngram_bans_equal_a_plain_search(size, history, draft):
    def banned(tokens):
        grams = [tokens[start : start + size] for start in range(len(tokens) - size + 1)]
        return {gram[-1] for gram in grams if gram[:-1] == tokens[len(tokens) - size + 1 :]}

    sequence = Sequence(0, [0, 1, 2, 3], 99, ngram_ban=NgramBan(size))
    for token in history:
        sequence.accept([token], [])
    expected = {
        (place, token) for place in range(len(draft) + 1) for token in banned(history + draft[:place])
    }
    for token in range(4):
        assert sequence.ngram_ban.would_ban_after(token) == bool(banned([*history, token]))
    # Twice: a draft must leave no trace.
    assert set(sequence.bans(draft, 0)) == expected == set(sequence.bans(draft, 0))
