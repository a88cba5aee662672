"""Chooses the CPU back end for an engine's settings, and says so where that costs speed."""

import logging

import torch

from mmserve.backends.base import Backend
from mmserve.backends.cpu.backend import NOT_COMPILED, CpuBackend
from mmserve.backends.cpu.compiled import CompiledBackend
from mmserve.backends.cpu.layers import Products
from mmserve.backends.cpu.library import usable_libraries
from mmserve.backends.group import Group
from mmserve.backends.portable import PortableBackend
from mmserve.config import EngineConfig
from mmserve.errors import LoadError
from mmserve.host.cores import count_cores

logger = logging.getLogger(__name__)


def create_cpu_backend(config: EngineConfig, group: Group) -> Backend:
    # torch counts the machine's cores, of which a container's quota may allow far fewer.
    torch.set_num_threads(min(torch.get_num_threads(), count_cores()))
    dtype = torch.float32 if config.dtype == "auto" else getattr(torch, config.dtype)
    device = torch.device("cpu")
    if config.device == "portable" or dtype == torch.float16:
        if config.quantization:
            raise LoadError(
                f"{config.quantization} runs only with device cpu and dtype auto; leave one of them out"
            )
        return PortableBackend(device, dtype, group)
    if (library := next(usable_libraries(), None)) is None:
        if config.quantization:
            raise LoadError(f"there is no {config.quantization}: {NOT_COMPILED}")
        logger.warning("%s", NOT_COMPILED)
        return (CpuBackend if dtype == torch.float32 else PortableBackend)(device, dtype, group)
    if config.quantization:
        return CompiledBackend(library, Products.INT8, group)
    if dtype == torch.bfloat16 and library.features.has_bfloat16:
        return CompiledBackend(library, Products.BFLOAT16, group)
    if dtype == torch.bfloat16:
        logger.warning(
            "bfloat16 would be emulated on this CPU, so it computes in float32, which is faster here"
        )
    return CompiledBackend(library, Products.EXACT, group)
