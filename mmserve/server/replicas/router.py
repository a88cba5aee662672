"""The replicas' router: it applies the key and the limits, and relays the rest to the replicas unparsed.

Serve's own proxy cannot do this job. It reads a body whole before any limit sees it, answers some routes
without a key, words its errors as plain text, and cuts a stream off in silence when its replica dies.
"""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator, Iterable
from contextlib import aclosing
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING

from prometheus_client import CONTENT_TYPE_LATEST, Metric, generate_latest
from prometheus_client.core import GaugeMetricFamily
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response

from mmserve.errors import EngineError, LoadError
from mmserve.server.app import ROUTES
from mmserve.server.connection import EVENT_STREAM, EventStream, while_connected
from mmserve.server.documents.kept.routes import Keeper
from mmserve.server.keys import tenant_of
from mmserve.server.limits import read_chunks
from mmserve.server.replicas.parser import RelayedParser
from mmserve.server.replicas.relay import NONE_RUNS, RelayedRequest, ReplicaReport, ResponseChunk
from mmserve.server.replies import Refusal, error_body, event, json_response
from mmserve.server.routing import Endpoint, Route, RouteKind, build_app
from mmserve.server.settings import ServerConfig

if TYPE_CHECKING:
    from mmserve.server.replicas.replica_set import ReplicaSet

NO_FOLDER = (
    "--jobs-folder does not work with replicas, which share no page store; leave it out, "
    "and jobs are kept in memory"
)
KEEPS_NOTHING = (
    "this server has several routers, which share no files or jobs; send the document to /v1/parse, or to /v1/ocr "
    "as a data URL (in Open WebUI, set MISTRAL_OCR_USE_BASE64=true), or start it with `mmserve serve`"
)


@dataclass
class MergedMetrics:
    replica_set: "ReplicaSet"
    reports: list[ReplicaReport]

    def collect(self) -> Iterable[Metric]:
        yield GaugeMetricFamily("mmserve_replicas_running", "Warm replicas", self.replica_set.num_running)
        yield GaugeMetricFamily(
            "mmserve_requests_relayed", "Requests in or waiting for a replica", self.replica_set.num_requests
        )
        merged: dict[str, Metric] = {}
        for report in self.reports:
            for family in report.metrics:
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    into.add_sample(sample.name, {**sample.labels, "replica": str(report.rank)}, sample.value)
        yield from merged.values()


async def read_ahead(
    chunks: AsyncGenerator[ResponseChunk, None], max_mb: int
) -> AsyncGenerator[ResponseChunk, None]:
    """A slow client cannot hold a replica back: Ray would store all that it has not read, on disk if need be."""
    unread: asyncio.Queue[ResponseChunk | None] = asyncio.Queue()
    num_bytes = 0

    async def read() -> None:
        nonlocal num_bytes
        try:
            async with aclosing(chunks):
                async for chunk in chunks:
                    if num_bytes > max_mb << 20:
                        raise EngineError(
                            f"the client is over {max_mb} MiB behind its reply; read faster, or raise --max-reply-mb"
                        )
                    num_bytes += len(chunk.body)
                    unread.put_nowait(chunk)
        finally:
            unread.put_nowait(None)

    reading = asyncio.create_task(read())
    try:
        while chunk := await unread.get():
            num_bytes -= len(chunk.body)
            yield chunk
        await reading
    finally:
        reading.cancel()
        await asyncio.gather(reading, return_exceptions=True)


async def relayed_events(first: ResponseChunk, rest: AsyncIterator[ResponseChunk]) -> AsyncIterator[bytes]:
    yield first.body
    try:
        async for chunk in rest:
            yield chunk.body
    except EngineError as error:
        yield event(error_body(503, str(error)))


def with_head_of(first: ResponseChunk, response: Response) -> Response:
    """Gives `response` the status and the headers that the replica sent."""
    response.status_code = first.status
    response.raw_headers = first.headers
    return response


def create_router(replica_set: "ReplicaSet", config: ServerConfig, *, is_alone: bool = True) -> Starlette:
    """Only a router that `is_alone` keeps files and jobs: a client's next request might reach another."""
    if config.jobs_folder:
        raise LoadError(NO_FOLDER)
    keeper = Keeper(RelayedParser(replica_set.relay), config)

    async def refuse_to_keep(request: Request) -> Response:
        async for _ in read_chunks(request, config):
            pass  # a client that is still sending would not read the answer
        raise Refusal(400, KEEPS_NOTHING, reason="keeps_nothing")

    async def health(request: Request) -> Response:
        replica_set.require_ready()
        return json_response({"status": "ok"})

    async def metrics(request: Request) -> Response:
        text = generate_latest(MergedMetrics(replica_set, await replica_set.reports()))
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    async def constant(path: str, request: Request) -> Response:
        replica_set.require_ready()
        if not (reports := await replica_set.reports()):
            raise EngineError(NONE_RUNS)
        reply = reports[0].constant_replies[path]
        return with_head_of(reply, Response(reply.body))

    async def relay(route: Route, request: Request) -> Response:
        body = b"".join([chunk async for chunk in read_chunks(request, config)])
        kept_file = keeper.files.named_in(body, tenant_of(request.scope)) if route.names_file else None
        relayed = RelayedRequest.from_scope(request.scope, body, kept_file)
        chunks = read_ahead(replica_set.relay(relayed), config.max_reply_mb)
        first = await while_connected(request, anext(chunks))
        if Headers(raw=first.headers).get("content-type", "").startswith(EVENT_STREAM):
            return with_head_of(first, EventStream(relayed_events(first, chunks), chunks))
        async with aclosing(chunks):
            rest = [chunk.body async for chunk in chunks]
        return with_head_of(first, Response(b"".join([first.body, *rest])))

    def endpoint_for(route: Route) -> Endpoint:
        match route.kind:
            case RouteKind.WORK:
                return partial(relay, route)
            case RouteKind.KEPT:
                return partial(route.handler, keeper) if is_alone else refuse_to_keep
            case RouteKind.CONSTANT:
                return partial(constant, route.path)
            case RouteKind.STATIC:
                return partial(route.handler, None)
            case RouteKind.HEALTH:
                return health
            case RouteKind.METRICS:
                return metrics

    # A replica's own failures arrive as responses, so every error raised here is worth a retry.
    app = build_app(ROUTES, endpoint_for, config, can_serve=lambda: False)
    app.state.keeper = keeper
    return app
