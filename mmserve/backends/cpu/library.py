"""Loads the C kernels that suit this CPU. cffi releases the GIL for each call."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import torch
from cffi import FFI
from torch import Tensor

from mmserve.backends.cpu.build import INSTRUCTION_SETS, LIBRARIES, SOURCES, library_path

C_TYPES = {torch.float32: "float *", torch.int32: "int32_t *", torch.int64: "int64_t *", torch.bool: "bool *"}

ffi: Any = FFI()


@cache
def read_header() -> None:
    ffi.cdef((SOURCES / "kernels.h").read_text())


def pointer(tensor: Tensor | None) -> Any:
    """It does not keep the tensor alive. It is typed, so that cffi refuses a tensor of the wrong dtype."""
    if tensor is None:
        return ffi.NULL
    assert tensor.is_contiguous()
    return ffi.cast(C_TYPES.get(tensor.dtype, "void *"), tensor.data_ptr())


class Library:
    def __init__(self, instruction_set: str, path: Path) -> None:
        read_header()
        self.instruction_set = instruction_set
        # It is never unloaded, since its threads outlive this object.
        self.c = ffi.dlopen(str(path), ffi.RTLD_NOW | ffi.RTLD_NODELETE)
        self.features = self.c.mm_features()


def usable_libraries(folder: Path = LIBRARIES) -> Iterator[Library]:
    """Those that were built and that this CPU can run, the fastest first."""
    for instruction_set in INSTRUCTION_SETS:
        if (path := library_path(folder, instruction_set)).exists():
            library = Library(instruction_set, path)
            if library.features.is_supported:
                yield library
