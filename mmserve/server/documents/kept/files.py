"""Files as Mistral's API has them. They are kept in memory, for `/v1/ocr` to read."""

import hmac
import re
import secrets
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import msgspec

from mmserve.server.documents.kept.shelf import Room, Shelf, slot_of
from mmserve.server.replies import Json, Refusal
from mmserve.server.settings import ServerConfig

# Under any host and prefix, since a proxy changes both.
OWN_URL = re.compile(r"https?://[^?]*/v1/files/(?P<id>[\w-]+)/content(?:\?(?P<query>.*))?", re.ASCII)
SIGNED_QUERY = re.compile(r"expires=(?P<expires>\d{1,12})&signature=(?P<signature>\w+)", re.ASCII)
MAX_NAMING_BYTES = 1 << 20  # a larger request holds its document itself


@dataclass(frozen=True, kw_only=True)
class KeptFile:
    id: str
    tenant: str
    name: str
    data: bytes
    created_at: float
    expires_at: float

    def describe(self) -> Json:
        return {
            "id": self.id,
            "object": "file",
            "bytes": len(self.data),
            "created_at": int(self.created_at),
            "expires_at": int(self.expires_at),
            "filename": self.name,
            "purpose": "ocr",
            "sample_type": "ocr_input",
            "source": "upload",
            "deleted": False,
        }


class NamesDocument(msgspec.Struct):
    document: dict[str, Any]


class Files:
    def __init__(self, room: Room, config: ServerConfig) -> None:
        self._config = config
        self._shelf: Shelf[KeptFile] = Shelf(room, "file")
        self._secret = secrets.token_bytes(32)
        self.find = self._shelf.find

    def add(self, name: str, data: bytes, tenant: str) -> KeptFile:
        self._shelf.room.check_new(tenant, len(data))
        now = time.time()
        expires_at = now + self._config.keep_seconds
        file = KeptFile(
            id=str(uuid.uuid4()), tenant=tenant, name=name, data=data, created_at=now, expires_at=expires_at
        )
        self._shelf.put(slot_of(file.id), file, tenant, len(data))
        self._shelf.expire(slot_of(file.id), expires_at)
        return file

    def remove(self, file: KeptFile) -> None:
        self._shelf.remove(slot_of(file.id))

    def owned_by(self, tenant: str) -> list[KeptFile]:
        return [file for file in self._shelf if file.tenant == tenant]

    def signed_path(self, file: KeptFile, seconds: float) -> str:
        expires = str(int(min(time.time() + seconds, file.expires_at + 1)))
        return f"v1/files/{file.id}/content?expires={expires}&signature={self._sign(file, expires)}"

    def named_by(self, document: object, tenant: str) -> KeptFile | None:
        """The file that the `document` of an OCR request names, if it names one of this server's."""
        match document:
            case {"file_id": str(id_)}:
                return self.find(id_, tenant)
            case {"document_url": str(url)} | {"image_url": str(url) | {"url": str(url)}}:
                if found := OWN_URL.fullmatch(url):
                    return self._signed(self.find(found["id"], tenant), found["query"] or "")
        return None

    def named_in(self, body: bytes, tenant: str) -> KeptFile | None:
        """The same for a request that has not been parsed. What is wrong with it is for its route to say."""
        if len(body) <= MAX_NAMING_BYTES:
            with suppress(ValueError, msgspec.DecodeError, RecursionError):
                fields = msgspec.json.decode(body.decode("utf-8-sig"), type=NamesDocument)
                return self.named_by(fields.document, tenant)
        return None

    def _signed(self, file: KeptFile, query: str) -> KeptFile:
        found = SIGNED_QUERY.fullmatch(query)
        if not (found and hmac.compare_digest(found["signature"], self._sign(file, found["expires"]))):
            raise Refusal(403, "the file's URL has been altered; send it as it was given", reason="bad_url")
        if int(found["expires"]) <= time.time():
            raise Refusal(403, "the file's URL has expired; ask for a new one", reason="bad_url")
        return file

    def _sign(self, file: KeptFile, expires: str) -> str:
        return hmac.new(self._secret, f"{file.id} {expires}".encode(), "sha256").hexdigest()
