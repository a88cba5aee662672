"""A real server in a thread of this process, so that a test can write its model's replies."""

import asyncio
import inspect
import json
import socket
import threading
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import httpx
import uvicorn
import uvloop

from mmserve.config import EngineConfig
from mmserve.documents.read.transcript import ChatReply
from mmserve.engine import LocalModel
from mmserve.frontend.frontend import Frontend
from mmserve.server.app import create_app
from mmserve.server.settings import ServerConfig
from tests.support.scripted import Asked
from tests.support.servers import wait_until


class SubmittedJob:
    def __init__(self, client, file, name=None, **fields):
        self.client = client
        self.first = client.post("/v1/jobs", **form(file, name, fields)).json()

    @property
    def path(self):
        return f"/v1/jobs/{self.first['id']}"

    def get(self, rest=""):
        return self.client.get(self.path + rest)

    def state(self):
        return self.get().raise_for_status().json()

    def wait(self, condition):
        wait_until(lambda: condition(self.state()))
        return self.state()

    def result(self):
        self.wait(lambda state: state["state"] not in ("queued", "running"))
        return self.get("/result").raise_for_status().json()


@dataclass
class Site:
    url: str
    config: ServerConfig
    frontend: Frontend
    client: httpx.Client
    loop: asyncio.AbstractEventLoop

    def parse(self, file, name=None, **fields):
        """`file` is a path, or bytes."""
        return self.client.post("/v1/parse", **form(file, name, fields))

    def submit(self, file, name=None, **fields):
        return SubmittedJob(self.client, file, name, **fields)

    @contextmanager
    def stream(self, file, name=None, **fields):
        with self.client.stream(
            "POST", "/v1/parse", **form(file, name, {"stream": True, **fields})
        ) as response:
            yield events_of(response.raise_for_status())

    def beside(self, app, config):
        """Serves another app from the same event loop, so that it can use the same engine."""
        return serving_app(app, config, self.frontend, self.loop)

    def limits(self, **values):
        return patch.dict(vars(self.config), values)

    def metric(self, name, **labels):
        return self.frontend.metrics.registry.get_sample_value(f"mmserve_{name}", labels) or 0


def form(file, name, fields):
    upload = (name or "upload", file) if isinstance(file, bytes) else (name or file.name, file.read_bytes())
    return {"files": {"file": upload}, "data": fields}


def events_of(response):
    return (json.loads(line.removeprefix("data: ")) for line in response.iter_lines() if line)


@contextmanager
def serving_app(app, config, frontend, loop):
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, lifespan="off", timeout_graceful_shutdown=1))
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    headers = {"Authorization": f"Bearer {config.api_keys[0]}"} if config.api_keys else {}

    async def run():
        app.state.keeper.jobs.resume()
        await server.serve([listener])
        app.state.keeper.jobs.close()

    with httpx.Client(base_url=url, headers=headers, timeout=60) as client:
        running = asyncio.run_coroutine_threadsafe(run(), loop)
        try:
            wait_until(lambda: server.started or running.done())
            yield Site(url, config, frontend, client, loop)
        finally:
            server.should_exit = True
            running.result()


@contextmanager
def site_in_thread(model, engine_config=None, **settings):
    config = ServerConfig(**settings)
    frontend = Frontend(str(model), engine_config or EngineConfig(device="cpu"))
    app = create_app(frontend, str(model), config)
    runner = asyncio.Runner(loop_factory=uvloop.new_event_loop)
    loop = runner.get_loop()
    has_ended = asyncio.Event()

    def run():
        with runner:
            runner.run(has_ended.wait())

    (thread := threading.Thread(target=run)).start()
    try:
        asyncio.run_coroutine_threadsafe(frontend.start(), loop).result()
        with serving_app(app, config, frontend, loop) as site:
            yield site
    finally:
        asyncio.run_coroutine_threadsafe(frontend.close(), loop).result()
        loop.call_soon_threadsafe(has_ended.set)
        thread.join()


@contextmanager
def scripted_replies(script):
    """`script` maps an `Asked` to the reply's text, and may be async. Yields what has been asked."""
    asked = []

    async def complete(model, messages, options, should_stop):
        image, text = messages[-1]["content"]
        asked.append(question := Asked(dict(options), image["image"], text["text"]))
        should_stop("")
        reply = script(question)
        reply = await reply if inspect.isawaitable(reply) else reply
        return ChatReply(text=reply, finish_reason="stop", confidences=bytes([100]) * len(reply))

    with patch.object(LocalModel, "complete", complete):
        yield asked


async def until_set(flag):
    """`flag` is a `threading.Event`."""
    while not flag.is_set():
        await asyncio.sleep(0.005)
