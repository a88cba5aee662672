"""Lays words of known widths, in order, along lines of ink. Either may hold what the other lacks."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mmserve.documents.boxes import Box, enclosing

# The runs of ink are set end to end, and cut into steps of this size.
STEPS_PER_EM = 6
USUAL_SPREAD = 1.2  # among the heights of lines in one size; a taller line has larger steps
MAX_EM = 3.5  # in a line's height; if the words would need more, they are a reading of only a part
MAX_DRIFT = 1200  # steps, from a word's place if nothing were lacking; it keeps the time linear
# A word's width is off by about this share, and these steps. Being off by that much costs 1.
WIDTH_ERROR, MIN_ERROR = 0.12, 1.5
CUT_COST = 2  # for each end of a word that has a space in the text and none in the ink
GAP_COST = 6  # for a gap in a word, as wide as its line is tall
BREAK_COST = 5  # for a line's end in a word, or a line of the text that starts within one of the ink
SKIP_COST = 0.4  # for each step of ink without a word, or of a word without ink


@dataclass(frozen=True, slots=True, kw_only=True)
class Span:
    """What a word asks for."""

    ems: float
    follows_space: bool
    starts_line: bool


class Track:
    """Lines of runs of ink, in pixels, from the top left, that are taken to be so many ems long in all."""

    def __init__(self, lines: list[list[Box]], ems: float) -> None:
        heights = np.array([np.percentile([run.height for run in runs], 75) for runs in lines])
        sizes = np.maximum(heights / np.median(heights) / USUAL_SPREAD, 1)
        length = sum(run.width / size for runs, size in zip(lines, sizes, strict=True) for run in runs)
        steps = sizes * min(length / max(ems, 1), MAX_EM * np.median(heights)) / STEPS_PER_EM
        self.boxes: list[Box] = []  # of each step
        self.lines: list[int] = []
        gaps: list[float] = []  # before each step, what it would cost a word to lie across
        for number, (runs, height, step) in enumerate(zip(lines, heights, steps, strict=True)):
            for index, run in enumerate(runs):
                count = max(round(run.width / step), 1)
                gap = GAP_COST * max(run.left - runs[index - 1].right, 1) / height if index else BREAK_COST
                gaps += [min(gap, 2 * GAP_COST), *[0] * (count - 1)]
                width = run.width / count
                lefts = (run.left + at * width for at in range(count))
                self.boxes += [Box(left, run.top, left + width, run.bottom) for left in lefts]
                self.lines += [number] * count
        self.gaps = np.array([*gaps, BREAK_COST])
        self.starts_line = np.diff(self.lines, prepend=-1, append=-1) != 0

    def place(self, spans: list[Span], found: list[range]) -> Iterator[tuple[int, Box]]:
        """Each word's line and box. Words without ink share that of the word before, so that none overlap."""
        firsts = [0, *[index for index, steps in enumerate(found) if steps][1:], len(found)]
        for first, last in pairwise(firsts):
            steps = max(found[first:last], key=len) or range(len(self.lines))
            lines = self.lines[steps.start : steps.stop]
            line = max(dict.fromkeys(lines), key=lines.count)  # a word may be broken over two
            box = enclosing(self.boxes[step] for step in steps if self.lines[step] == line)
            edges = [0, *accumulate(span.ems for span in spans[first:last])]
            for left, right in pairwise(edges):
                yield line, box.outer(Box(left / edges[-1], 0, right / edges[-1], 1))


def align(spans: list[Span], track: Track) -> tuple[float, list[range]]:
    """The least cost, and each word's steps at that cost. A word without ink has none."""
    size = len(track.gaps)
    ems = np.array([span.ems for span in spans])
    even = (np.append(0, ems.cumsum()) / ems.sum() * size).astype(int).tolist()
    cuts = CUT_COST * (track.gaps == 0)
    breaks = BREAK_COST * ~track.starts_line
    crossed = track.gaps.cumsum()
    skipped = SKIP_COST * np.arange(size)
    best = np.where(np.arange(size) == 0, 0, np.inf)  # of the words so far, by where the last one ends
    trail = []
    for index, (span, start, end) in enumerate(zip(spans, even, even[1:], strict=False)):
        width = span.ems * STEPS_PER_EM
        low = max(start - MAX_DRIFT, 0)
        window = slice(low, end + MAX_DRIFT)
        before = best[window] - skipped[window]
        places = np.arange(len(before))
        least = np.minimum.accumulate(before)
        origins = np.maximum.accumulate(np.where(before <= least, places, 0))
        starting = least + skipped[window] - crossed[window]
        starting += span.follows_space * cuts[window] + span.starts_line * breaks[window]

        widths = np.unique(np.linspace(max(0.5 * width - 1, 1), 1.6 * width + 2, 32).astype(int))
        padded = np.concatenate([np.full(widths[-1], np.inf), starting])
        costs = sliding_window_view(padded, widths[-1] + 1)[:, -1 - widths]  # [ends, widths]
        costs += (widths - width) ** 2 / ((WIDTH_ERROR * width) ** 2 + MIN_ERROR**2)
        chosen = costs.argmin(axis=1)
        ending = costs[places, chosen] + crossed[window] - track.gaps[window]
        if index + 1 == len(spans) or spans[index + 1].follows_space:
            ending += cuts[window]
        unplaced = best[window] + SKIP_COST * width + 2 * CUT_COST
        starts = np.where(ending < unplaced, places - widths[chosen], places)
        previous = np.where(ending < unplaced, origins[starts], places)
        trail.append((low, starts.astype(np.int32), previous.astype(np.int32)))
        best[window] = np.minimum(ending, unplaced)
        best[:low] = np.inf
    totals = best + skipped[::-1]
    end = int(totals.argmin())
    found = []
    for low, starts, previous in reversed(trail):
        found.append(range(low + int(starts[end - low]), end))
        end = low + int(previous[end - low])
    return float(totals.min()), found[::-1]
