"""The routes for documents."""

import asyncio
import io
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable
from contextlib import aclosing
from typing import Any

from starlette.requests import Request
from starlette.responses import Response

from mmserve.errors import DocumentError, EngineError, InvalidRequest
from mmserve.frontend.frontend import Frontend
from mmserve.frontend.messages import URL_SCHEME
from mmserve.server.connection import EventStream, while_connected
from mmserve.server.documents.events import whole_reply
from mmserve.server.documents.form import SentForm, read_form, upload_options
from mmserve.server.documents.kept.files import KeptFile
from mmserve.server.documents.kept.routes import Keeper
from mmserve.server.documents.ocr.pages import ocr_reply
from mmserve.server.documents.ocr.request import (
    annotation_writers,
    document_name,
    document_url,
    parse_ocr_options,
)
from mmserve.server.documents.page import web_file
from mmserve.server.documents.parser import LocalParser
from mmserve.server.documents.uploads import ReplyBudget, Uploads
from mmserve.server.keys import tenant_of
from mmserve.server.limits import read_json
from mmserve.server.media import MediaFetcher
from mmserve.server.replies import Json, Refusal, describe_error, event, json_response, large_response
from mmserve.server.routing import Handler, Route, RouteKind
from mmserve.server.settings import ServerConfig
from mmserve_vision.images import ImageError, decode_base64


class DocumentApi:
    def __init__(self, frontend: Frontend, model: str, config: ServerConfig, media: MediaFetcher) -> None:
        self._frontend = frontend
        self._name = (config.model_names or [model])[0]
        self._config = config
        self._media = media
        self._uploads = Uploads(frontend, model, config)
        self._parser = LocalParser(frontend, self._uploads, config)
        self.keeper = Keeper(self._parser, config)

    async def describe(self, request: Request) -> Response:
        """What the web page shows before an upload."""
        facts = self._frontend.require_ready().info.facts
        needs = None
        try:
            await self._uploads.reader(upload_options({}, "", self._config))
        except InvalidRequest as error:
            needs = error.param
        return json_response(
            {
                "model": self._name,
                "device": facts.get("card", facts["back end"]),
                "needs": needs,
                "read": self._config.parse_read,
                "max_body_mb": self._config.max_body_mb,
                "max_pages": self._config.max_pages,
                "keep_seconds": self._config.keep_seconds,
            }
        )

    async def parse(self, request: Request) -> Response:
        sent = await read_form(request, self._config)
        events = self._parse(sent)
        if not sent.wants_stream:
            reply = await while_connected(request, whole_reply(events, ReplyBudget(self._config)))
            return large_response(reply)
        # A bad file fails here, while it can still get a status of its own.
        start = await while_connected(request, anext(events))
        stream = EventStream(self._encode(start, events), events)
        stream.headers["X-Accel-Buffering"] = "no"  # or nginx would hold the events back
        return stream

    async def ocr(self, request: Request) -> Response:
        fields = await read_json(request, self._config)
        return large_response(await while_connected(request, self._ocr(request, fields)))

    async def _parse(self, sent: SentForm) -> AsyncGenerator[Json, None]:
        with self._uploads.place():
            async with aclosing(self._parser.events(sent)) as events:
                async for each in events:
                    yield each

    async def _encode(self, start: Json, events: AsyncIterator[Json]) -> AsyncIterator[bytes]:
        yield event(start)
        try:
            async for each in events:
                yield event(each)
        except (EngineError, DocumentError, InvalidRequest, Refusal) as error:
            yield event({"error": describe_error(error, can_serve=self._frontend.is_ready)})

    async def _ocr(self, request: Request, fields: Json) -> Json:
        options = parse_ocr_options(fields)
        writers = await asyncio.to_thread(annotation_writers, options)
        values = {"pages": options.pages_from_one, "read": options.read or self._config.parse_read}
        reader = await self._uploads.reader(upload_options(values, tenant_of(request.scope), self._config))
        # Popped, so that only one copy of the file is held while it is parsed.
        file, name = await self._read_document(request, fields.pop("document", None))
        num_bytes = len(file.getvalue())
        with self._uploads.place():
            async with self._uploads.open(file, reader, name) as upload:
                reply = await ocr_reply(upload, options, writers, ReplyBudget(self._config))
        usage = {"pages_processed": len(upload.numbers), "doc_size_bytes": num_bytes}
        return {**reply, "model": self._name, "usage_info": usage}

    async def _read_document(self, request: Request, document: Any) -> tuple[io.BytesIO, str]:
        """Its bytes and its name."""
        kept: KeptFile | None = request.scope.get("kept_file")  # from the replicas' router
        if kept := kept or self.keeper.files.named_by(document, tenant_of(request.scope)):
            request.scope["reservation"].grow(len(kept.data))
            return io.BytesIO(kept.data), kept.name
        url, field = document_url(document)
        return io.BytesIO(await self._read_url(request, url, field)), document_name(document, url)

    async def _read_url(self, request: Request, url: str, field: str) -> bytes:
        if URL_SCHEME.match(url):
            return await self._media.fetch(url, field, request.scope["reservation"])
        try:
            return await asyncio.to_thread(decode_base64, url)
        except ImageError:
            message = f"{field} is not valid base64; send data:application/pdf;base64,<the file in base64>"
            raise InvalidRequest(message, field) from None


def handler(method: Callable[[DocumentApi, Request], Awaitable[Response]]) -> Handler:
    async def handle(api: Any, request: Request) -> Response:
        return await method(api.documents, request)

    return handle


DOCUMENT_ROUTES = [
    Route("POST", "/v1/parse", handler(DocumentApi.parse)),
    Route("GET", "/v1/parse", handler(DocumentApi.describe), kind=RouteKind.CONSTANT),
    Route("POST", "/v1/ocr", handler(DocumentApi.ocr), names_file=True, is_mistrals=True),
    Route("GET", "/", web_file, kind=RouteKind.STATIC, needs_key=False),
    Route("GET", "/web/{name}", web_file, kind=RouteKind.STATIC, needs_key=False),
]
