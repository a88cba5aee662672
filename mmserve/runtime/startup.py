"""From a model's name to a warm pipeline: load, self-check, size the cache, capture, warm up."""

import logging
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from mmserve.backends.base import Backend
from mmserve.backends.fallbacks import Fallbacks
from mmserve.backends.probes import ModelShapes, StepShapes
from mmserve.backends.rungs import Operation
from mmserve.backends.selfcheck import Finding, self_check
from mmserve.config import EngineConfig
from mmserve.models.checkpoint import Checkpoint
from mmserve.models.families import Model, load_model
from mmserve.runtime.decode_timing import DecodeTiming
from mmserve.runtime.fit import check_split
from mmserve.runtime.graph_check import GraphCheck
from mmserve.runtime.limits import Limits, count_blocks, settle_limits
from mmserve.runtime.pipeline import Pipeline
from mmserve.runtime.protocol import Progress
from mmserve.runtime.ranks import Followers, LeadingRunner
from mmserve.runtime.runner import Runner
from mmserve.runtime.timeline import Timeline
from mmserve.runtime.warmup import warm_up_decoder, warm_up_encoder
from mmserve.scheduling.blocks import BlockPool
from mmserve.scheduling.head_start import HeadStart
from mmserve.scheduling.scheduler import Scheduler
from mmserve.scheduling.time_budget import TimeBudget
from mmserve.scheduling.widths import WidthPolicy
from mmserve.telemetry.metrics import Metrics
from mmserve_vision.encoder import Encoder

logger = logging.getLogger(__name__)

# Reserved on each stream beyond warm-up's peak, because real batches mix shapes that warm-up ran apart.
SPARE_BYTES = 256 * 2**20


@dataclass
class EngineInfo:
    """What the device thread tells the event loop once it is ready."""

    model: Model
    limits: Limits
    is_asynchronous: bool
    # For `mmserve doctor`.
    facts: dict[str, str]
    findings: list[Finding]
    timings: list[DecodeTiming]
    rungs: dict[str, str]
    fallbacks: dict[str, str]
    shapes: ModelShapes


