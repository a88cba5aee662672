"""The routes."""

import logging
import time
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import aclosing
from functools import partial
from importlib.metadata import version

from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import Response

from mmserve.errors import EngineError, InvalidRequest
from mmserve.frontend.choices import ChoiceDelta
from mmserve.frontend.frontend import Frontend
from mmserve.frontend.messages import Chat, Source, image_parts
from mmserve.request import Options, parse_as
from mmserve.server import wire
from mmserve.server.connection import EventStream, while_connected
from mmserve.server.documents.kept.routes import KEPT_ROUTES
from mmserve.server.documents.routes import DOCUMENT_ROUTES, DocumentApi
from mmserve.server.formatters import ChatFormatter, CompletionFormatter, Formatter
from mmserve.server.keys import tenant_of, with_own_cache
from mmserve.server.limits import read_json
from mmserve.server.media import MediaFetcher
from mmserve.server.replies import DONE, Json, error_body, event, json_response
from mmserve.server.routing import Endpoint, Route, RouteKind, build_app
from mmserve.server.settings import ServerConfig
from mmserve.server.sglang import GenerateFormatter, parse_generate

logger = logging.getLogger(__name__)


class Api:
    def __init__(self, frontend: Frontend, model: str, config: ServerConfig) -> None:
        self._frontend = frontend
        self._model = model
        self._config = config
        self._names = config.model_names or [model]
        self._version = version("mmserve")
        self._created = int(time.time())
        self._media = MediaFetcher(config)
        self.documents = DocumentApi(frontend, model, config, self._media)

    async def health(self, request: Request) -> Response:
        self._frontend.require_ready()
        return json_response({"status": "ok"})

    async def version(self, request: Request) -> Response:
        return json_response({"version": self._version})

    async def models(self, request: Request) -> Response:
        # MODEL itself is not listed beside a name: MinerU's client refuses to choose among several.
        return json_response({"object": "list", "data": list(map(self._model_entry, self._names))})

    async def model(self, request: Request) -> Response:
        if not (name := request.path_params["name"]):
            return await self.models(request)
        self._check_model(name)
        return json_response(self._model_entry(name))

    async def model_info(self, request: Request) -> Response:
        return json_response(
            {"model_path": self._model, "tokenizer_path": self._model, "is_generation": True}
        )

    async def metrics(self, request: Request) -> Response:
        return Response(generate_latest(self._frontend.metrics.registry), media_type=CONTENT_TYPE_LATEST)

    async def chat(self, request: Request) -> Response:
        return await self._answer_openai(request, wire.parse_chat, ChatFormatter)

    async def completions(self, request: Request) -> Response:
        return await self._answer_openai(request, wire.parse_completion, CompletionFormatter)

    async def generate(self, request: Request) -> Response:
        parsed = parse_generate(await read_json(request, self._config))
        return await self._answer(request, parsed, await self._accept(request, parsed), GenerateFormatter())

    async def tokenize(self, request: Request) -> Response:
        fields = await read_json(request, self._config)
        parsed = wire.parse_tokenize(fields)
        wants_spellings = parse_as(wire.TokenizeFields, fields).return_token_strs
        options = await self._accept(request, parsed)
        tokens = await while_connected(request, self._frontend.tokenize(parsed.sources[0], options))
        body = {"count": len(tokens), "max_model_len": self._frontend.max_model_len, "tokens": tokens}
        if wants_spellings:
            body["token_strs"] = self._frontend.spell_tokens(tokens)
        return json_response(body)

    async def detokenize(self, request: Request) -> Response:
        parsed = wire.parse_detokenize(await read_json(request, self._config))
        options = await self._accept(request, parsed)
        return json_response({"prompt": await self._text_of(parsed.sources[0], options)})

    def _model_entry(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "mmserve",
            "root": self._model,
            "max_model_len": self._frontend.max_model_len,
            "fingerprint": self._frontend.require_ready().fingerprint,
        }

    def _check_model(self, name: str) -> None:
        if name not in ("", *self._names, self._model):
            served = " or ".join(map(repr, self._names))
            # Many clients hide an error's text, so the operator is told as well.
            logger.warning("a request named the model %r, but this server has %s", name[:100], served)
            raise HTTPException(404, f"that model is not served here; ask for {served}")

    async def _accept(self, request: Request, parsed: wire.ApiRequest) -> Options:
        self._check_model(parsed.model)
        options = self._frontend.parse_options(with_own_cache(parsed.options, tenant_of(request.scope)))
        num_choices = parsed.n * len(parsed.sources)
        if num_choices > (limit := min(self._config.max_choices, self._config.max_queue)):
            flag = "--max-choices" if num_choices > self._config.max_choices else "--max-queue"
            raise InvalidRequest(
                f"n times the number of prompts is over {limit}; ask for fewer, or raise {flag}",
                "n" if parsed.n > 1 else "prompt",
            )
        reservation = request.scope["reservation"]
        reservation.take_places(num_choices - 1)
        if parts := [part for source in parsed.sources for part in image_parts(source)]:
            self._frontend.check_images(parts)
            await while_connected(request, self._media.fetch_all(parts, reservation))
        return options

    async def _text_of(self, source: Source, options: Options) -> str:
        if isinstance(source, Chat):
            return wire.echoed_message(source, options)
        if isinstance(source, list):
            return await self._frontend.detokenize(source)
        return source if isinstance(source, str) else source.text

    async def _answer_openai(
        self,
        request: Request,
        parse: Callable[[Json], wire.ApiRequest],
        formatter_type: type[ChatFormatter | CompletionFormatter],
    ) -> Response:
        parsed = parse(await read_json(request, self._config))
        options = await self._accept(request, parsed)
        echoes = [await self._text_of(source, options) if parsed.echo else "" for source in parsed.sources]
        return await self._answer(request, parsed, options, formatter_type(self._names[0], parsed, echoes))

    async def _answer(
        self, request: Request, parsed: wire.ApiRequest, options: Options, formatter: Formatter
    ) -> Response:
        choices = self._frontend.generate_choices(parsed.sources, options, n=parsed.n, streamed=parsed.stream)
        if not parsed.stream:
            return json_response(formatter.complete(await while_connected(request, collect_choices(choices))))
        # A bad request fails here, while it can still get a status of its own.
        await while_connected(request, anext(choices))
        return EventStream(self._events(choices, formatter), choices)

    async def _events(
        self, choices: AsyncIterator[ChoiceDelta], formatter: Formatter
    ) -> AsyncIterator[bytes]:
        try:
            async for choice in choices:
                if chunks := formatter.chunks(choice):
                    yield b"".join(map(event, chunks))
            last_chunks = formatter.closing_chunks()
        except EngineError as error:
            last_chunks = [error_body(500 if self._frontend.is_ready else 503, str(error))]
        yield b"".join([*map(event, last_chunks), DONE])


