"""The parts of a decode step, as records, for a back end that runs the whole step in one call."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Generic, NamedTuple, Protocol, TypeVar

from torch import Tensor

from mmserve.backends.cache import KVCache
from mmserve.backends.recurrent import DeltaNetWeights, RecurrentCache
from mmserve_vision.kernels import Layer, Norm

T = TypeVar("T")


class SummingLayer(Protocol):
    def __call__(self, x: Tensor, is_decode: bool, /) -> Tensor:
        """x: this rank's columns of the input. Returns the output, summed over the ranks."""


@dataclass(kw_only=True)
class SelfAttention:
    index: int  # among the KV cache's layers
    qkv: Layer  # if it is gated, the gates follow v
    qk_norms: tuple[Norm, Norm] | None
    is_gated: bool


@dataclass(kw_only=True)
class DeltaNet:
    index: int  # among the recurrent cache's layers
    projection: Layer
    weights: DeltaNetWeights


@dataclass(kw_only=True)
class DecoderLayer:
    mixer_norm: Norm
    mixer: SelfAttention | DeltaNet
    out: SummingLayer
    mlp_norm: Norm
    gate_up: Layer
    down: SummingLayer
    # Apart from their layers, because they apply once, after the sum over the ranks.
    out_bias: Tensor | None
    out_norm: Norm | None
    down_bias: Tensor | None
    down_norm: Norm | None


@dataclass(kw_only=True)
class Caches:
    """One for each kind of layer state. Attention's is kept by block, and a DeltaNet's by row."""

    kv: KVCache
    recurrent: RecurrentCache | None


@dataclass(kw_only=True)
class DecoderParts:
    """Each layer is one that the back end made."""

    embed: Layer
    rope_frequencies: Tensor  # [head_dim / 2] float32
    layers: list[DecoderLayer]
    norm: Norm
    head: Layer


class RowSettings(NamedTuple, Generic[T]):
    """A row's options as numbers on the host, or all rows' as tensors of [B, 1, 1] on the device."""

    repetition_penalty: T
    presence_penalty: T
    frequency_penalty: T
    temperature: T
    top_k: T
    top_p: T
    min_p: T


@dataclass(kw_only=True)
class SamplerBuffers:
    """A row is a running request; a place is a position that gets a token. V is the vocabulary's size."""

    counts: Tensor  # [rows + 1, V] float32: how often the request has generated each token
    bias: Tensor  # [rows + 1, V] float32
    in_prompt: Tensor  # [rows + 1, V] bool
    logits: Tensor  # [places, V], as the model gave them
    scores: Tensor  # [places * V + 1] float32: after penalties, bans and masks
    masks: Tensor  # [places, V / 8 rounded up] uint8: a bit for each token, set if it may be chosen
    tokens: Tensor  # [places] int64
    log_sums: Tensor  # [places] float32: a logit less this is a log-probability
    logprobs: Tensor  # [places or more] float32: of the tokens


class CompiledStep(Protocol):
    def __call__(self, *, adjust: bool, constrain: bool) -> None:
        """From the staged tokens to the chosen ones and their log-probabilities.

        `adjust` is False if no row has penalties or a bias, and `constrain` if none has a mask.
        """


class StepCompiler(Protocol):
    def __call__(self, inputs: Mapping[str, Tensor]) -> CompiledStep:
        """`inputs` are the staged fields of a decode step of one shape."""
