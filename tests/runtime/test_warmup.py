"""Warm-up keeps a kind of graph only if every one of that kind agrees with its eager run."""

import math
from dataclasses import replace

import pytest
import torch

from mmserve import Engine
from mmserve.backends.portable import PortableBackend
from mmserve.backends.rungs import Operation, Rung
from mmserve.config import EngineConfig
from mmserve.models.checkpoint import Checkpoint
from mmserve.models.families import load_model
from mmserve.runtime.graph_check import MAX_REPLAY_ERROR, replay_errors
from mmserve.runtime.limits import settle_limits
from mmserve.runtime.runner import Runner


class Recording(PortableBackend):
    """Its graphs run eagerly. The one numbered `broken` does nothing, and so leaves stale results."""

    tuning = replace(PortableBackend.tuning, kv_buckets=(64,), prefill_budgets=(16, 100))
    broken = None

    def capture(self, run, attends):
        is_forward = run.func.__name__ not in ("constrain", "sample", "rank")
        self.num_captures += is_forward
        is_broken = is_forward and self.num_captures == self.broken
        return lambda kv_lengths: None if is_broken else run()


# Two batch sizes by three widths, and for masked decode by two capacities.
NUM_GRAPHS = {Operation.DECODE_ATTENTION: 6, Operation.MASKED_DECODE: 12, Operation.PREFILL_GRAPH: 2}


@torch.inference_mode()
def check(folder, operation, *, broken=None, damage=lambda decoder: None):
    backend = Recording(torch.device("cpu"), torch.float32)
    backend.rungs = {operation: Rung.GRAPH}
    backend.broken = broken
    decoder = load_model(Checkpoint(str(folder)), backend).decoder
    damage(decoder)
    limits = settle_limits(EngineConfig(max_num_seqs=2, max_model_len=150), decoder, backend)
    runner = Runner(decoder, backend, limits)
    runner.allocate_cache(1 + 2 * limits.max_blocks_per_row)
    assert backend.num_captures == NUM_GRAPHS[operation]
    return replay_errors(runner, limits)[operation]


@pytest.mark.parametrize("operation", NUM_GRAPHS)
def test_good_graphs_pass(tiny_vlm, operation):
    assert check(tiny_vlm, operation) == 0


@pytest.mark.parametrize("operation", NUM_GRAPHS)
def test_a_fault_in_any_one_graph_is_found(tiny_vlm, operation):
    for broken in range(1, NUM_GRAPHS[operation] + 1):
        assert check(tiny_vlm, operation, broken=broken) > MAX_REPLAY_ERROR, broken


def test_nan_on_both_sides_is_not_agreement(tiny_vlm):
    def damage(decoder):
        head = decoder.head
        decoder.head = lambda x: head(x) * math.nan

    assert not check(tiny_vlm, Operation.DECODE_ATTENTION, damage=damage) <= MAX_REPLAY_ERROR


async def test_start_up_on_a_cpu_does_no_more_work_for_more_rows(tiny_vlm, monkeypatch):
    launch = Runner.launch
    sizes = []

    def counting(runner, plan, **options):
        sizes[-1].append((sum(map(len, plan.tokens)), len(runner._programs)))
        return launch(runner, plan, **options)

    monkeypatch.setattr(Runner, "launch", counting)
    for rows in (4, 512):
        sizes.append([])
        async with Engine(tiny_vlm, device="cpu", max_num_seqs=rows):
            assert sizes[-1] and sizes[-1] == sizes[0]
