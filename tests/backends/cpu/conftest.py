import os
from pathlib import Path

import pytest

from mmserve.backends.cpu import factory
from mmserve.backends.cpu.build import LIBRARIES
from mmserve.backends.cpu.library import usable_libraries
from tests.backends.cpu.emulated.bridge import EmulatedLibrary

# CI points this at a build with sanitizers.
FOLDER = Path(os.environ.get("MMSERVE_TEST_KERNELS", LIBRARIES))
# A command that runs emulated/guest.c on a library for another CPU. See .ci/arm.
EMULATOR = os.environ.get("MMSERVE_TEST_EMULATOR")
LIBRARIES_HERE = list(usable_libraries(FOLDER)) or [None]


@pytest.fixture(
    params=[None] if EMULATOR else LIBRARIES_HERE, ids=lambda found: found and found.instruction_set
)
def library(request, monkeypatch):
    """Each instruction set that this machine has, or else the emulated one. Engines get it too."""
    found = request.param
    if EMULATOR:
        found = EmulatedLibrary(EMULATOR, monkeypatch)
        request.addfinalizer(found.process.communicate)
        assert found.features.is_supported
    assert found, "the kernels are not built: install a C compiler, and then the project again"
    monkeypatch.setattr(factory, "usable_libraries", lambda: iter([found]))
    return found
