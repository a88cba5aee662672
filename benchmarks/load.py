"""Bounded load runs on loopback, against a tiny random checkpoint. See docs/performance.md."""

import argparse
import asyncio
import json
import random
import tempfile
import time
from contextlib import suppress
from itertools import pairwise
from statistics import median

import numpy as np
import psutil
import uvloop
from PIL import Image

from mmserve.server.run import allow_many_connections
from tests.support.checkpoints import save_idefics3
from tests.support.samples import data_url, noise_image, random_text, wire_user
from tests.support.servers import serving, wait_until

DEADLINE_SECONDS = 300


async def call(server, route, body=None, hang_up_after=None, arrivals=None):
    """One request on a connection of its own; returns (status, text). A bare socket spares the cores."""
    reader, writer = await asyncio.open_connection("127.0.0.1", server.port)
    data = body if isinstance(body, bytes) else b"" if body is None else json.dumps(body).encode()
    method = "GET" if body is None else "POST"
    writer.write(
        f"{method} {route} HTTP/1.0\r\nHost: bench\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
    )
    chunks = []
    with suppress(TimeoutError):
        async with asyncio.timeout(DEADLINE_SECONDS if hang_up_after is None else hang_up_after):
            while chunk := await reader.read(1 << 16):
                chunks.append(chunk)
                if arrivals is not None:
                    arrivals.append(time.perf_counter())
    writer.close()
    text = b"".join(chunks).decode()
    return int(text[9:12] or 0), text


def page(url, **fields):
    return {
        "messages": [wire_user(url, "read")],
        "temperature": 0,
        "max_tokens": 4,
        "ignore_eos": True,
        **fields,
    }


def resident_mb(server):
    return psutil.Process(server.process.pid).memory_info().rss / 1e6


async def connections(server):
    usage = {"stream": True, "stream_options": {"include_usage": True}}
    bodies = [
        {"prompt": random_text(100, n), "temperature": 0, "max_tokens": 32, "ignore_eos": True, **usage}
        for n in range(1000)
    ]
    started = time.perf_counter()
    replies = await asyncio.gather(*(call(server, "/v1/completions", body) for body in bodies))
    whole = sum(
        status == 200 and '"completion_tokens": 32' in text and "[DONE]" in text for status, text in replies
    )
    return {"answered in full": whole, "of": len(bodies), "seconds": time.perf_counter() - started}


