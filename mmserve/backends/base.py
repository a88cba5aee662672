"""The back-end interface. What is abstract here differs between devices, so each must implement it."""

import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from mmserve.backends.cache import CacheShape, KVCache
from mmserve.backends.group import ALONE, Group
from mmserve.backends.recurrent import RecurrentCache, RecurrentShape
from mmserve.backends.rungs import WITHOUT_GRAPH, Operation
from mmserve.backends.step import Caches, DecoderParts, SamplerBuffers, StepCompiler, SummingLayer
from mmserve_vision.kernels import Activation, Event, Layer, Norm, SliceLimits

# Runs a captured function again, given this step's KV lengths.
Replay = Callable[[list[int]], None]


@dataclass(frozen=True, kw_only=True)
class Tuning:
    """A device's defaults, and the sizes of its units of work."""

    block_size: int
    max_num_seqs: int
    max_prefill_tokens: int
    prefill_seconds: float  # how long one prefill pass should take while other requests are decoding
    decode_share: float
    slices: SliceLimits
    is_asynchronous: bool  # launches return before the work is done
    # How long a small image may wait for others to batch with, for each running stream. An eager pass costs
    # the host the same however little it holds, so under load a short wait saves time.
    gather_seconds: float = 0.0
    # How long tokens in mid-reply may wait for later ones. Each delivery takes the GIL from the device thread.
    delivery_seconds: float = 0.0
    # Decode's share for the first task of a burst. It suits a device that does one thing at a time.
    head_start_share: float = 0.0
    draft_widths: tuple[int, ...] = (4, 8)  # each is a graph for every row bucket that may draft
    # Each is a graph too, on a device whose ladders have the operation. All are in rising order.
    kv_buckets: tuple[int, ...] = ()  # constant KV lengths for masked decode, below the longest context
    prefill_budgets: tuple[int, ...] = ()  # tokens
    vision_budgets: tuple[int, ...] = ()  # patches
    # What the device's attention takes at most, in one call.
    max_rows: int = sys.maxsize
    max_keys: int = sys.maxsize  # in one sequence
    max_masked_places: int = sys.maxsize  # rows times width, in masked decode
    # The cache must have as many blocks as a call's lengths claim together, even if its rows share them.
    counts_blocks: bool = False


class Stamp(Protocol):
    """A timed point in a stream's work."""

    def query(self) -> bool: ...
    def seconds(self) -> float:
        """Waits until the stream gets there, and returns that time on the clock of `time.perf_counter`."""


