"""The one thread that touches the device: it loads the model, warms it up, then runs the pipeline."""

import threading
import time
from queue import SimpleQueue
from typing import Protocol

import torch

from mmserve.backends import create_backend
from mmserve.config import EngineConfig
from mmserve.metrics import Metrics
from mmserve.runtime.job import Job, Progress
from mmserve.runtime.pipeline import Pipeline
from mmserve.runtime.startup import Loaded, build_pipeline


class Listener(Protocol):
    """Called on the device thread."""

    def on_ready(self, loaded: Loaded) -> None: ...
    def on_progress(self, progress: list[Progress]) -> None: ...
    def on_death(self, error: BaseException) -> None: ...


class Worker(threading.Thread):
    def __init__(self, model: str, config: EngineConfig, metrics: Metrics, listener: Listener) -> None:
        super().__init__(name="mmserve-device", daemon=True)
        self._model, self._config, self._metrics, self._listener = model, config, metrics, listener
        self._mail: SimpleQueue[Job | int | None] = SimpleQueue()
        self._turn_started: float | None = None

    @property
    def is_stalled(self) -> bool:
        started = self._turn_started
        return started is not None and time.monotonic() - started > self._config.stall_seconds

    def submit(self, job: Job) -> None:
        self._mail.put(job)

    def abort(self, request_id: int) -> None:
        self._mail.put(request_id)

    def stop(self) -> None:
        self._mail.put(None)

    def run(self) -> None:
        try:
            with torch.inference_mode():
                backend = create_backend(self._config)
                pipeline, loaded = build_pipeline(
                    self._model, self._config, backend, self._metrics, self._listener.on_progress
                )
                with backend.serving():
                    self._listener.on_ready(loaded)
                    self._serve(pipeline)
                    pipeline.drain()
        except BaseException as error:
            self._listener.on_death(error)

    def _serve(self, pipeline: Pipeline) -> None:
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
            self._turn_started = time.monotonic()
            pipeline.turn()
            self._turn_started = None
