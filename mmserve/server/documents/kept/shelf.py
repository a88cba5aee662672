"""The rules for all that is kept: it belongs to one key, it is bounded, and it expires."""

import asyncio
import hashlib
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from mmserve.host.heap import return_freed_memory
from mmserve.server.replies import Refusal
from mmserve.server.settings import ServerConfig

# The rest of the bytes are for the pages of the jobs that have been accepted.
ADMITTED_SHARE = 0.75
# Where there are several keys, so that one cannot shut the others out.
ONE_KEYS_SHARE = 0.5
TRIM_SECONDS = 10.0
T = TypeVar("T")


def slot_of(id_: str) -> str:
    """What a thing is kept under. Its id cannot be worked out from this."""
    return hashlib.sha256(id_.encode()).hexdigest()


class Room:
    """How much each key has on all shelves."""

    def __init__(self, config: ServerConfig) -> None:
        self._config = config
        self.counts: Counter[str] = Counter()
        self.num_bytes: Counter[str] = Counter()
        self._is_trim_due = False

    def free(self, tenant: str, num_bytes: int) -> None:
        """Kept things leave holes all over the heap, which go back to the system only when asked to."""
        self.counts[tenant] -= 1
        self.num_bytes[tenant] -= num_bytes
        if not self._is_trim_due:
            self._is_trim_due = True
            asyncio.get_running_loop().call_later(TRIM_SECONDS, self._trim)

    def check_new(self, tenant: str, num_bytes: int) -> None:
        config = self._config
        if not self._fits(self.counts, tenant, 1, config.max_kept):
            raise self._refusal(429, "--max-kept")
        limit = ADMITTED_SHARE * (config.max_kept_mb << 20)
        if not self._fits(self.num_bytes, tenant, num_bytes, limit):
            could_ever_fit = self._fits(Counter(), tenant, num_bytes, limit)
            raise self._refusal(429 if could_ever_fit else 413, "--max-kept-mb")

    def check_more(self, tenant: str, num_bytes: int) -> None:
        if not self._fits(self.num_bytes, tenant, num_bytes, self._config.max_kept_mb << 20):
            raise self._refusal(413, "--max-kept-mb")

    def _trim(self) -> None:
        self._is_trim_due = False
        asyncio.get_running_loop().run_in_executor(None, return_freed_memory)

    def _fits(self, used: Counter[str], tenant: str, more: int, limit: float) -> bool:
        own_limit = max(ONE_KEYS_SHARE * limit, 1) if len(self._config.api_keys) > 1 else limit
        return used.total() + more <= limit and used[tenant] + more <= own_limit

    def _refusal(self, status: int, flag: str) -> Refusal:
        message = f"the server has no room to keep this; delete files or jobs, send less, or raise {flag}"
        return Refusal(status, message, reason="no_room", values={"flag": flag})


@dataclass
class Entry(Generic[T]):
    thing: T
    tenant: str
    num_bytes: int
    timer: asyncio.TimerHandle | None = None


class Shelf(Generic[T]):
    def __init__(self, room: Room, noun: str, on_removal: Callable[[T], None] = lambda _: None) -> None:
        self.room = room
        self._noun = noun
        self._on_removal = on_removal
        self._entries: dict[str, Entry[T]] = {}

    def __iter__(self) -> Iterator[T]:
        return (entry.thing for entry in self._entries.values())

    def put(self, slot: str, thing: T, tenant: str, num_bytes: int) -> None:
        self._entries[slot] = Entry(thing, tenant, num_bytes)
        self.room.counts[tenant] += 1
        self.room.num_bytes[tenant] += num_bytes

    def find(self, id_: str, tenant: str) -> T:
        """Another key's is answered as one that never was."""
        entry = self._entries.get(slot_of(id_))
        if entry is None or entry.tenant != tenant:
            message = f"this key has no such {self._noun}; it may have expired, so send the document again"
            raise Refusal(404, message, reason="not_found")
        return entry.thing

    def resize(self, slot: str, num_bytes: int) -> None:
        if entry := self._entries.get(slot):
            self.room.num_bytes[entry.tenant] += num_bytes - entry.num_bytes
            entry.num_bytes = num_bytes

    def expire(self, slot: str, at: float | None) -> None:
        """`at` is a Unix time, or None for never."""
        if entry := self._entries.get(slot):
            if entry.timer:
                entry.timer.cancel()
            loop = asyncio.get_running_loop()
            entry.timer = None if at is None else loop.call_later(at - time.time(), self.remove, slot)

    def remove(self, slot: str) -> None:
        self.expire(slot, None)
        if entry := self._entries.pop(slot, None):
            self.room.free(entry.tenant, entry.num_bytes)
            self._on_removal(entry.thing)
