"""The ViT's layers as one graph for each budget of patches.

An eager pass costs the host the same however few patches it holds. A graph costs one call, but it cannot be
told the tiles' lengths, so a mask keeps the tiles apart, and attention costs the square of the budget.
"""

from bisect import bisect_left
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mmserve_vision.kernels import Kernels, packed_attention
from mmserve_vision.vit import Vit

Launch = Callable[[], None]


def segment_ids(lengths: list[int], budget: int) -> NDArray[np.int32]:
    """Each patch's segment, [budget]. The padding is one more segment."""
    return np.arange(len(lengths) + 1, dtype=np.int32).repeat([*lengths, budget - sum(lengths)])


class VitGraphs:
    def __init__(
        self, vit: Vit, kernels: Kernels, budgets: tuple[int, ...], capture: Callable[[Launch], Launch]
    ) -> None:
        """`budgets` are in rising order. Make it, and use it, on the side stream."""
        self._vit = vit
        self._kernels = kernels
        self._budgets = budgets
        self.max_patches = budgets[-1]
        self._input = kernels.place(torch.zeros(self.max_patches, vit.shape.width))
        self._output = torch.zeros_like(self._input)
        self._coordinates = kernels.upload(torch.zeros(self.max_patches, 2))
        self._segments = kernels.upload(torch.zeros(2, self.max_patches, dtype=torch.int32))  # tiles, windows
        # The largest first, so that the others fit in its memory.
        self._replays = {budget: capture(partial(self._run, budget)) for budget in reversed(budgets)}

    def replay(
        self, x: Tensor, lengths: list[int], coordinates: Tensor | None, windows: list[int] | None
    ) -> Tensor:
        """Takes what `Vit.run` takes."""
        count = len(x)
        self._input[:count].copy_(x)
        if coordinates is not None:
            self._coordinates[:count].copy_(coordinates)
        segments = np.stack([segment_ids(runs, self.max_patches) for runs in (lengths, windows or lengths)])
        self._segments.copy_(self._kernels.upload(torch.from_numpy(segments)))
        self._replays[self._budgets[bisect_left(self._budgets, count)]]()
        return self._output[:count]

    def replay_error(self) -> float:
        """The largest difference between any graph and its eager run, relative to the largest value."""
        generator = torch.Generator().manual_seed(0)
        errors = []
        for budget in self._budgets:
            x = self._kernels.place(torch.randn(budget, self._input.shape[1], generator=generator))
            replayed = self.replay(x, [budget // 4, budget - budget // 4], None, None).cpu().float()
            self._run(budget)
            expected = self._output[:budget].cpu().float()
            errors.append((replayed - expected).abs().max() / expected.abs().max())
        return float(torch.stack(errors).max())

    def _run(self, budget: int) -> None:
        shape = self._vit.shape
        in_tiles, in_windows = (
            packed_attention(self._kernels, ids[:, None] != ids) for ids in self._segments[:, :budget]
        )
        coordinates = self._coordinates[:budget] if shape.rope_theta else None
        layers = self._vit.run_layers(self._input[:budget], coordinates, in_tiles, in_windows)
        while True:
            try:
                next(layers)
            except StopIteration as end:
                self._output[:budget].copy_(end.value)
                return
