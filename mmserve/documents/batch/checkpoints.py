"""Replies are stored under the times of the model's files, which a copy or a new download changes."""

import asyncio
import json
from dataclasses import replace
from pathlib import Path

from mmserve.documents.batch.job import hash_of
from mmserve.documents.batch.models import ModelIdentity, ModelSource
from mmserve.documents.batch.store import Store
from mmserve.documents.source.document import file_digest


def contents_digest(folder: Path) -> str:
    """A hub's cache names each file after its hash, which spares reading it."""
    files = {path.name: path.resolve() for path in folder.iterdir() if path.is_file()}
    return hash_of(
        "",
        {
            name: file.name if file.parent.name == "blobs" else file_digest(file)
            for name, file in files.items()
        },
    )


class KnownModel:
    """Identifies a checkpoint by the times under which this store first met the same bytes."""

    def __init__(self, source: ModelSource, store: Store) -> None:
        self._source = source
        self._store = store
        self._identity: ModelIdentity | None = None
        self._lock = asyncio.Lock()

    async def identify(self) -> ModelIdentity:
        async with self._lock:
            self._identity = self._identity or await self._as_first_met(await self._source.identify())
        return self._identity

    async def _as_first_met(self, identity: ModelIdentity) -> ModelIdentity:
        if identity.checkpoint is None:
            return identity
        stamps = json.dumps(identity.fingerprint[0])
        if not (first := self._store.first_stamps(stamps)):
            self._store.add_stamps(stamps, await asyncio.to_thread(contents_digest, identity.checkpoint))
            first = self._store.first_stamps(stamps) or stamps
        return replace(identity, fingerprint=[json.loads(first), *identity.fingerprint[1:]])
