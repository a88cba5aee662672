"""`mmserve doctor`: does this device give the right answers, and what holds it back?"""

import asyncio
import os
import platform
import time
from contextlib import aclosing
from dataclasses import asdict, replace
from importlib.metadata import version
from itertools import pairwise
from statistics import median
from typing import Any

from PIL import Image, ImageDraw, ImageFont

from mmserve.config import EngineConfig
from mmserve.frontend.frontend import Frontend
from mmserve.frontend.messages import Chat, parse_messages
from mmserve.host.cores import count_cores
from mmserve.request import Reply
from mmserve.runtime.decode_timing import DecodeTiming
from mmserve.telemetry.trace import DECODE, HOST, VISION, Span

NUM_STEPS = 48
# Rounding to bfloat16 moves a real model's log-probabilities by a few tenths, and a broken kernel by several units.
MAX_LOGPROB_ERROR = 1.0
HOST_BOUND_BELOW = 0.7  # a device that works for less than this share of a step is waiting for the host
PAGE_SIZES = ((640, 200), (330, 900), (1100, 150))


def sample_chat(*, has_vision: bool, size: tuple[int, int] = PAGE_SIZES[0]) -> Chat:
    content: list[dict[str, Any]] = [{"type": "text", "text": "Convert code to text."}]
    if has_vision:
        image = Image.new("RGB", size, "white")
        ImageDraw.Draw(image).text((20, 40), "total = price * 42", "black", ImageFont.load_default(32))
        content.insert(0, {"type": "image", "image": image})
    return parse_messages([{"role": "user", "content": content}], allow_paths=True)


class TracedEngine:
    """An engine that keeps its trace, from which the timings are read."""

    def __init__(self, model: str, config: EngineConfig) -> None:
        self.frontend = Frontend(model, replace(config, trace=config.trace or os.devnull))

    async def start(self) -> None:
        await self.frontend.start()
        self.loaded = self.frontend.require_ready().info
        self.has_vision = self.loaded.model.tower is not None

    async def ask(self, chat: Chat, count: int, **options: Any) -> Reply:
        options |= {"max_tokens": count, "temperature": 0, "ignore_eos": True}
        return await self.frontend.reply(chat, self.frontend.parse_options(options))

    async def ask_for_logits(self) -> Reply:
        return await self.ask(sample_chat(has_vision=self.has_vision), 8, logprobs=True, top_logprobs=20)

    def spans(self, lane: str, name: str, since: float) -> list[Span]:
        spans = list(self.frontend.metrics.trace.spans)
        return [span for span in spans if (span.lane, span.name) == (lane, name) and span.start >= since]

    async def time_steps(self) -> tuple[dict[str, str], str]:
        """Times one stream's decode steps. Returns the figures and the verdict on them."""
        since = time.perf_counter()
        await self.ask(sample_chat(has_vision=False), NUM_STEPS)
        launches = self.spans(HOST, "launch decode", since)
        runs = self.spans(DECODE, "decode", since)
        step = median(later.start - earlier.start for earlier, later in pairwise(launches))
        launch, run = (median(span.end - span.start for span in spans) for spans in (launches, runs))
        figures = {
            "step": f"{milliseconds(step)} ({1 / step:.0f} tok/s)",
            "host, launching": milliseconds(launch),
            "device, first kernel to last": milliseconds(run),
            "device idle between steps": milliseconds(max(0.0, step - run)),
        }
        return figures, verdict(step, launch, run, self.loaded.is_asynchronous)

    async def time_images(self) -> dict[str, str]:
        """Two passes over sizes that warm-up never saw, and then one beside a running stream."""
        figures = {}
        for label in ("first pass over new image sizes", "second pass"):
            since = time.perf_counter()
            for size in PAGE_SIZES[1:]:
                await self.ask(sample_chat(has_vision=True, size=size), 1)
            figures[label] = milliseconds(time.perf_counter() - since)
        options = self.frontend.parse_options({"temperature": 0, "ignore_eos": True})
        async with aclosing(self.frontend.generate(sample_chat(has_vision=False), options)) as stream:
            await anext(stream)  # empty: the request is valid
            await anext(stream)  # the first token
            since = time.perf_counter()
            await asyncio.gather(
                *(self.ask(sample_chat(has_vision=True, size=size), 1) for size in PAGE_SIZES[1:])
            )
        slices = self.spans(VISION, "encode", since)
        gaps = [
            later.start - earlier.start
            for earlier, later in pairwise(self.spans(HOST, "launch decode", since))
            if any(piece.start < later.start and earlier.start < piece.end for piece in slices)
        ]
        figures["decode step while the ViT runs"] = (
            f"median {milliseconds(median(gaps))}, longest {milliseconds(max(gaps))}"
            if gaps
            else "not measured: the stream ended first"
        )
        return figures


