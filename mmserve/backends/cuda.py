"""The CUDA back end: graphs, two streams and torch's own kernels. It has never run on a GPU."""

import importlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.backends.accelerator import Accelerator
from mmserve.backends.base import Backend, Replay
from mmserve.backends.cache import AttentionBatch, CacheShape, KVCache, Read
from mmserve.backends.group import Group
from mmserve.errors import LoadError

CAUSAL_WINDOW = (-1, 0)


def find_paged_attention() -> Any:
    """torch's FlashAttention, if this release lets it read a block table."""
    attention = importlib.import_module("torch.nn.attention.varlen").varlen_attn
    return (
        attention if {"block_table", "num_splits"} <= set(inspect.signature(attention).parameters) else None
    )


class CudaCache(KVCache):
    def __init__(self, shape: CacheShape, num_blocks: int, backend: Backend) -> None:
        super().__init__(shape, num_blocks, backend.tuning.block_size, backend.device, backend.dtype)
        self._backend = backend
        self._attention = find_paged_attention()

    def _reader(self, batch: AttentionBatch) -> Read:
        if self._backend.rungs["decode attention" if batch.is_decode else "prefill attention"].startswith(
            "portable"
        ):
            return super()._reader(batch)
        max_query = max(batch.query_lengths)
        max_kv = max(batch.kv_lengths)
        if batch.is_decode:
            # Made on the device, since a graph would freeze a host list.
            ends = torch.arange(0, len(batch.indices) + 1, max_query, device=batch.indices.device)
        else:
            ends = self._backend.upload(torch.tensor([0, *batch.query_lengths]).cumsum(0))
        kv_lengths = batch.indices.index_select(0, ends[1:] - 1) + 1
        query_ends = ends.int()
        kv_ends = F.pad(kv_lengths.cumsum(0, dtype=torch.int32), (1, 0))

        def read(layer: int, q: Tensor) -> Tensor:
            out: Tensor = self._attention(
                *(q, self.keys[layer], self.values[layer], query_ends, kv_ends, max_query, max_kv),
                window_size=CAUSAL_WINDOW,
                enable_gqa=True,
                seqused_k=kv_lengths,
                block_table=batch.block_table,
                num_splits=1,  # splitting a paged cache is unreliable: pytorch issue 194167
            )
            return out.flatten(1)

        return read


class CudaBackend(Accelerator):
    name = "cuda"
    collectives = "nccl"
    visibility_variable = "CUDA_VISIBLE_DEVICES"
    tuning = replace(
        Accelerator.tuning, block_size=256, max_num_seqs=64
    )  # FlashAttention's pages are multiples of 256
    ladders: ClassVar[Mapping[str, tuple[str, ...]]] = {
        "vision attention": ("portable",),
        "prefill attention": ("varlen", "portable"),
        "decode attention": ("varlen graph", "portable graph", "varlen eager", "portable eager"),
        "collectives": ("graph", "eager"),
    }

    def __init__(self, index: int, dtype: torch.dtype | None, group: Group) -> None:
        if not torch.cuda.is_available():
            raise LoadError(
                "torch finds no CUDA device; check `nvidia-smi`, and install a CUDA build of torch"
            )
        super().__init__(index, dtype, group)
        if self.dtype == torch.float32 or not find_paged_attention():
            self.rungs |= {"prefill attention": "portable", "decode attention": "portable graph"}

    def describe(self) -> dict[str, str]:
        return {**super().describe(), "CUDA": str(torch.version.cuda)}

    def _allocate_cache(self, shape: CacheShape, num_blocks: int) -> KVCache:
        return CudaCache(shape, num_blocks, self)

    def _record(self, run: Callable[[], None], attends: bool) -> Replay:
        graph = self._api.CUDAGraph()
        with self._api.graph(graph, pool=self._graph_pool):
            run()
        return lambda kv_lengths: graph.replay()
