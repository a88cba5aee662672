"""The back-end interface, implemented in plain torch. It is the oracle that the tuned back ends override."""

import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from typing import ClassVar, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.backends.cache import CacheShape, KVCache, rotate_halves
from mmserve.backends.group import ALONE, Group
from mmserve_vision.kernels import Activation, Event, Layer, Norm, SliceLimits

# Runs a captured function again, given this step's KV lengths.
Replay = Callable[[list[int]], None]
# (this rank's columns of the input, whether the step is a decode step) -> the output, summed over ranks
SummingLayer = Callable[[Tensor, bool], Tensor]

QUICK_GELU_SLOPE = 1.702
ACTIVATIONS: dict[Activation, Layer] = {
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "quick_gelu": lambda x: x * torch.sigmoid(QUICK_GELU_SLOPE * x),
}


@dataclass(frozen=True)
class Tuning:
    """A device's defaults, and the sizes of its units of work."""

    block_size: int
    max_num_seqs: int
    max_prefill_tokens: int
    prefill_seconds: float  # aim for one pass while streams are live
    decode_share: float
    slices: SliceLimits
    is_asynchronous: bool  # launches return before the work is done
    # How long small images may wait for company, for each running stream. An eager pass costs the host the
    # same however little it holds, so under load a short wait is repaid.
    gather_seconds: float = 0.0
    # How long tokens in mid-reply may wait for later ones. Each delivery takes the GIL from the device thread.
    delivery_seconds: float = 0.0
    draft_widths: tuple[int, ...] = (4, 8)  # each is a graph for every row bucket that may draft


class Stamp(Protocol):
    """A point in a stream's work."""

    def query(self) -> bool: ...
    def seconds(self) -> float:
        """When the stream got there, on the clock of `time.perf_counter`. Waits for that."""


