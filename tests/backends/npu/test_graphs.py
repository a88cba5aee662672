"""Decode without updates, the choice between the two kinds of decode graph, and the ViT's and prefill's graphs."""

import asyncio
import time
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mmserve import EngineError, Reply
from mmserve.backends.npu.backend import NpuBackend
from mmserve.backends.rungs import Operation, Rung
from mmserve.runtime import decode_timing
from mmserve.runtime.runner import Runner
from mmserve.scheduling.plan import Selection
from mmserve.scheduling.scheduler import Scheduler
from mmserve_vision.kernels import packed_attention
from tests.backends.npu.parity import TOLERANCE, assert_close, metric
from tests.backends.npu.test_selfcheck import ATTENTION, npu
from tests.runtime.test_parity import CONVERSATIONS
from tests.support.checkpoints import save_text_model
from tests.support.families import BUILDERS
from tests.support.family_oracles import open_oracle
from tests.support.oracle import Oracle
from tests.support.patterns import assert_best_within_pattern
from tests.support.samples import noise_image, random_text, user


@pytest.fixture(scope="module")
def text_oracle(tmp_path_factory):
    """A text model whose token for Z has an embedding of NaN. The oracle was loaded before that."""
    folder = save_text_model(
        tmp_path_factory.mktemp("text"), "llama", head_dim=64, max_position_embeddings=400
    )
    oracle = Oracle(folder)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][oracle.tokenizer.convert_tokens_to_ids("Z")] = torch.nan
    (folder / "model.safetensors").unlink()  # the oracle may have it mapped
    save_file(weights, folder / "model.safetensors")
    oracle.folder = folder
    return oracle


def text(length, seed=0):
    return [user(random_text(length, seed))]


@pytest.fixture
def launches(monkeypatch):
    """Each plan that is launched, with the kind of graph that it replayed."""
    seen = []
    launch = Runner.launch

    def recording(runner, plan, **options):
        done = launch(runner, plan, **options)
        seen.append((plan, runner.replayed))
        return done

    monkeypatch.setattr(Runner, "launch", recording)
    return seen


async def together(*requests):
    """Admits none of the requests until all have arrived, so that they share a prefill pass."""
    admit = Scheduler.admit

    def admit_all(scheduler):
        if len(scheduler.waiting) < len(requests):
            time.sleep(0.001)
            return []
        return admit(scheduler)

    with mock.patch.object(Scheduler, "admit", admit_all):
        return await asyncio.gather(*requests, return_exceptions=True)


@pytest.mark.parametrize(("kind", "updates"), [("masked", {}), ("updated", {"update": 10})])
async def test_a_decode_step_is_four_calls_and_a_wait(npu_engine, text_oracle, card, kind, updates):
    async def calls(count):
        card.calls.clear()
        options = {"temperature": 0, "presence_penalty": 1, "ignore_eos": True, "logit_bias": {70: 100.0}}
        await engine.chat(text(5), max_tokens=count, logprobs=True, **options)
        return card.calls.copy()

    async with npu_engine(text_oracle.folder, drafts=False, decode_graphs=kind) as engine:
        _, short, long = [await calls(count) for count in (1, 2, 12)]  # the first tidies up after warm-up
    assert long - short == {"copy": 20, "replay": 10, "event": 10, "wait": 10, **updates}


@pytest.mark.parametrize("kind", ["masked", "updated"])
async def test_a_token_mask_is_computed_during_one_replay_and_applied_by_the_next(
    npu_engine, text_oracle, card, monkeypatch, kind
):
    masks = Selection.masks
    calls_before_masks = []

    def recording(selection, width):
        calls_before_masks.append(card.calls.copy())
        return masks(selection, width)

    monkeypatch.setattr(Selection, "masks", recording)
    monkeypatch.setattr("mmserve.scheduling.widths.StepCost.seconds", lambda self, width: 1 + width / 100)
    async with npu_engine(text_oracle.folder, max_num_seqs=1, decode_graphs=kind) as engine:
        card.calls.clear()
        reply = await assert_best_within_pattern(engine, text_oracle, text(5), TOLERANCE["float16"])
    assert 10 < len(calls_before_masks) < len(reply.token_ids)  # the fixed text was drafted
    for step, calls in enumerate(calls_before_masks[1:], 1):
        # The model's replay has been launched, and not yet waited for. Only prefill masks by operators.
        assert (calls["replay"], calls["wait"]) == (2 * step, step)
        assert calls["operator"] == calls_before_masks[1]["operator"]


