"""Speed of the `npu` back end on the paced stand-in. Every figure but `cpu` is SIMULATED.

python -m benchmarks.paced [SCENARIO ...] [--model mineru2.0] [-- more flags for mmserve serve]

The server is the real one, in another process; only the card is modelled (tests/backends/npu/stand_in).
"""

import argparse
import asyncio
import base64
import io
import json
import os
import random
import re
import struct
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any
from unittest import mock

import uvloop
from PIL import Image, ImageDraw, ImageFont

from benchmarks.shapes import DOCUMENT_MODELS, write_shapes
from tests.support.servers import MMSERVE, Server, serving

STAND_IN = Path(__file__).parent.parent / "tests" / "backends" / "npu" / "stand_in"
A4_AT_200_DPI = (1654, 2339)
REPORT_OPTIONS = {"temperature": 0, "top_p": 0.8, "top_k": 20, "skip_special_tokens": False}
MINERU_OPTIONS = {
    "temperature": 0,
    "presence_penalty": 1.0,
    "frequency_penalty": 0.05,
    "no_repeat_ngram_size": 100,
}
TEXT = re.compile(rb'"(content|text)": ?"[^"]')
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
        return image_request(draw_page(seed).resize((1036, 1036)), "\nLayout Detection:", options)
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


def encode(body: Body) -> bytes:
    """A new salt each time, so that the server's embedding cache never helps."""
    content = json.dumps({"ignore_eos": True, "cache_salt": os.urandom(8).hex(), **body}).encode()
    route = "/v1/chat/completions" if "messages" in body else "/v1/completions"
    head = f"POST {route} HTTP/1.1\r\nHost: x\r\nConnection: close\r\nContent-Length: {len(content)}\r\n\r\n"
    return head.encode() + content


async def send(server: Server, request: bytes) -> tuple[float, float]:
    """Seconds to the first token, and from there to the end. A bare socket, to leave the cores to the server."""
    started = time.perf_counter()
    first = 0.0
    reply = bytearray()
    reader, writer = await asyncio.open_connection("127.0.0.1", int(server.url.rpartition(":")[2]))
    writer.write(request)
    while chunk := await reader.read(2**16):
        reply += chunk
        if not first and TEXT.search(reply):
            first = time.perf_counter()
    writer.close()
    if not first or b'"length"' not in reply:
        raise RuntimeError(f"a request failed: {reply[-500:]!r}")
    return first - started, time.perf_counter() - first


@dataclass
class Rig:
    server: Server
    meter: Path

    def read_meter(self) -> tuple[float, ...]:
        return struct.unpack("dd", self.meter.read_bytes())

    def one_stream(self, body: Body, num_tokens: int, repeats: int = 5) -> dict[str, float]:
        requests = [encode(body | {"stream": True, "max_tokens": num_tokens}) for _ in range(repeats)]
        firsts, rests = zip(*(uvloop.run(send(self.server, request)) for request in requests), strict=True)
        if self.server.metrics()["generation_tokens_total"] != repeats * num_tokens:
            raise RuntimeError("a reply ended early")
        return {"tok/s": (num_tokens - 1) / median(rests), "first token ms": 1000 * median(firsts)}

    def load(self, bodies: list[Body], in_flight: int) -> dict[str, float]:
        """Figures cover the whole run, from the first byte sent to the last received."""
        requests = iter([encode(body) for body in bodies])

        async def client() -> None:
            for request in requests:
                await send(self.server, request)

        async def clients() -> None:
            await asyncio.gather(*(client() for _ in range(in_flight)))

        before = self.server.metrics()
        busy, overrun = self.read_meter()
        started = time.perf_counter()
        uvloop.run(clients())
        seconds = time.perf_counter() - started
        grown = {name: value - before.get(name, 0) for name, value in self.server.metrics().items()}
        replayed, eager = (grown.get(f"decode_tokens_total:{mode}", 0) for mode in ("replay", "eager"))
        return {
            "seconds": seconds,
            "requests/s": len(bodies) / seconds,
            "tok/s": grown["generation_tokens_total"] / seconds,
            "device busy %": 100 * (self.read_meter()[0] - busy) / seconds,
            "replayed %": 100 * replayed / (replayed + eager),
            "captures": grown["graph_captures"],
            "reserved bytes grown": grown["device_reserved_bytes"],
            "stand-in overrun s": self.read_meter()[1] - overrun,
        }


