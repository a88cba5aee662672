"""One input of a run, and the stored replies for its pages."""

import hashlib
import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path

from mmserve.documents.batch.models import ModelIdentity
from mmserve.documents.batch.records import DERIVATION_VERSION, Input, StoredPage
from mmserve.documents.batch.store import Store
from mmserve.documents.findings import Kind
from mmserve.documents.model import Reading
from mmserve.documents.options import OutputOptions
from mmserve.documents.read.transcript import ChatReply, RequestName, Transcript
from mmserve.documents.source.pooled import PooledDocument


def hash_of(text: str, settings: object) -> str:
    return hashlib.sha256((text + json.dumps(settings, sort_keys=True)).encode()).hexdigest()


@dataclass(kw_only=True, eq=False)
class Job:
    """Enough to tell whether its outputs are up to date, without opening the file."""

    path: Path
    input: Input
    numbers: list[int]  # of the pages wanted
    outputs: OutputOptions
    store: Store
    identify: Callable[[], Awaitable[ModelIdentity]]
    settings: list[object]  # the options that replies depend on
    read: str
    key: str = ""  # of its replies in the store; empty until they are needed

    @property
    def name(self) -> str:
        return self.input.name

    @property
    def source(self) -> str:
        return self.input.source or self.input.place.name

    @property
    def digest(self) -> str:
        return self.input.digest

    @property
    def content(self) -> str:
        """What its replies are stored under."""
        return self.digest

    @property
    def recipe(self) -> str:
        return hash_of(self.digest, [self.settings, self.read, self.source, DERIVATION_VERSION])

    async def find_key(self) -> str:
        """Stores hold this hash, so a change to its form makes users read all their pages again."""
        identity = await self.identify()
        if not self.key:
            self.key = hash_of(self.content, [identity.fingerprint, *self.settings])
            if earlier := identity.earlier_fingerprint:
                self.store.rename_key(old=hash_of(self.content, [earlier, *self.settings]), new=self.key)
        return self.key


@dataclass(kw_only=True, eq=False)
class DocumentJob(Job):
    document: PooledDocument
    may_inherit: bool = False  # whether to look for an earlier release's replies before planning a page

    @property
    def digest(self) -> str:
        return self.document.file.digest

    @property
    def content(self) -> str:
        # The first release took thumbnails for pages, so what it stored for such a file has other numbers.
        frames = self.document.file.frames
        return f"{self.digest} without thumbnails" if frames and frames.is_renumbered else self.digest


class StoredTranscript(Transcript):
    """Asks the model only for what it has not said before."""

    def __init__(self, job: DocumentJob, number: int) -> None:
        self._has_asked = False
        self._job = job
        self._number = number
        self._page: StoredPage | None = None
        self._inherited: list[ChatReply] = []  # those not yet given
        self._is_changed = False

    async def is_inherited(self) -> bool:
        if self._job.may_inherit:
            self._inherited = list((await self._load()).inherited)
        return bool(self._inherited)

    async def reply(self, name: RequestName, ask: Callable[[], Awaitable[ChatReply]]) -> ChatReply:
        page = await self._load()
        request = hash_of("", name)[:32]
        # With a longer context, the same request would get another reply.
        cut_request = f"{request} within {(await self._job.identify()).limits}"
        if reply := page.replies.get(request) or page.replies.get(cut_request) or self._inherit(page, name):
            self.is_all_recalled = not self._has_asked
            return reply
        self._has_asked = True
        self.is_all_recalled = False
        reply = await ask()
        if reply.finish_reason in ("stop", "length"):
            page.replies[request if reply.finish_reason == "stop" else cut_request] = reply
            self._is_changed = True
        return reply

    def conclude(self, reading: Reading) -> None:
        if self._page and self._page.is_settled and not reading.is_complete:
            self._page.is_settled = False
            self._is_changed = True
        if any(finding.kind is Kind.NO_LAYOUT for finding in reading.findings):
            self._is_changed = False  # the server is at fault, and may be mended

    def save(self) -> None:
        if self._page and self._is_changed:
            self._job.store.put(self._job.key, self._number, self._page, owner=self._job.name)

    def _inherit(self, page: StoredPage, name: RequestName) -> ChatReply | None:
        if not (self._job.may_inherit and page.inherited and name.rotation == page.inherited_rotation):
            return None
        if self._inherited:
            return self._inherited.pop(0)
        return ChatReply(text="", finish_reason="stop") if page.is_settled else None

    async def _load(self) -> StoredPage:
        key = await self._job.find_key()
        self._page = self._page or self._job.store.get(key, self._number)
        return self._page
