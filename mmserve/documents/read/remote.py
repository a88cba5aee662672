"""A model behind any OpenAI-style server."""

import asyncio
import io
import logging
import random
from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

import httpx
import msgspec
import pybase64
from PIL import Image

from mmserve.documents.confidence import rate_characters
from mmserve.documents.read.activity import RequestActivity, open_request
from mmserve.documents.read.client import Messages, StopCheck, collect_reply
from mmserve.documents.read.completions import decode_piece, reply_pieces
from mmserve.documents.read.proxies import open_transport
from mmserve.documents.read.transcript import ChatReply
from mmserve.errors import DocumentError, EngineError

logger = logging.getLogger(__name__)

CHAT_ROUTE = "/v1/chat/completions"
TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
# Every page would get the same answer, so these end the run.
FATAL_STATUSES = {401, 403, 404, 405}
# What a gateway, or a server whose engine has died, answers. One slow or bad page can cause them too.
DOWN_STATUSES = {502, 503, 504}
REFUSING_STATUSES = {400, 422}
# A page can be read without these, so a server that refuses one is asked without it.
OPTIONAL_FIELDS = ("priority", "logprobs")
PROBE_SIDE = 64
# Servers that count a stream's tokens in each event if asked. Others may refuse the option.
COUNTING_OWNERS = ("mmserve", "vllm")
FIRST_WAIT_SECONDS = 0.5
MAX_WAIT_SECONDS = 60
MAX_REQUESTS = 256
T = TypeVar("T")


class ConnectionDropped(EngineError):
    """A tunnel or a container's port does this to every request once the server behind it has died."""


class RequestRefused(EngineError):
    """The server finds fault with the request, and may not say with what."""


class ListedModel(msgspec.Struct):
    id: str
    root: str | None = None
    owned_by: str | None = None
    max_model_len: int | None = None
    fingerprint: str | None = None  # of its weights; only our own server has one


class ModelList(msgspec.Struct):
    data: list[ListedModel]


def connect(url: str, api_key: str | None, read_seconds: float | None = None) -> httpx.AsyncClient:
    """`url` may end in /v1 or in a route under it."""
    root = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    try:
        base_url = httpx.URL(root if "://" in root else f"http://{root}")
        return httpx.AsyncClient(
            base_url=base_url,
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=httpx.Timeout(read_seconds, connect=30),
            transport=open_transport(
                base_url, httpx.Limits(max_connections=None, max_keepalive_connections=0)
            ),
        )
    except (httpx.InvalidURL, UnicodeError) as error:
        raise DocumentError(f"--url or --api-key is malformed ({error}); correct it") from None


