"""One decoder for Llama, Qwen and ERNIE, which differ only in biases and in norms on q and k."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from mmserve.backends.base import Backend, SummingLayer
from mmserve.backends.cache import AttentionBatch, KVCache
from mmserve.errors import LoadError
from mmserve.models.rope import Rope
from mmserve.models.sharding import Shard, check_size
from mmserve.models.weights import Weights
from mmserve_vision.kernels import Layer, Norm

MROPE_TYPES = ("qwen2_vl_text", "qwen2_5_vl_text", "paddleocr_vl_text")
DECODER_TYPES = ("llama", "qwen2", "qwen3", *MROPE_TYPES)
DEFAULT_MROPE = {"mrope_section": [16, 24, 24]}


@dataclass
class DecoderLayer:
    attention_norm: Norm
    qkv: Layer
    qk_norms: tuple[Norm, Norm] | None
    out: SummingLayer
    mlp_norm: Norm
    gate_up: Layer
    down: SummingLayer


def check_supported(config: Any) -> None:
    if config.model_type not in DECODER_TYPES:
        raise LoadError(
            f"decoder {config.model_type!r} is not supported; these are: {', '.join(DECODER_TYPES)}"
        )
    if config.hidden_act != "silu":
        raise LoadError(f"decoder activation {config.hidden_act!r} is not supported; only silu is")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise LoadError("sliding-window attention is not supported; only full attention is")


class Decoder:
    def __init__(self, config: Any, body: Weights, head: Weights, is_tied: bool, backend: Backend) -> None:
        """`config` is transformers' text config; `body` holds `layers.*` and `head` holds `weight`."""
        check_supported(config)
        check_size(config, backend.group.size)
        self._shard = shard = Shard(config, backend.group)
        self.cache_shape = shard.cache_shape
        self.mlp_width = shard.mlp_width
        self.width: int = config.hidden_size
        self.vocab_size: int = config.vocab_size
        self.max_positions: int = config.max_position_embeddings
        self._backend = backend
        rope_defaults = DEFAULT_MROPE if config.model_type in MROPE_TYPES else {}
        self._rope = Rope(rope_defaults | config.rope_parameters, self.cache_shape.head_dim, backend)
        table = body.take("embed_tokens.weight", self.vocab_size, self.width)
        self.embed = backend.embedding(table) if backend.group.rank == 0 else self._no_embeddings
        # As in transformers, a stored head wins over the flag.
        stored_head = head.has("weight") or not is_tied
        self.head = self._load_head(
            head.take("weight", self.vocab_size, self.width) if stored_head else table
        )
        self._layers = [
            self._load_layer(config, body.under(f"layers.{index}."))
            for index in range(config.num_hidden_layers)
        ]
        self._norm = backend.rms_norm(body.take("norm.weight", self.width), config.rms_norm_eps)

    def __call__(self, x: Tensor, positions: Tensor, batch: AttentionBatch, cache: KVCache) -> Tensor:
        """x: [T, width] embeddings; positions: [3, T]. Returns [T, width], ready for `head`."""
        shape = self.cache_shape
        swiglu = self._backend.swiglu
        attend = cache.begin(batch, self._rope.angles(positions))
        qkv_size = (len(x), -1, shape.head_dim)
        x, residual = self._backend.group.sum(x), None  # rank 0's embeddings, images included, reach the rest
        for index, layer in enumerate(self._layers):
            x, residual = layer.attention_norm(x, residual)
            qkv = layer.qkv(x).view(qkv_size)
            if layer.qk_norms:
                q, k, v = qkv.split([shape.num_heads, shape.num_kv_heads, shape.num_kv_heads], dim=1)
                qkv = torch.cat([layer.qk_norms[0](q)[0], layer.qk_norms[1](k)[0], v], dim=1)
            x, residual = layer.mlp_norm(layer.out(attend(index, qkv), batch.is_decode), residual)
            x = layer.down(swiglu(layer.gate_up(x)), batch.is_decode)
        return self._norm(x, residual)[0]

    def _no_embeddings(self, tokens: Tensor) -> Tensor:
        return tokens.new_zeros((len(tokens), self.width), dtype=self._backend.dtype)

    def _load_head(self, weight: Tensor) -> Layer:
        group = self._backend.group
        count = self._shard.num_logits
        vocab_size = self.vocab_size
        if group.size == 1:
            return self._backend.linear(weight)
        rows = weight[group.rank * count :][:count]
        linear = self._backend.linear(F.pad(rows, (0, 0, 0, count - len(rows))))
        return lambda x: group.join_columns(linear(x))[:, :vocab_size]

    def _load_layer(self, config: Any, weights: Weights) -> DecoderLayer:
        backend = self._backend
        shape = self.cache_shape
        width = self.width
        eps = config.rms_norm_eps
        out_bias, mlp_bias = (
            getattr(config, "use_bias" if config.model_type == "paddleocr_vl_text" else name, False)
            for name in ("attention_bias", "mlp_bias")
        )
        qkv_bias = out_bias or config.model_type.startswith("qwen2")
        order = backend.rotary_order(shape.head_dim)

        def own_outputs(name: str, count: int, unit: int, has_bias: bool) -> list[Tensor | None]:
            """A checkpoint's tensors are mapped, so the other ranks' rows are never read."""
            parts = weights.take_linear(name, count * unit, width, has_bias)
            return [None if part is None else part[self._shard.part(count, unit)] for part in parts]

        def own_inputs(name: str, inputs: int, has_bias: bool) -> SummingLayer:
            weight, bias = weights.take_linear(name, width, inputs, has_bias)
            linear = backend.summing_linear(weight[:, self._shard.part(inputs)])
            if bias is None:
                return linear
            placed = backend.place(bias)
            return lambda x, is_decode: linear(x, is_decode).add_(placed)

        def projection(name: str, heads: int, rotary: bool) -> list[Tensor | None]:
            parts = own_outputs(f"self_attn.{name}_proj", heads, shape.head_dim, qkv_bias)
            if not rotary:
                return parts
            return [
                None if part is None else part.unflatten(0, (-1, shape.head_dim))[:, order].flatten(0, 1)
                for part in parts
            ]

        def fuse(*linears: Any) -> Layer:
            matrices, biases = zip(*linears, strict=True)
            return backend.linear(torch.cat(matrices), None if biases[0] is None else torch.cat(biases))

        def head_norm(name: str) -> Norm:
            return backend.rms_norm(weights.take(f"self_attn.{name}_norm.weight", shape.head_dim)[order], eps)

        weights.skip("self_attn.rotary_emb.")  # old checkpoints store the frequencies
        heads = config.num_attention_heads
        kv_heads = config.num_key_value_heads
        mlp_width = config.intermediate_size
        return DecoderLayer(
            attention_norm=backend.rms_norm(weights.take("input_layernorm.weight", width), eps),
            qkv=fuse(
                projection("q", heads, rotary=True),
                projection("k", kv_heads, rotary=True),
                projection("v", kv_heads, rotary=False),
            ),
            qk_norms=(head_norm("q"), head_norm("k")) if config.model_type == "qwen3" else None,
            out=own_inputs("self_attn.o_proj", heads * shape.head_dim, out_bias),
            mlp_norm=backend.rms_norm(weights.take("post_attention_layernorm.weight", width), eps),
            gate_up=fuse(
                *(own_outputs(f"mlp.{name}_proj", mlp_width, 1, mlp_bias) for name in ("gate", "up"))
            ),
            down=own_inputs("mlp.down_proj", mlp_width, mlp_bias),
        )
