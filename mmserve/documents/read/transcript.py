"""What the model has said of a page, for a caller that remembers it."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import NamedTuple

from mmserve.documents.model import Reading


@dataclass(kw_only=True)
class ChatReply:
    text: str
    finish_reason: str | None  # None until it has ended
    # For each character, its token's probability in percent. None if the model gave none.
    confidences: bytes | None = None

    def until(self, end: int, finish_reason: str | None) -> "ChatReply":
        confidences = self.confidences and self.confidences[:end]
        return ChatReply(text=self.text[:end], finish_reason=finish_reason, confidences=confidences)


class RequestName(NamedTuple):
    """Tells a request from a page's others. It does not go by pixels, which change with PDFium's release."""

    rotation: int
    details: str


class Transcript:
    """This one remembers nothing. The command's keeps the replies in its store."""

    is_all_recalled = False  # whether the page needed replies, and all were remembered

    async def is_inherited(self) -> bool:
        """Whether an earlier release has had the model read the page."""
        return False

    async def reply(self, name: RequestName, ask: Callable[[], Awaitable[ChatReply]]) -> ChatReply:
        return await ask()

    def conclude(self, reading: Reading) -> None:
        """Called with what the replies came to."""

    def save(self) -> None:
        """Called when the page ends, however it ends."""
