"""Warm-up keeps the decode graphs only if every one of them agrees with its eager run."""

import math

import pytest
import torch

from mmserve import Engine
from mmserve.backends.portable import PortableBackend
from mmserve.config import EngineConfig
from mmserve.models.checkpoint import Checkpoint
from mmserve.models.families import load_model
from mmserve.runtime.limits import settle_limits
from mmserve.runtime.runner import Runner
from mmserve.runtime.startup import MAX_REPLAY_ERROR
from mmserve.runtime.warmup import replay_error


class Recording(PortableBackend):
    """Its graphs run eagerly. The one numbered `broken` does nothing, and so leaves stale results."""

    uses_graphs = True
    broken = None

    def capture(self, run, attends):
        self.num_captures += attends
        is_broken = attends and self.num_captures == self.broken
        return lambda kv_lengths: None if is_broken else run()


@torch.inference_mode()
def check(folder, *, broken=None, damage=lambda decoder: None):
    backend = Recording(torch.device("cpu"), torch.float32)
    backend.broken = broken
    decoder = load_model(Checkpoint(str(folder)), backend).decoder
    damage(decoder)
    limits = settle_limits(EngineConfig(max_num_seqs=2), decoder, backend)
    runner = Runner(decoder, backend, limits)
    runner.allocate_cache(1 + limits.max_blocks_per_row)
    assert backend.num_captures == 6
    return replay_error(runner, limits)


def test_good_graphs_pass(tiny_vlm):
    assert check(tiny_vlm) == 0


@pytest.mark.parametrize("broken", range(1, 7))
def test_a_fault_in_any_one_graph_is_found(tiny_vlm, broken):
    assert check(tiny_vlm, broken=broken) > MAX_REPLAY_ERROR


def test_nan_on_both_sides_is_not_agreement(tiny_vlm):
    def damage(decoder):
        head = decoder.head
        decoder.head = lambda x: head(x) * math.nan

    assert not check(tiny_vlm, damage=damage) <= MAX_REPLAY_ERROR


async def test_start_up_on_a_cpu_does_no_more_work_for_more_rows(tiny_vlm, monkeypatch):
    launch = Runner.launch
    sizes = []

    def counting(runner, plan):
        sizes[-1].append((sum(map(len, plan.tokens)), len(runner._programs)))
        return launch(runner, plan)

    monkeypatch.setattr(Runner, "launch", counting)
    for rows in (4, 512):
        sizes.append([])
        async with Engine(tiny_vlm, device="cpu", max_num_seqs=rows):
            assert sizes[-1] and sizes[-1] == sizes[0]