@pytest.mark.parametrize("rung", [Rung.BSH_MASK, Rung.TND_BIAS, Rung.BSH_BIAS])
@pytest.mark.schemas
async def test_drafts_grow_through_a_capacity_without_updates(
    npu_engine, npu_vlm, npu_oracle, card, monkeypatch, launches, rung
):
    card.extras.add("TND bias")
    monkeypatch.setattr(NpuBackend, "ladders", {**NpuBackend.ladders, Operation.MASKED_DECODE: (rung,)})
    # Every draft is taken for worth its cost, which on this card would otherwise depend on the machine's load.
    monkeypatch.setattr("mmserve.scheduling.widths.StepCost.seconds", lambda self, width: 1 + width / 100)

    def adjust(logits, output):
        return logits.index_fill(0, torch.tensor(70), 100)

    async with npu_engine(npu_vlm, max_num_seqs=1) as engine:
        launches.clear()
        await assert_close(engine, npu_oracle, text(70), count=70, adjust=adjust, logit_bias={70: 100.0})
    steps = [plan for plan, _ in launches if plan.is_decode]
    assert {kind for plan, kind in launches if plan.is_decode} == {Operation.MASKED_DECODE}
    assert steps[0].starts[0] < 128 < steps[-1].starts[0] and any(plan.width == 8 for plan in steps)
    assert not card.calls["update"]


@pytest.mark.parametrize(
    ("faults", "short", "long"),
    [
        ({"update": "slow"}, Operation.MASKED_DECODE, Operation.MASKED_DECODE),
        ({f"{ATTENTION}:mask": "slow"}, Operation.DECODE_ATTENTION, Operation.DECODE_ATTENTION),
        # The update takes the time of one slow call, and the masked graph of one for each of two layers.
        (
            {"update": "slow", f"{ATTENTION}:long mask": "slow"},
            Operation.MASKED_DECODE,
            Operation.DECODE_ATTENTION,
        ),
    ],
)
async def test_the_faster_graph_is_kept_for_each_bucket(
    npu_engine, tmp_path, card, launches, faults, short, long
):
    oracle = Oracle(save_text_model(tmp_path, "llama", head_dim=64, max_position_embeddings=1100))
    card.faults = faults
    async with npu_engine(tmp_path, decode_graphs="auto", max_num_seqs=1, drafts=False) as engine:
        card.faults = {}
        launches.clear()
        await assert_close(engine, oracle, text(90), count=30)
    kinds = {(plan.starts[0] < 128, kind) for plan, kind in launches if plan.is_decode}
    assert kinds == {(True, short), (False, long)}


@pytest.mark.parametrize(("card_seconds", "masked_wins"), [(7, True), (10, False)])
def test_the_choice_of_graph_charges_for_the_host(monkeypatch, card_seconds, masked_wins):
    """An updated step takes 5 in all, of which the host 4. A masked one takes only the card's time."""
    clock = SimpleNamespace(now=0, done=0, perf_counter=lambda: clock.now)

    def graph(host, whole):
        return SimpleNamespace(
            launch=lambda _: vars(clock).update(now=clock.now + host, done=clock.now + whole)
        )

    event = SimpleNamespace(synchronize=lambda: vars(clock).update(now=clock.done))
    backend = Mock(tuning=Mock(block_size=128), record_event=lambda: event)
    program = Mock(masked={128: graph(0, card_seconds)}, forward=graph(4, 5), batch=Mock(query_lengths=[1]))
    program.staging.host = {"block_table": np.zeros((1, 1))}
    monkeypatch.setattr(decode_timing, "time", clock)
    assert decode_timing.time_decode_graphs(backend, program, 128).masked_wins == masked_wins


