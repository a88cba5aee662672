"""The decoder that all families share. A `DecoderSpec` says which of its options a checkpoint uses."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.backends.base import Backend
from mmserve.backends.cache import AttentionBatch, KVCache
from mmserve.backends.step import DecoderLayer, DecoderParts, SummingLayer
from mmserve.models.rope import Rope
from mmserve.models.sharding import Shard, check_size
from mmserve.models.spec import DecoderSpec
from mmserve.models.weights import Weights
from mmserve_vision.kernels import Layer, Norm


def add_bias(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x.add_(bias)


class Decoder:
    def __init__(self, spec: DecoderSpec, body: Weights, head: Weights, backend: Backend) -> None:
        """`body` holds `layers.*`, and `head` holds `weight`."""
        check_size(spec, backend.group.size)
        self._spec = spec
        self._backend = backend
        self._shard = Shard(spec, backend.group)
        self.cache_shape = self._shard.cache_shape
        self.mlp_width = self._shard.mlp_width
        self.width = spec.width
        self.vocab_size = spec.vocab_size
        self.max_positions = spec.max_positions
        self._rope = Rope(spec.rope, spec.head_dim, backend)
        table = body.take("embed_tokens.weight", spec.vocab_size, spec.width)
        self.embed = backend.embedding(table) if backend.group.rank == 0 else self._no_embeddings
        # As in transformers, a stored head wins over the flag.
        has_own_head = head.has("weight") or not spec.is_head_tied
        self.head = self._load_head(head.take("weight", *table.shape) if has_own_head else table)
        self._layers = [self._load_layer(body.under(f"layers.{index}.")) for index in range(spec.num_layers)]
        self._norm = backend.rms_norm(body.take("norm.weight", spec.width), spec.eps)

    @property
    def parts(self) -> DecoderParts:
        return DecoderParts(
            embed=self.embed,
            rope_frequencies=self._rope.frequencies,
            layers=self._layers,
            norm=self._norm,
            head=self.head,
        )

    def __call__(self, x: Tensor, positions: Tensor, batch: AttentionBatch, cache: KVCache) -> Tensor:
        """x: [T, width] embeddings; positions: [3, T]. Returns [T, width], ready for `head`."""
        shape = self.cache_shape
        swiglu = self._backend.swiglu
        attend = cache.begin(batch, self._rope.angles(positions))
        qkv_size = (len(x), -1, shape.head_dim)
        # Only rank 0 has embeddings, and the others hold zeros, so the sum broadcasts them.
        x = self._backend.group.sum(x)
        residual = None
        for index, layer in enumerate(self._layers):
            x, residual = layer.attention_norm(x, residual)
            qkv = layer.qkv(x).view(qkv_size)
            if layer.qk_norms:
                q, k, v = qkv.split([shape.num_heads, shape.num_kv_heads, shape.num_kv_heads], dim=1)
                qkv = torch.cat([layer.qk_norms[0](q)[0], layer.qk_norms[1](k)[0], v], dim=1)
            x = add_bias(layer.out(attend(index, qkv), batch.is_decode), layer.out_bias)
            x, residual = layer.mlp_norm(x, residual)
            x = add_bias(layer.down(swiglu(layer.gate_up(x)), batch.is_decode), layer.down_bias)
        return self._norm(x, residual)[0]

    def _no_embeddings(self, tokens: Tensor) -> Tensor:
        return tokens.new_zeros((len(tokens), self.width), dtype=self._backend.dtype)

    def _load_head(self, weight: Tensor) -> Layer:
        group = self._backend.group
        count = self._shard.num_logits
        vocab_size = self.vocab_size
        if group.size == 1:
            return self._backend.precise_linear(weight)
        rows = weight[group.rank * count :][:count]
        linear = self._backend.precise_linear(F.pad(rows, (0, 0, 0, count - len(rows))))
        return lambda x: group.join_columns(linear(x))[:, :vocab_size]

    def _load_layer(self, weights: Weights) -> DecoderLayer:
        backend = self._backend
        spec = self._spec
        order = backend.rotary_order(spec.head_dim)

        def own_outputs(name: str, count: int, unit: int, *, has_bias: bool) -> list[Tensor | None]:
            """This rank's rows of the weight and bias. The file is mapped, so other rows are never read."""
            parts = weights.take_linear(name, count * unit, spec.width, bias=has_bias)
            return [None if part is None else part[self._shard.part(count, unit)] for part in parts]

        def own_inputs(name: str, inputs: int, *, has_bias: bool) -> tuple[SummingLayer, Tensor | None]:
            weight, bias = weights.take_linear(name, spec.width, inputs, bias=has_bias)
            linear = backend.summing_linear(weight[:, self._shard.part(inputs)])
            return linear, None if bias is None else backend.place(bias)

        def projection(name: str, heads: int, *, rotary: bool) -> list[Tensor | None]:
            parts = own_outputs(f"self_attn.{name}_proj", heads, spec.head_dim, has_bias=spec.has_qkv_bias)
            if not rotary:
                return parts
            return [
                None if part is None else part.unflatten(0, (-1, spec.head_dim))[:, order].flatten(0, 1)
                for part in parts
            ]

        def fuse(*linears: Any) -> tuple[Tensor, Tensor | None]:
            matrices, biases = zip(*linears, strict=True)
            return torch.cat(matrices), None if biases[0] is None else torch.cat(biases)

        def head_norm(name: str) -> Norm:
            return backend.rms_norm(
                weights.take(f"self_attn.{name}_norm.weight", spec.head_dim)[order], spec.eps
            )

        weights.skip("self_attn.rotary_emb.")  # old checkpoints store the frequencies
        qkv = fuse(
            projection("q", spec.num_heads, rotary=True),
            projection("k", spec.num_kv_heads, rotary=True),
            projection("v", spec.num_kv_heads, rotary=False),
        )
        gate_up = fuse(
            *(
                own_outputs(f"mlp.{name}_proj", spec.mlp_width, 1, has_bias=spec.has_mlp_bias)
                for name in ("gate", "up")
            )
        )
        out, out_bias = own_inputs(
            "self_attn.o_proj", spec.num_heads * spec.head_dim, has_bias=spec.has_out_bias
        )
        down, down_bias = own_inputs("mlp.down_proj", spec.mlp_width, has_bias=spec.has_mlp_bias)
        return DecoderLayer(
            attention_norm=backend.rms_norm(weights.take("input_layernorm.weight", spec.width), spec.eps),
            qkv=backend.precise_linear(*qkv),
            qk_norms=(head_norm("q"), head_norm("k")) if spec.has_qk_norms else None,
            out=out,
            out_bias=out_bias,
            mlp_norm=backend.rms_norm(weights.take("post_attention_layernorm.weight", spec.width), spec.eps),
            gate_up=backend.linear(*gate_up),
            down=down,
            down_bias=down_bias,
        )
