"""HTTP requests and responses as they travel between the router and a replica. It needs no Ray."""

import asyncio
import itertools
import logging
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass, field
from typing import Self

from prometheus_client import Metric
from starlette.types import ASGIApp, Message, Scope

from mmserve.server.documents.kept.files import KeptFile
from mmserve.server.keys import tenant_of
from mmserve.server.replies import INTERNAL_ERROR, error_body, event
from mmserve.server.routing import Route, RouteKind

logger = logging.getLogger(__name__)

# Ray holds the GIL for a millisecond or two to send a chunk, so a stream's events are sent in groups.
MIN_SPACING_SECONDS = 0.15
SPACING_SECONDS_PER_REQUEST = 0.015
NUM_UNDELAYED_CHUNKS = 2  # the headers and the first token; the last chunk is not delayed either
# A body comes in pieces, as from a socket, so that parsing a large form does not hold up the loop.
BODY_PIECE_BYTES = 256 * 1024
NONE_RUNS = "no replica is running; wait until /health answers 200"

RawHeaders = list[tuple[bytes, bytes]]


@dataclass(frozen=True, kw_only=True)
class RelayedRequest:
    method: str
    path: str
    root_path: str = ""
    query_string: bytes = b""
    headers: RawHeaders = field(default_factory=list)
    body: bytes = b""
    tenant: str = ""
    kept_file: KeptFile | None = None  # that the body names

    @classmethod
    def from_scope(cls, scope: Scope, body: bytes, kept_file: KeptFile | None = None) -> Self:
        return cls(
            method=scope["method"],
            path=scope["path"],
            root_path=scope.get("root_path", ""),
            query_string=scope["query_string"],
            # The router has checked the key, which must stay out of Ray's stores and logs.
            headers=[(name, value) for name, value in scope["headers"] if name != b"authorization"],
            body=body,
            tenant=tenant_of(scope),
            kept_file=kept_file,
        )

    def to_scope(self) -> Scope:
        return {
            "type": "http",
            "method": self.method,
            "path": self.path,
            "root_path": self.root_path,
            "query_string": self.query_string,
            "headers": self.headers,
            "tenant": self.tenant,
            "kept_file": self.kept_file,
        }


@dataclass(frozen=True, kw_only=True)
class ResponseChunk:
    """Only a response's first chunk has a status and headers."""

    status: int
    headers: RawHeaders
    body: bytes
    is_last: bool


@dataclass(frozen=True, kw_only=True)
class ReplicaReport:
    """What the router must be able to get from a replica whose queue is full."""

    rank: int
    metrics: list[Metric]
    constant_replies: dict[str, ResponseChunk]  # by path


def ends_response(message: Message) -> bool:
    return message["type"] == "http.response.body" and not message.get("more_body")


def join_messages(messages: list[Message]) -> ResponseChunk:
    first = messages[0]
    return ResponseChunk(
        status=first.get("status", 0),
        headers=list(first.get("headers", ())),
        body=b"".join(message.get("body", b"") for message in messages),
        is_last=ends_response(messages[-1]),
    )


class Responder:
    """The replica's end: it runs relayed requests through the engine's own app."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._num_requests = 0

    async def constant_replies(self, routes: Sequence[Route]) -> dict[str, ResponseChunk]:
        return {
            route.path: chunk
            for route in routes
            if route.kind is RouteKind.CONSTANT
            async for chunk in self.respond(RelayedRequest(method=route.method, path=route.path))
        }

    async def respond(self, request: RelayedRequest) -> AsyncGenerator[ResponseChunk, None]:
        """Closing the generator aborts the request."""
        body = request.body
        starts = iter(range(0, len(body) or 1, BODY_PIECE_BYTES))
        sent: asyncio.Queue[Message] = asyncio.Queue()

        async def receive() -> Message:
            if (start := next(starts, None)) is None:
                return await asyncio.Future()
            if start:
                await asyncio.sleep(0)
            end = start + BODY_PIECE_BYTES
            return {"type": "http.request", "body": body[start:end], "more_body": end < len(body)}

        async def run_app() -> None:
            try:
                await self._app(request.to_scope(), receive, sent.put)
            except Exception:
                logger.exception("a request failed")
                # This ends a stream. Any other response has already ended, with a 500.
                sent.put_nowait(
                    {"type": "http.response.body", "body": event(error_body(500, INTERNAL_ERROR))}
                )

        running = asyncio.create_task(run_app())
        self._num_requests += 1
        try:
            for number in itertools.count():
                if number >= NUM_UNDELAYED_CHUNKS:
                    spacing = max(MIN_SPACING_SECONDS, SPACING_SECONDS_PER_REQUEST * self._num_requests)
                    await asyncio.wait([running], timeout=spacing)
                messages = [await sent.get()]
                while not (sent.empty() or ends_response(messages[-1])):
                    messages.append(sent.get_nowait())
                chunk = join_messages(messages)
                yield chunk
                if chunk.is_last:
                    return
        finally:
            self._num_requests -= 1
            running.cancel()
