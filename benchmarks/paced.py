"""Speed of the `npu` back end on the paced stand-in. Every figure is SIMULATED.

python -m benchmarks.paced [SCENARIO ...] [--model mineru2.0] [--prices REPORT] [-- more flags for mmserve serve]

The server is the real one, in another process; only the card is modelled (tests/backends/npu/stand_in).
"""

import argparse
import asyncio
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

import psutil
import uvloop

from benchmarks.paced_requests import (
    MINERU_OPTIONS,
    REPORT_OPTIONS,
    Body,
    crop_requests,
    document_requests,
    page_request,
)
from benchmarks.shapes import DOCUMENT_MODELS, write_shapes
from tests.support.servers import MMSERVE, Server, serving

CHECKOUT = Path(__file__).parent.parent
STAND_IN = CHECKOUT / "tests" / "backends" / "npu" / "stand_in"
TEXT = re.compile(rb'"(content|text)": ?"[^"]')
# Stages that follow one another, each of requests that are sent together.
Job = list[list[Body]]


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

    def cpu_seconds(self) -> float:
        times = psutil.Process(self.server.process.pid).cpu_times()
        return times.user + times.system

    def one_stream(self, body: Body, num_tokens: int, repeats: int = 5) -> dict[str, float]:
        """What the card alone allows is its working time for a token, with the first token's work taken out."""

        def run(max_tokens: int) -> tuple[float, float, float]:
            request = encode(body | {"stream": True, "max_tokens": max_tokens})
            busy = self.read_meter()[0]
            return *uvloop.run(send(self.server, request)), self.read_meter()[0] - busy

        firsts, rests, busy = zip(*(run(num_tokens) for _ in range(repeats)), strict=True)
        if self.server.metrics()["generation_tokens_total"] != repeats * num_tokens:
            raise RuntimeError("a reply ended early")
        decode_busy = median(busy) - run(1)[2]
        return {
            "tok/s": (num_tokens - 1) / median(rests),
            "card alone tok/s": (num_tokens - 1) / decode_busy,
            "% of the card alone": 100 * decode_busy / median(rests),
            "first token ms": 1000 * median(firsts),
        }

    def load(self, bodies: list[Body], in_flight: int) -> dict[str, float]:
        return self.run([[[body]] for body in bodies], in_flight, unit="requests")

    def run(self, jobs: list[Job], in_flight: int, unit: str) -> dict[str, float]:
        """Figures cover the whole run, from the first byte sent to the last received."""
        queue = iter([[[encode(body) for body in stage] for stage in job] for job in jobs])
        num_requests = sum(len(stage) for job in jobs for stage in job)

        async def client() -> None:
            for job in queue:
                for stage in job:
                    await asyncio.gather(*(send(self.server, request) for request in stage))

        async def clients() -> None:
            await asyncio.gather(*(client() for _ in range(in_flight)))

        cpu_seconds = self.cpu_seconds()
        before = self.server.metrics()
        busy, overrun = self.read_meter()
        started = time.perf_counter()
        uvloop.run(clients())
        seconds = time.perf_counter() - started
        grown = {name: value - before.get(name, 0) for name, value in self.server.metrics().items()}
        replayed, eager = (grown.get(f"decode_tokens_total:{mode}", 0) for mode in ("replay", "eager"))
        return {
            "seconds": seconds,
            f"{unit}/s": len(jobs) / seconds,
            "tok/s": grown["generation_tokens_total"] / seconds,
            "device busy %": 100 * (self.read_meter()[0] - busy) / seconds,
            "replayed %": 100 * replayed / (replayed + eager),
            "server CPU ms a request": 1000 * (self.cpu_seconds() - cpu_seconds) / num_requests,
            "captures": grown["graph_captures"],
            "reserved bytes grown": grown["device_reserved_bytes"],
            "stand-in overrun s": self.read_meter()[1] - overrun,
        }


@contextmanager
def paced(
    model: str | Path, *flags: str, command: list[str] = MMSERVE, checkout: Path = CHECKOUT
) -> Iterator[Rig]:
    """`model` names shapes, or is a folder of them. The server and its stand-in are those of `checkout`."""
    with tempfile.TemporaryDirectory() as folder:
        shapes = model if isinstance(model, Path) else write_shapes(model, Path(folder))
        meter = Path(folder, "meter")
        meter.write_bytes(bytes(16))
        # The self-check needs values, which the paced card does not compute.
        flags = ("--device", "npu", "--load-format", "dummy", "--no-self-check", *flags)
        folders = checkout / STAND_IN.relative_to(CHECKOUT), checkout, checkout / "vision"
        path = os.pathsep.join(map(str, folders))
        with (
            mock.patch.dict(os.environ, PYTHONPATH=path, PYTHONSAFEPATH="1", STAND_IN_METER=str(meter)),
            serving(shapes, *flags, command=command) as server,
        ):
            yield Rig(server, meter)


