"""What is being done to each page in flight, for a progress bar."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from enum import StrEnum


class Stage(StrEnum):
    DRAWING = "drawing"
    PREPARING = "preparing"  # turning it upright, finding its layout
    ENCODING = "encoding"  # the model has the image, and has written nothing yet
    WRITING = "writing"
    CHECKING = "checking"


@dataclass(kw_only=True)
class PageActivity:
    started_at: float = field(default_factory=time.time)  # its requests rank by this, so pages end in order
    is_drawn: bool = False
    num_requests: int = 0
    num_open: int = 0  # requests that the model has not finished
    num_writing: int = 0  # those of them that have tokens
    num_tokens: int = 0

    @property
    def stage(self) -> Stage:
        if not self.is_drawn:
            return Stage.DRAWING
        if self.num_open:
            return Stage.WRITING if self.num_writing else Stage.ENCODING
        return Stage.CHECKING if self.num_requests else Stage.PREPARING


# Set in each page's task, so that a model's requests count towards their page whatever code makes them.
current_page: ContextVar[PageActivity] = ContextVar("current_page")


class RequestActivity:
    def __init__(self, page: PageActivity) -> None:
        self._page = page
        self.num_tokens = 0

    def add_tokens(self, count: int) -> None:
        if count > 0:
            self._page.num_writing += not self.num_tokens
            self._page.num_tokens += count
            self.num_tokens += count


@contextmanager
def open_request() -> Iterator[RequestActivity]:
    page = current_page.get(PageActivity())
    request = RequestActivity(page)
    page.num_requests += 1
    page.num_open += 1
    try:
        yield request
    finally:
        page.num_open -= 1
        page.num_writing -= bool(request.num_tokens)
