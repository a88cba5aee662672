"""The KV cache and the ViT's attention on the C kernels, which have one paged attention for both."""

from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mmserve.backends.cache import Attend, AttentionBatch, CacheShape, KVCache
from mmserve.backends.cpu.library import Library, ffi, pointer
from mmserve.backends.cpu.memory import Memory, untouched_zeros


def heads_field(x: Tensor) -> dict[str, Any]:
    """x: [T, heads, D], in which only the tokens may lie apart."""
    assert x[0].is_contiguous() and x.dtype == torch.float32
    return {"data": ffi.cast("float *", x.data_ptr()), "stride": x.stride(0)}


def run_attention(library: Library, attention: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Completes the struct `attention`, and returns [T, heads, D]."""
    out = torch.empty(q.shape)
    attention.q = heads_field(q)
    attention.k = heads_field(k)
    attention.v = heads_field(v)
    attention.out = pointer(out)
    library.c.mm_attend(attention)
    return out


class CompiledCache(KVCache):
    def __init__(self, library: Library, shape: CacheShape, num_blocks: int) -> None:
        self.shape = shape
        self.block_size = library.c.BLOCK_SIZE
        self._library = library
        # Block by block, so that the cache takes memory only for the blocks that have been used.
        page = library.c.mm_page_floats(shape.head_dim)
        self._pages = untouched_zeros([num_blocks, shape.num_layers, shape.num_kv_heads, page])

    def clear(self, blocks: list[int]) -> None:
        for block in blocks:
            self._pages[block].zero_()

    def attention_fields(
        self, starts: Tensor, slots: Tensor, indices: Tensor, block_table: Tensor
    ) -> dict[str, Any]:
        """For the first layer. The arguments are `AttentionBatch`'s, and each sequence's first token."""
        return {
            "heads": self.shape.num_heads,
            "kv_heads": self.shape.num_kv_heads,
            "head_dim": self.shape.head_dim,
            "scale": self.shape.head_dim**-0.5,
            "sequences": len(block_table),
            "starts": pointer(starts),
            "slots": pointer(slots),
            "last_keys": pointer(indices),
            "block_table": pointer(block_table),
            "table_width": block_table.shape[1],
            "pages": pointer(self._pages),
            "block_stride": self._pages.stride(0),
        }

    def begin(self, batch: AttentionBatch, angles: Tensor) -> Attend:
        starts = torch.tensor([0, *accumulate(batch.query_lengths)], dtype=torch.int32)
        turns = torch.stack([angles.cos(), angles.sin()], dim=-1).contiguous()  # [T, head_dim / 2, 2]
        sizes = [self.shape.num_heads, self.shape.num_kv_heads, self.shape.num_kv_heads]

        def attend(layer: int, qkv: Tensor) -> Tensor:
            fields = self.attention_fields(starts, batch.slots, batch.indices, batch.block_table)
            fields |= {"turns": pointer(turns), "pages": pointer(self._pages[0, layer])}
            q, k, v = qkv.split_with_sizes(sizes, 1)
            return run_attention(self._library, ffi.new("Attention *", fields), q, k, v).flatten(1)

        return attend


def segment_attention(
    library: Library, memory: Memory, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float
) -> Tensor:
    """Each segment is a sequence with blocks of its own in scratch space, whose tokens see all its keys."""
    block_size = library.c.BLOCK_SIZE
    num_tokens, heads, head_dim = q.shape
    sizes = np.array(lengths)
    num_blocks = -(-sizes // block_size)
    first_blocks = num_blocks.cumsum() - num_blocks
    starts = np.concatenate([[0], sizes.cumsum()])
    arrays = {
        "starts": starts,
        "slots": np.arange(num_tokens) + np.repeat(first_blocks * block_size - starts[:-1], sizes),
        "last_keys": np.repeat(sizes - 1, sizes),
        "block_table": first_blocks[:, None] + np.arange(num_blocks.max()),
    }
    tensors = {name: torch.from_numpy(array.astype(np.int32)) for name, array in arrays.items()}
    block_stride = heads * library.c.mm_page_floats(head_dim)
    fields = {
        "heads": heads,
        "kv_heads": heads,
        "head_dim": head_dim,
        "scale": scale,
        "sequences": len(lengths),
        "table_width": int(num_blocks.max()),
        "pages": pointer(memory.scratch(int(num_blocks.sum()) * block_stride)),
        "block_stride": block_stride,
        **{name: pointer(tensor) for name, tensor in tensors.items()},
    }
    return run_attention(library, ffi.new("Attention *", fields), q, k, v)
