import os
from pathlib import Path

import pytest

from mmserve.backends.cpu import factory
from mmserve.backends.cpu.build import LIBRARIES
from mmserve.backends.cpu.library import usable_libraries

# CI points this at a build with sanitizers.
FOLDER = Path(os.environ.get("MMSERVE_TEST_KERNELS", LIBRARIES))


@pytest.fixture(
    params=list(usable_libraries(FOLDER)) or [None], ids=lambda found: found and found.instruction_set
)
def library(request, monkeypatch):
    """Each instruction set that this machine has. Engines get it too."""
    assert request.param, "the kernels are not built: install a C compiler, and then the project again"
    monkeypatch.setattr(factory, "usable_libraries", lambda: iter([request.param]))
    return request.param
