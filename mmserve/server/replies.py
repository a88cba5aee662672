"""JSON bodies, stream events and errors, as all routes send them."""

import json
from collections.abc import Mapping
from typing import Any, Self

import msgspec
from starlette.exceptions import HTTPException
from starlette.responses import Response

from mmserve.errors import DocumentError, EngineError, InvalidRequest

Json = dict[str, Any]
DONE = b"data: [DONE]\n\n"
INTERNAL_ERROR = "internal error; see the server's log"
RETRY_LATER = {"Retry-After": "5"}
RETRIED_STATUSES = (429, 503)


class Refusal(HTTPException):
    """`details` join the error's fields. `reason` and `values` let a client word the error in its own language."""

    def __init__(self, status: int, message: str, **details: Any) -> None:
        super().__init__(status, message, RETRY_LATER if status in RETRIED_STATUSES else None)
        self.details = details

    @classmethod
    def from_error(cls, error: Json) -> Self:
        """The reverse of `describe_error`."""
        details = dict(error)
        return cls(details.pop("code"), details.pop("message"), **details)


def encode(body: Json) -> bytes:
    """ASCII only: some clients guess the charset wrongly, or split lines at U+2028."""
    return json.dumps(body).encode()


def event(body: Json) -> bytes:
    return b"data: " + encode(body) + b"\n\n"


def error_body(status: int, message: str, param: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def describe_error(error: Exception, *, can_serve: bool) -> Json:
    """A body's `error`. An `EngineError` is the request's own (500) if `can_serve`, and else worth a retry (503)."""
    details: Json = {}
    match error:
        case InvalidRequest():
            body = error_body(400, str(error), error.param)
        case DocumentError():
            body = error_body(400, f"the document cannot be parsed: {error}")
            details = {"fault": error.fault, "reason": error.fault or "unreadable"}
        case HTTPException():
            body = error_body(error.status_code, error.detail)
            details = error.details if isinstance(error, Refusal) else {}
        case EngineError():
            body = error_body(500 if can_serve else 503, str(error))
        case _:
            body = error_body(500, INTERNAL_ERROR)
    return {**body["error"], **details}


def large_response(body: Json) -> Response:
    """msgspec is several times as fast as `json`, and either one holds up the event loop."""
    return Response(msgspec.json.encode(body), media_type="application/json")


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, media_type="application/json")


def error_response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    return json_response(error_body(status, message, param), status, headers)
