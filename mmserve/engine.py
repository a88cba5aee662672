"""The public Python API."""

import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from typing import TYPE_CHECKING, Any, Self

from mmserve.config import EngineConfig
from mmserve.errors import EngineError
from mmserve.messages import parse_messages
from mmserve.preflight import import_torch_npu
from mmserve.request import Delta, Reply

if TYPE_CHECKING:
    from mmserve.frontend import Frontend

Messages = Sequence[Mapping[str, Any]]


class Engine:
    """A model on one device, serving any number of concurrent calls from one event loop.

    `model` is a hub id or a folder. `settings` are the engine flags of `mmserve serve`, with
    underscores. Use it with `async with`, or between `await start()` and `await close()`.
    """

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._model, self._config = os.fspath(model), EngineConfig(**settings)
        self._frontend: Frontend | None = None

    async def start(self) -> Self:
        """Load the model and warm it up. Raises `LoadError`."""
        import_torch_npu()
        # Imported late: torch takes seconds to load, which `mmserve bench` and `--help` need not pay.
        from mmserve.frontend import Frontend

        if self._frontend is None:
            self._frontend = Frontend(self._model, self._config)
            try:
                await self._frontend.start()
            except BaseException:
                await self.close()
                raise
        return self

    async def close(self) -> None:
        """Fail any requests in flight, and free the model."""
        frontend, self._frontend = self._frontend, None
        if frontend:
            await frontend.close()

    async def __aenter__(self) -> Self:
        return await self.start()

    async def __aexit__(self, *exc_info: object) -> None:
        await self.close()

    async def chat(self, messages: Messages, **options: Any) -> Reply:
        """The whole reply to OpenAI-style `messages`. Raises `InvalidRequest` or `EngineError`."""
        frontend = self._started()
        return await frontend.reply(
            parse_messages(messages, allow_paths=True), frontend.parse_options(options)
        )

    async def stream(self, messages: Messages, **options: Any) -> AsyncGenerator[Delta, None]:
        """The same reply in pieces. Closing the generator aborts the request."""
        frontend = self._started()
        chat = parse_messages(messages, allow_paths=True)
        async with aclosing(frontend.generate(chat, frontend.parse_options(options))) as deltas:
            await anext(deltas)
            async for delta in deltas:
                yield delta

    def _started(self) -> "Frontend":
        if self._frontend is None:
            raise EngineError(
                "the engine is not running; use `async with Engine(...)` or `await engine.start()`"
            )
        return self._frontend
