"""Chooses how wide a decode step is, by weighing what drafts promise against what wide steps have cost."""

import time
from collections import defaultdict
from collections.abc import Callable

from mmserve.scheduling.drafter import Draft
from mmserve.scheduling.sequence import Sequence

DECAY = 0.97  # weight that a step's timing keeps after each later step
PRIOR_COST = 0.1  # of one more place, as a share of a step
PRIOR_WEIGHT = 0.02
MIN_SPREAD = 0.005  # of recent widths; below it, they say nothing about the slope
REQUIRED_GAIN = 1.03  # a wide step must promise this much more than a narrow one
WARM_STEPS = 4  # after these, the fit is good enough to tell an outlier
OUTLIER_FACTOR = 4
MAX_WASTED_SHARE = 0.01  # of decode time, on drafting that is then not used
MAX_BACKOFF_STEPS = 256
MIN_PROMISING_SHARE = 0.25  # of a batch's rows, to end a back-off


class StepCost:
    """A running fit of seconds = base + slope * extra places.

    After a long run of narrow steps it drifts back to its optimistic prior, so wide ones get tried again.
    """

    def __init__(self) -> None:
        self._count = self._extra = self._seconds = self._variance = self._covariance = 0.0

    def observe(self, width: int, seconds: float) -> None:
        if self._count > WARM_STEPS:
            seconds = min(seconds, OUTLIER_FACTOR * self.seconds(width))  # a stall says nothing about width
        self._count += 1
        weight = max(1 / self._count, 1 - DECAY)
        extra_off = width - 1 - self._extra
        seconds_off = seconds - self._seconds
        self._extra += weight * extra_off
        self._seconds += weight * seconds_off
        self._variance = (1 - weight) * (self._variance + weight * extra_off**2)
        self._covariance = (1 - weight) * (self._covariance + weight * extra_off * seconds_off)

    @property
    def needs_narrow_step(self) -> bool:
        """Wide steps alone cannot show what they cost beyond a narrow one."""
        return self._variance < MIN_SPREAD * self._extra**2

    def seconds(self, width: int) -> float:
        mean = self._seconds or 1.0
        prior_slope = PRIOR_COST * mean / (1 + PRIOR_COST * self._extra)
        slope = (self._covariance + PRIOR_WEIGHT * prior_slope) / (self._variance + PRIOR_WEIGHT)
        slope = min(max(slope, 0.0), mean / (1 + self._extra))  # a place costs from nothing to one step
        return mean + slope * (width - 1 - self._extra)


class WidthPolicy:
    def __init__(self, widths_for: Callable[[int], list[int]]) -> None:
        """`widths_for(rows)` lists, in rising order, the widths above 1 that so many rows may have."""
        self._widths_for = widths_for
        self._costs: defaultdict[int, StepCost] = defaultdict(StepCost)
        self._backoff_steps = 0
        self._drafting_seconds = 0.0  # for the latest wide step

    def observe(self, num_rows: int, width: int, seconds: float) -> None:
        # The device waits for a wide step's drafts, and a run of narrow steps needs none.
        self._costs[num_rows].observe(width, seconds + (self._drafting_seconds if width > 1 else 0))

    def skips_drafting(self, sequences: list[Sequence]) -> bool:
        """Whether the next step has width 1 whatever its tokens. Each yes shortens the back-off by a step."""
        if not self._widths_for(len(sequences)):
            return True
        if self._backoff_steps <= 0:
            return False
        promising = sum(each.drafter.is_promising(each.tokens) for each in sequences if each.drafter)
        if promising >= MIN_PROMISING_SHARE * len(sequences):
            return False
        self._backoff_steps -= 1
        return True

    def propose(self, sequences: list[Sequence]) -> tuple[int, list[Draft]]:
        """The step's width and, if that is above 1, each sequence's draft."""
        if self.skips_drafting(sequences):
            return 1, []
        started = time.perf_counter()
        cost = self._costs[len(sequences)]
        widths = self._widths_for(len(sequences))
        if cost.needs_narrow_step:
            return 1, []
        drafts = [sequence.draft(widths[-1] - 1) for sequence in sequences]

        def tokens_per_second(width: int) -> float:
            expected = sum(1 + sum(guess.chance for guess in draft[: width - 1]) for draft in drafts)
            return expected / cost.seconds(width)

        best = max(widths, key=tokens_per_second)
        drafting_seconds = time.perf_counter() - started
        if tokens_per_second(best) > REQUIRED_GAIN * tokens_per_second(1):
            self._drafting_seconds = drafting_seconds
            return best, [draft[: best - 1] for draft in drafts]
        wasted_share = drafting_seconds / cost.seconds(1)
        self._backoff_steps = min(int(wasted_share / MAX_WASTED_SHARE), MAX_BACKOFF_STEPS)
        return 1, []
