"""An engine that times its own decode steps and images."""

import asyncio
import math
import os
import random
import time
from contextlib import aclosing
from dataclasses import replace
from itertools import pairwise
from statistics import median
from typing import Any

from PIL import Image

from mmserve.cli.doctor.answers import (
    Question,
)
from mmserve.cli.doctor.settings import SAMPLE_PROMPT
from mmserve.config import EngineConfig
from mmserve.errors import InvalidRequest, LoadError
from mmserve.frontend.frontend import Frontend
from mmserve.frontend.messages import Chat
from mmserve.request import Reply
from mmserve.runtime.decode_timing import DecodeTiming
from mmserve.telemetry.trace import DECODE, HOST, VISION, Span

NUM_STEPS = 48
HOST_BOUND_BELOW = 0.7  # a device that works for less than this share of a step is waiting for the host
PAGE_SIZES = ((330, 900), (1100, 150))


def sample_chat() -> Chat:
    return Question(SAMPLE_PROMPT).chat


def noise_chat(size: tuple[int, int]) -> Chat:
    """Each call has new pixels, or the embedding cache would spare the ViT the work that is being timed."""
    noise = Image.frombytes("RGB", size, random.randbytes(3 * math.prod(size)))
    return Question(SAMPLE_PROMPT, noise).chat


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

    async def ask_for_logits(self, question: Question, count: int) -> Reply:
        try:
            return await self.ask(question.chat, count, logprobs=True, top_logprobs=20)
        except InvalidRequest as error:
            raise LoadError(f"the model cannot take the question: {error}") from None

    def spans(self, lane: str, name: str, since: float) -> list[Span]:
        spans = list(self.frontend.metrics.trace.spans)
        return [span for span in spans if (span.lane, span.name) == (lane, name) and span.start >= since]

    async def time_steps(self) -> tuple[dict[str, str], str]:
        """Times one stream's decode steps. Returns the figures and the verdict on them."""
        since = time.perf_counter()
        await self.ask(sample_chat(), NUM_STEPS)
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
            for size in PAGE_SIZES:
                await self.ask(noise_chat(size), 1)
            figures[label] = milliseconds(time.perf_counter() - since)
        options = self.frontend.parse_options({"temperature": 0, "ignore_eos": True})
        async with aclosing(self.frontend.generate(sample_chat(), options)) as stream:
            await anext(stream)  # empty: the request is valid
            await anext(stream)  # the first token
            since = time.perf_counter()
            await asyncio.gather(*(self.ask(noise_chat(size), 1) for size in PAGE_SIZES))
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
    host = f" (updates hold the host for {milliseconds(timing.updated.host_seconds)})"
    times = f"masked {milliseconds(timing.masked.seconds)}, updated {milliseconds(timing.updated.seconds)}"
    bucket = f"{timing.num_rows} x {timing.width} tokens, up to {timing.capacity} keys"
    return bucket, f"{times}; {'masked' if timing.masked_wins else 'updated'} is kept{host}"


def verdict(step: float, launch: float, run: float, is_asynchronous: bool) -> str:
    if run < HOST_BOUND_BELOW * step:
        return f"host-bound: the device is idle for {1 - run / step:.0%} of each step, between launches"
    if is_asynchronous and launch > 0.9 * run:
        return "host-bound: the device finishes each step as fast as the host can launch it"
    return f"device-bound: the device works for {min(1, run / step):.0%} of each step"
