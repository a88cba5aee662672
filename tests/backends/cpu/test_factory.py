"""Which CPU back end an engine gets, and what it says when that is not the fast one."""

import pytest
import torch

from mmserve import Engine, LoadError
from mmserve.backends import create_backend
from mmserve.backends.cpu import build, factory
from mmserve.backends.cpu.layers import Products
from mmserve.backends.cpu.library import usable_libraries
from mmserve.config import EngineConfig
from tests.runtime.test_parity import CONVERSATIONS
from tests.support.oracle import assert_matches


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


def test_without_a_compiler_int8_is_refused(no_compiler):
    with pytest.raises(LoadError, match=r"int8.*C compiler"):
        create_backend(EngineConfig(device="cpu", quantization="int8"))


@pytest.mark.parametrize("device", ["npu", "cuda", "portable"])
def test_a_back_end_without_int8_says_so(device):
    with pytest.raises(LoadError, match=r"int8.*leave"):
        create_backend(EngineConfig(device=device, quantization="int8"))


@pytest.mark.parametrize(
    ("setting", "value"), [("quantization", "int8"), ("dtype", "bfloat16"), ("dtype", "float16")]
)
def test_products_that_would_be_emulated_give_way_with_a_warning(library, caplog, setting, value):
    products = create_backend(EngineConfig(device="cpu", **{setting: value})).describe()["products"]
    assert (products == value) == Products(value).are_in(library) != ("emulated" in caplog.text)


def test_threads_stay_within_the_cpu_quota(monkeypatch):
    threads = torch.get_num_threads()
    monkeypatch.setattr(factory, "count_cores", lambda: 3)
    try:
        torch.set_num_threads(8)
        backend = create_backend(EngineConfig(device="cpu"))
        assert backend.describe()["threads"] == "3"
        assert torch.get_num_threads() == 3
    finally:
        torch.set_num_threads(threads)
