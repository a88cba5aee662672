"""Rotary position angles."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from mmserve.backends.base import Backend
from mmserve.errors import LoadError

# "dynamic" differs from "default" only beyond `max_position_embeddings`, where no request may go.
ROPE_TYPES = ("default", "dynamic", "linear", "llama3")


def rope_frequencies(parameters: Mapping[str, Any], head_dim: int) -> Tensor:
    """Radians per position, [head_dim / 2]."""
    kind = parameters.get("rope_type", "default")
    if kind not in ROPE_TYPES:
        raise LoadError(f"RoPE type {kind!r} is not supported; these are: {', '.join(ROPE_TYPES)}")
    frequencies: Tensor = 1.0 / parameters["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim)
    if kind == "linear":
        return frequencies / float(parameters["factor"])
    if kind == "llama3":
        low = parameters["low_freq_factor"]
        high = parameters["high_freq_factor"]
        turns = frequencies * parameters["original_max_position_embeddings"] / (2 * math.pi)
        unscaled_share = ((turns - low) / (high - low)).clamp(0, 1)
        return torch.lerp(frequencies / parameters["factor"], frequencies, unscaled_share)
    return frequencies


class Rope:
    """Positions always have three axes; a model without M-RoPE gives all its frequencies to the first."""

    def __init__(self, parameters: Mapping[str, Any], head_dim: int, backend: Backend) -> None:
        sections = parameters.get("mrope_section") or [head_dim // 2]
        if len(sections) > 3 or sum(sections) != head_dim // 2:
            raise LoadError(f"mrope_section is {sections}; it must be 3 numbers that sum to {head_dim // 2}")
        self._axes = backend.upload(torch.arange(len(sections)).repeat_interleave(torch.tensor(sections)))
        self.frequencies = backend.upload(rope_frequencies(parameters, head_dim))

    def angles(self, positions: Tensor) -> Tensor:
        """positions: [3, T] integers. Returns [T, head_dim / 2] float32."""
        return positions.T.index_select(1, self._axes) * self.frequencies
