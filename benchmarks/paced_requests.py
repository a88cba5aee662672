"""The requests that `benchmarks.paced` sends: pages and crops, drawn from a seed."""

import base64
import io
import math
import random
from dataclasses import dataclass
from itertools import islice
from statistics import NormalDist, mean
from typing import Any

from PIL import Image, ImageDraw, ImageFont

A4_AT_200_DPI = (1654, 2339)
REPORT_OPTIONS = {"temperature": 0, "top_p": 0.8, "top_k": 20, "skip_special_tokens": False}
MINERU_OPTIONS = {
    "temperature": 0,
    "presence_penalty": 1.0,
    "frequency_penalty": 0.05,
    "no_repeat_ngram_size": 100,
}
# A page of OmniDocBench under MinerU2.5, on average.
LAYOUT_SIZE = (1036, 1036)  # 5,476 patches
LAYOUT_TOKENS = 480
CROPS_PER_PAGE = 21
CROP_PATCHES = 710
CROP_TOKENS = 60
# The standard deviation of the logarithm of a crop's area. It puts a twentieth of the crops under 90 patches
# and a twentieth over 2,200.
CROP_SPREAD = 1.0
CELL_PIXELS = 28  # along the side of four patches
Body = dict[str, Any]


def draw_page(seed: int) -> Image.Image:
    """Text from edge to edge, so that no two tiles are equal and none is encoded for free."""
    rng = random.Random(seed)
    font = ImageFont.load_default(28)
    page = Image.new("RGB", A4_AT_200_DPI, "white")
    for top in range(60, page.height - 60, 40):
        line = "".join(rng.choices("etaoin shrdlu cmfwyp ", k=115))
        ImageDraw.Draw(page).text((80, top), line, "black", font)
    return page


def image_request(image: Image.Image, text: str, options: Body) -> Body:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=3)
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": text}]
    return {"messages": [{"role": "user", "content": content}], **options}


def page_request(model: str, seed: int, options: Body) -> Body:
    if model == "mineru2.5":  # its client shrinks a page for the layout step
        return image_request(draw_page(seed).resize(LAYOUT_SIZE), "\nLayout Detection:", options)
    return image_request(draw_page(seed), "<image>\nDocument Parsing:", options)


def crop_requests(count: int) -> list[Body]:
    """One to four lines of a page at 200 dpi, of any width, each answered in 10 to 90 tokens."""
    rng = random.Random(0)
    page = draw_page(0)
    bodies = []
    for _ in range(count):
        left = rng.randrange(200)
        top = rng.randrange(2000)
        crop = page.crop((left, top, left + rng.randint(150, 1400), top + rng.randint(30, 160)))
        options = MINERU_OPTIONS | {"max_tokens": rng.randint(10, 90)}
        bodies.append(image_request(crop, "\nText Recognition:", options))
    return bodies


@dataclass(frozen=True)
class PageRequests:
    """MinerU2.5's two steps. The crops are sent together, once the layout has come back."""

    layout: Body
    crops: list[Body]


def document_requests(num_pages: int) -> list[PageRequests]:
    """The crops' areas are the quantiles of a log-normal distribution, and a larger crop has a longer reply."""
    rng = random.Random(0)
    count = num_pages * CROPS_PER_PAGE
    sizes = [math.exp(NormalDist(0, CROP_SPREAD).inv_cdf((rank + 0.5) / count)) for rank in range(count)]
    rng.shuffle(sizes)
    lengths = [size * rng.uniform(0.5, 1.5) for size in sizes]
    crops = zip(with_mean(sizes, CROP_PATCHES), with_mean(lengths, CROP_TOKENS), strict=True)
    pages = []
    for seed in range(num_pages):
        page = draw_page(seed)
        layout = page_request("mineru2.5", seed, MINERU_OPTIONS | {"max_tokens": LAYOUT_TOKENS})
        own = islice(crops, CROPS_PER_PAGE)
        pages.append(PageRequests(layout, [region_request(page, *crop, rng) for crop in own]))
    return pages


def with_mean(values: list[float], target: float) -> list[float]:
    factor = target / mean(values)
    return [value * factor for value in values]


def region_request(page: Image.Image, patches: float, tokens: float, rng: random.Random) -> Body:
    """A region that is wider than it is tall, with sides that the server still has to round."""
    cells = patches / 4
    rows = max(1, round(math.sqrt(cells / rng.uniform(2, 12))), math.ceil(cells / 55))
    width, height = (count * CELL_PIXELS + rng.randint(-10, 10) for count in (round(cells / rows), rows))
    left = rng.randrange(page.width - width)
    top = rng.randrange(page.height - height)
    options = MINERU_OPTIONS | {"max_tokens": max(2, round(tokens))}
    return image_request(page.crop((left, top, left + width, top + height)), "\nText Recognition:", options)
