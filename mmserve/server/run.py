"""The server process: it listens at once, and reports healthy when the engine is warm."""

import asyncio
import gc
import logging
import math
import resource
import signal
import socket
import sys
from contextlib import suppress
from functools import partial
from typing import Protocol, cast

import uvicorn
from starlette.applications import Starlette
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from mmserve.config import EngineConfig
from mmserve.errors import EngineError, LoadError
from mmserve.frontend.frontend import Frontend
from mmserve.server.app import create_app
from mmserve.server.http_protocol import ConnectionLimits, HttpProtocol
from mmserve.server.replies import RETRY_LATER, error_response
from mmserve.server.settings import ServerConfig

logger = logging.getLogger(__name__)

# Longer than clients keep idle sockets (5 s is common), so that we never close one as they reuse it.
KEEP_ALIVE_SECONDS = 75
ERROR_FLUSH_SECONDS = 5  # after the drain, for clients to read that their requests failed
BACKLOG = 4096
# Kept from connections, so that imports, child processes and fetches can still open theirs.
RESERVED_FILES = 512
# The device thread gives up the GIL at every operator; by default it could wait 5 ms to get it back.
GIL_SWITCH_SECONDS = 0.001


class Service(Protocol):
    """What answers behind the routes: one engine, or replicas."""

    stopped: asyncio.Event

    async def start(self) -> None: ...
    async def close(self) -> None: ...


def listen(config: ServerConfig) -> socket.socket:
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        return socket.create_server((config.host, config.port), family=family, backlog=BACKLOG)
    except OSError as error:
        raise LoadError(
            f"cannot listen on {config.host}:{config.port} ({error.strerror}); choose another --host or --port"
        ) from None


def allow_many_connections() -> int:
    """Returns how many. The usual soft limit of 1,024 open files is below what load tests open."""
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # macOS refuses its own hard limit
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return limit - min(RESERVED_FILES, limit // 2)


def answer_when_cancelled(app: ASGIApp) -> ASGIApp:
    """After the drain, uvicorn cancels what the engine does not hold, such as an upload, and would send a 500."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        has_started = False

        async def note_and_send(message: Message) -> None:
            nonlocal has_started
            has_started = True
            await send(message)

        try:
            await app(scope, receive, note_and_send)
        except asyncio.CancelledError:
            if not has_started:
                response = error_response(
                    503, "the server is shutting down; retry later", headers=RETRY_LATER
                )
                await response(scope, receive, send)

    return guarded


def tune_interpreter() -> None:
    """Keeps the collector and the GIL out of the device thread's way. Call it once the engine is warm."""
    gc.collect()
    gc.freeze()  # a full collection over torch and transformers would stall every stream
    sys.setswitchinterval(min(GIL_SWITCH_SECONDS, sys.getswitchinterval()))


async def serve(model: str, engine_config: EngineConfig, config: ServerConfig) -> None:
    frontend = Frontend(model, engine_config)
    await serve_app(create_app(frontend, model, config), frontend, config)


async def serve_app(app: Starlette, service: Service, config: ServerConfig) -> None:
    """Runs until a signal. Raises if the service fails, so that the process exits and can be restarted."""
    listener = listen(config)
    limits = ConnectionLimits(
        header_seconds=config.header_seconds,
        send_seconds=config.send_seconds,
        max_connections=allow_many_connections(),
    )

    class Server(uvicorn.Server):
        async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
            await super().shutdown(sockets)
            # uvicorn raises the signal again after this method, so the engine must close and write its trace now.
            engine.cancel()
            await service.close()

    server = Server(
        uvicorn.Config(
            answer_when_cancelled(app),
            http=cast(type[HttpProtocol], partial(HttpProtocol, limits)),
            lifespan="off",
            log_level="warning",
            backlog=BACKLOG,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=math.ceil(config.drain_seconds) + ERROR_FLUSH_SECONDS,
            ws="none",
            proxy_headers=False,  # no route uses the client's address
            access_log=False,
        )
    )

    async def run_engine() -> None:
        try:
            await service.start()
            app.state.keeper.jobs.resume()
            tune_interpreter()
            logger.info("ready on %s port %d", config.host, listener.getsockname()[1])
            await service.stopped.wait()
            if not server.should_exit:
                raise EngineError("the engine stopped; see the log above")
        finally:
            server.should_exit = True

    async def end_drain() -> None:
        while not server.should_exit:
            await asyncio.sleep(0.1)
        await asyncio.sleep(config.drain_seconds)
        await service.close()

    # Once it has drained, uvicorn raises the signal again, which would end the process before it tidies up.
    signal.signal(signal.SIGTERM, lambda *_: None)
    engine = asyncio.create_task(run_engine())
    deadline = asyncio.create_task(end_drain())
    try:
        await server.serve([listener])
        if engine.done() and not engine.cancelled():
            engine.result()
    finally:
        engine.cancel()
        deadline.cancel()
        app.state.keeper.jobs.close()
        await service.close()
