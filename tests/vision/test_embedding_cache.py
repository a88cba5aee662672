import pytest
import torch
from PIL import Image

from mmserve import Engine
from mmserve_vision.cache import EmbeddingCache
from mmserve_vision.towers.idefics3 import Idefics3Tower
from tests.support.oracle import assert_matches
from tests.support.samples import noise_image, user


@pytest.fixture
def tiles_encoded(monkeypatch):
    """Returns how many tiles the tower has seen since the last call."""
    seen = []
    encode = Idefics3Tower.encode
    monkeypatch.setattr(
        Idefics3Tower,
        "encode",
        lambda self, patches, grids: seen.extend(grids) or encode(self, patches, grids),
    )

    def take():
        count = len(seen)
        seen.clear()
        return count

    return take


async def test_only_new_tiles_are_encoded(engine, oracle, tiles_encoded):
    page = noise_image(96, 96, seed=71)
    await assert_matches(engine, oracle, [user(page, "first")], count=2)
    assert tiles_encoded() == 10
    await assert_matches(engine, oracle, [user(page, "a second question")], count=2)
    assert tiles_encoded() == 0
    page.paste("white", (93, 93, 96, 96))
    await assert_matches(engine, oracle, [user(page, "first")], count=2)
    assert tiles_encoded() == 2  # the last tile, and the overview
    await assert_matches(engine, oracle, [user(page, "first")], count=2, size={"longest_edge": 60})
    assert tiles_encoded() == 5
    await engine.chat([user(page, "first")], max_tokens=1, cache_salt="another tenant")
    assert tiles_encoded() == 10


async def test_equal_tiles_are_encoded_once_even_with_the_cache_off(tiny_vlm, oracle, tiles_encoded):
    page = Image.new("RGB", (96, 96), "white")
    page.paste(noise_image(32, 32), (32, 0))
    async with Engine(tiny_vlm, device="cpu", embedding_cache_mb=0) as engine:
        tiles_encoded()
        for _ in range(2):
            await assert_matches(engine, oracle, [user(page, "read")], count=2)
            assert tiles_encoded() == 3


def test_the_least_recently_used_goes_when_bytes_run_out():
    cache = EmbeddingCache(max_bytes=100)
    for key in (b"a", b"b"):
        cache.put(key, torch.zeros(10))
    cache.get(b"a")
    cache.put(b"c", torch.zeros(1000)[:10])
    cache.put(b"too large", torch.zeros(26))
    assert [key for key in (b"a", b"b", b"c", b"too large") if cache.get(key) is not None] == [b"a", b"c"]
    assert cache.get(b"c").untyped_storage().nbytes() == 40
