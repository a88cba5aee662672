"""What crosses between the event loop and the device thread."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from mmserve.request import FinishReason, Options
from mmserve.scheduling.sequence import Sequence
from mmserve_vision.tower import PreparedImage


class TopLogprobs(NamedTuple):
    """The likeliest tokens at one place."""

    tokens: list[int]
    logprobs: list[float]


class PredictionUse(NamedTuple):
    """How many tokens drafted from the caller's prediction the model has accepted and rejected."""

    accepted: int = 0
    rejected: int = 0


@dataclass
class Prompt:
    tokens: list[int]
    images: list[PreparedImage] = field(default_factory=list)
    # Where in `tokens` the images' embeddings go, in order.
    image_indices: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, np.int64))
    # RoPE positions, [3, len(tokens)]. None where they are the indices.
    positions: NDArray[np.int64] | None = None

    @property
    def position_offset(self) -> int:
        """Position minus index, for the tokens after the prompt."""
        return 0 if self.positions is None else int(self.positions.max()) + 1 - len(self.tokens)

    def positions_between(self, start: int, end: int) -> NDArray[np.int64]:
        positions = np.tile(np.arange(start, end) + self.position_offset, (3, 1))
        if self.positions is not None:
            in_prompt = self.positions[:, start:end]
            positions[:, : in_prompt.shape[1]] = in_prompt
        return positions


@dataclass(eq=False)
class EngineRequest:
    """A preprocessed request. Once it is submitted, only the device thread may touch it."""

    sequence: Sequence
    prompt: Prompt
    options: Options
    embeddings: Tensor | None = None  # [image tokens, width]; kept to the end, for preemption


@dataclass(slots=True)
class Progress:
    """A request's new tokens since the last delivery."""

    request_id: int
    tokens: list[int]
    logprobs: list[float] = field(default_factory=list)  # of each token, if some row of its step asked
    finish_reason: FinishReason | None = None
    error: str | None = None
    predicted: PredictionUse = field(default_factory=PredictionUse)  # since the request began
    top: list[TopLogprobs] = field(default_factory=list)  # for each token, if the request asks
