"""The engine's sizes, settled from the user's settings, the checkpoint and the back end."""

from collections.abc import Callable
from dataclasses import dataclass

from mmserve.backends.base import Backend
from mmserve.config import EngineConfig
from mmserve.errors import LoadError
from mmserve.models.decoder import Decoder
from mmserve.scheduling.scheduler import LOOKAHEAD

# Small models rarely use a longer context, and the cache must hold a whole one, so more is opt-in.
DEFAULT_MAX_MODEL_LEN = 32768


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_rows: int
    max_prefill_tokens: int
    block_size: int
    draft_widths: tuple[int, ...] = ()

    @property
    def max_blocks_per_row(self) -> int:
        return -(-(self.max_model_len + LOOKAHEAD) // self.block_size)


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
    return Limits(
        max_model_len=max_model_len,
        max_rows=config.max_num_seqs or tuning.max_num_seqs,
        max_prefill_tokens=config.max_num_batched_tokens or tuning.max_prefill_tokens,
        block_size=tuning.block_size,
        draft_widths=tuning.draft_widths if config.drafts else (),
    )


def count_blocks(config: EngineConfig, limits: Limits, affordable_tokens: Callable[[], int]) -> int:
    """Enough for one whole request and no more than all rows could use, plus the scratch block."""
    wanted = (config.kv_cache_tokens or affordable_tokens()) // limits.block_size
    return 1 + min(max(wanted, limits.max_blocks_per_row), limits.max_rows * limits.max_blocks_per_row)
