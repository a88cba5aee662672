"""A server's reply, whole or streamed, as pieces of text with their tokens."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Annotated

import httpx
import msgspec
from httpx_sse import EventSource

from mmserve.documents.read.activity import RequestActivity


class RemoteToken(msgspec.Struct):
    logprob: float
    token: str = ""
    encoded: list[Annotated[int, msgspec.Meta(ge=0, le=255)]] | None = msgspec.field(
        default=None, name="bytes"
    )

    @property
    def token_bytes(self) -> bytes:
        return bytes(self.encoded) if self.encoded else self.token.encode()


class RemoteLogprobs(msgspec.Struct):
    content: list[RemoteToken] | None = None


class RemoteMessage(msgspec.Struct):
    content: str | None = None


class RemoteChoice(msgspec.Struct):
    message: RemoteMessage | None = None  # of a whole reply
    delta: RemoteMessage | None = None  # of a stream's event
    finish_reason: str | None = None
    logprobs: msgspec.Raw = msgspec.Raw(b"{}")

    @property
    def tokens(self) -> list[RemoteToken] | None:
        """Log-probabilities in another shape than OpenAI's must not cost the text."""
        try:
            return msgspec.json.decode(self.logprobs, type=RemoteLogprobs).content
        except msgspec.DecodeError:
            return None


class RemoteUsage(msgspec.Struct):
    completion_tokens: int | None = None


class RemoteCompletion(msgspec.Struct):
    choices: list[RemoteChoice]
    usage: RemoteUsage | None = None


@dataclass(kw_only=True)
class RemotePiece:
    text: str
    finish_reason: str | None
    logprobs: list[RemoteToken] | None


def decode_piece(data: bytes | str, activity: RequestActivity) -> RemotePiece:
    completion = msgspec.json.decode(data, type=RemoteCompletion)
    # An event that only counts tokens has no choice.
    choice = completion.choices[0] if completion.choices else RemoteChoice()
    message = choice.delta or choice.message or RemoteMessage()
    if completion.usage and completion.usage.completion_tokens:
        activity.add_tokens(completion.usage.completion_tokens - activity.num_tokens)
    elif message.content:
        activity.add_tokens(1)  # most servers send an event for each token
    return RemotePiece(text=message.content or "", finish_reason=choice.finish_reason, logprobs=choice.tokens)


async def reply_pieces(
    response: httpx.Response, activity: RequestActivity
) -> AsyncGenerator[RemotePiece, None]:
    """Raises as a dropped connection does if the stream breaks off, so that the request is tried again."""
    has_ended = False
    async for event in EventSource(response).aiter_sse():
        if event.data.strip() == "[DONE]":
            return
        if event.data:
            try:
                piece = decode_piece(event.data, activity)
            except msgspec.DecodeError:
                raise httpx.ReadError(event.data[:300]) from None
            has_ended = has_ended or bool(piece.finish_reason)
            yield piece
    if not has_ended:
        raise httpx.ReadError("the stream ended early")
