"""The engine's sizes, settled from the user's settings, the checkpoint and the back end."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

from mmserve.backends.base import Backend
from mmserve.config import EngineConfig
from mmserve.errors import LoadError
from mmserve.models.decoder import Decoder
from mmserve.scheduling.scheduler import LOOKAHEAD

# Small models rarely use a longer context, and the cache must hold a whole one, so more is opt-in.
DEFAULT_MAX_MODEL_LEN = 32768
# A prefill graph has one row for this many tokens of its budget. Each row costs a pass over the vocabulary.
PREFILL_TOKENS_PER_ROW = 48


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_rows: int
    max_prefill_tokens: int
    block_size: int
    draft_widths: tuple[int, ...] = ()
    kv_buckets: tuple[int, ...] = ()
    prefill_budgets: tuple[int, ...] = ()  # in tokens, rising

    @property
    def max_blocks_per_row(self) -> int:
        return -(-(self.max_model_len + LOOKAHEAD) // self.block_size)

    @cached_property
    def kv_capacities(self) -> tuple[int, ...]:
        """The KV lengths at which masked decode graphs are captured, rising. The last holds any sequence."""
        longest = self.max_blocks_per_row * self.block_size
        # One that is nearly the longest would save little.
        return (*(capacity for capacity in self.kv_buckets if 1.5 * capacity < longest), longest)

    def prefill_rows(self, budget: int) -> int:
        return min(self.max_rows, math.ceil(budget / PREFILL_TOKENS_PER_ROW))


def context_length(config: EngineConfig, max_positions: int) -> int:
    if config.max_model_len and config.max_model_len > max_positions:
        raise LoadError(f"max_model_len is above this model's context of {max_positions}; lower it")
    return config.max_model_len or min(max_positions, DEFAULT_MAX_MODEL_LEN)


def settle_limits(config: EngineConfig, decoder: Decoder, backend: Backend) -> Limits:
    max_model_len = context_length(config, decoder.max_positions)
    if config.kv_cache_tokens and config.kv_cache_tokens < max_model_len:
        raise LoadError(
            f"kv_cache_tokens cannot hold one request of {max_model_len} tokens; raise it, or lower max_model_len"
        )
    tuning = backend.tuning
    max_prefill_tokens = config.max_num_batched_tokens or tuning.max_prefill_tokens
    # Between ranks, a prefill pass fuses its all-reduce with a product, which cannot be captured.
    budgets = tuning.prefill_budgets if backend.group.size == 1 else ()
    return Limits(
        max_model_len=max_model_len,
        max_rows=config.max_num_seqs or tuning.max_num_seqs,
        max_prefill_tokens=max_prefill_tokens,
        block_size=tuning.block_size,
        draft_widths=tuning.draft_widths if config.drafts else (),
        kv_buckets=tuning.kv_buckets,
        prefill_budgets=tuple(sorted({min(budget, max_prefill_tokens) for budget in budgets})),
    )


def count_blocks(config: EngineConfig, limits: Limits, affordable_tokens: Callable[[], int]) -> int:
    """Enough for one whole request and no more than all rows could use, plus the scratch block."""
    wanted = (config.kv_cache_tokens or affordable_tokens()) // limits.block_size
    return 1 + min(max(wanted, limits.max_blocks_per_row), limits.max_rows * limits.max_blocks_per_row)
