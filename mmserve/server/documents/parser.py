"""From a form to its events: the one way that `/v1/parse` and jobs take."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Protocol, cast

from mmserve.documents.batch.job import DocumentJob, StoredTranscript
from mmserve.documents.batch.models import ModelIdentity
from mmserve.documents.batch.records import Input
from mmserve.documents.source.pooled import PooledDocument
from mmserve.frontend.frontend import Frontend
from mmserve.server.documents.events import form_writers, upload_events, with_progress
from mmserve.server.documents.form import ParseForm, SentForm, parse_form
from mmserve.server.documents.storage import page_store
from mmserve.server.documents.uploads import Upload, Uploads
from mmserve.server.replies import Json
from mmserve.server.settings import ServerConfig


class Parser(Protocol):
    """This process's engine, or the replicas."""

    @property
    def can_serve(self) -> bool: ...

    def events(self, sent: SentForm, folder: Path | None = None) -> AsyncGenerator[Json, None]:
        """A bad form or file raises before the first event. The model's replies are stored in `folder`."""


class LocalParser:
    def __init__(self, frontend: Frontend, uploads: Uploads, config: ServerConfig) -> None:
        self._frontend = frontend
        self._uploads = uploads
        self._config = config

    @property
    def can_serve(self) -> bool:
        return self._frontend.is_ready

    async def events(self, sent: SentForm, folder: Path | None = None) -> AsyncGenerator[Json, None]:
        form = await asyncio.to_thread(parse_form, sent, self._config)
        reader = await self._uploads.reader(form.options)
        writers = await asyncio.to_thread(form_writers, form)
        async with self._uploads.open(sent.file, reader, form.name) as upload:
            with self._storing(upload, form, folder) if folder else nullcontext():
                events = upload_events(upload, form, writers)
                yield await anext(events)
                async with aclosing(with_progress(events, upload) if form.reply.stream else events) as rest:
                    async for each in rest:
                        yield each

    @contextmanager
    def _storing(self, upload: Upload, form: ParseForm, folder: Path) -> Iterator[None]:
        """As `mmserve parse` does, so that the model is asked only for what it has not said before."""
        ready = self._frontend.require_ready()

        async def identify() -> ModelIdentity:
            return ModelIdentity(fingerprint=ready.fingerprint, limits=str(ready.info.limits.max_model_len))

        with page_store(folder) as store:
            job = DocumentJob(
                path=folder,
                input=Input(name="", file=folder, root=folder, place=Path()),  # it has no output files
                document=cast(PooledDocument, upload.document),
                numbers=upload.numbers,
                outputs=form.outputs,
                store=store,
                identify=identify,
                settings=[upload.reader.markup.name],  # the form's own never change
                read=form.options.read,
            )
            upload.transcript = partial(StoredTranscript, job)
            yield