async def collect_choices(choices: AsyncGenerator[ChoiceDelta, None]) -> list[ChoiceDelta]:
    async with aclosing(choices):
        await anext(choices)
        return sorted([choice async for choice in choices], key=lambda choice: choice.index)


ROUTES = [
    Route("POST", "/v1/chat/completions", Api.chat),
    Route("POST", "/v1/completions", Api.completions),
    Route("GET", "/v1/models", Api.models, kind=RouteKind.CONSTANT),
    Route("GET", "/v1/models/{name:path}", Api.model),
    Route("GET", "/version", Api.version, kind=RouteKind.CONSTANT),
    Route("GET", "/health", Api.health, kind=RouteKind.HEALTH, needs_key=False),
    Route("GET", "/metrics", Api.metrics, kind=RouteKind.METRICS),
    Route("POST", "/tokenize", Api.tokenize),
    Route("POST", "/detokenize", Api.detokenize),
    Route("POST", "/generate", Api.generate),
    Route("GET", "/health_generate", Api.health, kind=RouteKind.HEALTH, needs_key=False),
    Route("GET", "/get_model_info", Api.model_info, kind=RouteKind.CONSTANT),
    *DOCUMENT_ROUTES,
    *KEPT_ROUTES,
]


def create_app(frontend: Frontend, model: str, config: ServerConfig) -> Starlette:
    api = Api(frontend, model, config)
    keeper = api.documents.keeper

    def endpoint_for(route: Route) -> Endpoint:
        return partial(route.handler, keeper if route.kind is RouteKind.KEPT else api)

    app = build_app(ROUTES, endpoint_for, config, can_serve=lambda: frontend.is_ready)
    app.state.keeper = keeper
    return app
