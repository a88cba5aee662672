"""How the router has a job parsed: as a stream from one replica's `/v1/parse`."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from pathlib import Path

import httpx
import msgspec

from mmserve.server.documents.form import SentForm
from mmserve.server.replicas.relay import RelayedRequest, ResponseChunk
from mmserve.server.replies import Json, Refusal


def as_request(sent: SentForm) -> RelayedRequest:
    with sent.file:
        form = httpx.Request("POST", "/v1/parse", data=sent.fields, files={"file": (sent.name, sent.file)})
        body = form.read()
    headers = [(b"content-type", form.headers["content-type"].encode())]
    return RelayedRequest(method="POST", path="/v1/parse", headers=headers, body=body, tenant=sent.tenant)


class RelayedParser:
    can_serve = False  # a replica's own failures arrive as responses, so any other is worth a retry

    def __init__(self, relay: Callable[[RelayedRequest], AsyncGenerator[ResponseChunk, None]]) -> None:
        self._relay = relay

    async def events(self, sent: SentForm, folder: Path | None = None) -> AsyncGenerator[Json, None]:
        async with aclosing(self._relay(await asyncio.to_thread(as_request, sent))) as chunks:
            async for chunk in chunks:
                # A chunk holds whole events, or else the whole of an error's body.
                for line in filter(None, chunk.body.split(b"\n")):
                    event = msgspec.json.decode(line.removeprefix(b"data: "))
                    if "error" in event:
                        raise Refusal.from_error(event["error"])
                    yield event
