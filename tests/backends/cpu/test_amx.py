"""The products that oneDNN would run on AMX, and the choice of them. Here torch runs them on what it has."""

import pytest
import torch

from mmserve.backends.cpu import amx
from mmserve.backends.cpu.backend import CpuBackend
from mmserve.backends.cpu.layers import Products
from mmserve.backends.cpu.library import usable_libraries
from mmserve.backends.cpu.memory import Memory
from tests.backends.cpu.test_kernels import ORACLE, relative_error, require


@pytest.fixture
def best_library():
    library = next(usable_libraries())
    require(library, Products.INT8)
    return library


@pytest.mark.parametrize(("products", "error"), [(Products.INT8, 0.02), (Products.BFLOAT16, 0.005)])
def test_many_rows(best_library, products, error):
    generator = torch.Generator().manual_seed(0)
    x, weight = (torch.randn(rows, 70, generator=generator) for rows in (amx.MIN_ROWS + 1, 37))
    bias = 5 * x[0, :37]
    actual = amx.AmxLinear(best_library, Memory(), products, weight, bias, "gelu_tanh")(x)
    assert actual.dtype == torch.float32
    assert relative_error(actual, ORACLE.bulk_linear(weight, bias, "gelu_tanh")(x)) < error


def exact(x, weight):
    return x.int() @ weight.int()


def failing(x, weight):
    raise RuntimeError("could not create a primitive")


@pytest.mark.parametrize(
    ("has_amx", "product", "seconds", "is_chosen", "warning"),
    [
        (True, exact, 0.5, True, ""),
        (True, exact, 0.9, False, ""),
        (False, exact, 0.5, False, ""),
        (True, failing, 0.5, False, "could not create"),
        (True, lambda x, weight: exact(x, weight).clamp(max=2**12), 0.5, False, "is off by"),
    ],
    ids=["faster", "barely faster", "absent", "failing", "wrong"],
)
def test_it_is_chosen_only_if_right_and_faster(
    best_library, monkeypatch, caplog, has_amx, product, seconds, is_chosen, warning
):
    for name in ("TRIAL_ROWS", "TRIAL_INPUTS", "TRIAL_OUTPUTS"):
        monkeypatch.setattr(amx, name, amx.MIN_ROWS)
    monkeypatch.setattr(amx, "has_amx", lambda: has_amx)
    monkeypatch.setattr(torch, "_int_mm", product)
    monkeypatch.setattr(amx, "best_seconds", lambda layer, x: seconds if type(layer) is amx.AmxLinear else 1)
    backend = CpuBackend(best_library, Products.INT8)
    assert isinstance(backend.bulk_linear(torch.ones(3, 3)), amx.AmxLinear) == is_chosen
    assert ("AMX" in backend.describe()["kernels"]) == is_chosen
    assert warning in caplog.text and bool(caplog.text) == bool(warning)