class FinishedEvent:
    def __init__(self) -> None:
        self._created = time.perf_counter()

    def seconds(self) -> float:
        return self._created

    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class Backend:
    name = "portable"
    collectives = "gloo"
    visibility_variable: str | None = None  # lists the cards that a process may see
    cache_type = KVCache
    padding_slot = 0  # where padding rows write their KV
    tuning = Tuning(
        block_size=64,
        max_num_seqs=16,
        max_prefill_tokens=512,
        prefill_seconds=0.14,
        decode_share=0.1,
        slices=SliceLimits(batch_patches=1024, seconds=0.14, units=1000),
        is_asynchronous=False,
    )

    # For each operation that the self-check covers, the ways to run it, best first.
    ladders: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def __init__(self, device: torch.device, dtype: torch.dtype, group: Group = ALONE) -> None:
        self.device = device
        self.dtype = dtype
        self.group = group
        self.rungs = {operation: ladder[0] for operation, ladder in self.ladders.items()}
        self.num_captures = 0

    def describe(self) -> dict[str, str]:
        """Versions and settings, for a bug report."""
        return {"threads": str(torch.get_num_threads()), "kernels": torch.backends.cpu.get_cpu_capability()}

    def serving(self) -> AbstractContextManager[object]:
        """Holds the process-wide settings that this device needs while requests run."""
        return nullcontext()

    @contextmanager
    def joined(self, meeting_place: str) -> Iterator[None]:
        """Meets the other ranks of `group`. On a CPU they divide the cores."""
        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, threads // self.group.size))
        try:
            with self.group.joined(self.collectives, meeting_place):
                yield
        finally:
            torch.set_num_threads(threads)

    # Layers. Each takes weights as the checkpoint holds them, and packs them as it likes.

    def place(self, weight: Tensor) -> Tensor:
        # Always a copy: a view would keep the whole checkpoint file mapped.
        return weight.to(self.device, self.dtype, copy=True, memory_format=torch.contiguous_format)

    def embedding(self, weight: Tensor) -> Layer:
        return partial(self.place(weight).index_select, 0)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Layer:
        """For the decoder, which mostly multiplies a few rows and is bound by reading the weights."""
        return partial(F.linear, weight=self.place(weight), bias=None if bias is None else self.place(bias))

    def summing_linear(self, weight: Tensor) -> SummingLayer:
        linear = self.linear(weight)
        total = self.group.sum
        return lambda x, is_decode: total(linear(x))

    def bulk_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Layer:
        """For towers, which multiply many rows and are bound by arithmetic."""
        linear = self.linear(weight, bias)
        if activation is None:
            return linear
        activate = self.activation(activation)
        return lambda x: activate(linear(x))

    def activation(self, name: Activation) -> Layer:
        return ACTIVATIONS[name]

    def rms_norm(self, weight: Tensor, eps: float) -> Norm:
        weight = self.place(weight)
        return add_then(lambda x: F.rms_norm(x, weight.shape, weight, eps))

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Norm:
        weight = self.place(weight)
        bias = self.place(bias)
        return add_then(lambda x: F.layer_norm(x, weight.shape, weight, bias, eps))

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, dim=-1)
        return F.silu(gate) * up

    def rotary_order(self, head_dim: int) -> Tensor:
        """The order in which the cache wants a query or key head's channels."""
        return torch.arange(head_dim)

    def rotation(self, angles: Tensor) -> Layer:
        """A tower's RoPE. angles: [T, D / 2] float32. The layer takes [T, heads, D], and may overwrite it."""
        return partial(rotate_halves, cos=angles.cos()[:, None], sin=angles.sin()[:, None])

    def segment_attention(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float) -> Tensor:
        """Full attention within each run of `lengths`. q, k, v and the result: [T, heads, D]."""
        outputs = []
        start = 0
        for length, run in groupby(lengths):
            end = start + length * len(list(run))
            q_run, k_run, v_run = (x[start:end].unflatten(0, (-1, length)).transpose(1, 2) for x in (q, k, v))
            out = F.scaled_dot_product_attention(q_run, k_run, v_run, scale=scale)
            outputs.append(out.transpose(1, 2).flatten(0, 1))
            start = end
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def argmax(self, x: Tensor) -> Tensor:
        return x.argmax(-1)

    def sort_descending(self, x: Tensor) -> Tensor:
        return x.sort(dim=-1, descending=True).values

    # Memory

    def new_cache(self, shape: CacheShape, num_blocks: int) -> KVCache:
        return self.cache_type(shape, num_blocks, self.tuning.block_size, self.device, self.dtype)

    def total_bytes(self) -> float:
        """The device's own memory. Cores have none, so more of them never make more room."""
        return math.inf

    def cache_budget(self, run_largest_work: Callable[[], None], memory_share: float) -> int:
        """Bytes that the KV cache may take. A device that sizes it from free memory runs the work first."""
        return 768 * 2**20

    def reserve(self, num_bytes: int, run_largest_work: Callable[[], None]) -> None:
        """Run the work, and have the allocator keep its peak and `num_bytes` more for the current stream."""
        run_largest_work()

    def reserved_bytes(self) -> int:
        """Device memory that the allocator holds. Any thread may ask."""
        return 0

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Host memory that can be copied to or from the device without waiting."""
        return torch.zeros(shape, dtype=dtype)

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.device)

    # Streams and graphs

    @property
    def uses_graphs(self) -> bool:
        return self.rungs.get("decode attention", "").endswith("graph")

    def stop_using_graphs(self) -> None:
        self.rungs = {operation: rung.replace("graph", "eager") for operation, rung in self.rungs.items()}

    def row_buckets(self, max_rows: int) -> list[int]:
        """AttentionBatch sizes that get a decode graph. Where nothing is captured, padding would only cost time."""
        return list(range(1, max_rows + 1))

    def capture(self, run: Callable[[], None], attends: bool) -> Replay:
        """Record `run`, which reads and writes only tensors that outlive it. `attends`: it reads the cache."""
        return run_eagerly(run, attends)

    def side_stream(self) -> AbstractContextManager[object]:
        return nullcontext()

    def record_event(self) -> Event:
        """Marks the end of what has been launched on the current stream."""
        return FinishedEvent()

    def stamp(self) -> Stamp:
        """Like `record_event`, but timed, which costs more."""
        return FinishedEvent()

    def adopt(self, tensors: list[Tensor], event: Event) -> None:
        """Make side-stream results, complete at `event`, safe to use on the current stream."""


def run_eagerly(run: Callable[[], None], attends: bool) -> Replay:
    return lambda kv_lengths: run()


def add_then(normalise: Layer) -> Norm:
    def norm(x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
        total = x if residual is None else x + residual
        return normalise(total), total

    return norm