@contextmanager
def paced(model: str, *flags: str, command: list[str] = MMSERVE) -> Iterator[Rig]:
    with tempfile.TemporaryDirectory() as folder:
        meter = Path(folder, "meter")
        meter.write_bytes(bytes(16))
        # The self-check needs values, which the paced card does not compute.
        flags = ("--device", "npu", "--load-format", "dummy", "--no-self-check", *flags)
        with (
            mock.patch.dict(os.environ, PYTHONPATH=str(STAND_IN), STAND_IN_METER=str(meter)),
            serving(write_shapes(model, Path(folder)), *flags, command=command) as server,
        ):
            yield Rig(server, meter)


def stream(model: str, *flags: str) -> dict[str, float]:
    with paced(model, *flags) as rig:
        return rig.one_stream(page_request(model, 0, REPORT_OPTIONS), 300 if "--no-graphs" in flags else 1000)


def pages(model: str, *flags: str, command: list[str] = MMSERVE, **options: Any) -> dict[str, float]:
    bodies = [page_request(model, seed, MINERU_OPTIONS | {"max_tokens": 1000} | options) for seed in range(4)]
    with paced(model, *flags, command=command) as rig:
        return rig.load(bodies * 32, in_flight=64)


def crops(model: str, *flags: str) -> dict[str, float]:
    bodies = crop_requests(1500)
    with paced(model, *flags) as rig:
        return rig.load(bodies, in_flight=100)


def first_pass(model: str, *flags: str) -> dict[str, float]:
    """lmdeploy issue 3341: 1,000 prompts of 1,024 tokens in and 1,024 out, straight after ready."""
    rng = random.Random(0)
    bodies = [{"prompt": rng.choices(range(1000, 30000), k=1024), "max_tokens": 1024} for _ in range(1000)]
    with paced(model, *flags) as rig:
        return rig.load(bodies, in_flight=256)


def cpu(model: str, *flags: str) -> dict[str, float]:
    """Not paced: what HTTP and the engine cost a token, around a model that costs next to nothing."""
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 4096}
        config = {"model_type": "llama", "num_attention_heads": 1, "max_position_embeddings": 4096, **sizes}
        (write_shapes(model, Path(folder)) / "config.json").write_text(json.dumps(config))
        # A word each token, and no drafts, so that every token is a step and an event of its own.
        body = {"prompt": [1000], "temperature": 0, "logit_bias": {"1000": 100}}
        flags = ("--device", "cpu", "--load-format", "dummy", "--no-drafts", "--no-loop-guard", *flags)
        with serving(folder, *flags) as server:
            return Rig(server, Path(os.devnull)).one_stream(body, 2000)


SCENARIOS = {
    "stream": stream,
    "stream-no-graphs": lambda model, *flags: stream(model, "--no-graphs", *flags),
    "pages": pages,
    "pages-streamed": lambda model, *flags: pages(model, *flags, stream=True),
    "pages-no-overlap": lambda model, *flags: pages(model, "--no-overlap", *flags),
    "pages-serial": lambda model, *flags: pages(
        model, "--no-overlap", *flags, command=[sys.executable, "-m", "benchmarks.paced_serial"]
    ),
    "crops": crops,
    "first-pass": first_pass,
    "cpu": cpu,
}

if __name__ == "__main__":
    own, _, server_flags = " ".join(sys.argv[1:]).partition("-- ")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenarios", metavar="SCENARIO", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument(
        "--model", choices=DOCUMENT_MODELS, help="default: mineru2.0, and mineru2.5 for crops"
    )
    args = parser.parse_args(own.split())
    if unknown := set(args.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario is called {', '.join(unknown)}")
    for name in args.scenarios or SCENARIOS:
        shapes = args.model or ("mineru2.5" if name == "crops" else "mineru2.0")
        figures = SCENARIOS[name](shapes, *server_flags.split())
        label = "measured" if name == "cpu" else f"simulated, {shapes}"
        print(
            f"{name} ({label}):",
            ", ".join(f"{key} {value:.5g}" for key, value in figures.items()),
            flush=True,
        )