async def soak(server):
    numbers = iter(range(5000))
    memory = []
    outcomes = {"good": [], "broken": [], "abandoned": []}

    async def client():
        for number in numbers:
            rng = random.Random(number)
            kind = {0: "broken", 1: "abandoned"}.get(number % 10, "good")
            url = data_url(noise_image(rng.randint(1, 400), rng.randint(1, 400), number), "JPEG")
            if kind == "broken":
                url = url[: len(url) * 2 // 3]
            body = page(url, stream=number % 3 == 0, max_tokens=400 if kind == "abandoned" else 4)
            status, _ = await call(
                server, "/v1/chat/completions", body, rng.random() / 20 if kind == "abandoned" else None
            )
            outcomes[kind].append(status)
            if number % 50 == 0:
                memory.append(resident_mb(server))

    await asyncio.gather(*(client() for _ in range(16)))
    wait_until(lambda: server.metrics()["requests_running"] == 0)
    second_half = memory[len(memory) // 2 :]
    return {
        "good answered": f"{outcomes['good'].count(200)} of {len(outcomes['good'])}",
        "broken refused": f"{outcomes['broken'].count(400)} of {len(outcomes['broken'])}",
        "resident MB over the second half": [min(second_half), max(second_half)],
        "KV in use at the end": server.metrics()["kv_cache_usage_ratio"],
    }


async def large_pages(server):
    photos = (noise_image(400, 300, n).resize((4000, 3000), Image.Resampling.BILINEAR) for n in range(32))
    bodies = [json.dumps(page(data_url(photo, "JPEG"))).encode() for photo in photos]
    arrivals = []
    health = []
    endless = {"prompt": "hi", "max_tokens": 30000, "ignore_eos": True, "stream": True}
    live = asyncio.create_task(call(server, "/v1/completions", endless, arrivals=arrivals))
    await asyncio.sleep(0.2)

    async def send_pages():
        return await asyncio.gather(*(call(server, "/v1/chat/completions", body) for body in bodies))

    started = time.perf_counter()
    # On a loop of their own, or the time spent sending them would be charged to /health.
    pages = asyncio.create_task(asyncio.to_thread(uvloop.run, send_pages()))
    while not pages.done():
        asked = time.perf_counter()
        await call(server, "/health")
        health.append(time.perf_counter() - asked)
        await asyncio.sleep(0.01)
    ended = time.perf_counter()
    assert not live.done()
    live.cancel()
    return {
        "pages answered": sum(status == 200 for status, _ in pages.result()),
        "seconds": ended - started,
        "health p99 ms": 1000 * float(np.percentile(health, 99)),
        "health calls": len(health),
        "longest pause in the stream ms": 1000
        * max(b - a for a, b in pairwise([*arrivals, ended]) if b > started),
    }


async def scaling(server):
    """Time and peak memory for an input of ten times the usual size, over those for the usual."""
    small = data_url(noise_image(50, 50))

    def photo(scale, seed):
        return data_url(noise_image(200 * scale, 200, seed).resize((2000 * scale, 2000)), "JPEG")

    inputs = {
        "pixels (4 MP)": lambda scale, seed: page(photo(scale, seed)),
        "images (2)": lambda scale, seed: page(
            small,
            messages=[
                wire_user(data_url(noise_image(500, 500, seed * 99 + n)), "") for n in range(2 * scale)
            ],
        ),
        "prompt (300 characters)": lambda scale, seed: page(
            small, messages=[wire_user(small, random_text(300 * scale, seed))]
        ),
        "prediction (4,000 characters)": lambda scale, seed: page(
            small, prediction={"type": "content", "content": random_text(4000 * scale, seed)}
        ),
        "stop strings (4)": lambda scale, seed: page(
            small, max_tokens=100, stop=[random_text(20, n) for n in range(4 * scale)]
        ),
    }
    process = psutil.Process(server.process.pid)
    figures = {}
    for name, make in inputs.items():
        seconds = {1: [], 10: []}
        growth = {1: [], 10: []}
        for seed in range(3):
            for scale in seconds:
                body = json.dumps(make(scale, seed + 10 * scale)).encode()
                before = peak = process.memory_info().rss
                started = time.perf_counter()
                reply = asyncio.create_task(call(server, "/v1/chat/completions", body))
                while not (await asyncio.wait([reply], timeout=0.002))[0]:
                    peak = max(peak, process.memory_info().rss)
                assert reply.result()[0] == 200, reply.result()
                seconds[scale].append(time.perf_counter() - started)
                growth[scale].append((peak - before) / 1e6)
        figures[name] = {
            f"{scale}x": f"{1000 * median(seconds[scale]):.0f} ms, +{max(growth[scale]):.0f} MB"
            for scale in seconds
        }
    return figures


def main():
    runs = {run.__name__: run for run in (connections, soak, large_pages, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", choices=runs)
    args = parser.parse_args()
    allow_many_connections()
    with tempfile.TemporaryDirectory() as folder:
        save_idefics3(folder, max_position_embeddings=32768)
        for name in args.runs:
            # The tiny tower's embeddings are so small that the default cache would still be filling at the end.
            with serving(folder, *(["--embedding-cache-mb", "4"] if name == "soak" else [])) as server:
                print(name, json.dumps(uvloop.run(runs[name](server)), indent=2), flush=True)


if __name__ == "__main__":
    main()
