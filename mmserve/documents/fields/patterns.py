"""A schema's regular expressions. They are a user's, so all of them share one limit on size and one on time."""

import math
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import regex

MAX_SIZE = 10_000_000  # characters times counts, since compiling writes repeats out
MAX_SECONDS = 2.0  # of CPU for one document, since a pattern may backtrack without end
COUNT = regex.compile(r"\{0*+(\d{1,12}+)\d*+[,}]")
VERBOSE = regex.compile(r"\(\?[\w-]*x")  # in that mode, spaces and comments could hide a count

Matcher = Callable[[str], bool]


class Patterns:
    def __init__(self) -> None:
        self.has_run_out = False
        self._compiled: dict[str, Any] = {}
        self._size = 0.0
        self._seconds_left = MAX_SECONDS

    def matcher(self, pattern: str) -> Matcher:
        """Raises `ValueError`, with what is wrong with the pattern."""
        if pattern not in self._compiled:
            self._size += len(pattern) * math.prod(map(float, COUNT.findall(pattern)))
            if self._size > MAX_SIZE:
                raise ValueError("repeats too much; use + or * in place of large counts")
            if VERBOSE.search(pattern):
                raise ValueError("has the flag x, which JSON Schema lacks; write it without spaces")
            try:
                self._compiled[pattern] = regex.compile(pattern, cache_pattern=False)
            except (regex.error, RecursionError, ValueError) as error:
                raise ValueError(f"is not a regular expression ({error})") from None
        return partial(self._matches, self._compiled[pattern])

    def _matches(self, compiled: Any, text: str) -> bool:
        started = time.thread_time()
        try:
            if self._seconds_left <= 0:
                raise TimeoutError
            # This limit counts the time of all threads, so a short one would fail a sound pattern in a busy server.
            return bool(compiled.search(text, timeout=MAX_SECONDS))
        except TimeoutError:
            self.has_run_out = True
            return False
        finally:
            self._seconds_left -= time.thread_time() - started
