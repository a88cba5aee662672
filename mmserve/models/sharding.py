"""How a decoder divides between ranks."""

import math
from dataclasses import dataclass
from typing import Any

from mmserve.backends.cache import CacheShape
from mmserve.backends.group import Group
from mmserve.errors import LoadError


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def possible_sizes(config: Any) -> list[int]:
    heads = config.num_attention_heads
    kv_heads = config.num_key_value_heads
    return [
        size
        for size in range(1, heads + 1)
        if heads % size == config.intermediate_size % size == 0
        and (kv_heads % size == 0 or size % kv_heads == 0)
    ]


def check_size(config: Any, size: int) -> None:
    if size not in (sizes := possible_sizes(config)):
        raise LoadError(
            f"a tensor-parallel size of {size} does not divide this model's {config.num_attention_heads} heads, "
            f"{config.num_key_value_heads} KV heads and MLP of {config.intermediate_size}; "
            f"these do: {', '.join(map(str, sizes))}"
        )


@dataclass(frozen=True)
class Shard:
    """One rank's part of each dimension. `config` is transformers' text config."""

    config: Any
    group: Group

    def part(self, count: int, unit: int = 1) -> slice:
        """Of `count` things of `unit` channels each. Fewer things than ranks are each held by several."""
        first = self.group.rank * count // self.group.size
        return slice(first * unit, (first + max(1, count // self.group.size)) * unit)

    @property
    def cache_shape(self) -> CacheShape:
        config = self.config
        size = self.group.size
        heads = config.num_attention_heads // size
        kv_heads = max(1, config.num_key_value_heads // size)
        return CacheShape(config.num_hidden_layers, heads, kv_heads, head_size(config))

    @property
    def mlp_width(self) -> int:
        return int(self.config.intermediate_size // self.group.size)

    @property
    def num_logits(self) -> int:
        """The last ranks' may run past the vocabulary."""
        return math.ceil(int(self.config.vocab_size) / self.group.size)

    @property
    def num_weights(self) -> int:
        """In rank 0's matrices, which include the whole embedding table."""
        shape = self.cache_shape
        layer = 2 * (shape.num_heads + shape.num_kv_heads) * shape.head_dim + 3 * self.mlp_width
        rows = shape.num_layers * layer + self.num_logits + self.config.vocab_size
        return int(rows * self.config.hidden_size)
