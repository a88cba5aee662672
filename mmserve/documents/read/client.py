"""What this package needs of a model, and the requests that one page makes of it."""

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from PIL.Image import Image

from mmserve.documents.boxes import WHOLE_PAGE, Box
from mmserve.documents.confidence import ScoredToken, rate_characters
from mmserve.documents.findings import Finding, Kind, failure
from mmserve.documents.model import Attempt, BlockType
from mmserve.documents.plan.regions import Region
from mmserve.documents.read.activity import PageActivity, current_page
from mmserve.documents.read.loops import LoopDetector
from mmserve.documents.read.transcript import ChatReply, RequestName, Transcript
from mmserve.documents.verify.evidence import Evidence
from mmserve.errors import EngineError, EngineStopped, InvalidRequest

Messages = Sequence[Mapping[str, Any]]
# Given the reply so far, whether to abort it.
StopCheck = Callable[[str], bool]
# For the regions that a model has found on a page, what the file can say of each.
RegionPlanner = Callable[[list[tuple[BlockType, Box]]], Awaitable[list[Region]]]


class ChatModel(Protocol):
    """All that this package knows of an engine or a server. The images in `messages` are PIL's."""

    async def complete(
        self, messages: Messages, options: Mapping[str, Any], should_stop: StopCheck
    ) -> ChatReply: ...


class ReplyPiece(Protocol):
    @property
    def text(self) -> str: ...

    @property
    def finish_reason(self) -> str | None: ...

    @property
    def logprobs(self) -> Sequence[ScoredToken] | None: ...


async def collect_reply(pieces: AsyncGenerator[ReplyPiece, None], should_stop: StopCheck) -> ChatReply:
    reply = ChatReply(text="", finish_reason=None)
    tokens: list[ScoredToken] = []
    async with aclosing(pieces):
        async for piece in pieces:
            reply.text += piece.text
            tokens += piece.logprobs or ()
            reply.finish_reason = piece.finish_reason or reply.finish_reason
            if not reply.finish_reason and should_stop(reply.text):
                reply.finish_reason = "length"
                break
    reply.confidences = rate_characters(reply.text, tokens)
    return reply


@asynccontextmanager
async def task_group() -> AsyncIterator[asyncio.TaskGroup]:
    """A `TaskGroup` that raises its first failure as it is, so that callers can catch it by type."""
    try:
        async with asyncio.TaskGroup() as group:
            yield group
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None


@dataclass(kw_only=True)
class UsableText:
    text: str
    confidences: bytes | None  # as a `ChatReply`'s; `rate_words` takes them to blocks
    is_complete: bool


@dataclass(kw_only=True)
class PageClient:
    """Sends one attempt's requests, and notes what goes wrong, so that one bad crop does not lose the page."""

    model: ChatModel
    transcript: Transcript
    system: str
    defaults: Mapping[str, Any]
    overrides: Mapping[str, Any]
    evidence: Evidence | None = None  # with it, a reply that loops is stopped, and the loop is left out
    rotation: int = 0
    view: tuple[str, ...] = ()  # which part of the page its images show
    attempt: Attempt = field(init=False, default_factory=Attempt)

    def looking_at(self, *boxes: Box) -> "PageClient":
        """For a new attempt, at a part of what this one sees."""
        return replace(self, view=(*self.view, name_boxes(boxes)))

    def name(self, *details: object) -> RequestName:
        return RequestName(self.rotation, json.dumps([self.view, *details], sort_keys=True, default=repr))

    async def request(
        self,
        image: Image,
        prompt: str,
        *,
        prediction: str = "",
        opening: str = "",
        place: Box = WHOLE_PAGE,
        contents: str = "",
        find_end: Callable[[str], int | None] = lambda _: None,
        **options: Any,
    ) -> UsableText:
        """The reply goes on from `opening`. `find_end` tells where one that runs on has said all.

        `place` is where the image lies in the view, and `contents` describes one that was put together from parts.
        """
        content: list[dict[str, Any]] = [{"type": "image", "image": image}]
        content += [{"type": "text", "text": prompt}] if prompt else []
        messages: list[dict[str, Any]] = [{"role": "system", "content": self.system}] if self.system else []
        messages.append({"role": "user", "content": content})
        if opening:
            messages.append({"role": "assistant", "content": opening})
            options |= {"continue_final_message": True, "add_generation_prompt": False}
        options = {"temperature": 0, **self.defaults, **options, **self.overrides}
        name = self.name(name_boxes([place]) + contents, image.size, self.system, prompt, options)
        options = {
            "prediction": {"type": "content", "content": prediction} if prediction else None,
            "logprobs": True,
            "started_at": current_page.get(PageActivity()).started_at,
            **options,
        }
        options = {option: value for option, value in options.items() if value is not None}
        attempt = self.attempt
        # Reserve a place, so that replies stay in the order of their requests.
        index = len(attempt.raw)
        attempt.raw.append("")
        loops = self.evidence and LoopDetector(self.evidence)

        def should_stop(text: str) -> bool:
            return find_end(text) is not None or bool(loops and loops.is_looping(text))

        async def ask() -> ChatReply:
            reply = await self.model.complete(messages, options, should_stop)
            end = find_end(reply.text)
            return reply if end is None else reply.until(end, "stop")

        try:
            reply = await self.transcript.reply(name, ask)
        except EngineStopped:
            raise
        except (InvalidRequest, EngineError) as error:
            attempt.failures.append(failure(Kind.REQUEST_FAILED, error))
            return UsableText(text="", confidences=b"", is_complete=False)
        attempt.raw[index] = reply.text
        is_cut = reply.finish_reason == "length"
        if loops and (start := loops.loop_start(reply.text, is_cut=is_cut)) is not None:
            attempt.cuts.append(Finding(Kind.LOOP))
            reply = reply.until(start, "length")
        elif is_cut:
            attempt.cuts.append(Finding(Kind.CUT_OFF))
        elif reply.finish_reason != "stop":
            attempt.failures.append(
                failure(Kind.CUT_OFF_BY_SERVER, reply.finish_reason or "no finish_reason")
            )
        return UsableText(
            text=reply.text, confidences=reply.confidences, is_complete=reply.finish_reason == "stop"
        )


def name_boxes(boxes: Iterable[Box]) -> str:
    return " ".join(f"{edge:.3f}" for box in boxes for edge in box)