def shapes_of(model: Model, config: EngineConfig, limits: Limits, backend: Backend) -> ModelShapes:
    decoder = model.decoder
    vit = model.tower.vit.shape if model.tower else None
    vision_heads = (vit.num_heads, vit.width // vit.num_heads) if vit else None
    # The cache is sized later, so the check allows for one that fills the card.
    kv_bytes = decoder.cache_shape.values_per_token * backend.dtype.itemsize
    most_tokens = config.memory_share * backend.total_bytes() / kv_bytes
    steps = StepShapes(
        decode=limits.decode_shapes,
        kv_capacities=limits.kv_capacities,
        max_blocks=count_blocks(config, limits, lambda: int(min(most_tokens, sys.maxsize))),
        max_prefill_tokens=limits.max_prefill_tokens,
        prefill_budgets=limits.prefill_budgets,
        vision_budgets=backend.tuning.vision_budgets,
    )
    return ModelShapes(
        decoder.cache_shape, decoder.width, decoder.mlp_width, vision_heads, decoder.recurrent_shape, steps
    )


def choose_decode_graphs(config: EngineConfig, backend: Backend) -> None:
    """Where a device has both kinds, the user may rule one out. Otherwise the runner times them."""
    if backend.captures(Operation.MASKED_DECODE):
        if config.decode_graphs == "masked":
            backend.stop_capturing(Operation.DECODE_ATTENTION)
        elif config.decode_graphs == "updated":
            backend.stop_capturing(Operation.MASKED_DECODE)


def build_pipeline(
    name: str,
    config: EngineConfig,
    backend: Backend,
    followers: Followers,
    metrics: Metrics,
    deliver: Callable[[list[Progress]], None],
) -> tuple[Pipeline, EngineInfo]:
    tuning = backend.tuning
    checkpoint = Checkpoint(name, config)
    fallbacks = Fallbacks(backend, wants_graphs=config.graphs)
    is_parallel = backend.group.size > 1
    if is_parallel:
        check_split(checkpoint, config, backend)
        followers.start(checkpoint, config, backend)
    model = load_model(checkpoint, backend, config.load_format)
    backend.adapt(model.decoder.cache_shape, model.decoder.recurrent_shape, is_checked=config.self_check)
    limits = settle_limits(config, model.decoder, backend)
    fallbacks.note("it is not known to take this model's shapes and dtype")
    choose_decode_graphs(config, backend)
    fallbacks.note(f"decode_graphs is {config.decode_graphs}")
    shapes = shapes_of(model, config, limits, backend)
    findings = self_check(backend, shapes) if config.self_check else []
    if is_parallel:
        followers.join(backend, limits)
    runner = (
        LeadingRunner(model.decoder, backend, limits, followers)
        if is_parallel
        else Runner(model.decoder, backend, limits)
    )
    tile_cache_bytes = config.embedding_cache_mb << 20
    encoder = Encoder(model.tower, backend, tuning.slices, tile_cache_bytes) if model.tower else None
    backend.record_event().synchronize()  # the side stream is about to read the weights
    # A request holds its embeddings to the end, so on a card any cached token may have one beside it.
    embedding_bytes = (
        model.decoder.width * backend.dtype.itemsize if encoder and tuning.is_asynchronous else 0
    )

    # A card must see its largest batch, to reserve memory for it. A CPU gains nothing from a large one.
    warm_up_rows = limits.max_rows if tuning.is_asynchronous else min(limits.max_rows, 2)

    graphs = GraphCheck(backend, findings, compares=config.self_check)
    if model.tower:
        graphs.capture_vit(model.tower.vit)

    def warm_up(num_blocks: int) -> None:
        graphs.allocate_cache(runner, limits, num_blocks)
        # This must follow the last capture, since a capture may empty the allocator's cache.
        backend.reserve(SPARE_BYTES, partial(warm_up_decoder, runner, limits, warm_up_rows))
        if encoder and model.tower:
            with backend.side_stream():
                backend.reserve(
                    SPARE_BYTES + tile_cache_bytes + num_blocks * limits.block_size * embedding_bytes,
                    partial(warm_up_encoder, encoder, model.tower, tuning.slices),
                )

    def affordable_tokens() -> int:
        budgets = [backend.cache_budget(lambda: warm_up(1), config.memory_share), *followers.cache_budgets()]
        kv_bytes = model.decoder.cache_shape.values_per_token * backend.dtype.itemsize
        # A card was measured with a cache for one request in its memory, which the real one replaces.
        held_bytes = limits.kv_capacities[-1] * kv_bytes if tuning.is_asynchronous else 0
        return int(min(budgets) + held_bytes) // (kv_bytes + embedding_bytes)

    num_blocks = count_blocks(config, limits, affordable_tokens)
    warm_up(num_blocks)
    fallbacks.note("it, or a graph that it depends on, failed the self-check")
    num_tokens = (num_blocks - 1) * limits.block_size
    summary = f"context {limits.max_model_len}, {limits.max_rows} rows, KV cache of {num_tokens} tokens"
    summary += f", {backend.group.size} ranks" if is_parallel else ""
    logger.info("%s is warm on the %s back end in %s: %s", name, backend.name, backend.dtype, summary)

    time_budget = TimeBudget(
        config.decode_share or tuning.decode_share, tuning.prefill_seconds, limits.max_prefill_tokens
    )
    scheduler = Scheduler(
        BlockPool(num_blocks, limits.block_size),
        limits.max_rows,
        time_budget,
        WidthPolicy(limits.draft_widths_for),
        runner.largest_prefill_graph,
        HeadStart(tuning.head_start_share),
    )
    overlap = tuning.is_asynchronous if config.overlap is None else config.overlap
    metrics.captures.set_function(lambda: backend.num_captures)
    metrics.reserved.set_function(backend.reserved_bytes)
    timeline = Timeline(backend, metrics.trace)
    facts = {"back end": backend.name, "dtype": str(backend.dtype), "sizes": summary, **backend.describe()}
    pipeline = Pipeline(scheduler, runner, encoder, tuning, metrics, timeline, deliver, overlap=overlap)
    return pipeline, EngineInfo(
        model=model,
        limits=limits,
        is_asynchronous=tuning.is_asynchronous,
        facts=facts,
        findings=findings,
        timings=runner.timings,
        rungs=backend.rungs,
        fallbacks=fallbacks.reasons,
        shapes=shapes,
    )
