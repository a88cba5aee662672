"""The KV cache and the ViT's attention on the C kernels."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from mmserve.backends.cache import Attend, AttentionBatch, CacheShape, KVCache
from mmserve.backends.cpu.library import Library, ffi, pointer
from mmserve.backends.cpu.memory import Memory, untouched_zeros


def heads_field(x: Tensor) -> dict[str, Any]:
    """x: [T, heads, D], in which only the tokens may lie apart."""
    assert x[0].is_contiguous() and x.dtype == torch.float32
    return {"data": ffi.cast("float *", x.data_ptr()), "stride": x.stride(0)}


def tensor_fields(qkv: Sequence[Tensor], out: Tensor) -> dict[str, Any]:
    return dict(zip("qkv", map(heads_field, qkv), strict=True)) | {"out": pointer(out)}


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
            out = torch.empty(len(qkv), self.shape.num_heads * self.shape.head_dim)
            fields |= tensor_fields(qkv.split_with_sizes(sizes, 1), out)
            self._library.c.mm_attend(ffi.new("Attention *", fields))
            return out

        return attend


def segment_attention(
    library: Library, memory: Memory, product: int, qkv: Sequence[Tensor], lengths: list[int], scale: float
) -> Tensor:
    """q, k, v and the result: [T, heads, D]."""
    out = torch.empty(qkv[0].shape)
    fields = {
        "product": product,
        "heads": out.shape[1],
        "head_dim": out.shape[2],
        "scale": scale,
        "count": len(lengths),
        "starts": ffi.new("int32_t[]", [0, *accumulate(lengths)]),
    }
    segments = ffi.new("Segments *", fields | tensor_fields(qkv, out))
    scratch = memory.scratch(library.c.mm_segments_scratch_floats(segments))
    library.c.mm_attend_segments(segments, pointer(scratch))
    return out
