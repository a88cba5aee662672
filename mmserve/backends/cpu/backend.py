"""The CPU back end on our C kernels. Tensors are float32, whatever the products are computed in."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from mmserve.backends.cache import CacheShape, KVCache
from mmserve.backends.cpu.amx import AmxLinear, choose_linear
from mmserve.backends.cpu.attention import CompiledCache, segment_attention
from mmserve.backends.cpu.decode import DecodeCompiler
from mmserve.backends.cpu.layers import Embedding, FusedNorm, PackedLinear, Products
from mmserve.backends.cpu.library import Library, pointer
from mmserve.backends.cpu.memory import Memory
from mmserve.backends.cpu.recurrent import CompiledRecurrentCache
from mmserve.backends.group import ALONE, Group
from mmserve.backends.portable import PortableBackend
from mmserve.backends.recurrent import RecurrentCache, RecurrentShape
from mmserve.backends.step import Caches, DecoderParts, SamplerBuffers, StepCompiler, SummingLayer
from mmserve.host.heap import return_freed_memory
from mmserve_vision.kernels import Activation, Layer, Norm


class CpuBackend(PortableBackend):
    name = "cpu"
    # Nothing is captured, and every padded place costs time, so every width is allowed.
    tuning = replace(PortableBackend.tuning, block_size=128, draft_widths=(2, 3, 4, 5, 6, 7, 8))

    def __init__(self, library: Library, products: Products = Products.EXACT, group: Group = ALONE) -> None:
        super().__init__(torch.device("cpu"), torch.float32, group)
        self._library = library
        self._products = products
        self._memory = Memory()
        self._threads = library.c.mm_set_threads(max(1, torch.get_num_threads() // group.size))
        self._linear_type = choose_linear(library, products)

    def describe(self) -> dict[str, str]:
        amx = ", and oneDNN for AMX" if self._linear_type is AmxLinear else ""
        return {
            "threads": str(self._threads),
            "kernels": f"compiled, {self._library.instruction_set}{amx}",
            "products": self._products.value,
        }

    def embedding(self, weight: Tensor) -> Layer:
        return Embedding(weight)

    def linear(self, weight: Tensor, bias: Tensor | None = None) -> Layer:
        return self.bulk_linear(weight, bias)

    def precise_linear(self, weight: Tensor, bias: Tensor | None = None) -> Layer:
        products = Products.EXACT if self._products is Products.INT8 else self._products
        return PackedLinear(self._library, self._memory, products, weight, bias)

    def summing_linear(self, weight: Tensor) -> SummingLayer:
        if self.group.size > 1:
            return super().summing_linear(weight)
        return self._linear_type(self._library, self._memory, self._products, weight, None)

    def bulk_linear(
        self, weight: Tensor, bias: Tensor | None = None, activation: Activation | None = None
    ) -> Layer:
        return self._linear_type(self._library, self._memory, self._products, weight, bias, activation)

    def rms_norm(self, weight: Tensor, eps: float) -> Norm:
        return FusedNorm(self._library, self.place(weight), None, eps)

    def layer_norm(self, weight: Tensor, bias: Tensor, eps: float) -> Norm:
        return FusedNorm(self._library, self.place(weight), self.place(bias), eps)

    def swiglu(self, gate_up: Tensor) -> Tensor:
        gate_up = gate_up.contiguous()
        out = torch.empty(len(gate_up), gate_up.shape[1] // 2)
        self._library.c.mm_swiglu(*out.shape, pointer(gate_up), pointer(out))
        return out

    def rotary_order(self, head_dim: int) -> Tensor:
        return torch.arange(head_dim).view(2, -1).T.flatten()

    def rotation(self, angles: Tensor) -> Layer:
        """Channels come in rotary pairs, so RoPE is one complex product."""
        turns = torch.complex(angles.cos(), angles.sin())[:, None]
        return lambda x: x.view(torch.complex64).mul_(turns).view(torch.float32)

    def segment_attention(self, q: Tensor, k: Tensor, v: Tensor, lengths: list[int], scale: float) -> Tensor:
        product = self._products.of_both_factors(self._library.c)
        return segment_attention(self._library, self._memory, product, (q, k, v), lengths, scale)

    # NumPy's argmax and sort are vectorised, and over a vocabulary at least ten times as fast as torch's.

    def argmax(self, x: Tensor) -> Tensor:
        return torch.from_numpy(x.numpy().argmax(-1))

    def largest(self, x: Tensor, count: int) -> Tensor:
        unsorted = np.partition(x.numpy(), -count, axis=-1)[..., -count:]
        return torch.from_numpy(np.sort(unsorted, axis=-1)).flip(-1)

    def new_cache(self, shape: CacheShape, num_blocks: int) -> KVCache:
        return_freed_memory()  # packing the weights leaves holes
        return CompiledCache(self._library, shape, num_blocks)

    def new_recurrent_cache(self, shape: RecurrentShape, max_rows: int, max_width: int) -> RecurrentCache:
        return CompiledRecurrentCache(self._library, self._memory, shape, max_rows, max_width)

    def compile_step(
        self, decoder: DecoderParts, caches: Caches, sampler: SamplerBuffers
    ) -> StepCompiler | None:
        if self.group.size > 1:
            return None  # ranks exchange their sums through torch, twice in each layer
        return DecodeCompiler(self._library, decoder, caches, sampler)
