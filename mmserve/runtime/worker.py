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
from mmserve.runtime.ranks import Followers
from mmserve.runtime.startup import Loaded, build_pipeline

UNWIND_SECONDS = 2  # for a collective that has lost a rank to fail, with libraries where it does


class Listener(Protocol):
    """Called off the event loop."""

    def on_ready(self, loaded: Loaded) -> None: ...
    def on_progress(self, progress: list[Progress]) -> None: ...
    def on_death(self, error: BaseException) -> None: ...


class Worker(threading.Thread):
    def __init__(self, model: str, config: EngineConfig, metrics: Metrics, listener: Listener) -> None:
        super().__init__(name="mmserve-device", daemon=True)
        self._model, self._config, self._metrics, self._listener = model, config, metrics, listener
        self._mail: SimpleQueue[Job | int | None] = SimpleQueue()
        self._turn_started: float | None = None
        self._followers = Followers(listener.on_death)

    @property
    def is_stalled(self) -> bool:
        now, started, lost_at = time.monotonic(), self._turn_started, self._followers.lost_at
        if lost_at is not None:
            return now - lost_at > UNWIND_SECONDS
        return started is not None and now - started > self._config.stall_seconds

    def stop(self) -> None:
        self._mail.put(None)

    def submit(self, job: Job) -> None:
        self._mail.put(job)

    def abort(self, request_id: int) -> None:
        self._mail.put(request_id)

    def dismiss_followers(self) -> None:
        """The thread does so itself as it ends, unless it has stalled."""
        self._followers.dismiss()

    def run(self) -> None:
        try:
            with torch.inference_mode(), self._followers.running():
                backend = create_backend(self._config)
                pipeline, loaded = build_pipeline(
                    self._model,
                    self._config,
                    backend,
                    self._followers,
                    self._metrics,
                    self._listener.on_progress,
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
