"""The rows of the store. A change that an older release cannot read needs a new version, and a migration."""

import sqlite3
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import msgspec

from mmserve.documents.batch.manifest import Change
from mmserve.documents.findings import Status
from mmserve.documents.options import SUFFIXES
from mmserve.documents.read.transcript import ChatReply

FORMAT_VERSION = 3
# Of all that is derived from a file and its replies. Raise it when a change should reach outputs that exist.
DERIVATION_VERSION = 2
T = TypeVar("T")


class StoredPage(msgspec.Struct, omit_defaults=True):
    """What the model said of a page."""

    replies: dict[str, ChatReply] = {}  # by request
    # Format 1 kept the replies in the order of their requests, without the requests.
    inherited: list[ChatReply] = []
    inherited_rotation: int = 0
    is_settled: bool = False  # those were enough then, so nothing more is asked until the page is flagged


class OutputRecord(msgspec.Struct, omit_defaults=True):
    """What a document's output files were last made from."""

    recipe: str = (
        ""  # a hash of the input, the options and the derivation; empty unless all pages were complete
    )
    version: int = 0  # of the derivation
    input_digest: str = ""
    pages_key: str = ""  # of the replies, if the model was needed
    num_pages: int = 0  # of the input
    numbers: list[int] = []
    status: Status | None = None  # of the worst page
    incomplete: dict[int, Status] = {}
    page_markers: bool = False
    chunk_size: int = 0
    tokenizer: str | None = None
    chunk_tokens: int | None = None
    schema: str | None = None
    digests: dict[str, list[str]] = {}  # for each file, of the bytes that we may have left under its name
    unfinished_keys: list[str] = []  # of replies that no output has been made from yet
    is_being_replaced: bool = False
    # The rest is set by migrations.
    is_inherited: bool = False
    may_hold_hidden_text: bool = False
    unproven: list[str] = []  # files that are probably as we wrote them; a copy is kept when one is replaced

    def kinds(self, name: str) -> set[str]:
        return {kind for kind, suffix in SUFFIXES.items() if name + suffix in self.digests}

    def wrote(self, file: str, digest: str | None) -> bool:
        return digest in self.digests.get(file, [])


@dataclass(frozen=True, kw_only=True)
class Input:
    """A file that has been given to `parse`. The store keeps its paths relative to the output folder."""

    name: str  # of its outputs, with their folder and without an ending
    file: Path  # with links resolved
    digest: str = ""  # when it was last seen
    root: Path  # the outermost folder that was named for it, or else its own
    place: Path  # under the root
    is_searched: bool = False  # False if the root is only where it lies
    source: str = ""  # its name in the outputs; empty until this release has seen it
    was: str = ""  # its source before the change
    home: Path | None = None  # where the output folder was when it was last seen
    change: Change = Change.NEW
    is_reported: bool = False  # whether a run has finished since the change
    problem: str = ""  # why the last run made nothing of it

    @property
    def location(self) -> Path:
        return self.root / self.place


@dataclass(frozen=True)
class PassedOver:
    root: Path
    place: Path
    reason: str


def worst(statuses: Iterable[Status]) -> Status:
    return max(statuses, key=list(Status).index)


def decode(data: bytes | str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, TypeError, UnicodeError) as error:
        raise sqlite3.DatabaseError(f"a row cannot be read: {error}") from None