def milliseconds(seconds: float) -> str:
    return f"{seconds * 1000:.2f} ms"


def describe_timing(timing: DecodeTiming) -> tuple[str, str]:
    times = f"masked {milliseconds(timing.masked_seconds)}, updated {milliseconds(timing.updated_seconds)}"
    bucket = f"{timing.num_rows} x {timing.width} tokens, up to {timing.capacity} keys"
    return bucket, f"{times}; {'masked' if timing.masked_wins else 'updated'} is kept"


def verdict(step: float, launch: float, run: float, is_asynchronous: bool) -> str:
    if run < HOST_BOUND_BELOW * step:
        return f"host-bound: the device is idle for {1 - run / step:.0%} of each step, between launches"
    if is_asynchronous and launch > 0.9 * run:
        return "host-bound: the device finishes each step as fast as the host can launch it"
    return f"device-bound: the device works for {min(1, run / step):.0%} of each step"


def compare_logits(ours: Reply, reference: Reply) -> tuple[float, int]:
    """The largest error in a likely token's log-probability, and the number of steps compared.

    The comparison ends at the first token on which the replies differ.
    """
    errors: list[float] = []
    for step, expected in zip(ours.logprobs or (), reference.logprobs or (), strict=True):
        found = {item.token_id: item.logprob for item in step.top}
        floor = min(found.values())  # a token that is not among our likeliest is at most this likely
        errors.append(max(abs(found.get(item.token_id, floor) - item.logprob) for item in expected.top[:3]))
        if step.token_id != expected.token_id:
            break
    return max(errors), len(errors)


def show(title: str, lines: dict[str, str]) -> None:
    print(f"## {title}", *(f"- {name}: {value}" for name, value in lines.items()), "", sep="\n", flush=True)


async def doctor(model: str, config: EngineConfig) -> bool:
    """Prints Markdown as it goes, so that a crash leaves a partial report. True if the answers are right."""
    host = {"model": model, "host": f"{platform.platform()}, {count_cores()} cores"}
    packages = {name: version(name) for name in ("mmserve", "torch", "transformers")}
    settings = ", ".join(f"{name}={value}" for name, value in asdict(config).items() if value is not None)
    show("Versions", host | {"Python": platform.python_version(), **packages, "settings": settings})

    device = TracedEngine(model, config)
    try:
        await device.start()
        show("Device", device.loaded.facts)
        findings = {f"{each.operation} ({each.rung})": each.detail for each in device.loaded.findings}
        show("Self-check", findings or {"not run": "it is for accelerators, unless turned off"})
        if timings := device.loaded.timings:
            show("Decode graphs, time of a step", dict(map(describe_timing, sorted(timings))))
        ours = await device.ask_for_logits()
        figures, conclusion = await device.time_steps()
        show("One stream, median per decode step", figures)
        if device.has_vision:
            show("Images", await device.time_images())
    finally:
        await device.frontend.close()

    sizes = {"max_model_len": ours.usage.total_tokens + 1, "max_num_seqs": 1, "kv_cache_tokens": None}
    plain: dict[str, Any] = {
        "device": "portable",
        "dtype": "float32",
        "tensor_parallel_size": None,
        "trace": None,
        "overlap": None,
        **sizes,
    }
    cpu = TracedEngine(model, replace(config, **plain))
    try:
        await cpu.start()
        reference = await cpu.ask_for_logits()
    finally:
        await cpu.frontend.close()
    error, num_steps = compare_logits(ours, reference)
    show(
        "Logits against plain torch on the CPU in float32",
        {
            "largest error in a log-probability": f"{error:.2g}, over {num_steps} steps",
            "device": repr(ours.text),
            "CPU": repr(reference.text),
        },
    )
    is_right = error <= MAX_LOGPROB_ERROR
    answers = (
        "agree with the CPU's" if is_right else "DIFFER from the CPU's; try another dtype, or --no-graphs"
    )
    show("Verdict", {"answers": answers, "speed": conclusion})
    return is_right