@pytest.mark.parametrize(("kind", "fallback"), [("auto", Operation.DECODE_ATTENTION), ("masked", None)])
async def test_a_bucket_that_outgrows_the_cache_has_no_masked_graph(
    npu_engine, text_oracle, launches, kind, fallback
):
    """Two rows of 512 keys would read more blocks than this cache has, which the card refuses."""
    async with npu_engine(
        text_oracle.folder, kv_cache_tokens=640, decode_graphs=kind, drafts=False
    ) as engine:
        launches.clear()
        chats = [text(130, seed) for seed in range(2)]
        replies = await together(*(assert_close(engine, text_oracle, chat) for chat in chats))
        assert list(map(type, replies)) == [Reply] * 2, replies
        pairs = [replayed for plan, replayed in launches if plan.is_decode and len(plan.rows) == 2]
        assert set(pairs) == {fallback}
        assert metric(engine, "decode_tokens_total", mode="eager") == 2 * pairs.count(None)


@pytest.mark.parametrize("kv_write", [Rung.FUSED, Rung.SCATTER])
@pytest.mark.schemas
async def test_nan_reaches_neither_a_neighbour_nor_the_next_owner_of_its_blocks(
    npu_engine, text_oracle, monkeypatch, launches, kv_write
):
    rungs = NpuBackend.ladders[Operation.KV_WRITE]
    monkeypatch.setattr(
        NpuBackend, "ladders", {**NpuBackend.ladders, Operation.KV_WRITE: rungs[rungs.index(kv_write) :]}
    )
    async with npu_engine(text_oracle.folder) as engine:
        launches.clear()
        before, spoilt, after = await together(
            assert_close(engine, text_oracle, text(3), count=3),
            engine.chat([user("x" * 60 + " Z b")], max_tokens=1),
            assert_close(engine, text_oracle, text(4), count=3),
        )
        plan, kind = launches[0]
        assert (len(plan.rows), kind) == (3, Operation.PREFILL_GRAPH)
        assert isinstance(before, Reply) and isinstance(after, Reply), (before, after)
        assert isinstance(spoilt, EngineError) and "NaN" in str(spoilt)
        # These are shorter, so the slots that held NaN lie beyond their ends, where only the mask hides them.
        chats = [text(2, seed) for seed in range(3)]
        checks = (assert_close(engine, text_oracle, chat, count=3) for chat in chats)
        replies = await together(*checks)
        assert list(map(type, replies)) == [Reply] * 3, replies


@torch.inference_mode()
def test_nan_stays_within_its_tile(card):
    backend = npu()
    q, k, v = (backend.place(torch.randn(8, 2, 72)) for _ in range(3))
    for x in (q, k, v):
        x[0].fill_(torch.nan)
    tiles = backend.upload(torch.tensor([0] * 4 + [1] * 4))
    out = packed_attention(backend, tiles[:, None] != tiles)(q, k, v).cpu()
    assert out[0].isnan().all() and out[4:].isfinite().all()


@pytest.mark.parametrize("name", BUILDERS)
@pytest.mark.slow
async def test_small_images_and_prompts_are_replayed(npu_engine, tmp_path, card, monkeypatch, launches, name):
    monkeypatch.setattr(
        NpuBackend, "tuning", replace(NpuBackend.tuning, vision_budgets=(64, 512), prefill_budgets=(512,))
    )
    oracle = open_oracle(BUILDERS[name](tmp_path, hidden_size=256, head_dim=64))
    chat = [user(noise_image(30, 60, 1), noise_image(40, 30, 2), "read")]
    async with npu_engine(tmp_path, max_num_seqs=1, drafts=False) as engine:
        card.runs.clear()
        launches.clear()
        await assert_close(engine, oracle, chat, count=2)
    assert launches[0][1] == Operation.PREFILL_GRAPH and not card.runs["npu_fusion_attention"]


async def test_large_images_and_later_chunks_run_eagerly(
    npu_engine, npu_vlm, npu_oracle, card, monkeypatch, launches
):
    monkeypatch.setattr(NpuBackend, "tuning", replace(NpuBackend.tuning, vision_budgets=(16,)))
    async with npu_engine(npu_vlm, max_num_batched_tokens=40) as engine:
        card.runs.clear()
        launches.clear()
        await assert_close(engine, npu_oracle, CONVERSATIONS[3], count=1)
    first, *later = (kind for _, kind in launches)
    assert first == Operation.PREFILL_GRAPH and set(later) == {None} and card.runs["npu_fusion_attention"]
