"""The float32 CPU back end on torch's operators alone, for an install that had no C compiler.

FBGEMM and oneDNN are used where torch has them, which is mostly on x86.
"""

import math
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.backends.cache import Attend, AttentionBatch, CacheShape, KVCache
from mmserve.backends.cpu.layers import Embedding
from mmserve.backends.cpu.memory import return_freed_memory
from mmserve.backends.portable import PortableBackend
from mmserve.backends.torch_layers import QUICK_GELU_SLOPE
from mmserve_vision.kernels import Activation, Layer, Norm

NOT_COMPILED = (
    "the CPU kernels are not built, so a page takes about 1.6 times as long; "
    "install a C compiler (gcc or clang), and then mmserve again"
)
# oneDNN compiles a kernel for each new row count, in about 0.4 ms, which a smaller matrix never wins back.
MIN_ONEDNN_WEIGHTS = 2**16
ONEDNN_ACTIVATIONS = {
    None: ("none", ""),
    "gelu": ("gelu", "none"),
    "gelu_tanh": ("gelu", "tanh"),
    "quick_gelu": ("swish", ""),
}


def has_operators(namespace: str, *names: str) -> bool:
    """These are not part of torch's public interface, so any release or build may lack them."""
    return all(hasattr(getattr(torch.ops, namespace), name) for name in names)


HAS_FBGEMM = "fbgemm" in torch.backends.quantized.supported_engines and has_operators(
    "quantized", "linear_prepack_fp16", "linear_dynamic_fp16"
)
HAS_ONEDNN = (
    torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability().startswith("AVX")
    and has_operators("mkldnn", "_reorder_linear_weight", "_linear_pointwise")
)
# torch asks each argument for `__torch_function__`, and a packed weight takes 20 µs a call to refuse.
skip_override_lookup = getattr(torch._C, "DisableTorchFunctionSubclass", nullcontext)


def weighted_sums(table: Tensor, rows: Tensor, offsets: Tensor, weights: Tensor) -> Tensor:
    """For each run of `rows` between two offsets, the sum of those rows of `table` times their weights."""
    return torch.embedding_bag(table, rows, offsets, per_sample_weights=weights, include_last_offset=True)[0]


