"""A model behind any OpenAI-style server."""

import asyncio
import io
import logging
import random
from itertools import count
from typing import Any

import httpx
import msgspec
import pybase64
from PIL.Image import Image

from mmserve.documents.client import Messages
from mmserve.errors import DocumentError, EngineError

logger = logging.getLogger(__name__)

TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
# Every page would get the same answer, so these end the run.
FATAL_STATUSES = {401, 403, 404, 405}
FIRST_WAIT_SECONDS = 0.5
MAX_WAIT_SECONDS = 60
MAX_REQUESTS = 256


class RemoteMessage(msgspec.Struct):
    content: str | None = None


class RemoteChoice(msgspec.Struct):
    message: RemoteMessage
    finish_reason: str | None = None


class RemoteCompletion(msgspec.Struct):
    choices: list[RemoteChoice]


class RemoteReply(msgspec.Struct):
    text: str
    finish_reason: str


class ListedModel(msgspec.Struct):
    id: str
    root: str | None = None


class ModelList(msgspec.Struct):
    data: list[ListedModel]


def connect(url: str, api_key: str | None, read_seconds: float | None = None) -> httpx.AsyncClient:
    """`url` may end in /v1 or in a route under it."""
    root = url.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    try:
        return httpx.AsyncClient(
            base_url=root if "://" in root else f"http://{root}",
            headers={"Content-Type": "application/json"}
            | ({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            timeout=httpx.Timeout(read_seconds, connect=30),
            limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        )
    except (httpx.InvalidURL, UnicodeError) as error:
        raise DocumentError(f"--url or --api-key is malformed ({error}); correct it") from None


def png_url(image: Image) -> str:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return "data:image/png;base64," + pybase64.b64encode_as_string(file.getvalue())


def encode_request(model: str, messages: Messages, options: dict[str, Any]) -> bytes:
    *earlier, last = messages
    content = [
        {"type": "image_url", "image_url": {"url": png_url(part["image"])}}
        if part["type"] == "image"
        else part
        for part in last["content"]
    ]
    body = {"model": model, "messages": [*earlier, {**last, "content": content}], **options}
    if size := body.pop("no_repeat_ngram_size", None):
        body.setdefault("vllm_xargs", {"no_repeat_ngram_size": size})
    return msgspec.json.encode(body)


def describe(response: httpx.Response) -> str:
    return f"HTTP {response.status_code}: {' '.join(response.text[:300].split())}"


async def send(
    client: httpx.AsyncClient, method: str, route: str, body: bytes | None = None, *, retries: int
) -> httpx.Response:
    for attempt in count():
        wait = FIRST_WAIT_SECONDS * 2 ** min(attempt, 10) * random.uniform(1, 1.5)
        try:
            response = await client.request(method, route, content=body)
        except httpx.RequestError as error:
            reason = f"{type(error).__name__} {error}".strip()
            if attempt == retries:
                if isinstance(error, httpx.ConnectError | httpx.ConnectTimeout):
                    raise DocumentError(
                        f"{client.base_url} cannot be reached ({reason}); "
                        "check --url and the server, then run the same command to resume"
                    ) from None
                raise EngineError(f"the server gave no reply ({reason})") from None
        else:
            if response.status_code not in TRANSIENT_STATUSES or attempt == retries:
                break
            reason = f"HTTP {response.status_code}"
            asked = response.headers.get("Retry-After", "")
            wait = max(wait, int(asked)) if asked.isdecimal() else wait
        logger.warning("%s; trying again in %.1f s", reason, wait := min(wait, MAX_WAIT_SECONDS))
        await asyncio.sleep(wait)
    return response


async def find_model(client: httpx.AsyncClient, name: str | None, *, retries: int) -> ListedModel:
    """The model of that name, or the server's first. A server may answer to names that it does not list."""
    response = await send(client, "GET", "/v1/models", retries=retries)
    try:
        listed = msgspec.json.decode(response.content, type=ModelList).data
    except msgspec.DecodeError:
        listed = []
    if name:
        return next((model for model in listed if model.id == name), ListedModel(name))
    if not listed:
        raise DocumentError(
            f"{response.url} lists no model ({describe(response)}); check --url and --api-key, or give --model"
        )
    return listed[0]


class RemoteModel:
    def __init__(self, client: httpx.AsyncClient, name: str, *, retries: int) -> None:
        self._client = client
        self._name = name
        self._retries = retries
        self._slots = asyncio.Semaphore(MAX_REQUESTS)

    async def chat(self, messages: Messages, **options: Any) -> RemoteReply:
        async with self._slots:
            body = await asyncio.to_thread(encode_request, self._name, messages, options)
            response = await send(self._client, "POST", "/v1/chat/completions", body, retries=self._retries)
        if response.status_code in FATAL_STATUSES:
            raise DocumentError(f"the server said {describe(response)}; check --url, --model and --api-key")
        try:
            choice = msgspec.json.decode(response.content, type=RemoteCompletion).choices[0]
        except (msgspec.DecodeError, IndexError):
            raise EngineError(describe(response)) from None
        return RemoteReply(
            text=choice.message.content or "", finish_reason=choice.finish_reason or "no finish_reason"
        )
