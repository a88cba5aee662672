"""The kernels' pool of threads, beside other work."""

import multiprocessing
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch

from mmserve.backends.cpu.backend import CpuBackend
from mmserve.backends.cpu.library import usable_libraries


@pytest.fixture
def multiply():
    """A product that is large enough for the helpers, of which there are more than cores."""
    library = next(usable_libraries())
    x, weight = torch.randn(2, 200, 300, generator=torch.Generator().manual_seed(0))
    layers = [CpuBackend(library).linear(weight) for _ in range(2)]  # each with scratch space of its own
    library.c.mm_set_threads(1)
    expected = layers[0](x).numpy()
    assert library.c.mm_set_threads(5) == 5
    yield lambda index=0: (layers[index](x).numpy() == expected).all()
    library.c.mm_set_threads(1)


def test_two_engines_share_the_helpers(multiply):
    with ThreadPoolExecutor(2) as callers:
        assert all(callers.map(lambda index: all(multiply(index) for _ in range(30)), range(2)))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_no_call_waits_for_a_helper_that_gets_no_core(multiply):
    """A forked child has none of its parent's helpers."""
    assert multiply()
    time.sleep(0.2)  # so that no helper holds a lock
    context = multiprocessing.get_context("fork")
    is_right = context.Value("b")
    child = context.Process(target=lambda: setattr(is_right, "value", int(multiply())))
    child.start()
    child.join(20)
    child.kill()
    assert is_right.value


def test_idle_helpers_sleep(multiply):
    assert multiply()
    threads = [psutil.Process(thread.id) for thread in psutil.Process().threads()]
    deadline = time.monotonic() + 10
    while sum(thread.status() == psutil.STATUS_RUNNING for thread in threads) > 1:
        assert time.monotonic() < deadline
        time.sleep(0.01)
