"""uvicorn's HTTP/1.1, with limits on a request's headers, and on a client that does not read its reply."""

import asyncio
import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from mmserve.server.replies import RETRY_LATER, error_response

logger = logging.getLogger(__name__)

MAX_HEADER_BYTES = 64 * 1024
WARNING_INTERVAL_SECONDS = 60
SEND_CHECK_SECONDS = 1


@dataclass(kw_only=True)
class ConnectionLimits:
    """Shared by all connections of a server."""

    header_seconds: float
    send_seconds: float
    max_connections: int
    next_warning: float = 0.0  # on the clock of `time.monotonic`

    def warn_that_full(self) -> None:
        if (now := time.monotonic()) >= self.next_warning:
            self.next_warning = now + WARNING_INTERVAL_SECONDS
            logger.warning("refusing connections beyond %d; raise `ulimit -n`", self.max_connections)


class HttpProtocol(HttpToolsProtocol):
    """One connection. uvicorn alone would buffer headers without end, and wait for a client for ever."""

    def __init__(self, limits: ConnectionLimits, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._limits = limits
        self._is_reading_headers = False
        # Since the parser last passed something on, so that a chunked body's trailers count too.
        self._num_held_bytes = 0
        self._deadline: asyncio.TimerHandle | None = None
        self._sending: asyncio.Task[None] | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > self._limits.max_connections:
            self._limits.warn_that_full()
            self._refuse(503, "the server has too many connections; retry later", RETRY_LATER)
        else:
            self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        self._cancel_deadline()
        self._stop_watching_sends()
        super().connection_lost(exc)

    def pause_writing(self) -> None:
        super().pause_writing()
        self._sending = self.loop.create_task(self._drop_if_unread())

    def resume_writing(self) -> None:
        self._stop_watching_sends()
        super().resume_writing()

    def _stop_watching_sends(self) -> None:
        if self._sending:
            self._sending.cancel()
            self._sending = None

    async def _drop_if_unread(self) -> None:
        """Runs while the client's buffers are full. Its request holds a place, and its reply memory."""
        seconds = self._limits.send_seconds
        num_unsent = self.transport.get_write_buffer_size()
        deadline = self.loop.time() + seconds
        while self.loop.time() < deadline:
            await asyncio.sleep(min(seconds, SEND_CHECK_SECONDS))
            before, num_unsent = num_unsent, self.transport.get_write_buffer_size()
            if num_unsent < before:
                deadline = self.loop.time() + seconds
        logger.warning("dropped a client that read nothing for %g s; see --send-seconds", seconds)
        self.transport.abort()  # `close` would wait for the client to read the rest

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        rest = memoryview(data)
        while rest and not self.transport.is_closing():
            piece = rest[: MAX_HEADER_BYTES - self._num_held_bytes]
            self._num_held_bytes += len(piece)
            rest = rest[self._parse(piece) :]
            if self._num_held_bytes >= MAX_HEADER_BYTES:
                self._refuse(431, f"the headers are above {MAX_HEADER_BYTES >> 10} KiB; send fewer")
        if self.cycle is None or self.cycle.response_complete:
            self._start_deadline()

    def _parse(self, data: memoryview | bytes) -> int:
        """Returns the number of bytes used."""
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade()
            return int(upgrade.args[0])
        except httptools.HttpParserError:
            self._refuse(400, "the request is not valid HTTP/1.1; use an http:// URL, not https://")
        return len(data)

    def _decline_upgrade(self) -> None:
        """Java's client offers h2c unasked. The parser then drops the body, so it is given the headers anew."""
        method = self.parser.get_method()
        if method == b"CONNECT":  # an upgrade whatever its headers say
            self._refuse(405, "this server is not a proxy; put its address in no_proxy")
            return
        lines = [b"%s %s HTTP/%s" % (method, self.url, self.parser.get_http_version().encode())]
        lines += [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        self._parse(b"\r\n".join([*lines, b"", b""]))

    def on_message_begin(self) -> None:
        self._is_reading_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._is_reading_headers = False
        self._num_held_bytes = 0
        self._cancel_deadline()
        if not self.parser.should_upgrade():
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._num_held_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._num_held_bytes = 0
        self._cancel_deadline()
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _start_deadline(self) -> None:
        if self._deadline is None:
            self._deadline = self.loop.call_later(self._limits.header_seconds, self._time_out)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _time_out(self) -> None:
        if self._is_reading_headers:
            seconds = self._limits.header_seconds
            self._refuse(408, f"the headers took over {seconds:g} s to arrive; raise --header-seconds")
        self.transport.close()

    def _refuse(self, status: int, message: str, headers: Mapping[str, str] | None = None) -> None:
        if self.transport.is_closing():
            return
        response = error_response(status, message, headers={**(headers or {}), "Connection": "close"})
        lines = [b"%s: %s\r\n" % header for header in response.raw_headers]
        self.transport.write(b"".join([STATUS_LINE[status], *lines, b"\r\n", response.body]))
        self.transport.close()
