"""The Ascend back end. It has run on the stand-in under tests/backends/npu, and never on a card."""

import importlib
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from enum import StrEnum
from functools import cached_property, partial
from itertools import accumulate
from typing import Any, ClassVar

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from mmserve.backends.accelerator import Accelerator
from mmserve.backends.base import Replay, SummingLayer
from mmserve.backends.cache import AttentionBatch, CacheShape, KVCache, Read, Write
from mmserve.backends.group import Group
from mmserve.backends.rungs import Operation, Rung
from mmserve.errors import LoadError
from mmserve.host.preflight import ASCEND_DEFAULTS, import_torch_npu
from mmserve_vision.kernels import Activation, Layer, Norm

logger = logging.getLogger(__name__)

MASK_SIZE = 2048  # the causal mask is this size whatever the lengths
ALIGN_TO_LAST_KEY = 3  # the `sparse_mode` for a causal mask over a sequence that has a history
MAX_VISION_SEGMENTS = 1000  # in one call
FUSED_GROUP_SIZES = (2, 4, 8)

REPORTED_SETTINGS = (
    *ASCEND_DEFAULTS,
    "PYTORCH_ALLOC_CONF",
    "ASCEND_LAUNCH_BLOCKING",
    "PER_STREAM_QUEUE",
    "ASCEND_RT_VISIBLE_DEVICES",
    "ASCEND_HOME_PATH",
)
# Settings under which no graph can be captured, as (variable, part of its value).
CAPTURE_BREAKERS = (
    ("TASK_QUEUE_ENABLE", "2"),
    ("ASCEND_LAUNCH_BLOCKING", "1"),
    ("PYTORCH_NPU_ALLOC_CONF", "pin_memory_expandable_segments:True"),
    ("PYTORCH_ALLOC_CONF", "pin_memory_expandable_segments:True"),
)


class Layout(StrEnum):
    TND = "TND"  # [tokens, heads, head_dim], with the sequences packed
    BSH = "BSH"  # [sequences, tokens, heads * head_dim]


LAYOUTS: dict[str, Layout] = {
    **dict.fromkeys((Rung.TND, Rung.TND_GRAPH, Rung.TND_EAGER), Layout.TND),
    **dict.fromkeys((Rung.BSH, Rung.BSH_GRAPH, Rung.BSH_EAGER), Layout.BSH),
}


def npu_is_present() -> bool:
    if not import_torch_npu():
        return False
    if not (is_present := bool(importlib.import_module("torch_npu").npu.is_available())):
        logger.warning("torch_npu is installed but finds no card")
    return is_present