class CpuCache(KVCache):
    """Decode reads the blocks in place, with no copy, in two `embedding_bag` calls for the whole batch.

    A block holds keys as [head_dim, block_size], so its scores are its rows weighted by the query, and
    values as [block_size, head_dim], so the output is their rows weighted by the probabilities.
    """

    def __init__(
        self, shape: CacheShape, num_blocks: int, block_size: int, device: torch.device, dtype: torch.dtype
    ) -> None:
        super().__init__(shape, num_blocks, block_size, device, dtype)
        self._flat = [layer.view(-1) for layer in self._storage]
        self._key_rows = [keys.view(-1, block_size) for keys in self.keys]
        self._value_rows = [values.view(-1, shape.head_dim) for values in self.values]
        # Where a token's keys and values go, from the start of its block and for its offset in it.
        head = torch.arange(shape.num_kv_heads)[:, None] * block_size * shape.head_dim
        channel = torch.arange(shape.head_dim)
        self._places = torch.cat([head + channel * block_size, head + channel + self.keys[0].numel()])
        self._offset_strides = torch.tensor([1, shape.head_dim]).repeat_interleave(shape.num_kv_heads)[
            :, None
        ]

    def begin(self, batch: AttentionBatch, angles: Tensor) -> Attend:
        heads = self.shape.num_heads
        kv_heads = self.shape.num_kv_heads
        head_dim = self.shape.head_dim
        # Channels come in rotary pairs (see `rotary_order`), so RoPE is one complex product over all of qkv.
        turns = torch.ones(len(angles), heads + 2 * kv_heads, head_dim // 2, dtype=torch.complex64)
        turns[:, : heads + kv_heads] = torch.complex(angles.cos(), angles.sin())[:, None]
        if batch.is_decode:
            turns[:, :heads] *= head_dim**-0.5
        slots = batch.slots.long()[:, None, None]
        offsets = slots % self.block_size
        places = (slots - offsets) * (kv_heads * head_dim) + offsets * self._offset_strides + self._places
        read = self._reader_in_place(batch) if batch.is_decode else self._reader(batch)

        def attend(layer: int, qkv: Tensor) -> Tensor:
            qkv.view(torch.complex64).mul_(turns)
            q, kv = qkv.split_with_sizes([heads, 2 * kv_heads], 1)
            self._flat[layer].put_(places, kv)
            return read(layer, q)

        return attend

    def _reader_in_place(self, batch: AttentionBatch) -> Callable[[int, Tensor], Tensor]:
        heads = self.shape.num_heads
        kv_heads = self.shape.num_kv_heads
        head_dim = self.shape.head_dim
        num_rows = len(batch.kv_lengths)
        width = batch.query_lengths[0]
        block_size = self.block_size
        num_blocks = -(-max(batch.kv_lengths) // block_size)
        length = num_blocks * block_size
        # Shorter rows are padded with the scratch block, which stays in the processor's cache.
        table = batch.block_table.numpy()[:, None, None, :num_blocks, None]
        kv_head = (np.arange(heads, dtype=np.int32) // (heads // kv_heads))[:, None, None]
        pages = (table * kv_heads + kv_head).repeat(width, axis=1)  # [B, W, heads, blocks, 1]
        key_rows = torch.from_numpy((pages * head_dim + np.arange(head_dim, dtype=np.int32)).ravel())
        value_rows = torch.from_numpy((pages * block_size + np.arange(block_size, dtype=np.int32)).ravel())
        key_offsets = torch.arange(0, len(key_rows) + 1, head_dim, dtype=torch.int32)
        value_offsets = torch.arange(0, len(value_rows) + 1, length, dtype=torch.int32)
        mask = torch.where(torch.arange(length) <= batch.indices[:, None, None], 0.0, -math.inf)  # [T, 1, L]
        weights = torch.empty(num_rows * width, heads, num_blocks, head_dim)
        weights_by_block = weights.permute(2, 0, 1, 3)
        flat_weights = weights.view(-1)

        def read(layer: int, q: Tensor) -> Tensor:
            weights_by_block.copy_(q)
            scores = weighted_sums(self._key_rows[layer], key_rows, key_offsets, flat_weights)
            probabilities = scores.view(-1, heads, length).add_(mask).softmax(-1)
            out = weighted_sums(self._value_rows[layer], value_rows, value_offsets, probabilities.view(-1))
            return out.view(-1, heads * head_dim)

        return read

    def _gather(self, layer: int, table: Tensor) -> tuple[Tensor, Tensor]:
        kv_heads = self.shape.num_kv_heads
        head_dim = self.shape.head_dim
        k, v = (half[layer].index_select(0, table.flatten()) for half in (self.keys, self.values))
        k = k.view(*table.shape, kv_heads, head_dim, self.block_size).permute(0, 2, 1, 4, 3)
        v = v.view(*table.shape, kv_heads, self.block_size, head_dim).transpose(1, 2)
        return k.contiguous().flatten(2, 3), v.flatten(2, 3)


class CpuBackend(PortableBackend):
    name = "cpu"
    cache_type = CpuCache
    # Nothing is captured, and every padded place costs time, so every width is allowed.
    tuning = replace(PortableBackend.tuning, block_size=128, draft_widths=(2, 3, 4, 5, 6, 7, 8))

    def describe(self) -> dict[str, str]:
        return super().describe() | {"kernels": NOT_COMPILED}

    def new_cache(self, shape: CacheShape, num_blocks: int) -> KVCache:
        return_freed_memory()
        return super().new_cache(shape, num_blocks)

    def embedding(self, weight: Tensor) -> Layer:
        return Embedding(weight)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Layer:
        """Weights stay in 16 bits, which halves what a step reads; the arithmetic is float32."""
        fits_float16 = weight.itemsize == 2 and weight.abs().max() <= torch.finfo(torch.float16).max
        if not (fits_float16 and HAS_FBGEMM):
            return super().linear(weight, bias)
        packed = torch.ops.quantized.linear_prepack_fp16(
            weight.float(), None if bias is None else self.place(bias)
        )
        multiply = torch.ops.quantized.linear_dynamic_fp16.default

        def linear(x: Tensor) -> Tensor:
            with skip_override_lookup():
                out: Tensor = multiply(x, packed)
            return out

        return linear

    def bulk_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Layer:
        """oneDNN, which fuses the activation and, unlike MKL, uses the widest kernels on AMD too."""
        if not HAS_ONEDNN or weight.numel() < MIN_ONEDNN_WEIGHTS:
            return super().bulk_linear(weight.float(), bias, activation)
        # quick_gelu(x) is swish(slope * x) / slope.
        slope = QUICK_GELU_SLOPE if activation == "quick_gelu" else 1
        weight = self.place(weight).mul_(slope)
        packed = torch.ops.mkldnn._reorder_linear_weight(weight, self.tuning.slices.batch_patches)
        bias = None if bias is None else self.place(bias).mul_(slope)
        name, variant = ONEDNN_ACTIVATIONS[activation]

        def linear(x: Tensor) -> Tensor:
            out: Tensor = torch.ops.mkldnn._linear_pointwise(x, packed, bias, name, [], variant)
            return out if slope == 1 else out.div_(slope)

        return linear

    def rms_norm(self, weight: Tensor, eps: float) -> Norm:
        """torch has no fused RMSNorm on a CPU, and its composite one takes twice as many operators."""
        gain = self.place(weight) * math.sqrt(len(weight))
        floor = torch.tensor(math.sqrt(eps * len(weight)))

        def norm(x: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
            total = x if residual is None else x.add_(residual)
            length = torch.linalg.vector_norm(total, dim=-1, keepdim=True).hypot_(floor)
            return total.div(length).mul_(gain), total

        return norm

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    def rotary_order(self, head_dim: int) -> Tensor:
        return torch.arange(head_dim).view(2, -1).T.flatten()

    def rotation(self, angles: Tensor) -> Layer:
        turns = torch.complex(angles.cos(), angles.sin())[:, None]
        return lambda x: x.view(torch.complex64).mul_(turns).view(torch.float32)

    # NumPy's argmax and sort are vectorised, and over a vocabulary at least ten times as fast as torch's.

    def argmax(self, x: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy().argmax(-1))

    def largest(self, x: Tensor, count: int) -> Tensor:
        unsorted = np.partition(x.numpy(), -count, axis=-1)[..., -count:]
        return torch.from_numpy(np.sort(unsorted, axis=-1)).flip(-1)
