"""What the server does about the connection itself: the key, the body's size, and hang-ups."""

import asyncio
import hmac
from collections.abc import Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request

T = TypeVar("T")


def check_key(request: Request, key: str | None) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    # Starlette decodes headers as Latin-1, so this gives back the bytes that were sent.
    if key and not (
        scheme.lower() == "bearer" and hmac.compare_digest(given.encode("latin-1"), key.encode())
    ):
        raise HTTPException(401, "the API key is missing or wrong; send Authorization: Bearer <key>")


async def read_body(request: Request, max_mb: int) -> bytes:
    too_large = HTTPException(413, f"the body is above {max_mb} MiB; send less, or raise --max-body-mb")
    if int(request.headers.get("content-length", 0)) > max_mb << 20:
        raise too_large
    chunks, size = [], 0
    async for chunk in request.stream():
        chunks.append(chunk)
        if (size := size + len(chunk)) > max_mb << 20:
            raise too_large
    return b"".join(chunks)


async def while_connected(request: Request, work: Coroutine[Any, Any, T]) -> T:
    """Cancels `work` if the client hangs up. The body must have been read."""

    async def cancel_on_hang_up() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass
        working.cancel()

    working, watching = asyncio.create_task(work), asyncio.create_task(cancel_on_hang_up())
    try:
        return await working
    except asyncio.CancelledError:
        if watching.done():
            raise ClientDisconnect from None
        raise
    finally:
        watching.cancel()
        with suppress(asyncio.CancelledError):
            await watching