class NpuCache(KVCache):
    def __init__(self, shape: CacheShape, num_blocks: int, backend: "NpuBackend") -> None:
        self.shape = shape
        self.block_size = backend.tuning.block_size
        self._backend = backend
        size = (num_blocks, self.block_size, shape.num_kv_heads, shape.head_dim)
        # A tensor for each layer, so that no kernel sees an offset into tens of gigabytes.
        self.keys, self.values = (
            [torch.zeros(size, device=backend.device, dtype=backend.dtype) for _ in range(shape.num_layers)]
            for _ in range(2)
        )
        self._pages = [(k.flatten(2), v.flatten(2)) for k, v in zip(self.keys, self.values, strict=True)]
        self._causal_mask = backend.causal_mask

    def clear(self, blocks: list[int]) -> None:
        indices = self._backend.upload(torch.tensor(sorted(set(blocks))))
        zeros = self.keys[0].new_zeros(len(indices), *self.keys[0].shape[1:])
        for half in (*self.keys, *self.values):
            half.index_copy_(0, indices, zeros)

    def _rotation(self, angles: Tensor) -> Layer:
        return self._backend.rotation(angles)

    def writer(self, slots: Tensor) -> Write:
        if self._backend.rungs[Operation.KV_WRITE] == Rung.PORTABLE:
            return super().writer(slots)

        def write(layer: int, k: Tensor, v: Tensor) -> None:
            caches = self.keys[layer], self.values[layer]
            # The default `cache_mode` expects a tiled cache, which ours is not.
            torch.ops.npu.npu_scatter_pa_kv_cache(k, v.contiguous(), *caches, slots, cache_mode="Norm")

        return write

    def _reader(self, batch: AttentionBatch) -> Read:
        rung = self._backend.rungs[
            Operation.DECODE_ATTENTION if batch.is_decode else Operation.PREFILL_ATTENTION
        ]
        layout = LAYOUTS.get(rung)
        if layout is None:
            return super()._reader(batch)
        lengths = batch.query_lengths
        kv_lengths = batch.kv_lengths
        table = batch.block_table
        if layout is Layout.TND:
            attention = self._attention(layout, table, list(accumulate(lengths)), kv_lengths, is_causal=True)
            return lambda layer, q: attention(q, *self._pages[layer])[0].flatten(1)
        # BSH takes sequences of one length: all of a decode step, or one prompt at a time.
        count = len(lengths) if batch.is_decode else 1
        groups = [slice(first, first + count) for first in range(0, len(lengths), count)]
        calls = [
            self._attention(
                layout, table[rows], lengths[rows], kv_lengths[rows], is_causal=lengths[rows.start] > 1
            )
            for rows in groups
        ]
        sizes = [sum(lengths[rows]) for rows in groups]

        def read(layer: int, q: Tensor) -> Tensor:
            outputs = [
                attention(part.view(count, len(part) // count, -1), *self._pages[layer])[0].flatten(0, 1)
                for attention, part in zip(calls, q.split(sizes), strict=True)
            ]
            return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

        return read

    def _attention(
        self,
        layout: Layout,
        table: Tensor,
        query_lengths: list[int],
        kv_lengths: list[int],
        *,
        is_causal: bool,
    ) -> Callable[[Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]:
        return partial(
            torch.ops.npu.npu_fused_infer_attention_score,
            input_layout=layout.value,
            num_heads=self.shape.num_heads,
            num_key_value_heads=self.shape.num_kv_heads,
            scale=self.shape.head_dim**-0.5,
            block_table=table,
            block_size=self.block_size,
            actual_seq_lengths=query_lengths,
            actual_seq_lengths_kv=kv_lengths,
            atten_mask=self._causal_mask if is_causal else None,
            sparse_mode=ALIGN_TO_LAST_KEY if is_causal else 0,
        )


class NpuBackend(Accelerator):
    name = "npu"
    collectives = "hccl"
    visibility_variable = "ASCEND_RT_VISIBLE_DEVICES"
    padding_slot = -1  # the KV write skips a token with this slot
    ladders: ClassVar[Mapping[str, tuple[str, ...]]] = {
        Operation.RMS_NORM: (Rung.FUSED, Rung.PORTABLE),
        Operation.LAYER_NORM: (Rung.FUSED, Rung.PORTABLE),
        Operation.SWIGLU: (Rung.FUSED, Rung.PORTABLE),
        Operation.GELU: (Rung.FUSED, Rung.PORTABLE),
        Operation.ROTARY: (Rung.FUSED, Rung.PORTABLE),
        Operation.KV_WRITE: (Rung.FUSED, Rung.PORTABLE),
        Operation.VISION_ATTENTION: (Rung.FUSED, Rung.PORTABLE),
        Operation.PREFILL_ATTENTION: (Rung.TND, Rung.BSH, Rung.PORTABLE),
        Operation.DECODE_ATTENTION: (
            Rung.TND_GRAPH,
            Rung.BSH_GRAPH,
            Rung.TND_EAGER,
            Rung.BSH_EAGER,
            Rung.PORTABLE_EAGER,
        ),
        Operation.COLLECTIVES: (Rung.GRAPH, Rung.EAGER),
        Operation.MATMUL_ALL_REDUCE: (Rung.FUSED, Rung.PORTABLE),
    }

    def __init__(self, index: int, dtype: torch.dtype | None, group: Group) -> None:
        if dtype == torch.float32:
            raise LoadError("Ascend's attention does not take float32; use dtype bfloat16 or float16")
        if not import_torch_npu():
            raise LoadError(
                "torch_npu is not installed; install CANN, then mmserve[npu] with the CPU build of torch, "
                "as in docs/ascend.md"
            )
        self._module = importlib.import_module("torch_npu")
        if not self._module.npu.is_available():
            raise LoadError("torch_npu finds no card; check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES")
        super().__init__(index, dtype, group)
        self._api.set_compile_mode(jit_compile=False)
        # Internal formats route operators down an older path, which cannot be captured.
        self._api.config.allow_internal_format = False
        # The fused all-reduce needs the communicator's name, which torch gives only through a private method.
        if group.size not in FUSED_GROUP_SIZES or not hasattr(dist.ProcessGroup, "_get_backend"):
            self.rungs[Operation.MATMUL_ALL_REDUCE] = Rung.PORTABLE
        for name, fault in CAPTURE_BREAKERS:
            if fault in os.environ.get(name, "").replace(" ", ""):
                logger.warning("%s=%s breaks graph capture, so decode will be slow; unset it", name, fault)
                self.stop_using_graphs()

    def describe(self) -> dict[str, str]:
        cann = "unknown"
        with suppress(AttributeError, RuntimeError):
            cann = self._api.utils.get_cann_version() or cann
        settings = {name: os.environ.get(name, "unset") for name in REPORTED_SETTINGS}
        return {**super().describe(), "torch_npu": self._module.__version__, "CANN": cann, **settings}

    # Layers are built before the self-check settles the rungs, so each looks its rung up when it is called.

    def summing_linear(self, weight: Tensor) -> SummingLayer:
        weight = self.place(weight)
        transposed = weight.t()

        def linear(x: Tensor, is_decode: bool) -> Tensor:
            # The fused kernel hides the transfer behind a long product, and Huawei advises against it for decode.
            if is_decode or self.rungs[Operation.MATMUL_ALL_REDUCE] == Rung.PORTABLE:
                return self.group.sum(F.linear(x, weight))
            out: Tensor = torch.ops.npu.npu_mm_all_reduce_base(x, transposed, self._communicator)
            return out

        return linear

    @cached_property
    def _communicator(self) -> str:
        world: Any = dist.group.WORLD
        return str(world._get_backend(torch.device("npu")).get_hccl_comm_name(self.group.rank))

    def activation(self, name: Activation) -> Layer:
        plain = super().activation(name)
        # torch's own GELU computes the tanh form on this device, whichever is asked for.
        if name == "gelu_tanh":
            return plain
        fused = torch.ops.npu.npu_gelu if name == "gelu" else torch.ops.npu.npu_fast_gelu
        return lambda x: plain(x) if self.rungs[Operation.GELU] == Rung.PORTABLE else fused(x)

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Norm:
        plain = super().layer_norm(weight, bias, eps)
        gamma = self.place(weight)
        beta = self.place(bias)

        def norm(x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
            if residual is None or self.rungs[Operation.LAYER_NORM] == Rung.PORTABLE:
                return plain(x, residual)
            normalised, _, _, total = torch.ops.npu.npu_add_layer_norm(
                x, residual, gamma, beta, eps, additional_output=True
            )
            return normalised, total

        return norm

    def rms_norm(self, weight: Tensor, eps: float) -> Norm:
        plain = super().rms_norm(weight, eps)
        gamma = self.place(weight)

        def norm(x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
            if self.rungs[Operation.RMS_NORM] == Rung.PORTABLE:
                return plain(x, residual)
            if residual is None:
                return torch.ops.npu.npu_rms_norm(x, gamma, eps)[0], x
            normalised, _, total = torch.ops.npu.npu_add_rms_norm(x, residual, gamma, eps)
            return normalised, total

        return norm

    def swiglu(self, gate_up: Tensor) -> Tensor:
        if self.rungs[Operation.SWIGLU] == Rung.PORTABLE:
            return super().swiglu(gate_up)
        out: Tensor = torch.ops.npu.npu_swiglu(gate_up)
        return out

    def rotation(self, angles: Tensor) -> Layer:
        if self.rungs[Operation.ROTARY] == Rung.PORTABLE:
            return super().rotation(angles)
        both_halves = angles.repeat(1, 2)[None, :, None]  # [1, T, 1, D]
        cos = both_halves.cos().to(self.dtype)
        sin = both_halves.sin().to(self.dtype)
        return lambda x: torch.ops.npu.npu_rotary_mul(x.unsqueeze(0), cos, sin).squeeze(0)

    def segment_attention(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float) -> Tensor:
        """Uses the training kernel, because packed inference attention refuses head sizes 72 and 80."""
        if self.rungs[Operation.VISION_ATTENTION] == Rung.PORTABLE or len(lengths) > MAX_VISION_SEGMENTS:
            return super().segment_attention(q, k, v, lengths, scale)
        ends = list(accumulate(lengths))
        out: Tensor = torch.ops.npu.npu_fusion_attention(
            q, k, v, q.shape[1], "TND", scale=scale, actual_seq_qlen=ends, actual_seq_kvlen=ends
        )[0]
        return out

    @cached_property
    def causal_mask(self) -> Tensor:
        """True hides a key. Graphs refer to it weakly, so it lives as long as the back end."""
        return self.upload(torch.ones(MASK_SIZE, MASK_SIZE, dtype=torch.bool).triu(1))

    def _allocate_cache(self, shape: CacheShape, num_blocks: int) -> KVCache:
        return NpuCache(shape, num_blocks, self)

    def _record(self, run: Callable[[], None], attends: bool) -> Replay:
        graph = self._api.NPUGraph()
        with self._api.graph(graph, pool=self._graph_pool, auto_dispatch_capture=attends):
            run()

        def replay(kv_lengths: list[int]) -> None:
            # Each layer's attention waits for its update, so the early layers run while the later are patched.
            # An error between the two calls leaves the stream waiting for good; it ends the device thread.
            graph.replay()
            if attends:
                graph.update(cpu_update_input=[{"actual_seq_lengths_kv": kv_lengths}])

        return replay
