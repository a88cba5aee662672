"""The routes."""

import time
from collections.abc import AsyncGenerator, Callable, Mapping
from contextlib import aclosing, suppress

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route
from starlette.types import Receive, Scope, Send

from mmserve.errors import EngineError, InvalidRequest
from mmserve.frontend import Frontend
from mmserve.request import Delta
from mmserve.server import replies, wire
from mmserve.server.connection import check_key, read_body, while_connected
from mmserve.server.replies import ChatFormat, CompletionFormat, Json, ReplyFormat
from mmserve.server.settings import ServerConfig

CLIENT_CLOSED_REQUEST = 499


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(replies.encode(body), status, headers, media_type="application/json")


class EventStream(StreamingResponse):
    """Closes the request's generator however the response ends; Starlette would leave that to the collector."""

    def __init__(self, deltas: AsyncGenerator[Delta, None], form: ReplyFormat, include_usage: bool) -> None:
        self._deltas, self._form, self._include_usage = deltas, form, include_usage
        super().__init__(
            self._events(), headers={"Cache-Control": "no-cache"}, media_type="text/event-stream"
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._deltas):
            with suppress(ClientDisconnect):
                await while_connected(Request(scope, receive), self.stream_response(send))

    async def _events(self) -> AsyncGenerator[bytes, None]:
        for chunk in self._form.opening_chunks():
            yield replies.event(chunk)
        try:
            async for delta in self._deltas:
                if delta.text or delta.logprobs or delta.finish_reason:
                    yield replies.event(self._form.chunk(delta))
                if delta.usage and self._include_usage:
                    yield replies.event(self._form.usage_chunk(delta.usage))
        except EngineError as error:
            yield replies.event(replies.error_body(500, str(error)))
        yield replies.DONE


class Api:
    def __init__(self, frontend: Frontend, model: str, config: ServerConfig) -> None:
        self._frontend, self._model, self._config = frontend, model, config
        self._name = config.served_model_name or model
        self._created = int(time.time())

    async def health(self, request: Request) -> Response:
        self._frontend.require_ready()
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
        check_key(request, self._config.api_key)
        # Exactly one entry: MinerU's client refuses to choose among more.
        entry = {
            "id": self._name,
            "object": "model",
            "created": self._created,
            "owned_by": "mmserve",
            "root": self._model,
            "max_model_len": self._frontend.max_model_len,
        }
        return json_response({"object": "list", "data": [entry]})

    async def metrics(self, request: Request) -> Response:
        check_key(request, self._config.api_key)
        return Response(generate_latest(self._frontend.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def chat(self, request: Request) -> Response:
        return await self._generate(request, wire.parse_chat, ChatFormat(self._name))

    async def completions(self, request: Request) -> Response:
        return await self._generate(request, wire.parse_completion, CompletionFormat(self._name))

    async def _generate(
        self, request: Request, parse: Callable[[bytes], wire.Call], form: ReplyFormat
    ) -> Response:
        check_key(request, self._config.api_key)
        call = parse(await read_body(request, self._config.max_body_mb))
        if call.model not in ("", self._name, self._model):
            raise HTTPException(404, f"that model is not served here; ask for {self._name!r}")
        options = self._frontend.parse_options(call.options)
        if not call.stream:
            reply = await while_connected(request, self._frontend.reply(call.source, options))
            return json_response(form.whole(reply))
        deltas = self._frontend.generate(call.source, options)
        # A bad request fails here, while it can still get a status of its own.
        await while_connected(request, anext(deltas))
        return EventStream(deltas, form, call.include_usage)

    async def report(self, request: Request, error: Exception) -> Response:
        status, message, param, headers = 500, "internal error; see the server's log", None, None
        match error:
            case ClientDisconnect():
                status, message = CLIENT_CLOSED_REQUEST, "the client hung up"
            case InvalidRequest():
                status, message, param = 400, str(error), error.param
            case HTTPException():
                status, message, headers = error.status_code, error.detail, error.headers
            case EngineError() if not self._frontend.is_ready:
                status, message, headers = 503, str(error), {"Retry-After": "5"}
            case EngineError():
                message = str(error)
        return json_response(replies.error_body(status, message, param), status, headers)


def create_app(frontend: Frontend, model: str, config: ServerConfig) -> Starlette:
    api = Api(frontend, model, config)
    routes = [
        Route("/health", api.health),
        Route("/metrics", api.metrics),
        Route("/v1/models", api.models),
        Route("/v1/chat/completions", api.chat, methods=["POST"]),
        Route("/v1/completions", api.completions, methods=["POST"]),
    ]
    errors = (ClientDisconnect, InvalidRequest, HTTPException, EngineError, Exception)
    return Starlette(routes=routes, exception_handlers=dict.fromkeys(errors, api.report))
