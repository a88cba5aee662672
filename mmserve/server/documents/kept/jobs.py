"""The queue of jobs: it accepts them, runs a few at a time, and takes them up again after a restart."""

import asyncio
import io
import logging
import secrets
import time
from collections import Counter
from contextlib import aclosing, suppress
from functools import partial

import msgspec

from mmserve.documents.batch.store import STORE_FOLDER
from mmserve.errors import DocumentError, EngineError, InvalidRequest
from mmserve.server.documents.form import SentForm
from mmserve.server.documents.kept.job import (
    DOCUMENT,
    OUTPUTS,
    RECORD,
    Job,
    Record,
    State,
    page_part,
    seal,
    unseal,
)
from mmserve.server.documents.kept.shelf import Room, Shelf, slot_of
from mmserve.server.documents.parser import Parser
from mmserve.server.documents.storage import InMemory, JobsFolder, disk_failure
from mmserve.server.replies import RETRIED_STATUSES, Json, Refusal, describe_error
from mmserve.server.settings import ServerConfig

logger = logging.getLogger(__name__)

RETRY_SECONDS = 5.0
MAX_STARTS = 3  # a job may itself be why its replicas die


class Jobs:
    def __init__(self, parser: Parser, room: Room, config: ServerConfig) -> None:
        self._parser = parser
        self._config = config
        self._shelf: Shelf[Job] = Shelf(room, "job", on_removal=self._forget)
        self._queued: list[Job] = []
        self._running: dict[Job, asyncio.Task[None]] = {}
        self._removals: set[asyncio.Task[None]] = set()
        self._folder = JobsFolder(config.jobs_folder) if config.jobs_folder else None
        self._loaded = self._load(self._folder) if self._folder else []

    def resume(self) -> None:
        """Takes up the folder's jobs. Call it once the engine is ready."""
        for job in self._loaded:
            if job.has_ended or job.is_locked:
                self._shelf.expire(job.slot, job.record.expires_at or time.time() + self._config.keep_seconds)
        self._loaded = []
        self._advance()

    def close(self) -> None:
        """Leaves the jobs as they are, for the next start."""
        self._queued.clear()
        for task in self._running.values():
            task.cancel()
        if self._folder:
            self._folder.close()

    async def submit(self, sent: SentForm) -> tuple[str, Job]:
        """Returns its id too. A bad form or file is refused here, as `/v1/parse` would refuse it."""
        with sent.file:
            data = await asyncio.to_thread(sent.file.read)
        fields = sent.fields | {"stream": "true"}
        async with aclosing(
            self._parser.events(sent._replace(file=io.BytesIO(data), fields=fields))
        ) as trial:
            start = await anext(trial)
        id_ = secrets.token_hex(16)
        slot = slot_of(id_)
        password = fields.pop("password", "")
        record = Record(
            tenant=sent.tenant,
            fields=fields,
            sealed_password=seal(password, id_),
            start=start,
            created_at=time.time(),
        )
        encoded = msgspec.json.encode(record)
        self._shelf.room.check_new(sent.tenant, len(data) + len(encoded))
        try:
            storage = self._folder.create(slot) if self._folder else InMemory()
        except OSError as error:
            raise disk_failure(error) from None
        job = Job(slot=slot, record=record, storage=storage, password=password)
        self._shelf.put(slot, job, sent.tenant, 0)
        try:
            await self._keep(job, DOCUMENT, data)
            await self._keep(job, RECORD, encoded)
        except BaseException:
            self._shelf.remove(slot)
            raise
        self._queued.append(job)
        self._advance()
        return id_, job

    def find(self, id_: str, tenant: str) -> Job:
        job = self._shelf.find(id_, tenant)
        if job.is_locked:
            job.password = unseal(job.record.sealed_password, id_)
            self._shelf.expire(job.slot, None)
            self._advance()
        return job

    async def cancel(self, job: Job) -> None:
        """Its finished pages stay."""
        if not job.has_ended:
            await self._end(job, "cancelled")

    async def remove(self, job: Job) -> None:
        self._shelf.remove(job.slot)
        await asyncio.wait(self._removals)

    def _load(self, folder: JobsFolder) -> list[Job]:
        jobs = []
        for slot, storage in folder.find_all().items():
            try:
                record = msgspec.json.decode(storage.read(RECORD), type=Record)
                sizes = storage.sizes()
                jobs.append(Job(slot=slot, record=record, storage=storage, sizes=sizes, written=set(sizes)))
            except FileNotFoundError:  # nobody was given its id
                storage.remove()
            except (OSError, msgspec.DecodeError) as error:
                logger.warning("the job in %s cannot be read (%s); it is left there", storage.folder, error)
        jobs.sort(key=lambda job: job.record.created_at)
        for job in jobs:
            self._shelf.put(job.slot, job, job.record.tenant, sum(job.sizes.values()))
        self._queued += [job for job in jobs if not job.has_ended]
        return jobs

    def _advance(self) -> None:
        """Keys take turns, so that one key's many jobs do not hold up another's first."""
        counts = Counter(job.record.tenant for job in self._running)
        turns = {}
        for job in self._queued:
            if not job.is_locked:
                turns[job] = counts[job.record.tenant]
                counts[job.record.tenant] += 1
        for position, job in enumerate(sorted(turns, key=turns.__getitem__), len(self._running)):
            job.queue_position = position
            if position < self._config.max_running_jobs:
                self._queued.remove(job)
                job.record.state = "running"
                job.queue_position = 0
                self._running[job] = asyncio.create_task(self._run(job))
                self._running[job].add_done_callback(partial(self._make_way, job))

    def _make_way(self, job: Job, task: asyncio.Task[None]) -> None:
        del self._running[job]
        self._advance()

    async def _run(self, job: Job) -> None:
        """Waits for an engine that is away. If it is this process's, a restart takes the job up again."""
        starts: list[Json] = []
        while True:
            try:
                await self._parse(job, starts)
                return await self._end(job, "done")
            except Exception as error:
                if self._running[job].cancelling():  # it failed while it was being stopped
                    return None
                if not isinstance(error, Refusal | DocumentError | EngineError | InvalidRequest):
                    logger.exception("a job failed")
                described = describe_error(error, can_serve=self._parser.can_serve)
            if described["code"] not in RETRIED_STATUSES or len(starts) == MAX_STARTS:
                return await self._end(job, "failed", described)
            job.progress = []
            await asyncio.sleep(RETRY_SECONDS)

    async def _parse(self, job: Job, starts: list[Json]) -> None:
        outputs = []
        num_held = 0
        async with aclosing(self._parser.events(await job.form(), job.storage.folder)) as events:
            async for event in events:
                match event["event"]:
                    case "start":
                        starts.append(event)
                    case "progress":
                        job.progress = event["pages"]
                        job.queue_position = event["queue_position"]
                    case "page":
                        await self._keep(job, page_part(event["page"]), msgspec.json.encode(event))
                    case _:
                        outputs.append(msgspec.json.encode(event))
                        num_held += len(outputs[-1])
                        self._reserve(job, OUTPUTS, num_held)
        await self._keep(job, OUTPUTS, b"[%b]" % b",".join(outputs))

    def _reserve(self, job: Job, part: str, num_bytes: int) -> None:
        self._shelf.room.check_more(job.record.tenant, num_bytes - job.sizes.get(part, 0))
        job.sizes[part] = num_bytes
        self._shelf.resize(job.slot, sum(job.sizes.values()))

    async def _keep(self, job: Job, part: str, data: bytes) -> None:
        self._reserve(job, part, len(data))
        try:
            await asyncio.to_thread(job.storage.write, part, data)
        except OSError as error:
            raise disk_failure(error) from None
        job.written.add(part)

    async def _end(self, job: Job, state: State, error: Json | None = None) -> None:
        record = job.record
        record.state, record.error = state, error
        record.expires_at = time.time() + self._config.keep_seconds
        record.sealed_password, job.password = b"", ""
        self._shelf.expire(job.slot, record.expires_at)
        await self._stop(job)
        spent = [DOCUMENT, STORE_FOLDER, *([] if state == "done" else [OUTPUTS])]
        job.sizes = {part: size for part, size in job.sizes.items() if part not in spent}
        self._shelf.resize(job.slot, sum(job.sizes.values()))

        def write_down() -> None:
            with suppress(OSError):  # the job would then be run again after a restart
                job.storage.write(RECORD, msgspec.json.encode(record))
                for part in spent:
                    job.storage.drop(part)

        await asyncio.to_thread(write_down)

    async def _stop(self, job: Job) -> None:
        if job in self._queued:
            self._queued.remove(job)
            self._advance()
        if (task := self._running.get(job)) and task is not asyncio.current_task():
            task.cancel()
            await asyncio.wait([task])
        job.progress, job.queue_position = [], 0

    def _forget(self, job: Job) -> None:
        async def stop_and_remove() -> None:
            await self._stop(job)
            await asyncio.to_thread(job.storage.remove)

        self._removals.add(removal := asyncio.create_task(stop_and_remove()))
        removal.add_done_callback(self._removals.discard)
