"""Describes a decoder, its cache and the sampler to the C library, which runs a decode step in one call."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mmserve.backends.cpu.attention import CompiledCache
from mmserve.backends.cpu.layers import Embedding, FusedNorm, PackedLinear, exact_product
from mmserve.backends.cpu.library import Library, ffi, pointer
from mmserve.backends.cpu.memory import untouched_zeros
from mmserve.backends.step import CompiledStep, DecoderLayer, DecoderParts, RowSettings, SamplerBuffers


def norm_struct(norm: object) -> Any:
    assert isinstance(norm, FusedNorm)
    return norm.struct[0]


class DecodeCompiler:
    """It keeps alive all that its structs point to."""

    def __init__(
        self, library: Library, decoder: DecoderParts, cache: CompiledCache, sampler: SamplerBuffers
    ) -> None:
        assert isinstance(decoder.embed, Embedding)
        self._c = library.c
        self._parts = decoder
        self._cache = cache
        self._sampler = sampler
        self._held: list[object] = []
        self._layers = ffi.new("Layer[]", [self._layer_fields(layer) for layer in decoder.layers])
        fields = {
            "table_format": exact_product(self._c, decoder.embed.table.dtype),
            "table": pointer(decoder.embed.table),
            "rope_frequencies": pointer(decoder.rope_frequencies),
            "num_layers": len(decoder.layers),
            "layers": self._layers,
            "norm": norm_struct(decoder.norm),
            "head": self._linear_struct(decoder.head),
        }
        self._decoder = ffi.new("Decoder *", fields)
        self._buffers = self._allocate_buffers()
        self._sampling_scratch = untouched_zeros([2, *sampler.logits.shape])

    def __call__(self, inputs: Mapping[str, Tensor]) -> CompiledStep:
        rows, width, _ = inputs["uniforms"].shape
        starts = torch.arange(0, rows * width + 1, width, dtype=torch.int32)
        self._held.append(starts)
        fields = {
            "decoder": self._decoder,
            "positions": pointer(inputs["positions"]),
            "attention": self._cache.attention_fields(
                starts, inputs["slots"], inputs["indices"], inputs["block_table"]
            ),
            "choice": self._choice_fields(inputs),
            **{name: pointer(buffer) for name, buffer in self._buffers.items()},
        }
        step = ffi.new("Step *", fields)

        def run(*, adjust: bool) -> None:
            step.choice.adjust = adjust
            self._c.mm_decode(step)

        return run

    def _linear_struct(self, layer: object, bias: Tensor | None = None) -> Any:
        assert isinstance(layer, PackedLinear)
        struct = ffi.new("Linear *", layer.struct[0])
        if bias is not None:
            padded = torch.zeros_like(layer.bias)
            padded[: len(bias)] = bias
            self._held.append(padded)
            struct.bias = pointer(padded)
        # Decode is bound by reading the weights, so rounding its inputs too would only lose accuracy.
        if struct.product == self._c.INT8_BY_INT8:
            struct.product = self._c.INT8_BY_FLOAT32
        return struct[0]

    def _layer_fields(self, layer: DecoderLayer) -> dict[str, Any]:
        fields = {
            "attention_norm": norm_struct(layer.attention_norm),
            "qkv": self._linear_struct(layer.qkv),
            "out": self._linear_struct(layer.out, layer.out_bias),
            "mlp_norm": norm_struct(layer.mlp_norm),
            "gate_up": self._linear_struct(layer.gate_up),
            "down": self._linear_struct(layer.down, layer.down_bias),
        }
        if layer.qk_norms:
            fields["q_norm"], fields["k_norm"] = map(norm_struct, layer.qk_norms)
        return fields

    def _allocate_buffers(self) -> dict[str, Tensor]:
        """For the largest step. The smaller ones use the start of each."""
        layer = self._layers[0]
        places = len(self._sampler.logits)
        widths = {
            **dict.fromkeys(("hidden", "residual", "normed"), layer.qkv.inputs),
            "wide": max(layer.qkv.outputs, layer.gate_up.outputs),
            "narrow": max(layer.out.inputs, layer.down.inputs),
            "turns": self._cache.shape.head_dim,
        }
        scratch = max(
            self._c.mm_scratch_floats(ffi.addressof(linear), places)
            for linear in (layer.qkv, layer.out, layer.down)
        )
        sizes = {name: places * width for name, width in widths.items()} | {"scratch": scratch}
        return {name: untouched_zeros([size]) for name, size in sizes.items()}

    def _choice_fields(self, inputs: Mapping[str, Tensor]) -> dict[str, Any]:
        rows, width, _ = inputs["uniforms"].shape
        tensors = {
            "inputs": inputs["tokens"],
            "state_rows": inputs["rows"],
            "uniforms": inputs["uniforms"],
            "uncounted": inputs["uncounted"],
            "bans": inputs["bans"],
            "scratch": self._sampling_scratch,
            **RowSettings(*inputs["settings"])._asdict(),
            **vars(self._sampler),
        }
        return {
            "vocab_size": self._sampler.logits.shape[1],
            "rows": rows,
            "width": width,
            "num_uncounted": len(inputs["uncounted"]),
            "num_bans": len(inputs["bans"]),
            **{name: pointer(tensor) for name, tensor in tensors.items()},
        }
