"""A burst of pages on a made-up CPU, through the real pipeline and scheduler."""

from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from mmserve.backends.portable import PortableBackend
from mmserve.documents.batch.progress import TimeLeft
from mmserve.documents.read.activity import PageActivity
from mmserve.request import Options
from mmserve.runtime.pipeline import Pipeline
from mmserve.runtime.protocol import EngineRequest, Prompt
from mmserve.runtime.timeline import Timeline
from mmserve.scheduling.blocks import BlockPool
from mmserve.scheduling.head_start import HeadStart
from mmserve.scheduling.scheduler import Scheduler
from mmserve.scheduling.sequence import Sequence
from mmserve.scheduling.time_budget import TimeBudget
from mmserve.scheduling.widths import WidthPolicy
from mmserve.telemetry.metrics import Metrics
from mmserve.telemetry.trace import Trace
from tests.runtime.fake_device import Clock

TUNING = replace(PortableBackend.tuning, delivery_seconds=0)
STEP_SECONDS, ROW_SECONDS, PROMPT_TOKEN_SECONDS = 0.014, 0.004, 0.002
# Each request of a page as (slices of encoding, tokens). A stage's requests are sent together.
ONE_LOOK = [[(20, 120)]]
SECOND_LOOKS = [[(16, 100)], [(2, 15), (2, 15), (2, 15)]]


class Device:
    """It is its own runner, sampler and encoder."""

    replayed = None
    scoring_rows = ranking_rows = frozenset()
    is_backlogged = False

    def __init__(self, clock):
        self.sampler = self
        self._clock = clock
        self._slices = {}  # left, by rank
        self._encoded = []

    def launch(self, plan, masks):
        seconds = ROW_SECONDS if plan.is_decode else PROMPT_TOKEN_SECONDS
        self._clock.now += STEP_SECONDS + seconds * sum(map(len, plan.tokens))
        return SimpleNamespace(synchronize=lambda: None)

    def read_tokens(self, plan):
        return [[1]] * len(plan.rows)

    @property
    def has_work(self):
        return bool(self._slices)

    def can_launch(self):
        return self.has_work

    def add(self, request_id, images, rank):
        self._slices[rank] = len(images)

    def launch_slice(self):
        self._clock.now += TUNING.slices.seconds
        self._slices[rank := min(self._slices)] -= 1
        if not self._slices[rank]:
            del self._slices[rank]
            self._encoded.append((rank[-1], torch.zeros(0)))

    def collect(self):
        encoded, self._encoded = self._encoded, []
        return encoded

    open_row = wait = is_gathering = slices_in_flight = lambda *_: None


class Burst:
    def __init__(self, monkeypatch, stages, num_pages, *, is_ranked=True):
        self.clock = Clock()
        monkeypatch.setattr("mmserve.runtime.pipeline.time", self.clock)
        budget = TimeBudget(TUNING.decode_share, TUNING.prefill_seconds, TUNING.max_prefill_tokens)
        head_start = HeadStart(TUNING.head_start_share)
        scheduler = Scheduler(BlockPool(999, 64), 16, budget, WidthPolicy(lambda _: []), None, head_start)
        device, metrics = Device(self.clock), Metrics(Trace(is_on=False))
        timeline = Timeline(None, metrics.trace)
        self.pipeline = Pipeline(
            scheduler, device, device, TUNING, metrics, timeline, self._receive, overlap=False
        )
        self._is_ranked = is_ranked
        self._page_of = []  # by request
        self._stages = [list(stages) for _ in range(num_pages)]
        self._activities = [PageActivity() for _ in range(num_pages)]
        self._time_left = TimeLeft()
        self._time_left.note([(Path(), *page) for page in enumerate(self._activities)])
        self.ends = {}  # by page, in the order of finishing
        self.promised = []  # the burst's end, as the time left had it when each page finished
        for page in range(num_pages):
            self._send(page)

    def run(self):
        while self.pipeline.has_work:
            self.pipeline.turn()
        return self

    def add(self, page, num_slices, num_tokens):
        sequence = Sequence(
            len(self._page_of), [0] * 10 * max(num_slices, 1), num_tokens, awaits_images=num_slices > 0
        )
        sequence.is_in_task = self._is_ranked and page is not None
        sequence.started_at = page * 1e-6 if sequence.is_in_task else self.clock.now
        self._page_of.append(page)
        self.pipeline.add(EngineRequest(sequence, Prompt([], [None] * num_slices), Options()))
        return sequence

    def _send(self, page):
        for request in self._stages[page].pop(0):
            self._activities[page].num_open += 1
            self.add(page, *request)

    def _receive(self, progress):
        for item in progress:
            if (page := self._page_of[item.request_id]) is None:
                continue
            activity = self._activities[page]
            activity.num_tokens += len(item.tokens)
            activity.num_open -= bool(item.finish_reason)
            if not activity.num_open and self._stages[page]:
                self._send(page)
            elif not activity.num_open:
                now = self.ends[page] = self.clock.now
                self._time_left.finish(Path(), page, is_reused=False)
                self.promised.append(now + self._time_left.seconds(len(self._stages) - len(self.ends), now))


@pytest.mark.parametrize("stages", [ONE_LOOK, SECOND_LOOKS], ids=["one look", "second looks"])
def test_the_first_of_16_pages_comes_early_and_the_last_no_later(monkeypatch, stages):
    alone = Burst(monkeypatch, stages, 1).run().ends[0]
    unranked = Burst(monkeypatch, stages, 16, is_ranked=False).run().ends
    burst = Burst(monkeypatch, stages, 16).run()
    assert list(burst.ends) == list(range(16))
    assert burst.ends[0] < 1.5 * alone < unranked[0] / 2
    assert burst.ends[15] < 1.02 * unranked[15]
    assert all(0.8 < end / burst.ends[15] < 1.6 for end in burst.promised)


def test_a_stream_that_is_no_page_never_pays_for_the_head_start(monkeypatch):
    burst = Burst(monkeypatch, ONE_LOOK, 16)
    while not burst.ends:
        burst.pipeline.turn()
    chat = burst.add(None, 0, 40)
    while not chat.num_generated:
        burst.pipeline.turn()
    started = burst.clock.now
    while not chat.finish_reason:
        burst.pipeline.turn()
    assert burst.clock.now - started < 40 * 1.5 * TUNING.slices.seconds
