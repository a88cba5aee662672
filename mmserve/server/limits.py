"""What every request passes: the key, the limits on the queue and on its body, and errors turned into JSON."""

import asyncio
import codecs
import hmac
from collections.abc import AsyncIterator, Callable
from typing import Any

import msgspec
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mmserve.errors import EngineError, InvalidRequest
from mmserve.server.replies import INTERNAL_ERROR, error_response
from mmserve.server.settings import ServerConfig

OPEN_PATHS = ("/health", "/health_generate")
RETRY_LATER = {"Retry-After": "5"}
CLIENT_CLOSED_REQUEST = 499


class Ticket:
    """One request's claim on the server's memory."""

    def __init__(self, door: "Door") -> None:
        self._door = door
        self.num_bytes = 0

    def claim(self, num_bytes: int) -> None:
        self.check_room(num_bytes)
        self.num_bytes += num_bytes
        self._door.num_bytes += num_bytes

    def check_room(self, num_bytes: int) -> None:
        config = self._door.config
        if self.num_bytes + num_bytes > config.max_body_mb << 20:
            raise HTTPException(
                413, f"the request is above {config.max_body_mb} MiB; send less, or raise --max-body-mb"
            )
        if self._door.num_bytes + num_bytes > config.max_queued_mb << 20:
            message = f"the server holds {config.max_queued_mb} MiB of requests; retry later, or raise --max-queued-mb"
            raise HTTPException(429, message, RETRY_LATER)


class Door:
    """ASGI middleware. It gives each POST a `Ticket`, which lasts until the response has been sent."""

    def __init__(self, app: ASGIApp, config: ServerConfig) -> None:
        self._app = app
        self.config = config
        self._num_requests = self.num_bytes = 0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        if scope["path"] not in OPEN_PATHS and not self._has_key(scope):
            message = "the API key is missing or wrong; send Authorization: Bearer <key>"
            await error_response(401, message, headers={"WWW-Authenticate": "Bearer"})(scope, receive, send)
        elif scope["method"] != "POST":
            await self._app(scope, receive, send)
        elif self._num_requests >= self.config.max_queue:
            message = f"the server holds {self.config.max_queue} requests; retry later, or raise --max-queue"
            await error_response(429, message, headers=RETRY_LATER)(scope, receive, send)
        else:
            ticket = scope["ticket"] = Ticket(self)
            self._num_requests += 1
            try:
                await self._app(scope, receive, send)
            finally:
                self._num_requests -= 1
                self.num_bytes -= ticket.num_bytes

    def _has_key(self, scope: Scope) -> bool:
        if not self.config.api_key:
            return True
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        return scheme.lower() == b"bearer" and hmac.compare_digest(given, self.config.api_key.encode())


def behind_door(routes: list[Route], config: ServerConfig, can_serve: Callable[[], bool]) -> Starlette:
    """An `EngineError` is the request's own (500) if `can_serve()`, and otherwise worth a retry (503)."""

    async def report(request: Request, error: Exception) -> Response:
        match error:
            case ClientDisconnect():
                return error_response(CLIENT_CLOSED_REQUEST, "the client hung up")
            case InvalidRequest():
                return error_response(400, str(error), error.param)
            case HTTPException():
                return error_response(error.status_code, error.detail, headers=error.headers)
            case EngineError() if not can_serve():
                return error_response(503, str(error), headers=RETRY_LATER)
            case EngineError():
                return error_response(500, str(error))
        return error_response(500, INTERNAL_ERROR)

    errors = (ClientDisconnect, InvalidRequest, HTTPException, EngineError, Exception)
    return Starlette(
        routes=routes, middleware=[Middleware(Door, config)], exception_handlers=dict.fromkeys(errors, report)
    )


async def read_chunks(request: Request, config: ServerConfig) -> AsyncIterator[bytes]:
    """The body, within the limits on its size and on the time to send it."""
    ticket: Ticket = request.scope["ticket"]
    ticket.check_room(int(request.headers.get("content-length", 0)))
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
        ticket.claim(len(chunk))
        yield chunk


async def read_json(request: Request, config: ServerConfig) -> dict[str, Any]:
    """The body's fields, without those that are null. The content type is not looked at."""
    body = bytearray()
    num_items = 0
    async for chunk in read_chunks(request, config):
        body += chunk
        # Small values take tens of times their size once decoded, and hold up the event loop.
        # Looking first is a fast scan, which is all that base64 needs.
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
