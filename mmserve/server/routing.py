"""What a route is, and the app that follows from a list of them: key check, limits and errors as JSON."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from starlette import routing
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from mmserve.errors import DocumentError, EngineError, InvalidRequest
from mmserve.server.keys import KeyCheck
from mmserve.server.limits import Occupancy, QueueLimit
from mmserve.server.replies import (
    RETRIED_STATUSES,
    RETRY_LATER,
    Json,
    describe_error,
    error_response,
    json_response,
)
from mmserve.server.settings import ServerConfig

CLIENT_CLOSED_REQUEST = 499

Endpoint = Callable[[Request], Awaitable[Response]]
Handler = Callable[[Any, Request], Awaitable[Response]]  # called with the `Api`


class RouteKind(Enum):
    """Only `WORK` and `KEPT` count against the queue's limits, so a full server still answers the other kinds."""

    WORK = auto()  # with replicas, the request is relayed to one
    KEPT = auto()  # about a file or a job, which the router keeps; the handler is called with the `Keeper`
    CONSTANT = auto()  # the reply never changes, so each replica makes it once, when it has loaded
    STATIC = auto()  # the handler needs no `Api`, so the router answers too, even while replicas load
    HEALTH = auto()  # with replicas, the router answers for all of them
    METRICS = auto()  # with replicas, the router merges theirs


@dataclass(frozen=True)
class Route:
    method: str
    path: str
    handler: Handler
    kind: RouteKind = RouteKind.WORK
    needs_key: bool = True
    names_file: bool = False  # its JSON may name a kept file, which the router then sends along
    is_mistrals: bool = False  # its clients look for an error's message at the top of the body


def build_app(
    routes: Sequence[Route],
    endpoint_for: Callable[[Route], Endpoint],
    config: ServerConfig,
    *,
    can_serve: Callable[[], bool],
) -> Starlette:
    async def report(request: Request, error: Exception) -> Response:
        if isinstance(error, ClientDisconnect):
            return error_response(CLIENT_CLOSED_REQUEST, "the client hung up")
        described = describe_error(error, can_serve=not isinstance(error, EngineError) or can_serve())
        headers = RETRY_LATER if described["code"] in RETRIED_STATUSES else getattr(error, "headers", None)
        body: Json = {"error": described}
        if any(
            mounted[route].path_regex.match(request.scope["path"]) for route in routes if route.is_mistrals
        ):
            body["message"] = described["message"]
        return json_response(body, described["code"], headers)

    queue_limit = Middleware(QueueLimit, config, Occupancy())
    mounted = {
        route: routing.Route(
            route.path,
            endpoint_for(route),
            methods=[route.method],
            middleware=[queue_limit] if route.kind in (RouteKind.WORK, RouteKind.KEPT) else [],
        )
        for route in routes
    }
    open_routes = [mounted[route] for route in routes if not route.needs_key]
    middleware = []
    if config.origins:  # before the key check, since a browser's preflight request carries no key
        middleware.append(
            Middleware(
                CORSMiddleware,
                allow_origins=config.origins,
                allow_methods=["*"],
                allow_headers=["*"],
                expose_headers=list(RETRY_LATER),
            )
        )
    if config.api_keys:
        middleware.append(Middleware(KeyCheck, config.api_keys, open_routes))
    errors = (ClientDisconnect, InvalidRequest, DocumentError, HTTPException, EngineError, Exception)
    return Starlette(
        routes=list(mounted.values()),
        middleware=middleware,
        exception_handlers=dict.fromkeys(errors, report),
    )
