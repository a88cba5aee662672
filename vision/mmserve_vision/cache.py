"""Caches each tile's embeddings by its pixels, so that a retry, a second question or a blank tile skips the tower."""

import hashlib
from collections import OrderedDict

from torch import Tensor

from mmserve_vision.tower import PreparedImage


def name_tiles(images: list[PreparedImage], salt: str) -> None:
    """Gives each tile its cache key. Preprocessed pixels reflect the request's options too. Runs in the pool."""
    for tile in (tile for image in images for tile in image.tiles):
        digest = hashlib.sha256(ascii((salt, tile.grid)).encode())
        digest.update(tile.patches.ravel().data)
        tile.key = digest.digest()


class EmbeddingCache:
    """When it is full, it drops the least recently used entry."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self.num_bytes = 0
        self._entries: OrderedDict[bytes, Tensor] = OrderedDict()

    def get(self, key: bytes) -> Tensor | None:
        if key in self._entries:
            self._entries.move_to_end(key)
        return self._entries.get(key)

    def put(self, key: bytes, embeddings: Tensor) -> None:
        if key in self._entries or embeddings.nbytes > self._max_bytes:
            return
        self.num_bytes += embeddings.nbytes
        while self.num_bytes > self._max_bytes:
            self.num_bytes -= self._entries.popitem(last=False)[1].nbytes
        # A copy, since a view would keep its whole batch alive.
        self._entries[key] = embeddings.clone()
