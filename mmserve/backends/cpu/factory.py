"""Chooses the CPU back end for an engine's settings, and says so where that costs speed."""

import logging

import torch

from mmserve.backends.base import Backend
from mmserve.backends.cpu.backend import CpuBackend
from mmserve.backends.cpu.layers import Products
from mmserve.backends.cpu.library import usable_libraries
from mmserve.backends.group import Group
from mmserve.backends.portable import PortableBackend
from mmserve.config import EngineConfig
from mmserve.errors import LoadError
from mmserve.host.cores import count_cores

logger = logging.getLogger(__name__)

NOT_COMPILED = (
    "the CPU kernels are not built, so the model runs on plain torch, which is slower; "
    "install a C compiler (gcc or clang), and then mmserve again"
)
ROUNDED_PRODUCTS = {"int8": Products.INT8, "bfloat16": Products.BFLOAT16, "float16": Products.FLOAT16}


class UncompiledBackend(PortableBackend):
    def describe(self) -> dict[str, str]:
        return super().describe() | {"kernels": NOT_COMPILED}


def create_cpu_backend(config: EngineConfig, group: Group) -> Backend:
    # torch counts the machine's cores, of which a container's quota may allow far fewer.
    torch.set_num_threads(min(torch.get_num_threads(), count_cores()))
    dtype = torch.float32 if config.dtype == "auto" else getattr(torch, config.dtype)
    device = torch.device("cpu")
    if config.device == "portable":
        if config.quantization:
            raise LoadError(f"{config.quantization} runs only with device cpu; leave one of them out")
        return PortableBackend(device, dtype, group)
    if (library := next(usable_libraries(), None)) is None:
        if config.quantization:
            raise LoadError(f"there is no {config.quantization}: {NOT_COMPILED}")
        logger.warning("%s", NOT_COMPILED)
        return UncompiledBackend(device, dtype, group)
    products = ROUNDED_PRODUCTS.get(config.quantization or config.dtype, Products.EXACT)
    if not products.are_in(library):
        logger.warning(
            "%s would be emulated on this CPU, so it computes in float32, which is faster here",
            products.value,
        )
        products = Products.EXACT
    return CpuBackend(library, products, group)
