"""The replicas as their front sees them: how many run, and calls to one or to all."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from typing import Any

from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle

from mmserve.errors import EngineError, LoadError
from mmserve.server.replicas.replica import Piece, Replica

logger = logging.getLogger(__name__)

POLL_SECONDS = 0.5
BROADCAST_SECONDS = 10
LOST = "the replica that held this request has stopped; send it again"
NONE_RUNS = "no replica is running; wait until /health answers 200"


class Fleet:
    def __init__(self) -> None:
        self.num_running = 0
        self._handle: DeploymentHandle[Any] | None = None
        self._calls: set[Any] = set()
        self._not_ready_because: str | None = "the model is still loading; wait until /health answers 200"

    @property
    def num_requests(self) -> int:
        return len(self._calls)

    def require_ready(self) -> Any:
        if self._not_ready_because or not self.num_running:
            raise EngineError(self._not_ready_because or NONE_RUNS)
        return self._handle

    async def wait_until_warm(self, handle: DeploymentHandle[Any], count: int) -> None:
        """Fails with the first replica that does. Serve would retry, and for ever if another has started."""
        reported = ""
        while self.num_running < count:
            await asyncio.sleep(POLL_SECONDS)
            message = await self._look(handle.app_name)
            if "failed to start" in message:
                raise LoadError(message.rpartition("LoadError: ")[2].strip())
            if message != reported and "to be scheduled" in message:
                logger.warning("Ray Serve: %s", reported := message)

    async def watch(self, handle: DeploymentHandle[Any]) -> None:
        """Calls are taken from now on, whenever a replica runs."""
        self._handle, self._not_ready_because = handle, None
        while True:
            await asyncio.sleep(POLL_SECONDS)
            before = self.num_running
            await self._look(handle.app_name)
            if self.num_running != before:
                logger.warning("running replicas: %d, from %d", self.num_running, before)

    async def _look(self, name: str) -> str:
        """Counts the running replicas, and returns what Serve has to say about them."""
        try:
            status = await asyncio.to_thread(serve.status)
        except RayError:  # Serve's controller is restarting; replicas serve without it
            return ""
        if not (application := status.applications.get(name)):
            raise EngineError(f"the Serve application {name} has been removed")
        deployment = application.deployments.get(Replica.__name__)
        self.num_running = deployment.replica_states.get("RUNNING", 0) if deployment else 0
        return deployment.message if deployment else application.message

    def close(self) -> None:
        self._not_ready_because = "the server is shutting down"
        for call in self._calls:
            call.cancel()

    async def call_one(self, method: str, path: str, body: bytes) -> AsyncGenerator[Piece, None]:
        """Waits for a replica with room. Closing the generator aborts the request."""
        call = self.require_ready().options(method_name="stream", stream=True).remote(method, path, body)
        self._calls.add(call)
        is_complete = False
        try:
            while not is_complete:
                piece = await anext(call)
                is_complete = piece.is_last
                yield piece
        except (RayError, RayServeException) as error:
            raise EngineError(self._not_ready_because or LOST) from error
        finally:
            self._calls.remove(call)
            if not is_complete:
                call.cancel()

    async def call_all(self, name: str, *arguments: str) -> list[Any]:
        """The answers of the replicas that are alive. It does not queue behind requests."""
        call = self.require_ready().broadcast(name, *arguments)
        try:
            answers = await call.results_async(timeout_s=BROADCAST_SECONDS, return_exceptions=True)
        except TimeoutError:
            raise EngineError(f"a replica gave no answer in {BROADCAST_SECONDS} s; retry later") from None
        except RayServeException:
            answers = []
        if not (answers := [answer for answer in answers if not isinstance(answer, BaseException)]):
            raise EngineError(NONE_RUNS)
        return answers