def png_url(image: Image.Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return "data:image/png;base64," + pybase64.b64encode_as_string(file.getvalue())


def with_rank(model: ListedModel, options: Mapping[str, Any]) -> dict[str, Any]:
    """Says when the request's page began, in the server's own terms. A time is fair between clients."""
    ranked = dict(options)
    started_at = ranked.pop("started_at", None)
    if started_at and model.owned_by == "mmserve":
        ranked["started_at"] = started_at
    elif started_at and model.owned_by == "vllm":
        ranked.setdefault("priority", round(started_at * 1e6))
    return ranked


def encode_request(model: ListedModel, messages: Messages, options: Mapping[str, Any]) -> bytes:
    def encoded(content: str | list[dict[str, Any]]) -> str | list[dict[str, Any]]:
        if isinstance(content, str):
            return content
        return [
            {"type": "image_url", "image_url": {"url": png_url(part["image"])}}
            if part["type"] == "image"
            else part
            for part in content
        ]

    # Streamed, so that a loop can be stopped early.
    body = {
        "model": model.id,
        "messages": [{**message, "content": encoded(message["content"])} for message in messages],
        "stream": True,
        **options,
    }
    if body["stream"] and model.owned_by in COUNTING_OWNERS:
        body.setdefault("stream_options", {"include_usage": True, "continuous_usage_stats": True})
    if size := body.pop("no_repeat_ngram_size", None):
        body.setdefault("vllm_xargs", {"no_repeat_ngram_size": size})
    return msgspec.json.encode(body)


def describe(response: httpx.Response) -> str:
    return f"HTTP {response.status_code}: {' '.join(response.text[:300].split())}"


def describe_error(error: httpx.RequestError) -> str:
    return f"{type(error).__name__} {error}".strip()


async def send(
    client: httpx.AsyncClient,
    request: httpx.Request,
    read: Callable[[httpx.Response], Awaitable[T]],
    *,
    retries: int,
) -> T:
    """What `read` makes of the response. A connection that drops while it reads is tried again too."""
    attempt = 0
    while True:
        wait = FIRST_WAIT_SECONDS * 2 ** min(attempt, 10) * random.uniform(1, 1.5)
        try:
            async with aclosing(await client.send(request, stream=True)) as response:
                if response.status_code not in TRANSIENT_STATUSES or attempt == retries:
                    return await read(response)
        except httpx.RequestError as error:
            reason = describe_error(error)
            if attempt == retries:
                if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                    raise DocumentError(
                        f"{client.base_url} cannot be reached ({reason}); "
                        "check --url and the server, then run the same command to resume"
                    ) from None
                kind = EngineError if isinstance(error, httpx.TimeoutException) else ConnectionDropped
                raise kind(f"the server gave no reply ({reason})") from None
        else:
            reason = f"HTTP {response.status_code}"
            asked = response.headers.get("Retry-After", "")
            wait = max(wait, int(asked)) if asked.isdecimal() else wait
        logger.warning("%s; trying again in %.1f s", reason, wait := min(wait, MAX_WAIT_SECONDS))
        await asyncio.sleep(wait)
        attempt += 1


async def find_model(client: httpx.AsyncClient, name: str | None, *, retries: int) -> ListedModel:
    """The model of that name, or the server's first. A server may answer to names that it does not list."""

    async def read(response: httpx.Response) -> ListedModel:
        try:
            listed = msgspec.json.decode(await response.aread(), type=ModelList).data
        except msgspec.DecodeError:
            listed = []
        if name:
            return next((model for model in listed if model.id == name), ListedModel(name))
        if not listed:
            raise DocumentError(
                f"{response.url} lists no model ({describe(response)}); check --url and --api-key, or give --model"
            )
        return listed[0]

    return await send(client, client.build_request("GET", "/v1/models"), read, retries=retries)


class RemoteModel:
    def __init__(self, client: httpx.AsyncClient, model: ListedModel, *, retries: int) -> None:
        self._client = client
        self._model = model
        self._retries = retries
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        self._takes: dict[str, bool] = {}  # of the optional fields, those that a reply has shown it for
        self._has_warned = False

    async def complete(
        self, messages: Messages, options: Mapping[str, Any], should_stop: StopCheck
    ) -> ChatReply:
        options = with_rank(self._model, options)
        with open_request() as activity:
            async with self._slots:
                reply = await self._ask_as_allowed(
                    partial(self._ask, messages, should_stop, activity), options
                )
        if options.get("logprobs") and reply.confidences is None and not self._has_warned:
            self._has_warned = True
            logger.warning(
                "the server gives no logprobs, so no word is marked as unsure, and scans are unverified"
            )
        return reply

    async def _ask_as_allowed(
        self, ask: Callable[[Mapping[str, Any]], Awaitable[ChatReply]], options: Mapping[str, Any]
    ) -> ChatReply:
        left_out = {name for name, is_taken in self._takes.items() if not is_taken}
        while True:
            sent = [name for name in OPTIONAL_FIELDS if options.get(name) and name not in left_out]
            try:
                reply = await ask({name: value for name, value in options.items() if name not in left_out})
            except (EngineError, DocumentError) as error:
                suspects = [name for name in sent if name in str(error).lower()]
                if not suspects and isinstance(error, RequestRefused):
                    suspects = [name for name in sent if name not in self._takes]
                if not suspects:
                    raise
                left_out.add(suspects[0])
            else:
                self._takes = dict.fromkeys(left_out, False) | self._takes | dict.fromkeys(sent, True)
                return reply

    async def _ask(
        self,
        messages: Messages,
        should_stop: StopCheck,
        activity: RequestActivity,
        options: Mapping[str, Any],
    ) -> ChatReply:
        async def read(response: httpx.Response) -> ChatReply:
            if response.is_success and "text/event-stream" in response.headers.get("Content-Type", ""):
                return await collect_reply(reply_pieces(response, activity), should_stop)
            data = await response.aread()
            if response.status_code in FATAL_STATUSES:
                raise DocumentError(
                    f"the server said {describe(response)}; check --url, --model and --api-key"
                )
            if response.status_code in DOWN_STATUSES:
                await self._end_run_if_down()
            try:
                whole = decode_piece(data, activity)
            except msgspec.DecodeError:
                kind = RequestRefused if response.status_code in REFUSING_STATUSES else EngineError
                raise kind(describe(response)) from None
            confidences = rate_characters(whole.text, whole.logprobs or ())
            return ChatReply(text=whole.text, finish_reason=whole.finish_reason, confidences=confidences)

        body = await asyncio.to_thread(encode_request, self._model, messages, options)
        request = self._client.build_request("POST", CHAT_ROUTE, content=body)
        try:
            return await send(self._client, request, read, retries=self._retries)
        except ConnectionDropped:
            await self._end_run_if_down()
            raise

    async def _end_run_if_down(self) -> None:
        """If the smallest request fails too, the page is not to blame."""
        blank = Image.new("RGB", (PROBE_SIDE, PROBE_SIDE), "white")
        content = [{"type": "image", "image": blank}, {"type": "text", "text": "OCR:"}]
        options = {"max_tokens": 1, "stream": False}
        body = encode_request(self._model, [{"role": "user", "content": content}], options)
        try:
            response = await self._client.post(CHAT_ROUTE, content=body)
        except httpx.RequestError as error:
            symptom = f"gives no reply to any request ({describe_error(error)})"
        else:
            if response.status_code not in DOWN_STATUSES:
                return
            symptom = f"answers only {describe(response)}"
        raise DocumentError(
            f"{self._client.base_url} {symptom}; check the server, then run the same command to resume"
        )
