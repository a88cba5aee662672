"""The CUDA back end on a CPU: its own code and torch's `varlen_attn`, over plain versions of what needs a GPU."""

from contextlib import nullcontext
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from mmserve.backends.cuda import CudaBackend
from mmserve.backends.portable import FinishedEvent

AMPERE = (8, 0)
TURING = (7, 5)
HOST_READS = {"item", "_local_scalar_dense", "is_nonzero", "equal", "nonzero"}


def flash_attention_forward(q, k, v, q_ends, k_ends, max_q, max_k, dropout, is_causal, debug, **options):
    """The kernel under `varlen_attn`, with the limits in FlashAttention's source."""
    table = options.get("block_table")
    lengths = options.get("seqused_k", k_ends.diff())
    assert q.dtype in (torch.float16, torch.bfloat16) and q.shape[-1] % 8 == 0
    assert all(x.stride(-1) == 1 for x in (q, k, v))
    assert all(x.dtype == torch.int32 for x in (q_ends, k_ends, lengths, table) if x is not None)
    assert q_ends[-1] == len(q) and q_ends.diff().max() <= max_q and lengths.max() <= max_k
    assert k_ends.diff().equal(lengths) and options["num_splits"] == 1
    assert table is None or (k.shape[1] % 256 == 0 and len(table) == len(lengths))
    outputs = []
    for row, (start, end) in enumerate(pairwise(q_ends.tolist())):
        length = int(lengths[row])
        rows = (x[k_ends[row] :] if table is None else x[table[row]].flatten(0, 1) for x in (k, v))
        heads_first = (x.transpose(0, 1).float() for x in (q[start:end], *(x[:length] for x in rows)))
        visible = torch.ones(end - start, length, dtype=torch.bool)
        if is_causal:
            visible = visible.tril(length - (end - start))
        out = torch.nn.functional.scaled_dot_product_attention(
            *heads_first, visible, scale=options.get("scale"), enable_gqa=True
        )
        outputs.append(out.transpose(0, 1))
    return torch.cat(outputs).to(q.dtype), *(torch.empty(0) for _ in range(4))


kernels = torch.library.Library("aten", "IMPL")
kernels.impl("_flash_attention_forward", flash_attention_forward, "CPU")


class Graph(TorchDispatchMode):
    """As on a GPU, a replay repeats the operators on the same memory, with the host's values frozen."""

    def capture_begin(self, pool, capture_error_mode):
        self.steps = []
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        assert operator._opname not in HOST_READS, f"{operator} waits for the GPU during a capture"
        result = operator(*args, **kwargs or {})
        self.steps.append((operator, args, kwargs or {}, tree_leaves(result)))
        return result

    def replay(self):
        for operator, args, kwargs, outputs in self.steps:
            for output, value in zip(outputs, tree_leaves(operator(*args, **kwargs)), strict=True):
                if output.data_ptr() != value.data_ptr():
                    output.copy_(value)


class Event(FinishedEvent):
    def __init__(self, enable_timing):
        super().__init__()

    def record(self):
        pass


def cuda_api(capability):
    """What the back end uses of `torch.cuda`."""
    return SimpleNamespace(
        CUDAGraph=Graph,
        Event=Event,
        Stream=object,
        current_stream=lambda: None,
        device_count=lambda: 1,
        empty_cache=lambda: None,
        get_device_capability=lambda: capability,
        get_device_name=lambda index: "simulated",
        graph_pool_handle=object,
        is_bf16_supported=lambda including_emulation=True: including_emulation or capability >= AMPERE,
        mem_get_info=lambda: (2**26, 2**26),
        memory_reserved=lambda index: 0,
        set_device=lambda index: None,
        stream=nullcontext,
        synchronize=lambda: None,
    )


class SimulatedGpu(CudaBackend):
    name = "cpu"
    # A card's full batch of patches would take the CPU seconds at every warm-up.
    tuning = replace(CudaBackend.tuning, slices=replace(CudaBackend.tuning.slices, batch_patches=512))

    def __init__(self, index, dtype, group, capability=AMPERE):
        with (
            mock.patch("torch.cuda.is_available", lambda: True),
            mock.patch("torch.cpu", cuda_api(capability)),
        ):
            super().__init__(index, dtype, group)

    def host_buffer(self, shape, dtype):
        return torch.zeros(shape, dtype=dtype)

    def upload(self, tensor):
        return tensor.clone()

    def adopt(self, tensors, event):
        pass
