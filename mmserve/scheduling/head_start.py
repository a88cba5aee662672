"""Lets the first task of a burst, such as a document's first page, finish before the others are encoded.

Decode's usual share of time would keep it waiting for most of them. The steps that it takes by itself are
left out later, while the others are encoded, so the burst as a whole takes no more steps.
"""

from mmserve.scheduling.sequence import Sequence

MIN_BACKLOG = 8  # requests; with fewer there is little to wait for, and too little time to make up the steps
# Of the turns while steps are owed, one in this many still decodes. So tasks go on ending one after another.
REPAYING_PERIOD = 2


class HeadStart:
    def __init__(self, share: float) -> None:
        """`share` is decode's while the first task leads. With 0, no task does."""
        self._credit_per_second = share / (1 - share)
        self._first: tuple[int, float] | None = None  # its priority and start
        self._credit = 0.0
        self._owed_steps = 0
        self._num_turns = 0
        self._is_leading = False

    def add(self, sequence: Sequence, *, is_idle: bool) -> None:
        if is_idle:
            self._first = None
            self._owed_steps = 0
        if sequence.is_in_task and self._credit_per_second:
            task = sequence.priority, sequence.started_at
            self._first = min(self._first or task, task)

    def is_first(self, sequence: Sequence) -> bool:
        return (sequence.priority, sequence.started_at) == self._first

    def update(self, running: list[Sequence], num_waiting: int) -> None:
        """The first task leads while it needs only decoding, and a backlog is behind it."""
        own = [each for each in running if self.is_first(each)] if self._first else []
        self._is_leading = (
            bool(own)
            and all(each.is_decoding for each in own)
            and num_waiting + sum(not each.is_decoding for each in running) >= MIN_BACKLOG
        )
        if not self._is_leading:
            self._credit = 0.0

    @property
    def decode_is_due(self) -> bool:
        return self._credit > 0

    def spent_on_others(self, seconds: float) -> None:
        if self._is_leading:
            self._credit += seconds * self._credit_per_second

    def spent_decoding(self, seconds: float) -> None:
        self._owed_steps += self.decode_is_due
        self._credit = max(0.0, self._credit - seconds)

    def skips_step(self, running: list[Sequence]) -> bool:
        """Never one that has a reply outside a task, which somebody may be reading."""
        if not self._owed_steps or not any(each.awaits_images for each in running):
            return False
        if any(self.is_first(each) or not each.is_in_task for each in running if each.is_decoding):
            return False
        self._num_turns += 1
        is_skipped = self._num_turns % REPAYING_PERIOD > 0
        self._owed_steps -= is_skipped
        return is_skipped
