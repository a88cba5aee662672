"""Runs a tower on the side stream in slices, packing tiles across requests."""

import logging
import time
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from mmserve_vision.cache import EmbeddingCache
from mmserve_vision.kernels import Event, Kernels, SliceLimits
from mmserve_vision.tower import PreparedImage, Tile, Tower, join_rows
from mmserve_vision.vit import Resumable

logger = logging.getLogger(__name__)

# Enough for the card to go on encoding while the host launches a prefill pass.
MAX_SLICES_IN_FLIGHT = 16
FULL_ENOUGH = 0.75  # a batch that is this full does not wait for more images


Results = dict[int, Tensor | Exception]


@dataclass(eq=False)
class EncodeRequest:
    rank: tuple[float, ...]
    images: list[PreparedImage]
    keys: list[Hashable]  # of the images' tiles, in order
    missing: dict[Hashable, Tile] = field(default_factory=dict)
    features: dict[Hashable, Tensor] = field(default_factory=dict)
    is_isolated: bool = False  # set when its batch fails: it is then encoded alone, to find the faulty image
    added: float = field(default_factory=time.perf_counter)


class Encoder:
    def __init__(self, tower: Tower, kernels: Kernels, limits: SliceLimits, cache_bytes: int = 0) -> None:
        self._cache = EmbeddingCache(cache_bytes)
        self._tower = tower
        self._kernels = kernels
        self._limits = limits
        self._requests: dict[int, EncodeRequest] = {}
        self._batch: Resumable[None] | None = None
        self._slices: deque[Event] = deque()
        # By request id. All results of a slice are ready at the event that ends it.
        self._results: Results = {}
        self._launched: deque[tuple[Event, Results]] = deque()

    @property
    def has_work(self) -> bool:
        return bool(self._requests or self._launched)

    def add(self, request_id: int, images: list[PreparedImage], rank: tuple[float, ...]) -> None:
        tiles = [tile for image in images for tile in image.tiles]
        request = self._requests[request_id] = EncodeRequest(
            rank, images, [tile.key or object() for tile in tiles]
        )
        for key, tile in zip(request.keys, tiles, strict=True):
            if tile.key and (cached := self._cache.get(tile.key)) is not None:
                request.features[key] = cached
            else:
                request.missing[key] = tile
        if not request.missing:
            with self._kernels.side_stream():
                self._complete(request_id, request)
                self._release_results(self._kernels.record_event())

    def discard(self, request_id: int) -> None:
        self._requests.pop(request_id, None)
        for _, results in self._launched:
            results.pop(request_id, None)
        if not self._requests:
            self._batch = None

    def slices_in_flight(self) -> int:
        while self._slices and self._slices[0].query():
            self._slices.popleft()
        return len(self._slices)

    def can_launch(self) -> bool:
        return bool(self._requests) and self.slices_in_flight() < MAX_SLICES_IN_FLIGHT

    @property
    def is_backlogged(self) -> bool:
        """Whether images wait for the device, and not for the host to launch them."""
        return bool(self._requests) and not self.can_launch()

    def is_gathering(self, patience: float, enough_requests: int) -> bool:
        """Whether to wait for a fuller batch. No request waits for more than `patience` seconds."""
        if self._batch or len(self._requests) >= enough_requests:
            return False
        if time.perf_counter() - next(iter(self._requests.values())).added >= patience:
            return False
        patches = sum(
            len(tile.patches) for request in self._requests.values() for tile in request.missing.values()
        )
        return patches < FULL_ENOUGH * self._limits.batch_patches

    def launch_slice(self) -> None:
        deadline = time.perf_counter() + self._limits.seconds
        with self._kernels.side_stream():
            for _ in range(self._limits.units):
                self._batch = self._batch or self._encode_batch()
                try:
                    next(self._batch)
                except StopIteration:
                    self._batch = None
                if not self._requests or time.perf_counter() > deadline:
                    break
            self._slices.append(event := self._kernels.record_event())
        self._release_results(event)

    def wait(self) -> None:
        """Blocks until the oldest running slice is done."""
        if self._slices:
            self._slices.popleft().synchronize()

    def collect(self) -> list[tuple[int, Tensor | Exception]]:
        """Each finished request's embeddings, [tokens, width], ready for the main stream; or its failure."""
        done: list[tuple[int, Tensor | Exception]] = []
        while self._launched and self._launched[0][0].query():
            event, results = self._launched.popleft()
            self._kernels.adopt([result for result in results.values() if isinstance(result, Tensor)], event)
            done += results.items()
        return done

    def _pack(self) -> dict[Hashable, Tile]:
        batch: dict[Hashable, Tile] = {}
        room = self._limits.batch_patches
        for request in sorted(self._requests.values(), key=lambda request: request.rank):
            if batch and request.is_isolated:
                break
            for key, tile in request.missing.items():
                room -= 0 if key in batch else len(tile.patches)
                if batch and room < 0:
                    return batch
                batch[key] = tile
                if request.is_isolated:
                    return batch
        return batch

    def _encode_batch(self) -> Resumable[None]:
        batch = self._pack()
        try:
            patches = torch.from_numpy(join_rows([tile.patches for tile in batch.values()]))
            grids = [tile.grid for tile in batch.values()]
            outputs = yield from self._tower.encode(self._kernels.upload(patches), grids)
        except Exception as error:  # if the device itself has failed, the next step will say so
            for request_id, request in list(self._requests.items()):
                if request.missing.keys() & batch.keys():
                    request.is_isolated = True
                    if len(batch) == 1:
                        self._fail(request_id, error)
            return
        encoded = dict(zip(batch, outputs, strict=True))
        for key, tile in batch.items():
            if tile.key:
                self._cache.put(tile.key, encoded[key])
        for request_id, request in list(self._requests.items()):
            for key in request.missing.keys() & encoded.keys():
                request.features[key] = encoded[key]
                del request.missing[key]
            if not request.missing:
                self._complete(request_id, request)

    def _complete(self, request_id: int, request: EncodeRequest) -> None:
        features = (request.features[key] for key in request.keys)
        pieces = []
        try:
            for image in request.images:
                pieces += self._tower.assemble(image, [next(features) for _ in image.tiles])
            self._finish(request_id, torch.cat(pieces))
        except Exception as error:
            self._fail(request_id, error)

    def _fail(self, request_id: int, error: Exception) -> None:
        logger.error("encoding an image failed", exc_info=error)
        self._finish(request_id, error.with_traceback(None))  # the traceback holds the activations

    def _finish(self, request_id: int, result: Tensor | Exception) -> None:
        del self._requests[request_id]
        self._results[request_id] = result

    def _release_results(self, event: Event) -> None:
        if self._results:
            self._launched.append((event, self._results))
            self._results = {}