def stream(model: str, *flags: str, **options: Any) -> dict[str, float]:
    with paced(model, *flags) as rig:
        body = page_request(model, 0, REPORT_OPTIONS | options)
        return rig.one_stream(body, 300 if "--no-graphs" in flags else 1000)


def pages(model: str, *flags: str, command: list[str] = MMSERVE, **options: Any) -> dict[str, float]:
    bodies = [page_request(model, seed, MINERU_OPTIONS | {"max_tokens": 1000} | options) for seed in range(4)]
    with paced(model, *flags, command=command) as rig:
        return rig.load(bodies * 32, in_flight=64)


def crops(model: str, *flags: str) -> dict[str, float]:
    bodies = crop_requests(1500)
    with paced(model, *flags) as rig:
        return rig.load(bodies, in_flight=100)


def documents(model: str, *flags: str) -> dict[str, float]:
    jobs = [[[page.layout], page.crops] for page in document_requests(16)]
    with paced(model, *flags) as rig:
        return rig.run(jobs * 8, in_flight=32, unit="pages")


def first_pass(model: str, *flags: str) -> dict[str, float]:
    """lmdeploy issue 3341: 1,000 prompts of 1,024 tokens in and 1,024 out, straight after ready."""
    rng = random.Random(0)
    bodies = [{"prompt": rng.choices(range(1000, 30000), k=1024), "max_tokens": 1024} for _ in range(1000)]
    with paced(model, *flags) as rig:
        return rig.load(bodies, in_flight=256)


SCENARIOS = {
    "stream": stream,
    "stream-logprobs": lambda model, *flags: stream(model, *flags, logprobs=True),
    "stream-updated": lambda model, *flags: stream(model, "--decode-graphs", "updated", *flags),
    "stream-no-graphs": lambda model, *flags: stream(model, "--no-graphs", *flags),
    "pages": pages,
    "pages-streamed": lambda model, *flags: pages(model, *flags, stream=True),
    "pages-logprobs": lambda model, *flags: pages(model, *flags, logprobs=True),
    "pages-no-overlap": lambda model, *flags: pages(model, "--no-overlap", *flags),
    "pages-serial": lambda model, *flags: pages(
        model, "--no-overlap", *flags, command=[sys.executable, "-m", "benchmarks.paced_serial"]
    ),
    "crops": crops,
    "documents": documents,
    "first-pass": first_pass,
}

if __name__ == "__main__":
    words = sys.argv[1:]
    end = words.index("--") if "--" in words else len(words)
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("scenarios", metavar="SCENARIO", nargs="*", help=", ".join(SCENARIOS))
    parser.add_argument(
        "--model", choices=DOCUMENT_MODELS, help="default: mineru2.0, and mineru2.5 for crops and documents"
    )
    parser.add_argument(
        "--prices", metavar="REPORT", type=Path, help="use those in a file of `mmserve doctor --report`"
    )
    args = parser.parse_args(words[:end])
    if args.prices:
        try:
            prices = json.loads(args.prices.read_bytes())["Prices"]
        except (OSError, ValueError, KeyError, TypeError) as error:
            parser.error(
                f"{args.prices} has no prices ({error!r}); run `mmserve doctor --report FILE` on a card"
            )
        os.environ["STAND_IN_PRICES"] = str(args.prices.resolve())
        print("measured prices:", ", ".join(f"{name} {price:g}" for name, price in prices.items()))
    if unknown := set(args.scenarios) - set(SCENARIOS):
        parser.error(f"no scenario is called {', '.join(unknown)}")
    for name in args.scenarios or SCENARIOS:
        shapes = args.model or ("mineru2.5" if name in ("crops", "documents") else "mineru2.0")
        figures = SCENARIOS[name](shapes, *words[end + 1 :])
        print(
            f"{name} (simulated, {shapes}):",
            ", ".join(f"{key} {value:.5g}" for key, value in figures.items()),
            flush=True,
        )
