"""The one thread that touches the device: it loads the model, warms it up, then runs the pipeline."""

import threading
import time
from queue import SimpleQueue
from typing import Protocol

import torch

from mmserve.backends import create_backend
from mmserve.backends.base import Backend
from mmserve.config import EngineConfig
from mmserve.errors import LoadError
from mmserve.host.interrupt import Interruptible
from mmserve.runtime.pipeline import Pipeline
from mmserve.runtime.protocol import EngineRequest, Progress
from mmserve.runtime.ranks import Followers
from mmserve.runtime.startup import EngineInfo, build_pipeline
from mmserve.telemetry.metrics import Metrics

# How long the thread gets to end after an interrupt, or after the other ranks have gone. It may be in a
# native call that never returns.
UNWIND_SECONDS = 5


class Listener(Protocol):
    """Called off the event loop."""

    def on_ready(self, info: EngineInfo) -> None: ...
    def on_progress(self, progress: list[Progress]) -> None: ...
    def on_death(self, error: BaseException) -> None: ...


class Worker(threading.Thread):
    def __init__(self, model: str, config: EngineConfig, metrics: Metrics, listener: Listener) -> None:
        super().__init__(name="mmserve-device", daemon=True)
        self._model = model
        self._config = config
        self._metrics = metrics
        self._listener = listener
        # A request to add, the id of one to abort, or None to stop.
        self._commands: SimpleQueue[EngineRequest | int | None] = SimpleQueue()
        self._turn_started: float | None = None
        self._loading = Interruptible()
        self._followers = Followers(listener.on_death)

    @property
    def is_stalled(self) -> bool:
        now = time.monotonic()
        started = self._turn_started
        unwinding_since = self._loading.interrupted_at or self._followers.dismissed_at
        if unwinding_since is not None:
            return now - unwinding_since > UNWIND_SECONDS
        return started is not None and now - started > self._config.stall_seconds

    def stop(self) -> None:
        """Interrupts the loading, or ends the thread after its current step."""
        self._commands.put(None)
        if self._loading.interrupt():
            self.dismiss_followers()  # the thread may be waiting for them to load

    def submit(self, request: EngineRequest) -> None:
        self._commands.put(request)

    def abort(self, request_id: int) -> None:
        self._commands.put(request_id)

    def dismiss_followers(self) -> None:
        """The thread does so itself as it ends, unless it has stalled."""
        self._followers.dismiss()

    def run(self) -> None:
        try:
            with torch.inference_mode(), self._followers.running():
                self._load_and_serve()
        except BaseException as error:
            if self._loading.interrupted_at is None:
                self._listener.on_death(error)

    def _load_and_serve(self) -> None:
        with self._loading.running():
            backend = create_backend(self._config)
            pipeline, info = self._load(backend)
        with backend.serving():
            self._listener.on_ready(info)
            self._serve(pipeline)
            pipeline.drain()

    def _load(self, backend: Backend) -> tuple[Pipeline, EngineInfo]:
        try:
            return build_pipeline(
                self._model, self._config, backend, self._followers, self._metrics, self._listener.on_progress
            )
        except RuntimeError as error:
            if "out of memory" not in str(error):  # torch_npu does not always raise torch's class for it
                raise
            raise LoadError(
                f"the model does not fit in the free memory of {backend.device}; free some, lower max_model_len "
                "or max_num_seqs, or split it over more cards with tensor_parallel_size"
            ) from error

    def _serve(self, pipeline: Pipeline) -> None:
        while True:
            while not (pipeline.has_work and self._commands.empty()):
                if not pipeline.has_work:
                    self._metrics.busy.set(False)
                match self._commands.get():
                    case EngineRequest() as request:
                        pipeline.add(request)
                    case int(request_id):
                        pipeline.abort(request_id)
                    case None:
                        return
            self._turn_started = time.monotonic()
            pipeline.turn()
            self._turn_started = None
