"""Everything that differs between devices. No file outside this package asks which device it is on."""

import re

import torch

from mmserve.backends.base import Backend
from mmserve.backends.cpu.backend import CpuBackend
from mmserve.backends.cuda import CudaBackend
from mmserve.backends.group import Group
from mmserve.backends.npu.backend import NpuBackend, npu_is_present
from mmserve.backends.portable import PortableBackend
from mmserve.config import EngineConfig
from mmserve.errors import LoadError

DEVICE = re.compile(r"auto|cpu|portable|(?P<kind>npu|ascend|cuda)(:(?P<index>\d{1,2}))?")


def create_backend(config: EngineConfig, rank: int = 0, first_card: int = 0) -> Backend:
    """Call it on the thread that will launch the work: the current device is per thread."""
    if not (device := DEVICE.fullmatch(config.device)):
        raise LoadError(
            f"there is no back end for device {config.device!r}; use auto, cpu, cuda[:N] or npu[:N]"
        )
    kind = device["kind"]
    if config.device == "auto":
        kind = "cuda" if torch.cuda.is_available() else "npu" if npu_is_present() else None
    dtype = None if config.dtype == "auto" else getattr(torch, config.dtype)
    group = Group(rank, config.tensor_parallel_size or 1)
    if kind:
        backend = (CudaBackend if kind == "cuda" else NpuBackend)(
            int(device["index"] or first_card) + rank, dtype, group
        )
        if not config.graphs:
            backend.stop_using_graphs()
        return backend
    dtype = dtype or torch.float32
    # The tuned kernels are float32 only.
    tuned = config.device != "portable" and dtype == torch.float32
    return (CpuBackend if tuned else PortableBackend)(torch.device("cpu"), dtype, group)


def resolve_dtype(config: EngineConfig) -> str:
    """The name of the dtype that an engine with these settings computes in. It depends on the card."""
    if config.dtype != "auto":
        return config.dtype
    return str(create_backend(config).dtype).removeprefix("torch.")
