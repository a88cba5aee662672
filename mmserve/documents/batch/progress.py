"""What `mmserve parse` tells its user: a bar on a terminal, lines elsewhere, and a summary."""

import asyncio
import math
import time
from collections import Counter, deque
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from statistics import fmean

from rich.console import Console, Group
from rich.live import Live
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from mmserve.documents.batch.manifest import Change
from mmserve.documents.parsed import ParsedPage
from mmserve.documents.read.activity import PageActivity

REFRESH_SECONDS = 0.25
MAX_SILENT_SECONDS = 30  # in a log
MIN_LOG_SECONDS = 1
MAX_PAGES_SHOWN = 8
ENCODING_SHARE = 0.6  # of a page's time, roughly; it only credits the pages that are in flight
MAX_WRITTEN_SHARE = 0.9  # a page that is longer than usual has not finished for that

PagesInFlight = list[tuple[Path, int, PageActivity]]


def printable(text: str) -> str:
    """File names and servers' messages may hold control characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def describe_page(path: Path, number: int, activity: PageActivity) -> str:
    tokens = f"{activity.num_tokens:,} tokens" if activity.num_tokens else ""
    return f"{activity.stage:<9} {tokens:>13}  page {number} of {path.name}"


def describe_stages(pages: PagesInFlight) -> str:
    stages = Counter(activity.stage for _, _, activity in pages)
    counts = ", ".join(f"{count} {stage}" for stage, count in stages.items())
    return f"{counts}; {sum(activity.num_tokens for _, _, activity in pages):,} tokens"


class TimeLeft:
    """From the work done so far. Pages are read together, so much of it is in those that have not finished."""

    def __init__(self) -> None:
        self._in_flight: dict[tuple[Path, int], PageActivity] = {}
        self._num_read = 0
        self._lengths: deque[int] = deque(maxlen=100)  # in tokens, of the finished pages that the model wrote

    def note(self, pages: PagesInFlight) -> None:
        self._in_flight |= {(path, number): activity for path, number, activity in pages}

    def finish(self, path: Path, number: int, *, is_reused: bool) -> None:
        self._num_read += not is_reused  # a page from the store took no time, and says nothing of the pace
        if (activity := self._in_flight.pop((path, number), None)) and activity.num_tokens:
            self._lengths.append(activity.num_tokens)

    def seconds(self, num_unfinished: int, elapsed: float) -> float | None:
        """None until a page has been read."""
        if not self._num_read:
            return None
        usual = fmean(self._lengths or [math.inf])
        begun = sum(
            ENCODING_SHARE + (1 - ENCODING_SHARE) * min(each.num_tokens / usual, MAX_WRITTEN_SHARE)
            for each in self._in_flight.values()
            if each.num_tokens
        )
        return elapsed * (num_unfinished - begun) / (self._num_read + begun)


class ProgressReporter:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(BarColumn(), MofNCompleteColumn(), TimeElapsedColumn(), "{task.description}")
        self._live = Live(console=self._console, transient=True, auto_refresh=False)
        self._started = time.monotonic()
        self._last_said = self._started
        self._last_counted = self._started
        self._task = self._bar.add_task("pages")
        self._num_expected = 0
        self._num_unopened = 0
        self._has_told_of_pdfs = False
        self._num_done = 0
        self._time_left = TimeLeft()
        self._characters: Counter[str] = Counter()  # by who read them
        self.num_read = 0
        self.num_reused = 0
        self.num_written = 0
        self.num_up_to_date = 0
        self.num_skipped = 0
        self.problems: list[str] = []

    def say(self, text: str) -> None:
        self._last_said = time.monotonic()
        self._console.print(printable(text))

    def expect(self, num_pages: int, *, num_unopened: int = 0) -> None:
        """That many more pages. A document that has not been opened counts as one, until the next call."""
        if not self._num_expected:
            self._started = self._last_said = time.monotonic()
        self._num_expected += num_pages + num_unopened - self._num_unopened
        self._num_unopened = num_unopened
        self._bar.update(self._task, total=self._num_expected)
        if self._console.is_terminal:
            self._live.start()

    async def watch(self, in_flight: Callable[[], PagesInFlight]) -> None:
        """Until it is cancelled. A page can take minutes, and the bar alone would stand still."""
        while True:
            self._time_left.note(pages := in_flight())
            if self._console.is_terminal:
                self._bar.update(self._task, description=self._pace())
                self._draw(pages)
            elif time.monotonic() - self._last_said > MAX_SILENT_SECONDS and pages:
                self.say(
                    f"{self._num_done}/{self._num_expected} {self._pace()}; in flight: {describe_stages(pages)}"
                )
            await asyncio.sleep(REFRESH_SECONDS)

    def page_read(self, path: Path, page: ParsedPage, *, is_reused: bool) -> None:
        self._num_done += 1
        self.num_reused += is_reused
        self.num_read += not is_reused
        if not is_reused:
            for block in page.blocks:
                self._characters[block.reader] += len(block.text)
        self._time_left.finish(path, page.number, is_reused=is_reused)
        pace = self._pace()
        self._bar.update(self._task, advance=1, description=pace)
        for note in page.repairs + page.problems:
            self.say(f"{path}: page {page.number} {note}")
        if not self._console.is_terminal and time.monotonic() - self._last_counted >= MIN_LOG_SECONDS:
            self._last_counted = time.monotonic()
            self.say(f"{self._num_done}/{self._num_expected} {pace}")

    def may_hold_hidden_text(self, target: Path) -> None:
        self.say(
            f"{target} and the files beside it are from an earlier release, and may hold text that their PDF hides; "
            "parse that PDF into this folder again, or delete them"
        )

    def needs_no_pdf(self, path: Path) -> None:
        if not self._has_told_of_pdfs:
            self._has_told_of_pdfs = True
            self.say(f"{path}: no searchable PDF for this or any file whose text can be searched as it is")

    def skipped(self, path: Path, reason: str) -> None:
        self.num_skipped += 1
        self.say(f"{path}: skipped: {reason}")

    def not_parsed(self, path: Path, reason: object) -> None:
        self.problem(path, f"not parsed: {reason}")

    def problem(self, path: Path, text: str) -> None:
        self.problems.append(f"{path}: {text}")
        self.say(self.problems[-1])

    def written(self, path: Path, target: Path, flagged: list[int]) -> None:
        self.num_written += 1
        self.say(f"{path} -> {target}")
        if flagged:
            self.problems.append(f"{path}: incomplete: page {', '.join(map(str, flagged))}")

    def up_to_date(self, path: Path, target: Path, num_pages: int) -> None:
        self.num_up_to_date += 1
        self.num_reused += num_pages
        self.say(f"{path} -> {target}")

    def listed(self, manifest: Path, changes: Counter[Change]) -> None:
        counts = ", ".join(f"{changes[change]} {change}" for change in Change if changes[change])
        self.say(f"{manifest}: {counts or 'nothing is new, changed or gone'}")

    def withheld(self, path: Path, target: Path, flagged: list[int]) -> None:
        self.problems.append(
            f"{path}: incomplete: page {', '.join(map(str, flagged))}. The earlier output is better, and stays; "
            f"to take this result, move {target} away and run again"
        )

    def close(self, *, is_finished: bool) -> None:
        self._live.stop()
        pace = f" at {self._pages_per_s():.3g} pages/s" if self.num_read else ""
        if total := self._characters.total():
            pace += f" ({self._characters['model'] / total:.1%} of their text by the model)"
        skipped = f"; {self.num_skipped} other file(s) skipped" if self.num_skipped else ""
        kept = f", {self.num_up_to_date} up to date" if self.num_up_to_date else ""
        self.say(
            f"{self.num_written} document(s) written{kept}; {self.num_read} page(s) read{pace}, "
            f"{self.num_reused} kept from earlier runs; {len(self.problems)} document(s) with problems{skipped}"
        )
        for problem in self.problems:
            self.say(f"  {problem}")
        if not is_finished and self.num_read + self.num_reused:
            self.say("Stopped early. Finished pages are kept: run the same command to resume.")

    def _draw(self, pages: PagesInFlight) -> None:
        lines = [describe_page(*page) for page in pages[:MAX_PAGES_SHOWN]]
        if rest := pages[MAX_PAGES_SHOWN:]:
            lines.append(f"and {describe_stages(rest)}")
        rows = [Text(printable(line)) for line in lines]
        for row in rows:
            row.truncate(self._console.width, overflow="ellipsis")  # a row that wraps would not be erased
        self._live.update(Group(self._bar, *rows), refresh=True)

    def _pace(self) -> str:
        seconds = self._time_left.seconds(
            self._num_expected - self._num_done, time.monotonic() - self._started
        )
        if seconds is None:
            return "pages"
        return f"pages, {self._pages_per_s():.3g} pages/s, {timedelta(seconds=round(seconds))} left"

    def _pages_per_s(self) -> float:
        return self.num_read / (time.monotonic() - self._started)
