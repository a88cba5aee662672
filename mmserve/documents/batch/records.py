"""The rows of the store. A change that an older release cannot read needs a new version, and a migration."""

import sqlite3
from typing import TypeVar

import msgspec

from mmserve.documents.findings import Status
from mmserve.documents.options import SUFFIXES
from mmserve.documents.read.transcript import ChatReply

FORMAT_VERSION = 2
# Of all that is derived from a file and its replies. Raise it when a change should reach outputs that exist.
DERIVATION_VERSION = 1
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
    numbers: list[int] = []
    incomplete: dict[int, Status] = {}
    page_markers: bool = False
    chunk_size: int = 0
    schema: str | None = None
    digests: dict[str, list[str]] = {}  # for each file, of the bytes that we may have left under its name
    unfinished_keys: list[str] = []  # of replies that no output has been made from yet
    # The rest is set by migrations.
    is_inherited: bool = False
    may_hold_hidden_text: bool = False
    unproven: list[str] = []  # files that are probably as we wrote them; a copy is kept when one is replaced

    def kinds(self, name: str) -> set[str]:
        return {kind for kind, suffix in SUFFIXES.items() if name + suffix in self.digests}

    def wrote(self, file: str, digest: str | None) -> bool:
        return digest in self.digests.get(file, [])


def decode(data: bytes | str, kind: type[T]) -> T:
    try:
        return msgspec.json.decode(data, type=kind)
    except (msgspec.DecodeError, TypeError, UnicodeError) as error:
        raise sqlite3.DatabaseError(f"a row cannot be read: {error}") from None
