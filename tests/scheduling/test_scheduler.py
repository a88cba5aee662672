"""The scheduler's parts. tests/runtime/test_pipeline.py drives the whole of it."""

from itertools import chain, repeat
from types import SimpleNamespace

from hypothesis import given
from hypothesis import strategies as st

from mmserve.scheduling.ngrams import NgramBan
from mmserve.scheduling.rules import Rules
from mmserve.scheduling.sequence import Sequence
from mmserve.scheduling.time_budget import TimeBudget
from mmserve.scheduling.widths import StepCost, WidthPolicy
from tests.runtime.fake_device import Guesser


def test_prefill_passes_shrink_to_their_time_budget():
    budget = TimeBudget(0.1, prefill_seconds=0.2, max_prefill_tokens=512)
    budget.spent_prefilling(seconds=1.0, num_tokens=500)
    assert budget.prefill_tokens == 100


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


def delay_drafting(monkeypatch, seconds):
    """Each draft takes the next of `seconds`, on a clock that otherwise stands still."""
    clock = SimpleNamespace(now=0.0, perf_counter=lambda: clock.now)
    draft = Guesser.draft

    def delayed(*arguments):
        clock.now += next(seconds)
        return draft(*arguments)

    monkeypatch.setattr("mmserve.scheduling.widths.time", clock)
    monkeypatch.setattr(Guesser, "draft", delayed)


def test_drafts_that_take_longer_than_they_save_are_given_up(monkeypatch):
    delay_drafting(monkeypatch, repeat(50))
    assert mean_width(cost_per_place=0.05, chance=0.4) < 1.5


def test_a_back_off_does_not_pass_over_sure_tokens(monkeypatch):
    delay_drafting(monkeypatch, repeat(1))
    policy = WidthPolicy(lambda rows: [4, 8])
    sequence = Sequence(0, [0], 99, drafter=Guesser(0, chance=0.01))
    assert policy.propose([sequence])[0] == 1
    sequence.drafter.chance = 0.98
    assert policy.propose([sequence])[0] == 1
    sequence.drafter.is_promising = lambda tokens: True
    assert policy.propose([sequence])[0] == 8


def test_one_slow_draft_does_not_end_drafting(monkeypatch):
    delay_drafting(monkeypatch, chain([0] * 100, [1000], repeat(0)))
    assert mean_width(cost_per_place=0.05, chance=0.4) > 7.5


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

    ban = NgramBan(size)
    sequence = Sequence(0, [0, 1, 2, 3], 99, rules=Rules(ban_rules=[ban]))
    for token in history:
        sequence.accept([token], [])
    expected = {
        (place, token) for place in range(len(draft) + 1) for token in banned(history + draft[:place])
    }
    for token in range(4):
        assert ban.bans_after(token) == bool(banned([*history, token]))
    # Twice: a draft must leave no trace.
    assert set(sequence.rules.bans(draft, 0)) == expected == set(sequence.rules.bans(draft, 0))
