"""The routes."""

import time
from collections.abc import Callable
from functools import partial

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from mmserve.frontend.frontend import Frontend
from mmserve.frontend.messages import image_parts
from mmserve.request import Options
from mmserve.server import wire
from mmserve.server.connection import EventStream, delta_events, while_connected
from mmserve.server.media import MediaFetcher
from mmserve.server.limits import behind_door, read_json
from mmserve.server.replies import ChatFormat, CompletionFormat, Format, Json, json_response
from mmserve.server.settings import ServerConfig
from mmserve.server.sglang import GenerateFormat, parse_generate

Parse = Callable[[Json], wire.Call]


class Api:
    def __init__(self, frontend: Frontend, model: str, config: ServerConfig) -> None:
        self._frontend = frontend
        self._model = model
        self._config = config
        self._name = config.served_model_name or model
        self._created = int(time.time())
        self._media = MediaFetcher(config)

    async def health(self, request: Request) -> Response:
        self._frontend.require_ready()
        return json_response({"status": "ok"})

    async def models(self, request: Request) -> Response:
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

    async def model_info(self, request: Request) -> Response:
        return json_response(
            {"model_path": self._model, "tokenizer_path": self._model, "is_generation": True}
        )

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._frontend.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def chat(self, request: Request) -> Response:
        return await self._answer(request, wire.parse_chat, ChatFormat(self._name))

    async def completions(self, request: Request) -> Response:
        return await self._answer(request, wire.parse_completion, CompletionFormat(self._name))

    async def generate(self, request: Request) -> Response:
        return await self._answer(request, parse_generate, GenerateFormat())

    async def tokenize(self, request: Request) -> Response:
        call, options = await self._accept(request, wire.parse_tokenize)
        tokens = await while_connected(request, self._frontend.tokenize(call.source, options))
        return json_response(
            {"count": len(tokens), "max_model_len": self._frontend.max_model_len, "tokens": tokens}
        )

    async def detokenize(self, request: Request) -> Response:
        call, _ = await self._accept(request, wire.parse_detokenize)
        assert isinstance(call.source, list)
        return json_response({"prompt": await self._frontend.detokenize(call.source)})

    async def _accept(self, request: Request, parse: Parse) -> tuple[wire.Call, Options]:
        call = parse(await read_json(request, self._config))
        if call.model not in ("", self._name, self._model):
            raise HTTPException(404, f"that model is not served here; ask for {self._name!r}")
        options = self._frontend.parse_options(call.options)
        if parts := image_parts(call.source):
            self._frontend.check_images(parts)
            await while_connected(request, self._media.fetch_all(parts, request.scope["ticket"]))
        return call, options

    async def _answer(self, request: Request, parse: Parse, form: Format) -> Response:
        call, options = await self._accept(request, parse)
        if not call.stream:
            reply = await while_connected(request, self._frontend.reply(call.source, options))
            return json_response(form.whole(reply))
        deltas = self._frontend.generate(call.source, options)
        # A bad request fails here, while it can still get a status of its own.
        await while_connected(request, anext(deltas))
        return EventStream(delta_events(deltas, form, call.include_usage), deltas)


ROUTES = {
    "/v1/chat/completions": ("POST", Api.chat),
    "/v1/completions": ("POST", Api.completions),
    "/v1/models": ("GET", Api.models),
    "/health": ("GET", Api.health),
    "/metrics": ("GET", Api.metrics),
    "/tokenize": ("POST", Api.tokenize),
    "/detokenize": ("POST", Api.detokenize),
    "/generate": ("POST", Api.generate),
    "/health_generate": ("GET", Api.health),
    "/get_model_info": ("GET", Api.model_info),
}


def create_app(frontend: Frontend, model: str, config: ServerConfig) -> Starlette:
    api = Api(frontend, model, config)
    routes = [
        Route(path, partial(handler, api), methods=[method]) for path, (method, handler) in ROUTES.items()
    ]
    return behind_door(routes, config, lambda: frontend.is_ready)
