"""One job: the form that was sent, and the events that have come of it."""

import asyncio
import hashlib
import io
from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from typing import Literal

import msgspec

from mmserve.documents.findings import Finding, Kind
from mmserve.documents.model import Reading
from mmserve.documents.parsed import ParsedPage
from mmserve.documents.render.json import JSON_VERSION, page_dict
from mmserve.documents.render.markdown import page_marker
from mmserve.request import parse_as
from mmserve.server.documents.form import SentForm
from mmserve.server.documents.storage import Storage
from mmserve.server.replies import Json

RECORD = "job.json"
DOCUMENT = "document"  # until the job ends
OUTPUTS = "outputs.json"  # the `output` events and `done`
SEALED_BYTES = 128  # a password is padded, to hide its length

State = Literal["queued", "running", "done", "failed", "cancelled"]


def page_part(number: int) -> str:
    return f"page-{number}.json"


def masked(secret: bytes, id_: str) -> bytes:
    """Its own reverse. The pad comes from the job's id, which is random, stored nowhere, and used for nothing else."""
    pad = hashlib.shake_256(f"password of {id_}".encode()).digest(len(secret))
    return bytes(a ^ b for a, b in zip(secret, pad, strict=True))


def seal(password: str, id_: str) -> bytes:
    return masked(password.encode().ljust(SEALED_BYTES, b"\0"), id_) if password else b""


def unseal(sealed: bytes, id_: str) -> str:
    return masked(sealed, id_).rstrip(b"\0").decode()


class Record(msgspec.Struct, kw_only=True):
    """What a folder keeps of a job, beside its parts. A later release must be able to read it."""

    tenant: str
    fields: dict[str, str]  # of the form, without the password
    sealed_password: bytes = b""
    start: Json  # the first event
    created_at: float
    state: State = "queued"
    expires_at: float | None = None  # set when it ends
    error: Json | None = None


@dataclass(kw_only=True, eq=False)
class Job:
    slot: str
    record: Record
    storage: Storage
    sizes: dict[str, int] = field(default_factory=dict)  # the room that each part has been given
    written: set[str] = field(default_factory=set)  # the parts that can be read
    password: str = ""
    progress: list[Json] = field(default_factory=list)
    queue_position: int = 0

    @property
    def has_ended(self) -> bool:
        return self.record.state not in ("queued", "running")

    @property
    def is_locked(self) -> bool:
        """After a restart, until its owner's next request brings the id that unseals its password."""
        return bool(self.record.sealed_password) and not self.password

    def describe(self, id_: str) -> Json:
        record = self.record
        return {
            "id": id_,
            "object": "job",
            "state": record.state,
            **{name: value for name, value in record.start.items() if name != "event"},
            "finished": [number for number in record.start["pages"] if page_part(number) in self.written],
            "progress": self.progress,
            "queue_position": self.queue_position,
            "created_at": int(record.created_at),
            "expires_at": record.expires_at and int(record.expires_at),
            "error": record.error,
        }

    async def read(self, part: str) -> bytes:
        return await asyncio.to_thread(self.storage.read, part)

    async def form(self) -> SentForm:
        fields = self.record.fields | ({"password": self.password} if self.password else {})
        file = io.BytesIO(await self.read(DOCUMENT))
        return SentForm(file, self.record.start["source"], fields, self.record.tenant)

    async def events(self, *, has_figures: bool) -> AsyncGenerator[Json, None]:
        """As `/v1/parse` had them. Until the job is done, its outputs are made from the pages as they are."""
        is_done = self.record.state == "done"
        yield self.record.start
        pages: list[Json] = []
        for number in self.record.start["pages"]:
            is_finished = page_part(number) in self.written
            page = msgspec.json.decode(await self.read(page_part(number))) if is_finished else missing(number)
            page.pop("preview", None)
            yield page if has_figures else page | {"figures": {}}
            if not is_done:
                pages.append(page | {"figures": {}})
        for event in msgspec.json.decode(await self.read(OUTPUTS)) if is_done else self._unjoined(pages):
            yield event

    def _unjoined(self, pages: list[Json]) -> list[Json]:
        def wants(option: str) -> bool:
            return parse_as(bool, self.record.fields.get(option, False))

        texts = []
        for page in pages:
            texts += [page_marker(page["page"])] if wants("page_markers") else []
            texts += [page["markdown"]] if page["markdown"] else []
        outputs = {"markdown": "\n\n".join(texts) + "\n"}
        if wants("json"):
            names = page_dict(0, Reading()).keys()
            listed = [{name: page[name] for name in names if name in page} for page in pages]
            whole = {"version": JSON_VERSION, "source": self.record.start["source"], "pages": listed}
            outputs["json"] = msgspec.json.encode(whole).decode()
        return [{"event": "output", "kind": kind, "text": text} for kind, text in outputs.items()]


def missing(number: int) -> Json:
    """The event of a page that has not been read."""
    page = ParsedPage(number, None, Reading(findings=[Finding(Kind.MISSING)]))
    return {"event": "page", **page_dict(number, page.reading), "markdown": page.markdown, "figures": {}}
