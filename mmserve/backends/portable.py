"""The back end that runs plain torch on a CPU, one operator at a time. It is the oracle for the others."""

import math
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor

from mmserve.backends.base import Replay, Stamp, Tuning, run_eagerly
from mmserve.backends.cache import CacheShape, KVCache
from mmserve.backends.torch_layers import TorchLayers
from mmserve_vision.kernels import Event, SliceLimits

CACHE_BYTES = 768 * 2**20


class FinishedEvent:
    """On a CPU, work is done by the time that its launch returns."""

    def __init__(self) -> None:
        self._created = time.perf_counter()

    def seconds(self) -> float:
        return self._created

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class PortableBackend(TorchLayers):
    name = "portable"
    collectives = "gloo"
    tuning = Tuning(
        block_size=64,
        max_num_seqs=16,
        max_prefill_tokens=512,
        prefill_seconds=0.14,
        decode_share=0.1,
        slices=SliceLimits(batch_patches=1024, seconds=0.14, units=1000),
        is_asynchronous=False,
        head_start_share=0.8,
    )

    def describe(self) -> dict[str, str]:
        return {"threads": str(torch.get_num_threads()), "kernels": torch.backends.cpu.get_cpu_capability()}

    def serving(self) -> AbstractContextManager[object]:
        return nullcontext()

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        # Unlike torch's, NumPy's zeros take neither time nor memory until they are written.
        return torch.from_numpy(np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)).view(dtype).view(shape)

    def new_cache(self, shape: CacheShape, num_blocks: int) -> KVCache:
        return KVCache(shape, num_blocks, self.tuning.block_size, self.device, self.dtype)

    def total_bytes(self) -> float:
        # A core has no memory of its own, so more of them never make more room.
        return math.inf

    def cache_budget(self, run_largest_work: Callable[[], None], memory_share: float) -> int:
        return CACHE_BYTES

    def reserve(self, num_bytes: int, run_largest_work: Callable[[], None]) -> None:
        run_largest_work()

    def reserved_bytes(self) -> int:
        return 0

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    def row_buckets(self, max_rows: int) -> list[int]:
        # Nothing is captured, so padding would only cost time.
        return list(range(1, max_rows + 1))

    def capture(self, run: Callable[[], None], attends: bool) -> Replay:
        return run_eagerly(run, attends)

    def side_stream(self) -> AbstractContextManager[object]:
        return nullcontext()

    def record_event(self) -> Event:
        return FinishedEvent()

    def stamp(self) -> Stamp:
        return FinishedEvent()

    def adopt(self, tensors: list[Tensor], event: Event) -> None:
        pass  # there is one stream
