"""What `mmserve parse` tells its user: a bar on a terminal, a line a page elsewhere, and a summary."""

import time
from datetime import timedelta
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress


def printable(text: str) -> str:
    """File names and servers' messages may hold control characters."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


class ProgressReporter:
    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        self._bar = Progress(
            BarColumn(), MofNCompleteColumn(), "{task.description}", console=self._console, transient=True
        )
        self._started = time.monotonic()
        self._num_to_read = 0
        self.num_read = 0
        self.num_reused = 0
        self.num_written = 0
        self.problems: list[str] = []

    def say(self, text: str) -> None:
        self._console.print(printable(text))

    def start(self, num_pages: int) -> None:
        self._started = time.monotonic()
        self._num_to_read = num_pages
        self._task = self._bar.add_task("pages", total=num_pages)
        if self._console.is_terminal:
            self._bar.start()

    def page_read(self, path: Path, number: int, notes: list[str]) -> None:
        self.num_read += 1
        left = timedelta(seconds=round((self._num_to_read - self.num_read) / self._pages_per_s()))
        pace = f"pages, {self._pages_per_s():.3g} pages/s, {left} left"
        self._bar.update(self._task, advance=1, description=pace)
        for note in notes:
            self.say(f"{path}: page {number} {note}")
        if not self._console.is_terminal:
            self.say(f"{self.num_read}/{self._num_to_read} {pace}")

    def skip(self, path: Path, reason: object) -> None:
        self.problems.append(f"{path}: not parsed: {reason}")
        self.say(self.problems[-1])

    def written(self, path: Path, target: Path, flagged: list[int]) -> None:
        self.num_written += 1
        self.say(f"{path} -> {target}")
        if flagged:
            self.problems.append(f"{path}: not whole: page {', '.join(map(str, flagged))}")

    def close(self, *, is_finished: bool) -> None:
        if self._console.is_terminal:
            self._bar.stop()
        pace = f" at {self._pages_per_s():.3g} pages/s" if self.num_read else ""
        self.say(
            f"{self.num_written} document(s) written; {self.num_read} page(s) read{pace}, "
            f"{self.num_reused} kept from earlier runs; {len(self.problems)} document(s) with problems"
        )
        for problem in self.problems:
            self.say(f"  {problem}")
        if not is_finished and self.num_read + self.num_reused:
            self.say("Stopped early. Finished pages are kept: run the same command to resume.")

    def _pages_per_s(self) -> float:
        return self.num_read / (time.monotonic() - self._started)
