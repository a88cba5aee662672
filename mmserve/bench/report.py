"""Timings to figures, as JSON and as a table."""

from itertools import pairwise
from statistics import median
from typing import Any

import numpy as np
from rich.table import Table

from mmserve.bench.load import Timing

Figures = dict[str, Any]
JSON_VERSION = 1


def percentiles(values: list[float]) -> dict[str, float | None]:
    points = np.percentile(values, [50, 99, 100]).tolist() if values else [None] * 3
    return dict(zip(("p50", "p99", "max"), points, strict=True))


def summarise_pass(timings: list[Timing], *, of_pages: bool) -> Figures:
    """Failed requests add to the pass's duration, but not to its throughput or latencies."""
    good = [timing for timing in timings if timing.error is None]
    seconds = max(timing.ended for timing in timings) - min(timing.sent for timing in timings)
    return {
        "completed": len(good),
        "failed": len(timings) - len(good),
        "errors": sorted({timing.error for timing in timings if timing.error}),
        "seconds": seconds,
        "pages_per_s" if of_pages else "requests_per_s": len(good) / seconds,
        "output_tokens": sum(timing.num_tokens for timing in good),
        "tokens_per_s": sum(timing.num_tokens for timing in good) / seconds,
        "request_s": percentiles([timing.ended - timing.sent for timing in good]),
        "first_token_s": percentiles(
            [timing.arrivals[0] - timing.sent for timing in good if timing.arrivals]
        ),
        "token_gap_s": percentiles([b - a for timing in good for a, b in pairwise(timing.arrivals)]),
    }


def summarise(passes: list[Figures]) -> Figures:
    later = median(figures["tokens_per_s"] for figures in passes[1:]) if len(passes) > 1 else 0
    return {"passes": passes, "first_pass_ratio": passes[0]["tokens_per_s"] / later if later else None}


def as_table(report: Figures) -> Table:
    passes = report["passes"]
    ratio = report["first_pass_ratio"]
    caption = None if ratio is None else f"first pass / later ones: {ratio:.3f}"
    table = Table("", *(f"pass {number}" for number in range(1, len(passes) + 1)), caption=caption)

    def cell(value: float | None) -> str:
        return "-" if value is None else str(value) if isinstance(value, int) else f"{value:.4g}"

    for name, first in passes[0].items():
        label = name.replace("_per_s", "/s").replace("tokens/s", "tok/s").replace("_", " ")
        if isinstance(first, dict):
            for point in first:
                table.add_row(
                    f"{label.removesuffix(' s')} {point} (s)", *(cell(each[name][point]) for each in passes)
                )
        elif name != "errors":
            table.add_row(label, *(cell(each[name]) for each in passes))
    return table
