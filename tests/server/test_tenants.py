"""One key's images and schemas are not in a cache for another, on any route, alone or behind the router."""

import itertools
import pickle

import httpx
import pytest

from mmserve.config import EngineConfig
from mmserve.frontend.frontend import Frontend
from mmserve.frontend.grammars import GrammarCompiler
from mmserve.server.app import create_app
from mmserve.server.replicas.relay import Responder
from mmserve.server.replicas.router import create_router
from mmserve.server.settings import ServerConfig
from mmserve_vision.towers.idefics3 import Idefics3Tower
from tests.support.samples import data_url, image_bytes, noise_image, wire_user

SEEDS = itertools.count()
REQUESTS = {
    "/v1/chat/completions": lambda image: {"json": {"messages": [wire_user(data_url(image), "read")]}},
    "/generate": lambda image: {
        "json": {"text": "<image>", "image_data": data_url(image), "sampling_params": {"max_new_tokens": 1}}
    },
    "/v1/parse": lambda image: {"files": {"file": image_bytes(image)}},
    "/v1/ocr": lambda image: {
        "json": {"model": "any", "document": {"type": "image_url", "image_url": data_url(image)}}
    },
}


class OneReplica:
    """Pickle stands for Ray."""

    def __init__(self, app):
        self._responder = Responder(app)

    def relay(self, request):
        return self._responder.respond(pickle.loads(pickle.dumps(request)))


@pytest.fixture(scope="module")
async def clients(tiny_vlm):
    frontend = Frontend(str(tiny_vlm), EngineConfig(device="cpu", request_defaults={"max_tokens": 1}))
    await frontend.start()
    keyed = ServerConfig(api_key=["one", "two"], parse_prompt="read")
    replica = OneReplica(create_app(frontend, str(tiny_vlm), ServerConfig(parse_prompt="read")))
    apps = {"alone": create_app(frontend, str(tiny_vlm), keyed), "routed": create_router(replica, keyed)}
    yield {
        name: httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://test")
        for name, app in apps.items()
    }
    await frontend.close()


@pytest.fixture
def is_encoded(monkeypatch):
    """Sends a request, and says whether the tower ran for it."""
    calls = []
    encode = Idefics3Tower.encode
    monkeypatch.setattr(Idefics3Tower, "encode", lambda *args: calls.append(1) or encode(*args))

    async def send(client, key, route, request):
        calls.clear()
        response = await client.post(route, headers={"Authorization": f"Bearer {key}"}, **request)
        assert response.status_code == 200, response.text
        return bool(calls)

    return send


@pytest.mark.parametrize("route", REQUESTS)
@pytest.mark.parametrize("server", ["alone", "routed"])
async def test_only_the_same_key_finds_an_image_cached(clients, is_encoded, server, route):
    request = REQUESTS[route](noise_image(40, 30, seed=next(SEEDS)))
    encoded = [await is_encoded(clients[server], key, route, request) for key in ("one", "one", "two", "two")]
    assert encoded == [True, False, True, False]


async def test_only_the_same_key_finds_a_schema_compiled(clients, monkeypatch):
    compiled = []
    monkeypatch.setattr(GrammarCompiler, "_compile", lambda *args: compiled.append(key) or "a fault")
    body = {"prompt": "a", "guided_json": {"type": "integer"}}
    for key in ("one", "one", "two", "two"):
        await clients["routed"].post("/v1/completions", headers={"Authorization": f"Bearer {key}"}, json=body)
    assert compiled == ["one", "two"]


async def test_a_salt_divides_a_keys_cache_and_does_not_join_two_keys(clients, is_encoded):
    route = "/v1/chat/completions"
    body = REQUESTS[route](noise_image(40, 30, seed=next(SEEDS)))["json"]
    encoded = [
        await is_encoded(clients["alone"], key, route, {"json": {**body, "cache_salt": salt}})
        for key, salt in [("one", "a"), ("one", "a"), ("one", "b"), ("two", "a")]
    ]
    assert encoded == [True, False, True, True]
