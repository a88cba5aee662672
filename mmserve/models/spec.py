"""A decoder's sizes and options, in the same terms for every family."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from mmserve.errors import LoadError


@dataclass(frozen=True, kw_only=True)
class DecoderTraits:
    """How a family's decoder differs from Llama's."""

    always_has_qkv_bias: bool = False
    has_qk_norms: bool = False
    # The config's flags that give the attention's and the MLP's projections a bias.
    attention_bias_flag: str = "attention_bias"
    mlp_bias_flag: str = "mlp_bias"
    rope_defaults: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class DecoderSpec:
    num_layers: int
    width: int
    mlp_width: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    vocab_size: int
    max_positions: int
    eps: float
    rope: Mapping[str, Any]  # transformers' `rope_parameters`
    has_qkv_bias: bool
    has_out_bias: bool
    has_mlp_bias: bool
    has_qk_norms: bool
    is_head_tied: bool


def describe_decoder(config: Any, traits: DecoderTraits, *, is_head_tied: bool) -> DecoderSpec:
    """`config` is transformers' text config."""
    if config.hidden_act != "silu":
        raise LoadError(f"decoder activation {config.hidden_act!r} is not supported; only silu is")
    if "sliding_attention" in (getattr(config, "layer_types", None) or ()):
        raise LoadError("sliding-window attention is not supported; only full attention is")
    has_attention_bias = getattr(config, traits.attention_bias_flag, False)
    return DecoderSpec(
        num_layers=config.num_hidden_layers,
        width=config.hidden_size,
        mlp_width=config.intermediate_size,
        num_heads=config.num_attention_heads,
        num_kv_heads=config.num_key_value_heads,
        head_dim=getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        vocab_size=config.vocab_size,
        max_positions=config.max_position_embeddings,
        eps=config.rms_norm_eps,
        rope={**traits.rope_defaults, **config.rope_parameters},
        has_qkv_bias=has_attention_bias or traits.always_has_qkv_bias,
        has_out_bias=has_attention_bias,
        has_mlp_bias=getattr(config, traits.mlp_bias_flag, False),
        has_qk_norms=traits.has_qk_norms,
        is_head_tied=is_head_tied,
    )
