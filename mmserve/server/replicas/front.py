"""The one address: it applies the key and the limits, and relays the rest to the replicas unparsed.

Serve's own proxy cannot do this job. It reads a body whole before any limit sees it, answers some routes
without a key, words its errors as plain text, and cuts a stream off in silence when its replica dies.
"""

from collections.abc import AsyncIterator, Iterable
from contextlib import aclosing
from dataclasses import dataclass

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mmserve.errors import EngineError
from mmserve.server.app import ROUTES
from mmserve.server.connection import EVENT_STREAM, EventStream, while_connected
from mmserve.server.limits import OPEN_PATHS, behind_door, read_chunks
from mmserve.server.replicas.replica_set import NONE_RUNS, Fleet
from mmserve.server.replicas.replica import FIXED_PATHS, Piece, Report
from mmserve.server.replies import error_body, event, json_response
from mmserve.server.settings import ServerConfig


@dataclass
class FleetMetrics:
    fleet: Fleet
    reports: list[Report]

    def collect(self) -> Iterable[Metric]:
        yield GaugeMetricFamily("mmserve_replicas_running", "Warm replicas", self.fleet.num_running)
        yield GaugeMetricFamily(
            "mmserve_requests_relayed", "Requests in or waiting for a replica", self.fleet.num_requests
        )
        merged: dict[str, Metric] = {}
        for rank, families, _ in self.reports:
            for family in families:
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    into.add_sample(sample.name, {**sample.labels, "replica": str(rank)}, sample.value)
        yield from merged.values()


async def relayed_events(first: Piece, rest: AsyncIterator[Piece]) -> AsyncIterator[bytes]:
    yield first.body
    try:
        async for piece in rest:
            yield piece.body
    except EngineError as error:
        yield event(error_body(503, str(error)))


def create_front(fleet: Fleet, config: ServerConfig) -> Starlette:
    async def health(request: Request) -> Response:
        fleet.require_ready()
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = generate_latest(FleetMetrics(fleet, await fleet.reports()))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def fixed(request: Request) -> Response:
        fleet.require_ready()
        if not (reports := await fleet.reports()):
            raise EngineError(NONE_RUNS)
        piece = reports[0].fixed_replies[request.scope["path"]]
        return Response(piece.body, piece.status, piece.headers)

    async def relay(request: Request) -> Response:
        body = b"".join([chunk async for chunk in read_chunks(request, config)])
        pieces = fleet.post(request.scope["path"], body)
        first = await while_connected(request, anext(pieces))
        if first.headers.get("content-type", "").startswith(EVENT_STREAM):
            return EventStream(relayed_events(first, pieces), pieces)
        async with aclosing(pieces):
            body = b"".join([first.body, *[piece.body async for piece in pieces]])
        return Response(body, first.status, first.headers)

    own = {"/metrics": metrics, **dict.fromkeys(OPEN_PATHS, health), **dict.fromkeys(FIXED_PATHS, fixed)}
    routes = [
        Route(path, relay if method == "POST" else own[path], methods=[method])
        for path, (method, _) in ROUTES.items()
    ]
    # A replica's own failures arrive as responses, so every error raised here is worth a retry.
    return behind_door(routes, config, can_serve=lambda: False)
