"""Runs a tower on the side stream in slices, packing tiles across requests."""

import time
from collections import deque
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from mmserve.vision.kernels import Event, Kernels, SliceLimits
from mmserve.vision.tower import PreparedImage, Resumable, Tile, Tower

# One slice runs while the next is launched; any more would only queue ahead of decode.
MAX_SLICES_IN_FLIGHT = 2


@dataclass(eq=False)
class Job:
    rank: tuple[int, int]
    images: list[PreparedImage]
    pending: deque[Tile]
    features: list[Tensor] = field(default_factory=list)


class Encoder:
    def __init__(self, tower: Tower, kernels: Kernels, limits: SliceLimits) -> None:
        self._tower, self._kernels, self._limits = tower, kernels, limits
        self._jobs: dict[int, Job] = {}
        self._batch: Resumable[None] | None = None
        self._slices: deque[Event] = deque()
        self._launched: dict[int, tuple[Tensor | Exception, Event]] = {}

    @property
    def has_work(self) -> bool:
        return bool(self._jobs or self._launched)

    def add(self, request_id: int, images: list[PreparedImage], rank: tuple[int, int]) -> None:
        self._jobs[request_id] = Job(rank, images, deque(tile for image in images for tile in image.tiles))

    def discard(self, request_id: int) -> None:
        self._jobs.pop(request_id, None)
        self._launched.pop(request_id, None)
        if not self._jobs:
            self._batch = None

    def slices_in_flight(self) -> int:
        while self._slices and self._slices[0].query():
            self._slices.popleft()
        return len(self._slices)

    def can_launch(self) -> bool:
        return bool(self._jobs) and self.slices_in_flight() < MAX_SLICES_IN_FLIGHT

    def launch_slice(self) -> None:
        deadline = time.perf_counter() + self._limits.seconds
        with self._kernels.side_stream():
            for _ in range(self._limits.units):
                self._batch = self._batch or self._encode_batch()
                try:
                    next(self._batch)
                except StopIteration:
                    self._batch = None
                if not self._jobs or time.perf_counter() > deadline:
                    break
            self._slices.append(self._kernels.record_event())

    def wait(self) -> None:
        """Block until the oldest running slice is done."""
        if self._slices:
            self._slices.popleft().synchronize()

    def collect(self) -> list[tuple[int, Tensor | Exception]]:
        """Each finished request's embeddings, [tokens, width], ready for the main stream; or its failure."""
        done = [(request_id, *entry) for request_id, entry in self._launched.items() if entry[1].query()]
        for request_id, result, event in done:
            del self._launched[request_id]
            if isinstance(result, Tensor):
                self._kernels.adopt(result, event)
        return [(request_id, result) for request_id, result, _ in done]

    def _pack(self) -> list[tuple[int, Tile]]:
        batch: list[tuple[int, Tile]] = []
        room = self._limits.batch_patches
        for request_id, job in sorted(self._jobs.items(), key=lambda item: item[1].rank):
            while job.pending:
                room -= len(job.pending[0].patches)
                if batch and room < 0:
                    return batch
                batch.append((request_id, job.pending.popleft()))
        return batch

    def _encode_batch(self) -> Resumable[None]:
        owners, tiles = zip(*self._pack(), strict=True)
        try:
            patches = self._kernels.upload(torch.from_numpy(np.concatenate([tile.patches for tile in tiles])))
            outputs = yield from self._tower.encode(patches, [tile.grid for tile in tiles])
        except (torch.OutOfMemoryError, MemoryError) as error:
            for request_id in self._jobs.keys() & owners:
                self._finish(request_id, error.with_traceback(None))
            return
        for request_id, features in zip(owners, outputs, strict=True):
            if request_id in self._jobs:
                self._jobs[request_id].features.append(features)
        for request_id, job in list(self._jobs.items()):
            if not job.pending:
                self._finish(request_id, self._assemble(job))

    def _assemble(self, job: Job) -> Tensor:
        features, pieces = iter(job.features), []
        for image in job.images:
            pieces += self._tower.assemble(image, [next(features) for _ in image.tiles])
        return torch.cat(pieces)

    def _finish(self, request_id: int, result: Tensor | Exception) -> None:
        del self._jobs[request_id]
        self._launched[request_id] = (result, self._kernels.record_event())
