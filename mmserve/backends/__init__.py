"""Everything that differs between devices. No file outside this package asks which device it is on."""

import torch

from mmserve.backends.cpu import CpuBackend
from mmserve.backends.portable import Backend
from mmserve.config import EngineConfig
from mmserve.errors import LoadError


def create_backend(config: EngineConfig) -> Backend:
    dtype = torch.float32 if config.dtype == "auto" else getattr(torch, config.dtype)
    if config.device not in ("auto", "cpu", "portable"):
        raise LoadError(f"there is no back end for device {config.device!r}; use auto or cpu")
    # The tuned kernels are float32 only.
    tuned = config.device != "portable" and dtype == torch.float32
    return (CpuBackend if tuned else Backend)(torch.device("cpu"), dtype)
