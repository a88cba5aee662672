"""The limits on the queue, and on a request's body."""

import asyncio
import codecs
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mmserve.errors import InvalidRequest
from mmserve.server.replies import Refusal
from mmserve.server.settings import ServerConfig


@dataclass
class Occupancy:
    """What the server holds, over all routes."""

    num_requests: int = 0
    num_bytes: int = 0


class Reservation:
    """What one request holds: places in the queue, and the bytes of its body and of its fetched images."""

    def __init__(self, config: ServerConfig, occupancy: Occupancy) -> None:
        self._config = config
        self._occupancy = occupancy
        self.num_places = 0
        self.num_bytes = 0

    def take_places(self, count: int) -> None:
        """A request takes one place as it arrives, and another for each further reply that it asks for."""
        if self._occupancy.num_requests + count > (limit := self._config.max_queue):
            message = f"the server holds at most {limit} requests; retry later, or raise --max-queue"
            raise Refusal(429, message, reason="busy")
        self.num_places += count
        self._occupancy.num_requests += count

    def grow(self, num_bytes: int) -> None:
        self.check_room(num_bytes)
        self.num_bytes += num_bytes
        self._occupancy.num_bytes += num_bytes

    def check_room(self, num_bytes: int) -> None:
        config = self._config
        if self.num_bytes + num_bytes > config.max_body_mb << 20:
            message = f"the request is above {config.max_body_mb} MiB; send less, or raise --max-body-mb"
            raise Refusal(413, message, reason="body_too_large", values={"limit_mb": config.max_body_mb})
        if self._occupancy.num_bytes + num_bytes > config.max_queued_mb << 20:
            message = f"the server holds {config.max_queued_mb} MiB of requests; retry later, or raise --max-queued-mb"
            raise Refusal(429, message, reason="busy")


class QueueLimit:
    """ASGI middleware. It gives each request a `Reservation`, which lasts until the response has been sent."""

    def __init__(self, app: ASGIApp, config: ServerConfig, occupancy: Occupancy) -> None:
        self._app = app
        self._config = config
        self._occupancy = occupancy

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        reservation = Reservation(self._config, self._occupancy)
        reservation.take_places(1)
        scope["reservation"] = reservation
        try:
            await self._app(scope, receive, send)
        finally:
            self._occupancy.num_requests -= reservation.num_places
            self._occupancy.num_bytes -= reservation.num_bytes


async def read_chunks(request: Request, config: ServerConfig) -> AsyncGenerator[bytes, None]:
    """The body, within the limits on its size and on the time to send it."""
    reservation: Reservation = request.scope["reservation"]
    reservation.check_room(int(request.headers.get("content-length", 0)))
    deadline = asyncio.get_running_loop().time() + config.upload_seconds
    chunks = request.stream()
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(chunks, None)
        except TimeoutError:
            message = f"the body took over {config.upload_seconds:g} s to arrive; send less, or raise --upload-seconds"
            raise HTTPException(408, message, {"Connection": "close"}) from None
        if chunk is None:
            return
        reservation.grow(len(chunk))
        yield chunk


async def read_json(request: Request, config: ServerConfig) -> dict[str, Any]:
    """The body's fields, without those that are null. The content type is not looked at."""
    body = bytearray()
    num_items = 0
    async for chunk in read_chunks(request, config):
        body += chunk
        # Small values take tens of times their size once decoded, and hold up the event loop.
        # `in` is faster than `count`, and base64 has none of these marks.
        num_items += sum(chunk.count(mark) for mark in (b",", b"[", b"{") if mark in chunk)
        if num_items > config.max_json_items:
            raise HTTPException(
                413,
                f"the request has over {config.max_json_items} items; send fewer, or raise --max-json-items",
            )
    if body.startswith(codecs.BOM_UTF8):
        del body[: len(codecs.BOM_UTF8)]
    return {
        name: value for name, value in decode_object(body, config.max_json_depth).items() if value is not None
    }


def decode_object(body: bytearray, max_depth: int) -> dict[str, Any]:
    too_deep = InvalidRequest(
        f"the body is nested over {max_depth} deep; flatten it, or raise --max-json-depth"
    )
    try:
        fields = msgspec.json.decode(body)
    except RecursionError:
        raise too_deep from None
    except UnicodeDecodeError:
        raise InvalidRequest("the body is not valid UTF-8; encode it as that") from None
    except msgspec.DecodeError as error:
        raise InvalidRequest(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise InvalidRequest("the body must be a JSON object")
    level: list[Any] = [fields]
    for _ in range(max_depth):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        if not (level := [child for child in children if isinstance(child, dict | list)]):
            return fields
    raise too_deep
