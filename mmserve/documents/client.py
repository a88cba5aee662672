"""What this package needs of a model, and the requests that one page makes of it."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any, Protocol

from PIL.Image import Image

from mmserve.documents.blocks import Reading
from mmserve.errors import EngineError, InvalidRequest

Messages = Sequence[Mapping[str, Any]]


class ChatReply(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def finish_reason(self) -> str: ...


class ChatModel(Protocol):
    """An `Engine` or a `RemoteModel`. The images in `messages` are PIL's."""

    async def chat(self, messages: Messages, **options: Any) -> ChatReply: ...


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A `TaskGroup` that raises its first failure as it is, so that callers can catch it by type."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


class PageClient:
    """Sends one page's requests. It notes a failure in `reading`, so that one bad crop does not lose the page."""

    def __init__(
        self, model: ChatModel, *, system: str, defaults: Mapping[str, Any], overrides: Mapping[str, Any]
    ) -> None:
        self.reading = Reading()
        self._model = model
        self._system = system
        self._defaults = defaults
        self._overrides = overrides

    async def request(self, image: Image, prompt: str, **options: Any) -> str:
        content = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
        messages: list[dict[str, Any]] = [{"role": "system", "content": self._system}] if self._system else []
        messages.append({"role": "user", "content": content})
        options = {"temperature": 0, **self._defaults, **options, **self._overrides}
        options = {name: value for name, value in options.items() if value is not None}
        # Reserve a place, so that replies stay in the order of their requests.
        index = len(self.reading.raw)
        self.reading.raw.append("")
        try:
            reply = await self._model.chat(messages, **options)
        except (InvalidRequest, EngineError) as error:
            self.reading.problems.append(f"failed: {error}")
            return ""
        if reply.finish_reason == "length":
            self.reading.problems.append("was cut off, at the token limit or in a loop")
        elif reply.finish_reason != "stop":
            self.reading.problems.append(f"was cut off by the server ({reply.finish_reason})")
        self.reading.raw[index] = reply.text
        return reply.text
