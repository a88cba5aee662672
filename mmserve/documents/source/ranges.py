"""Which pages of a document are wanted."""

# ruff: noqa: RUF001 (the look-alike characters are meant)

import re
import reprlib
import sys
from collections.abc import Iterable
from itertools import groupby
from numbers import Integral

from mmserve.errors import DocumentError

# With what Chinese and Japanese keyboards type, and the dashes that word processors put in.
SEPARATOR = re.compile("[,，﹐、､;；]")
DASH = "——|[-‐‑‒–—―−－﹣ー~～〜]"
RANGE = re.compile(rf"(?P<first>\d{{1,18}})(?:\s*(?P<dash>{DASH})\s*(?P<last>\d{{1,18}})?)?")

Pages = str | int | Iterable[int] | None


def read_range(text: str) -> range:
    if match := RANGE.fullmatch(text.strip()):
        first = int(match["first"])
        last = int(match["last"] or (sys.maxsize if match["dash"] else first))
        if 1 <= first <= last:
            return range(first, last + 1)
    raise DocumentError(
        f"{reprlib.repr(text)} is not a page range; write pages like 1-3,7,9- and count from 1"
    )


def single_page(number: object) -> range:
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < 1:
        raise DocumentError(f"{reprlib.repr(number)} is not a page number; pages count from 1")
    return range(int(number), int(number) + 1)


def parse_page_ranges(pages: Pages) -> list[range] | None:
    """Reads "1-3,7", "2-", 1 or [1, 3]. None stands for every page."""
    if pages is None:
        return None
    if isinstance(pages, str):
        return [read_range(part) for part in SEPARATOR.split(pages)]
    if isinstance(pages, range) and pages.step == 1 and pages.start >= 1:
        return [pages]  # it may be far longer than any document
    return [single_page(number) for number in (pages if isinstance(pages, Iterable) else [pages])]


def select_pages(num_pages: int, ranges: list[range] | None) -> list[int]:
    """In order, each once."""
    if ranges is None:
        return list(range(1, num_pages + 1))
    numbers: list[int] = []
    for span in sorted(ranges, key=lambda span: span.start):
        first = max(span.start, numbers[-1] + 1) if numbers else span.start
        numbers += range(first, min(span.stop, num_pages + 1))
    if not numbers:
        raise DocumentError(f"it has {num_pages} page(s), and none of them is among the pages asked for")
    return numbers


def format_pages(numbers: list[int]) -> str:
    """Sorted numbers as "1-3,7"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda at: at[1] - at[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