class Backend(ABC):
    name: ClassVar[str]
    collectives: ClassVar[str]  # torch.distributed's name for the library between ranks
    tuning: Tuning
    visibility_variable: str | None = None  # lists the cards that a process may see
    padding_slot = 0  # where padding rows write their KV
    # For each operation that the self-check covers, the ways to run it, best first.
    ladders: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def __init__(self, device: torch.device, dtype: torch.dtype, group: Group = ALONE) -> None:
        self.device = device
        self.dtype = dtype
        self.group = group
        self.rungs = {operation: ladder[0] for operation, ladder in self.ladders.items()}
        self.num_captures = 0

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Versions and settings, for a bug report."""

    @abstractmethod
    def serving(self) -> AbstractContextManager[object]:
        """Holds the process-wide settings that this device needs while requests run."""

    def adapt(  # noqa: B027 (most devices take any shape)
        self, shape: CacheShape, recurrent: RecurrentShape | None, *, is_checked: bool
    ) -> None:
        """Steps down from the rungs that are known not to take this model.

        Unless a self-check follows, it also does from those that only a check could vouch for.
        """

    @contextmanager
    def joined(self, meeting_place: str) -> Iterator[None]:
        """Joins the other ranks of `group`, which divide the host's cores between them."""
        threads = torch.get_num_threads()
        torch.set_num_threads(max(1, threads // self.group.size))
        try:
            with self.group.joined(self.collectives, meeting_place):
                yield
        finally:
            torch.set_num_threads(threads)

    # Layers. Each takes weights as the checkpoint holds them, and packs them as it likes.

    @abstractmethod
    def place(self, weight: Tensor) -> Tensor:
        """A copy on the device, in the activations' dtype."""

    @abstractmethod
    def embedding(self, weight: Tensor) -> Layer:
        """The layer takes token ids, [T], and returns [T, width]."""

    @abstractmethod
    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Layer:
        """For the decoder, which mostly multiplies a few rows and is bound by reading the weights."""

    def precise_linear(self, weight: Tensor, bias: Tensor | None = None) -> Layer:
        """A `linear` whose rounding errors would reach the reply most directly, so it is never quantised."""
        return self.linear(weight, bias)

    @abstractmethod
    def summing_linear(self, weight: Tensor) -> SummingLayer:
        """A linear layer whose inputs are divided between the ranks."""

    @abstractmethod
    def bulk_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Layer:
        """For towers, which multiply many rows and are bound by arithmetic."""

    @abstractmethod
    def activation(self, name: Activation) -> Layer: ...

    @abstractmethod
    def rms_norm(self, weight: Tensor, eps: float) -> Norm: ...

    @abstractmethod
    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Norm: ...

    @abstractmethod
    def swiglu(self, gate_up: Tensor) -> Tensor:
        """[T, 2 * n] -> [T, n]: SiLU of the first half, times the second."""

    @abstractmethod
    def rotary_order(self, head_dim: int) -> Tensor:
        """The order in which RoPE on this device wants a query or key head's channels."""

    @abstractmethod
    def rotation(self, angles: Tensor) -> Layer:
        """A tower's RoPE. angles: [T, D / 2] float32. The layer takes [T, heads, D], and may overwrite it."""

    @abstractmethod
    def segment_attention(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float) -> Tensor:
        """Full attention within each run of `lengths`. q, k, v and the result: [T, heads, D]."""

    @abstractmethod
    def masked_attention(self, q: Tensor, k: Tensor, v: Tensor, hidden: Tensor, scale: float) -> Tensor:
        """Attention that a graph can hold. q and the result: [T, heads, D]; k, v: [T, kv_heads, D].

        hidden: [T, T], True where a query must not see a key.
        """

    @abstractmethod
    def argmax(self, x: Tensor) -> Tensor:
        """Along the last axis."""

    @abstractmethod
    def largest(self, x: Tensor, count: int) -> Tensor:
        """The `count` largest values along the last axis, in descending order."""

    def compile_step(
        self, decoder: DecoderParts, caches: Caches, sampler: SamplerBuffers
    ) -> StepCompiler | None:
        """For a back end that has one kernel for a whole decode step. The others run it layer by layer."""
        return None

    # Memory

    @abstractmethod
    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor: ...

    @abstractmethod
    def new_cache(self, shape: CacheShape, num_blocks: int) -> KVCache: ...

    @abstractmethod
    def new_recurrent_cache(self, shape: RecurrentShape, max_rows: int, max_width: int) -> RecurrentCache: ...

    def state_bytes(self, shape: RecurrentShape, max_width: int) -> int:
        """Of one row of a recurrent cache."""
        return shape.state_bytes

    @abstractmethod
    def total_bytes(self) -> float:
        """The size of the device's own memory."""

    @abstractmethod
    def cache_budget(self, run_largest_work: Callable[[], None], memory_share: float) -> int:
        """Bytes that the KV cache may take. A device that sizes it from free memory runs the work first."""

    @abstractmethod
    def reserve(self, num_bytes: int, run_largest_work: Callable[[], None]) -> None:
        """Runs the work, and has the allocator keep its peak and `num_bytes` more for the current stream."""

    @abstractmethod
    def reserved_bytes(self) -> int:
        """Device memory that the allocator holds. Any thread may ask."""

    @abstractmethod
    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeroed host memory that can be copied to or from the device without waiting."""

    @abstractmethod
    def upload(self, tensor: Tensor) -> Tensor:
        """The tensor on the device, in its own dtype, without waiting for the stream."""

    # Streams and graphs

    def captures(self, operation: Operation) -> bool:
        return self.rungs.get(operation) in WITHOUT_GRAPH

    @property
    def uses_graphs(self) -> bool:
        return self.captures(Operation.MASKED_DECODE) or self.captures(Operation.DECODE_ATTENTION)

    def stop_capturing(self, operation: Operation) -> None:
        if self.captures(operation):
            self.rungs[operation] = WITHOUT_GRAPH[self.rungs[operation]]

    def stop_using_graphs(self) -> None:
        self.rungs = {operation: WITHOUT_GRAPH.get(rung, rung) for operation, rung in self.rungs.items()}

    @abstractmethod
    def row_buckets(self, max_rows: int) -> list[int]:
        """The batch sizes that a decode step is padded to, in rising order."""

    @abstractmethod
    def capture(self, run: Callable[[], None], attends: bool) -> Replay:
        """Records `run`, which reads and writes only tensors that outlive it, for the current stream.

        `attends`: it attends over each row's own KV length, which the replay is given.
        """

    @abstractmethod
    def side_stream(self) -> AbstractContextManager[object]:
        """Work launched inside it runs beside the main stream's."""

    @abstractmethod
    def record_event(self) -> Event:
        """Marks the end of what has been launched on the current stream."""

    @abstractmethod
    def stamp(self) -> Stamp:
        """Like `record_event`, but timed, which costs more."""

    @abstractmethod
    def adopt(self, tensors: list[Tensor], event: Event) -> None:
        """Makes side-stream results, complete at `event`, safe to use on the current stream."""


def run_eagerly(run: Callable[[], None], attends: bool) -> Replay:
    """Takes the place of `Backend.capture` where nothing is recorded."""
    return lambda kv_lengths: run()
