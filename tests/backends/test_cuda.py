"""What can be checked of the CUDA back end without a GPU, and the real thing where there is one."""

import inspect
from itertools import pairwise

import pytest
import torch

from mmserve import Engine, LoadError
from mmserve.backends import cuda
from mmserve.backends.cache import CacheShape, masked_attention
from mmserve.backends.portable import PortableBackend
from mmserve.backends.probes import ModelShapes
from mmserve.backends.selfcheck import probe
from tests.backends.npu.parity import assert_close
from tests.runtime.test_parity import CONVERSATIONS
from tests.support.checkpoints import save_idefics3
from tests.support.oracle import Oracle


class CudaCacheOnCpu(PortableBackend):
    tuning = cuda.CudaBackend.tuning
    ladders = cuda.CudaBackend.ladders

    def new_cache(self, shape, num_blocks):
        return cuda.CudaCache(shape, num_blocks, self)


def paged_attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, *, seqused_k, block_table, **rest):
    """`varlen_attn` as torch documents it."""
    assert rest == {"window_size": (-1, 0), "enable_gqa": True, "num_splits": 1} and key.shape[1] == 256
    assert {x.dtype for x in (cu_seq_q, cu_seq_k, seqused_k, block_table)} == {torch.int32}
    assert cu_seq_q.diff().max() <= max_q and seqused_k.max() <= max_k and cu_seq_k.diff().equal(seqused_k)
    outputs = []
    for (start, end), length, table in zip(pairwise(cu_seq_q), seqused_k, block_table, strict=True):
        k, v = (x[table].flatten(0, 1)[None, :length].transpose(1, 2) for x in (key, value))
        mask = torch.ones(1, end - start, length, dtype=torch.bool).tril(length - (end - start))
        outputs.append(masked_attention(query[None, start:end], k, v, mask))
    return torch.cat(outputs).view_as(query)


@pytest.mark.parametrize("operation", ["prefill attention", "decode attention"])
def test_the_arguments_of_paged_attention(monkeypatch, operation):
    if not (real := cuda.find_paged_attention()):
        pytest.skip("this torch has no paged attention")
    calls = []

    def checked(*args, **kwargs):
        calls.append(inspect.signature(real).bind(*args, **kwargs))
        return paged_attention(*args, **kwargs)

    monkeypatch.setattr(cuda, "find_paged_attention", lambda: checked)
    shapes = ModelShapes(CacheShape(2, 6, 2, 64), 64, 64, None)
    passed, detail = probe(CudaCacheOnCpu(torch.device("cpu"), torch.float32), shapes, operation)
    assert passed and calls, detail


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
async def test_without_a_gpu_the_error_says_what_to_install(tiny_vlm):
    with pytest.raises(LoadError, match="CUDA build of torch"):
        await Engine(tiny_vlm, device="cuda").start()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")
async def test_parity_on_a_gpu(tmp_path, caplog):
    oracle = Oracle(save_idefics3(tmp_path, head_dim=64))
    async with Engine(tmp_path, device="cuda", dtype="float16") as engine:
        for chat in CONVERSATIONS:
            await assert_close(engine, oracle, chat)
    assert "stepping down" not in caplog.text
