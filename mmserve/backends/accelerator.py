"""Streams, events, graphs and memory, for which `torch.npu` and `torch.cuda` have the same API."""

import gc
import sys
import time
from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mmserve.backends.base import Replay, Stamp, Tuning, run_eagerly
from mmserve.backends.cache import CacheShape, KVCache
from mmserve.backends.group import Group
from mmserve.backends.rungs import Operation
from mmserve.backends.torch_layers import TorchLayers
from mmserve.errors import LoadError
from mmserve_vision.kernels import Event, SliceLimits

ROW_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
# The KV cache's share of the memory left after the largest work. The rest is for fragmentation and large images.
CACHE_SHARE = 0.85
# How long the event loop may keep the device thread from the GIL. Python's 5 ms is several decode steps.
SWITCH_SECONDS = 0.0002
# Events are timed from a reference event, in float32 milliseconds. It is renewed before precision is lost.
ORIGIN_LIFE_SECONDS = 10


class Origin(NamedTuple):
    """A timed event, and when it fired on the host's clock."""

    event: Any
    seconds: float


class Accelerator(TorchLayers):
    tuning = Tuning(
        block_size=128,
        max_num_seqs=128,
        max_prefill_tokens=8192,
        prefill_seconds=0.15,
        decode_share=0.1,
        slices=SliceLimits(batch_patches=16384, seconds=0.003, units=8),
        is_asynchronous=True,
        gather_seconds=0.01,
        delivery_seconds=0.02,
    )

    def __init__(self, index: int, dtype: torch.dtype | None, group: Group) -> None:
        self._api: Any = getattr(torch, self.name)
        first = index - group.rank
        if first >= (count := self._api.device_count()):
            raise LoadError(
                f"there is no {self.name}:{first}, as this process sees {count}; pick a lower number"
            )
        if first + group.size > count:
            raise LoadError(
                f"a tensor-parallel size of {group.size} needs as many cards from {self.name}:{first} on, "
                f"and this process sees {count} in all; lower it"
            )
        self._api.set_device(index)
        dtype = dtype or (torch.bfloat16 if self._api.is_bf16_supported() else torch.float16)
        super().__init__(torch.device(self.name, index), dtype, group)
        self._side = self._api.Stream()
        self._origin: Origin | None = None
        self._main = self._api.current_stream()
        # By stream, because graphs that share a memory pool must not run at the same time.
        self._graph_pools: dict[object, object] = {}

    def describe(self) -> dict[str, str]:
        free, total = self._api.mem_get_info()
        return {
            "card": self._api.get_device_name(self.device.index),
            "memory": f"{free / 2**30:.1f} of {total / 2**30:.1f} GiB free",
        }

    @contextmanager
    def serving(self) -> Iterator[None]:
        interval = sys.getswitchinterval()
        threads = torch.get_num_threads()
        sys.setswitchinterval(SWITCH_SECONDS)
        torch.set_num_threads(1)  # the host only copies, and idle OpenMP threads spin
        gc.freeze()  # a full collection over the imported libraries would stall decode for about fifty steps
        try:
            yield
        finally:
            gc.unfreeze()
            torch.set_num_threads(threads)
            sys.setswitchinterval(interval)

    def new_cache(self, shape: CacheShape, num_blocks: int) -> KVCache:
        # A new cache needs new graphs, and a memory pool cannot be used again once its last graph is gone.
        self._graph_pools.pop(self._main, None)
        self._api.empty_cache()
        return self._allocate_cache(shape, num_blocks)

    @abstractmethod
    def _allocate_cache(self, shape: CacheShape, num_blocks: int) -> KVCache: ...

    def total_bytes(self) -> float:
        return float(self._api.mem_get_info()[1])

    def cache_budget(self, run_largest_work: Callable[[], None], memory_share: float) -> int:
        run_largest_work()
        self._api.synchronize()
        # The allocator still holds that run's peak, so it is not counted as free.
        free, total = self._api.mem_get_info()
        return int(min(free, total * memory_share - self.reserved_bytes()) * CACHE_SHARE)

    def reserve(self, num_bytes: int, run_largest_work: Callable[[], None]) -> None:
        num_bytes = min(num_bytes, self._api.mem_get_info()[0] // 2)
        ballast = torch.empty(num_bytes, dtype=torch.uint8, device=self.device)
        run_largest_work()
        del ballast  # the allocator keeps the freed memory for this stream

    def reserved_bytes(self) -> int:
        return int(self._api.memory_reserved(self.device.index))

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype).pin_memory()

    def upload(self, tensor: Tensor) -> Tensor:
        # A copy from pageable memory would wait for the stream. torch keeps the pinned one until it is read.
        return tensor.pin_memory().to(self.device, non_blocking=True)

    def row_buckets(self, max_rows: int) -> list[int]:
        return [rows for rows in ROW_BUCKETS if rows < max_rows] + [max_rows]

    def capture(self, run: Callable[[], None], attends: bool) -> Replay:
        if not (self.captures(Operation.DECODE_ATTENTION) if attends else self.uses_graphs):
            return run_eagerly(run, attends)
        run()  # a kernel loads on its first use, which a capture does not allow
        self.num_captures += 1
        stream = self._api.current_stream()
        try:
            # torch stays on its capture stream if ending the capture fails, and this brings it back.
            with self._api.stream(stream):
                return self._record(run, attends)
        except RuntimeError:
            self._graph_pools.pop(stream, None)  # the failed graph may have left it half released
            raise

    @property
    def _graph_pool(self) -> object:
        """For a graph that will be replayed on the current stream."""
        stream = self._api.current_stream()
        if stream not in self._graph_pools:
            self._graph_pools[stream] = self._api.graph_pool_handle()
        return self._graph_pools[stream]

    @abstractmethod
    def _record(self, run: Callable[[], None], attends: bool) -> Replay: ...

    def side_stream(self) -> AbstractContextManager[object]:
        context: AbstractContextManager[object] = self._api.stream(self._side)
        return context

    def record_event(self) -> Event:
        return self._recorded(enable_timing=False)

    def stamp(self) -> Stamp:
        if self._origin is None or time.perf_counter() - self._origin.seconds > ORIGIN_LIFE_SECONDS:
            origin = self._recorded(enable_timing=True)
            origin.synchronize()
            self._origin = Origin(origin, time.perf_counter())
        return TimedEvent(self._recorded(enable_timing=True), self._origin)

    def adopt(self, tensors: list[Tensor], event: Event) -> None:
        stream = self._api.current_stream()
        stream.wait_event(event)
        for tensor in tensors:
            # Otherwise the allocator could give the memory back to the side stream while this one reads it.
            tensor.record_stream(stream)

    def _recorded(self, *, enable_timing: bool) -> Event:
        event = self._api.Event(enable_timing=enable_timing)
        event.record()
        recorded: Event = event
        return recorded


class TimedEvent:
    def __init__(self, event: Event, origin: Origin) -> None:
        self._event = event
        self._origin = origin

    def query(self) -> bool:
        return self._event.query()

    def seconds(self) -> float:
        self._event.synchronize()
        return self._origin.seconds + float(self._origin.event.elapsed_time(self._event)) / 1000
