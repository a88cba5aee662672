"""Faults put into the stand-in are found, named, and cost one rung each."""

import json

import pytest
import torch

from mmserve import LoadError
from mmserve.backends import create_backend, selfcheck
from mmserve.backends.cache import CacheShape
from mmserve.backends.probes import BETWEEN_RANKS, ModelShapes
from mmserve.config import EngineConfig
from tests.backends.npu.parity import assert_close, metric
from tests.runtime.test_parity import CONVERSATIONS

ATTENTION = "npu_fused_infer_attention_score"
MINERU = ModelShapes(CacheShape(24, 14, 2, 64), 896, 4864, (16, 72))


def npu(**settings):
    return create_backend(EngineConfig(device="npu", **settings))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_rung_agrees(card, dtype):
    backend = npu(dtype=dtype)
    ladders = {name: ladder for name, ladder in backend.ladders.items() if name not in BETWEEN_RANKS}
    for operation, ladder in ladders.items():
        for backend.rungs[operation] in ladder:
            passed, detail = selfcheck.probe(backend, MINERU, operation)
            assert passed, (operation, backend.rungs[operation], detail)


@pytest.mark.parametrize(
    ("operator", "operation"),
    [
        ("npu_rms_norm", "RMSNorm"),
        ("npu_add_rms_norm", "RMSNorm"),
        ("npu_swiglu", "SwiGLU"),
        ("npu_gelu", "GELU"),
        ("npu_fast_gelu", "GELU"),
        ("npu_add_layer_norm", "LayerNorm"),
        ("npu_rotary_mul", "rotary"),
        ("npu_fusion_attention", "vision attention"),
        (ATTENTION, "prefill attention"),
        (ATTENTION, "decode attention"),
        ("update", "decode attention"),
    ],
)
def test_a_wrong_result_is_noticed(card, operator, operation):
    card.faults = {operator: "wrong"}
    passed, detail = selfcheck.probe(npu(), MINERU, operation)
    assert not passed and "disagrees" in detail


def test_a_padding_slot_that_wraps_round_is_noticed(card):
    backend = npu()
    backend.padding_slot = -2  # the stand-in's kernel skips only -1
    assert "disagrees" in selfcheck.probe(backend, MINERU, "KV write")[1]


def test_a_hang_and_a_crash_cost_one_rung_each(card, monkeypatch, caplog):
    monkeypatch.setenv("STAND_IN_FAULTS", json.dumps({"npu_swiglu": "hang", "npu_gelu": "crash"}))
    monkeypatch.setattr(selfcheck, "PROBE_SECONDS", 4)
    backend = npu()
    backend.ladders = {name: backend.ladders[name] for name in ("SwiGLU", "GELU", "rotary")}
    selfcheck.self_check(backend, MINERU)
    assert [backend.rungs[name] for name in backend.ladders] == ["portable", "portable", "fused"]
    assert "SwiGLU (fused) hangs" in caplog.text
    assert "GELU (fused) ends its process with code 139" in caplog.text


def test_the_ladder_ends_in_an_error_and_never_climbs_to_a_graph(card):
    backend = npu(graphs=False)
    visited = []
    with pytest.raises(LoadError, match=r"decode attention \(portable eager\) fails, and nothing is left"):
        while True:
            visited.append(backend.rungs["decode attention"])
            selfcheck.step_down(backend, selfcheck.Finding("decode attention", visited[-1], False, "fails"))
    assert visited == ["TND eager", "BSH eager", "portable eager"]


async def test_without_tnd_decode_stays_in_a_graph(
    npu_engine, npu_vlm, npu_oracle, card, monkeypatch, caplog
):
    card.faults = {f"{ATTENTION}:TND": "fail"}
    monkeypatch.setenv("STAND_IN_FAULTS", json.dumps(card.faults))
    async with npu_engine(npu_vlm, self_check=True) as engine:
        await assert_close(engine, npu_oracle, CONVERSATIONS[1])
        assert metric(engine, "decode_tokens_total", mode="replay") == 7
    warnings = [record.message for record in caplog.records if record.levelname == "WARNING"]
    assert len(warnings) == 2
    assert "prefill attention (TND) fails" in warnings[0] and warnings[0].endswith("down to BSH")
    assert "decode attention (TND graph) fails" in warnings[1] and warnings[1].endswith("down to BSH graph")


@pytest.mark.parametrize(
    ("faults", "problem"),
    [({"uncapturable": "sort"}, "cannot be captured"), ({"update": "wrong"}, "disagrees with eager")],
)
async def test_a_bad_whole_step_graph_gives_way_to_eager(
    npu_engine, npu_vlm, npu_oracle, card, monkeypatch, caplog, faults, problem
):
    card.faults = faults
    monkeypatch.setattr(
        "mmserve.runtime.startup.self_check", lambda *arguments: []
    )  # as if the probes missed it
    async with npu_engine(npu_vlm, self_check=True) as engine:
        await assert_close(engine, npu_oracle, CONVERSATIONS[1])
        assert metric(engine, "decode_tokens_total", mode="eager") == 7
    assert f"decode step (graph) {problem}" in caplog.text


def test_the_portable_path_is_safe_to_capture(card):
    """CUDA relies on that before torch 2.13."""
    backend = npu()
    backend.rungs = dict.fromkeys(backend.rungs, "portable") | {"decode attention": "portable graph"}
    with torch.inference_mode():
        assert selfcheck.probe(backend, MINERU, "decode attention")[0]
    assert card.calls["replay"] == 6
