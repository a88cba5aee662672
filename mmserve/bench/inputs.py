"""Request bodies. No two are alike, so that no cache in the server can flatter a later pass."""

import random
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

from PIL.Image import Image

from mmserve.documents.batch.sources import find_documents, is_drawn
from mmserve.documents.read.remote import png_url
from mmserve.documents.source.document import read_pages
from mmserve.documents.source.page import Page
from mmserve.errors import DocumentError

Body = dict[str, Any]
# Each is one token in common vocabularies.
WORDS = (
    "time year people way day man thing life world school state family group country problem hand part "
    "place case week company system program question work number night point home water room area money story"
)


def load_pages(paths: list[Path], limit: int | None) -> list[Page]:
    def walk() -> Iterator[Page]:
        for file in (found.path for found in find_documents(paths, is_wanted=is_drawn).documents):
            try:
                yield from read_pages(file)
            except DocumentError as error:
                raise DocumentError(f"{file}: {error}") from None

    return list(islice(walk(), limit))


def freshen(image: Image, rng: random.Random) -> Image:
    """Redraws the lowest bits of eight corner pixels: invisible, but a new image to any hash."""
    image = image.copy()
    corner = image.crop((0, 0, min(8, image.width), 1))
    corner.frombytes(bytes(value ^ rng.getrandbits(1) for value in corner.tobytes()))
    image.paste(corner)
    return image


def page_bodies(
    pages: list[Page], count: int, prompt: str, *, predict: bool, rng: random.Random
) -> list[Body]:
    bodies = []
    for page in islice(cycle(pages), count):
        image = {"type": "image_url", "image_url": {"url": png_url(freshen(page.image, rng))}}
        body: Body = {
            "messages": [{"role": "user", "content": [image, {"type": "text", "text": prompt}]}],
            # The new pixels touch one tile only; the salt keeps the others out of a cache of tiles.
            "cache_salt": rng.randbytes(16).hex(),
        }
        if predict and page.text:
            body["prediction"] = page.as_prediction()
        bodies.append(body)
    return bodies


def text_bodies(count: int, num_words: int, rng: random.Random) -> list[Body]:
    words = WORDS.split()
    return [{"prompt": " ".join(rng.choices(words, k=num_words)), "ignore_eos": True} for _ in range(count)]
