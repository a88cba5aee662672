import os
from pathlib import Path

import pytest
import torch
from hypothesis import settings

import mmserve
from tests.support.checkpoints import save_idefics3
from tests.support.oracle import Oracle
from tests.support.servers import serving

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

if "PYTEST_XDIST_WORKER" in os.environ:
    # A waiting OpenMP thread spins on the core that another worker needs.
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    """The slowest file goes first, or one worker would finish it alone."""
    items.sort(key=lambda item: item.path.name != "test_real_model.py")


@pytest.fixture(scope="session")
def tiny_vlm(tmp_path_factory):
    return save_idefics3(tmp_path_factory.mktemp("idefics3"))


@pytest.fixture(scope="session")
def oracle(tiny_vlm):
    return Oracle(tiny_vlm)


@pytest.fixture(scope="session")
async def engine(tiny_vlm):
    async with mmserve.Engine(tiny_vlm, device="cpu", overlap=True) as engine:
        yield engine


@pytest.fixture(scope="session")
def server(tiny_vlm):
    with serving(
        tiny_vlm, "--device", "cpu", "--served-model-name", "mineru", "--max-body-mb", "2"
    ) as server:
        yield server


@pytest.fixture(scope="session")
def pages():
    if not (folder := os.environ.get("MMSERVE_TEST_PAGES")):
        pytest.skip("MMSERVE_TEST_PAGES names no folder of reference pages")
    return Path(folder)
