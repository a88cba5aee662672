"""The Serve deployment: a whole engine and its routes, called through a handle."""

import asyncio
import itertools
import logging
import os
import sys
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, cast

import ray
import torch
from prometheus_client import Metric
from ray import serve
from ray.serve.schema import ReplicaRank
from starlette.types import Message

from mmserve.config import EngineConfig
from mmserve.frontend.frontend import Frontend
from mmserve.server.app import create_app
from mmserve.server.replicas.cluster import confine_replica_port
from mmserve.server.replicas.placement import Placement
from mmserve.server.replies import INTERNAL_ERROR, error_body, event
from mmserve.server.run import LAST_WORDS_SECONDS, favour_the_device_thread
from mmserve.server.settings import ServerConfig

logger = logging.getLogger(__name__)

HEALTH_CHECK_SECONDS = 1
OWNERS_NAMESPACE = "mmserve"
FIXED_PATHS = ("/v1/models", "/get_model_info")
# Ray holds the GIL for a millisecond or two to send a piece, so a stream's events gather in between.
MIN_SPACING_SECONDS = 0.15
SPACING_SECONDS_PER_CALL = 0.015
PROMPT_PIECES = 2  # the headers and the first token go at once, as does the end


class Piece(NamedTuple):
    """Part of a response. Only the first has a status and headers."""

    status: int
    headers: dict[str, str]
    body: bytes
    is_last: bool


class Report(NamedTuple):
    rank: int
    metrics: list[Metric]
    fixed_replies: dict[str, Piece]


def ends_response(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")


def join_messages(messages: list[Message]) -> Piece:
    first = messages[0]
    return Piece(
        first.get("status", 0),
        {name.decode(): value.decode() for name, value in first.get("headers", ())},
        b"".join(message.get("body", b"") for message in messages),
        ends_response(messages[-1]),
    )


def log_to_the_command(level: int) -> None:
    """Ray forwards the process's real standard error; Serve may have pointed `sys.stderr` at its own file."""
    handler = logging.StreamHandler(sys.__stderr__)
    ours = logging.getLogger("mmserve")
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    ours.addHandler(handler)
    ours.setLevel(level)


def with_own_trace(config: EngineConfig, rank: int) -> EngineConfig:
    if not config.trace:
        return config
    path = Path(config.trace)
    return replace(config, trace=str(path.with_stem(f"{path.stem}.{rank}")))


class Replica:
    async def __init__(  # type: ignore[misc]  # Serve awaits it
        self,
        model: str,
        placement: Placement,
        config: ServerConfig,
        has_owner: bool,
        log_level: int,
    ) -> None:
        log_to_the_command(log_level)
        self._has_owner = has_owner
        self._num_calls = 0
        confine_replica_port()
        self._exiting: asyncio.Task[None] | None = None
        rank = serve.get_replica_context().rank
        self._frontend = Frontend(model, with_own_trace(placement.engine_config, rank.rank))
        self._app = create_app(self._frontend, model, config)
        await self.reconfigure(None, rank)
        # Not pinned: Ray's threads and the event loop would then take turns with the device thread.
        torch.set_num_threads(placement.num_threads)
        await self._frontend.start()
        self._fixed_replies = {
            path: piece for path in FIXED_PATHS async for piece in self.stream("GET", path, b"")
        }
        favour_the_device_thread()
        self._exiting = asyncio.create_task(self._exit_with_the_engine())

    async def reconfigure(self, user_config: None, rank: ReplicaRank) -> None:
        """Serve calls it when the rank changes, as it can after another replica has gone."""
        self._rank = rank.rank

    async def stream(self, method: str, path: str, body: bytes) -> AsyncIterator[Piece]:
        """Cancelling the call aborts the request."""
        unread: list[Message] = [{"type": "http.request", "body": body}]
        sent: asyncio.Queue[Message] = asyncio.Queue()

        async def receive() -> Message:
            return unread.pop() if unread else await asyncio.Future()

        async def respond() -> None:
            scope = {"type": "http", "method": method, "path": path, "query_string": b"", "headers": []}
            try:
                await self._app(scope, receive, sent.put)
            except Exception:
                logger.exception("a request failed")
                # The app has sent a 500, unless it was in mid-stream.
                sent.put_nowait(
                    {"type": "http.response.body", "body": event(error_body(500, INTERNAL_ERROR))}
                )

        responding = asyncio.create_task(respond())
        self._num_calls += 1
        try:
            for number in itertools.count():
                if number >= PROMPT_PIECES:
                    spacing = max(MIN_SPACING_SECONDS, SPACING_SECONDS_PER_CALL * self._num_calls)
                    await asyncio.wait([responding], timeout=spacing)
                messages = [await sent.get()]
                while not (sent.empty() or ends_response(messages[-1])):
                    messages.append(sent.get_nowait())
                yield (piece := join_messages(messages))
                if piece.is_last:
                    return
        finally:
            self._num_calls -= 1
            responding.cancel()

    def report(self) -> Report:
        return Report(self._rank, list(self._frontend.metrics.registry.collect()), self._fixed_replies)

    async def check_health(self) -> None:
        if self._has_owner:
            await asyncio.to_thread(remove_if_orphaned, serve.get_replica_context().app_name)

    async def _exit_with_the_engine(self) -> None:
        """Left to the health checks, a dead engine would go on drawing requests and failing them."""
        await self._frontend.stopped.wait()
        await self._frontend.close()
        os._exit(1)

    async def __del__(self) -> None:
        if self._exiting:
            self._exiting.cancel()
        await self._frontend.close()


def report_from_within(actor: object) -> Report | None:
    """Runs in a replica's process. None while it loads."""
    replica = cast(Replica | None, serve.get_replica_context().servable_object)
    return replica.report() if replica else None


def remove_if_orphaned(application: str) -> None:
    """Serve's applications outlive their makers, so a killed command would keep a cluster's cards."""
    try:
        ray.get_actor(application, OWNERS_NAMESPACE)
    except ValueError:
        serve.delete(application, _blocking=False)


def bind_replicas(
    model: str,
    placement: Placement,
    config: ServerConfig,
    count: int,
    *,
    has_owner: bool = False,
    drain_seconds: float = 0,
) -> Any:
    """With `has_owner`, the replicas last as long as the actor of their name."""
    deployment: Any = serve.deployment(
        Replica,
        num_replicas=count,
        ray_actor_options=placement.actor_options,
        max_ongoing_requests=placement.max_requests,
        health_check_period_s=HEALTH_CHECK_SECONDS,
        graceful_shutdown_wait_loop_s=0.1,
        graceful_shutdown_timeout_s=drain_seconds + LAST_WORDS_SECONDS,
        logging_config={"enable_access_log": False},
    )
    log_level = logging.getLogger("mmserve").level or logging.INFO
    # The front checks the key, so it need not enter Ray's stores.
    return deployment.bind(model, placement, replace(config, api_key=None), has_owner, log_level)
