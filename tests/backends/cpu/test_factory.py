"""Which CPU back end an engine gets, and what it says when that is not the fast one."""

import pytest
import torch

from mmserve import Engine, LoadError
from mmserve.backends import create_backend
from mmserve.backends.cpu import build, factory
from mmserve.backends.cpu.library import usable_libraries
from mmserve.config import EngineConfig
from tests.runtime.test_parity import CONVERSATIONS
from tests.support.checkpoints import save_text_model
from tests.support.oracle import Oracle, assert_matches


@pytest.fixture
def no_compiler(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert build.build(tmp_path) == []
    monkeypatch.setattr(factory, "usable_libraries", lambda: usable_libraries(tmp_path))


async def test_without_a_compiler_torch_runs_and_says_so(no_compiler, tiny_vlm, oracle, caplog):
    async with Engine(tiny_vlm, device="cpu", max_num_batched_tokens=50) as engine:
        for chat in CONVERSATIONS:
            await assert_matches(engine, oracle, chat)
    assert caplog.text.count("kernels are not built") == 1
    assert "C compiler" in create_backend(EngineConfig(device="cpu")).describe()["kernels"]


async def test_without_a_compiler_16_bit_weights_are_exact_too(no_compiler, tmp_path):
    oracle = Oracle(save_text_model(tmp_path, "llama", dtype=torch.bfloat16, intermediate_size=700))
    async with Engine(tmp_path, device="cpu") as engine:
        await assert_matches(engine, oracle, CONVERSATIONS[-1])


def test_without_a_compiler_int8_is_refused(no_compiler):
    with pytest.raises(LoadError, match=r"int8.*C compiler"):
        create_backend(EngineConfig(device="cpu", quantization="int8"))


@pytest.mark.parametrize("device", ["npu", "cuda", "portable"])
def test_a_back_end_without_int8_says_so(device):
    with pytest.raises(LoadError, match=r"int8.*leave"):
        create_backend(EngineConfig(device=device, quantization="int8"))


def test_bfloat16_warns_where_it_would_be_emulated(library, caplog):
    products = create_backend(EngineConfig(device="cpu", dtype="bfloat16")).describe()["products"]
    assert (products == "bfloat16") == library.features.has_bfloat16 != ("emulated" in caplog.text)


def test_threads_stay_within_the_cpu_quota(monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.setattr(factory, "count_cores", lambda: 3)
    try:
        torch.set_num_threads(8)
        create_backend(EngineConfig(device="cpu"))
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
