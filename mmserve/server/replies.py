"""Reply bodies and stream events, in OpenAI's shapes."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, Protocol

from starlette.responses import Response

from mmserve.frontend.detokenizer import INCOMPLETE
from mmserve.request import Delta, Logprob, Reply, Usage

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no infinity
DONE = b"data: [DONE]\n\n"
INTERNAL_ERROR = "internal error; see the server's log"


def encode(body: Json) -> bytes:
    """ASCII only: some clients guess the charset wrongly, or split lines at U+2028."""
    return json.dumps(body).encode()


def event(body: Json) -> bytes:
    return b"data: " + encode(body) + b"\n\n"


def error_body(status: int, message: str, param: str | None = None) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": param, "code": status}}


def json_response(body: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(encode(body), status, headers, media_type="application/json")


def error_response(
    status: int, message: str, param: str | None = None, headers: Mapping[str, str] | None = None
) -> Response:
    return json_response(error_body(status, message, param), status, headers)


def usage_body(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.total_tokens,
        "completion_tokens_details": {
            "accepted_prediction_tokens": usage.accepted_prediction_tokens,
            "rejected_prediction_tokens": usage.rejected_prediction_tokens,
        },
    }


class Formatter(Protocol):
    def whole(self, reply: Reply, /) -> Json: ...
    def opening_chunks(self) -> list[Json]: ...
    def chunks(self, delta: Delta, *, include_usage: bool) -> list[Json]: ...


class OpenAiFormatter(ABC):
    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, model: str) -> None:
        self._header = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "created": int(time.time()),
            "model": model,
        }

    def whole(self, reply: Reply) -> Json:
        choices = [self._choice(reply)]
        return {
            **self._header,
            "object": self.whole_object,
            "choices": choices,
            "usage": usage_body(reply.usage),
        }

    def chunk(self, delta: Delta) -> Json:
        return {**self._header, "object": self.chunk_object, "choices": [self._choice(delta)]}

    def chunks(self, delta: Delta, *, include_usage: bool) -> list[Json]:
        chunk = self.chunk(delta)
        # Usage goes in an event of its own: vLLM's benchmark ignores it beside a token.
        if delta.usage and include_usage:
            return [chunk, {**chunk, "choices": [], "usage": usage_body(delta.usage)}]
        return [chunk]

    def opening_chunks(self) -> list[Json]:
        return []

    def _choice(self, piece: Reply | Delta) -> Json:
        logprobs = None if piece.logprobs is None else self._logprobs(piece.logprobs)
        return {"index": 0, **self._text(piece), "logprobs": logprobs, "finish_reason": piece.finish_reason}

    @abstractmethod
    def _text(self, piece: Reply | Delta) -> Json: ...

    @abstractmethod
    def _logprobs(self, logprobs: list[Logprob]) -> Json: ...


class ChatFormatter(OpenAiFormatter):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def opening_chunks(self) -> list[Json]:
        chunk = self.chunk(Delta("", []))
        chunk["choices"][0]["delta"]["role"] = "assistant"
        return [chunk]

    def _text(self, piece: Reply | Delta) -> Json:
        if isinstance(piece, Delta):
            return {"delta": {"content": piece.text}}
        return {"message": {"role": "assistant", "content": piece.text}}

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        def entry(item: Logprob) -> Json:
            token_bytes = None if INCOMPLETE in item.token else list(item.token.encode())
            return {"token": item.token, "logprob": max(item.logprob, LOWEST_LOGPROB), "bytes": token_bytes}

        return {"content": [{**entry(item), "top_logprobs": list(map(entry, item.top))} for item in logprobs]}


class CompletionFormatter(OpenAiFormatter):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    _text_offset = 0

    def _text(self, piece: Reply | Delta) -> Json:
        return {"text": piece.text}

    def _logprobs(self, logprobs: list[Logprob]) -> Json:
        offsets = []
        for item in logprobs:
            offsets.append(self._text_offset)
            self._text_offset += len(item.token)
        return {
            "tokens": [item.token for item in logprobs],
            "token_logprobs": [max(item.logprob, LOWEST_LOGPROB) for item in logprobs],
            "top_logprobs": [
                {top.token: max(top.logprob, LOWEST_LOGPROB) for top in item.top} for item in logprobs
            ],
            "text_offset": offsets,
        }
