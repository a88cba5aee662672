"""Request bodies. No two are alike, so that no cache in the server can flatter a later pass."""

import io
import random
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import pybase64
from PIL.Image import Image

from mmserve.documents.pages import DocumentError, Page, read_pages

Body = dict[str, Any]
SUFFIXES = {".pdf", ".png", ".jpg", ".jpeg", ".webp", ".tif", ".tiff", ".bmp", ".gif", ".avif"}
# Each is one token in common vocabularies.
WORDS = (
    "time year people way day man thing life world school state family group country problem hand part "
    "place case week company system program question work number night point home water room area money story"
)


def load_pages(paths: list[Path], limit: int | None) -> list[Page]:
    def walk() -> Iterator[Page]:
        for path in paths:
            files = (
                sorted(f for f in path.iterdir() if f.suffix.lower() in SUFFIXES) if path.is_dir() else [path]
            )
            for file in files:
                try:
                    yield from read_pages(file)
                except DocumentError as error:
                    raise DocumentError(f"{file}: {error}") from None

    if not (pages := list(islice(walk(), limit))):
        raise DocumentError("found no pages; name PDF or image files, or a folder that holds some")
    return pages


def freshen(image: Image, rng: random.Random) -> Image:
    """Redraws the lowest bits of eight corner pixels: invisible, but a new image to any hash."""
    image = image.copy()
    corner = image.crop((0, 0, min(8, image.width), 1))
    corner.frombytes(bytes(value ^ rng.getrandbits(1) for value in corner.tobytes()))
    image.paste(corner)
    return image


def png_url(image: Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return "data:image/png;base64," + pybase64.b64encode_as_string(file.getvalue())


def page_bodies(pages: list[Page], count: int, prompt: str, predict: bool, rng: random.Random) -> list[Body]:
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
