"""API keys: where a server finds one, who gets in, and what keeps one key's work from another's."""

import hashlib
import hmac
import os
from collections.abc import Mapping
from typing import Any

from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from mmserve.server.replies import error_response

# The first that is set counts. Our clients read only the first: the second may be another server's secret.
KEY_VARIABLES = ("MMSERVE_API_KEY", "VLLM_API_KEY")


def key_from_environment() -> str | None:
    return next(filter(None, map(os.environ.get, KEY_VARIABLES)), None)


def name_tenant(key: bytes) -> str:
    """By a slow hash, since a stored job bears this name, and a key may be as weak as a password."""
    return hashlib.scrypt(key, salt=b"mmserve tenant", n=2**14, r=8, p=1, dklen=32).hex()


def tenant_of(scope: Scope) -> str:
    """Stands for the request's key without revealing it. Empty where no key is asked for."""
    return str(scope.get("tenant", ""))


def with_own_cache(options: Mapping[str, Any], tenant: str) -> dict[str, Any]:
    """Binds `cache_salt` to the key. Else a fast reply would tell one key which images or schemas another has sent."""
    if not tenant:
        return dict(options)
    salt = ascii((tenant, options.get("cache_salt") or ""))
    return {**options, "cache_salt": hashlib.sha256(salt.encode()).hexdigest()}


class KeyCheck:
    """ASGI middleware. Unknown paths need the key too, so that nobody can list the routes without it."""

    def __init__(self, app: ASGIApp, keys: list[str], open_routes: list[Route]) -> None:
        self._app = app
        self._tenants = {key: name_tenant(key) for key in map(str.encode, keys)}
        self._open_routes = open_routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or self._is_open(scope):
            await self._app(scope, receive, send)
        elif tenant := self._find_tenant(scope):
            await self._app({**scope, "tenant": tenant}, receive, send)
        else:
            message = "the API key is missing or wrong; send Authorization: Bearer <key>"
            await error_response(401, message, headers={"WWW-Authenticate": "Bearer"})(scope, receive, send)

    def _find_tenant(self, scope: Scope) -> str | None:
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            return None
        return next((name for key, name in self._tenants.items() if hmac.compare_digest(given, key)), None)

    def _is_open(self, scope: Scope) -> bool:
        # The method must match too: another route may share the path, and need the key.
        return any(route.matches(scope)[0] is Match.FULL for route in self._open_routes)
