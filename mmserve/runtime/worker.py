"""The one thread that touches the device: it loads the model, warms it up, then runs the pipeline."""

import logging
import threading
from collections.abc import Callable
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Protocol

import torch

from mmserve.backends import create_backend
from mmserve.config import EngineConfig
from mmserve.metrics import Metrics
from mmserve.models.checkpoint import Checkpoint
from mmserve.models.families import Model, load_model
from mmserve.runtime.job import Job, Progress
from mmserve.runtime.limits import Limits, count_blocks, settle_limits
from mmserve.runtime.pipeline import Pipeline
from mmserve.runtime.runner import Runner
from mmserve.runtime.warmup import warm_up_decoder, warm_up_encoder
from mmserve.scheduling.blocks import BlockPool
from mmserve.scheduling.scheduler import Scheduler
from mmserve.scheduling.share import TimeShare
from mmserve.scheduling.widths import WidthPolicy
from mmserve.vision.encoder import Encoder

logger = logging.getLogger(__name__)


@dataclass
class Loaded:
    model: Model
    limits: Limits


class Listener(Protocol):
    """Called on the device thread."""

    def on_ready(self, loaded: Loaded) -> None: ...
    def on_progress(self, progress: list[Progress]) -> None: ...
    def on_death(self, error: BaseException) -> None: ...


def build_pipeline(
    name: str, config: EngineConfig, metrics: Metrics, deliver: Callable[[list[Progress]], None]
) -> tuple[Pipeline, Loaded]:
    backend = create_backend(config)
    tuning = backend.tuning
    model = load_model(Checkpoint(name), backend, config.load_format)
    limits = settle_limits(config, model.decoder, backend)
    runner = Runner(model.decoder, backend, limits)
    encoder = (
        Encoder(model.tower, backend, tuning.slices, config.embedding_cache_mb << 20) if model.tower else None
    )

    def warm_up(num_blocks: int) -> None:
        runner.allocate_cache(num_blocks)
        warm_up_decoder(runner, limits)
        if encoder and model.tower:
            warm_up_encoder(encoder, model.tower, tuning.slices)

    token_bytes = model.decoder.cache_shape.bytes_per_token(backend.dtype)
    num_blocks = count_blocks(config, limits, lambda: backend.cache_budget(lambda: warm_up(1)) // token_bytes)
    warm_up(num_blocks)
    logger.info(
        "%s is warm on the %s back end in %s: context %d, %d rows, KV cache of %d tokens",
        *(
            name,
            backend.name,
            backend.dtype,
            limits.max_model_len,
            limits.max_rows,
            (num_blocks - 1) * limits.block_size,
        ),
    )
    share = TimeShare(
        config.decode_share or tuning.decode_share, tuning.prefill_seconds, limits.max_prefill_tokens
    )
    scheduler = Scheduler(
        BlockPool(num_blocks, limits.block_size), limits.max_rows, share, WidthPolicy(runner.draft_widths)
    )
    overlap = tuning.is_asynchronous if config.overlap is None else config.overlap
    return Pipeline(scheduler, runner, encoder, overlap, metrics, deliver), Loaded(model, limits)


class Worker(threading.Thread):
    def __init__(self, model: str, config: EngineConfig, metrics: Metrics, listener: Listener) -> None:
        super().__init__(name="mmserve-device", daemon=True)
        self._model, self._config, self._metrics, self._listener = model, config, metrics, listener
        self._mail: SimpleQueue[Job | int | None] = SimpleQueue()

    def submit(self, job: Job) -> None:
        self._mail.put(job)

    def abort(self, request_id: int) -> None:
        self._mail.put(request_id)

    def stop(self) -> None:
        self._mail.put(None)

    def run(self) -> None:
        try:
            with torch.inference_mode():
                self._serve()
        except BaseException as error:
            self._listener.on_death(error)

    def _serve(self) -> None:
        pipeline, loaded = build_pipeline(
            self._model, self._config, self._metrics, self._listener.on_progress
        )
        self._listener.on_ready(loaded)
        while True:
            while not (pipeline.has_work and self._mail.empty()):
                if not pipeline.has_work:
                    self._metrics.busy.set(False)
                match self._mail.get():
                    case Job() as job:
                        pipeline.add(job)
                    case int(request_id):
                        pipeline.abort(request_id)
                    case None:
                        return
            pipeline.turn()
