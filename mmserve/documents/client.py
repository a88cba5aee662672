"""Questions about one page's images, to a model in this process or behind a URL."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, TypeVar

from PIL.Image import Image

from mmserve.documents.blocks import Reading
from mmserve.errors import EngineError, InvalidRequest

T = TypeVar("T")
# From messages and options to the reply's text and finish reason. Images are PIL's.
Chat = Callable[[list[dict[str, Any]], dict[str, Any]], Awaitable[tuple[str, str]]]


@dataclass
class Model:
    names: list[str]  # the most telling first
    model_type: str  # empty if unknown
    identity: object  # JSON that changes when the model's replies might
    start: Callable[[], AbstractAsyncContextManager[Chat]]  # not called if every page is already stored


async def together(work: Iterable[Coroutine[Any, Any, T]]) -> list[T]:
    """Like `asyncio.gather`, but a failure cancels the rest."""
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(item) for item in work]
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
    return [task.result() for task in tasks]


class Asker:
    """Notes each request's problem in `reading`, so that one bad crop does not lose the page."""

    def __init__(self, chat: Chat, system: str, options: Mapping[str, Any], overrides: Mapping[str, Any]):
        self.reading = Reading()
        self._chat = chat
        self._system = system
        self._options = options
        self._overrides = overrides

    async def ask(self, image: Image, prompt: str, **options: Any) -> str:
        content = [{"type": "image", "image": image}, {"type": "text", "text": prompt}]
        messages: list[dict[str, Any]] = [{"role": "system", "content": self._system}] if self._system else []
        options = {"temperature": 0, **self._options, **options, **self._overrides}
        index = len(self.reading.raw)
        self.reading.raw.append("")  # in the order asked, whichever is answered first
        try:
            text, finish_reason = await self._chat(
                [*messages, {"role": "user", "content": content}],
                {name: value for name, value in options.items() if value is not None},
            )
        except (InvalidRequest, EngineError) as error:
            self.reading.problems.append(f"failed: {error}")
            return ""
        if finish_reason == "length":
            self.reading.problems.append("was cut off, at the token limit or in a loop")
        elif finish_reason != "stop":
            self.reading.problems.append(f"was cut off by the server ({finish_reason})")
        self.reading.raw[index] = text
        return text
