"""Puts a document's files into the output folder, and never over bytes that it did not write."""

import os
import shutil
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from enum import Enum, auto
from pathlib import PurePosixPath
from typing import Any

import msgspec

from mmserve.documents.batch.inventory import Inventory
from mmserve.documents.batch.job import DocumentJob, Job
from mmserve.documents.batch.names import is_in_place_of_folder
from mmserve.documents.batch.records import DERIVATION_VERSION, OutputRecord
from mmserve.documents.batch.staging import StagedFiles, writing
from mmserve.documents.batch.store import REPLACED_FOLDER, STORE_FOLDER, Store
from mmserve.documents.findings import Status
from mmserve.documents.options import FIGURES_SUFFIX, SUFFIXES, OutputOptions
from mmserve.documents.source.document import file_digest
from mmserve.documents.source.ranges import format_pages

NOT_A_FILE = "not a file"  # in place of a digest

Digests = dict[str, str | None]  # None for a name that is free


class Outcome(Enum):
    WRITTEN = auto()
    WITHHELD = auto()  # the earlier files were better, and stay
    TO_BE_REDONE = auto()  # under another name, or with further kinds of file


class OutputFolder:
    def __init__(self, store: Store, inventory: Inventory, say: Callable[[str], None]) -> None:
        self._store = store
        self._inventory = inventory
        self._folder = store.folder
        self._say = say

    async def is_current(self, job: Job) -> bool:
        before = self._store.written(job.name)
        asked = job.outputs
        return (
            (before.recipe, before.numbers, before.page_markers)
            == (job.recipe, job.numbers, asked.page_markers)
            and before.kinds(job.name).issuperset(asked.kinds)
            and (
                not asked.chunks
                or (before.chunk_size, before.tokenizer, before.chunk_tokens) == asked.chunking
            )
            and asked.schema in (None, before.schema)
            and all(map(self._exists, before.digests))
            and (not before.pages_key or before.pages_key == await job.find_key())
        )

    def with_kept_kinds(self, job: DocumentJob) -> OutputOptions:
        """A kind that an earlier run wrote is kept up to date, so that the files never disagree."""
        before = self._store.written(job.name)
        kept = before.kinds(job.name).difference(job.outputs.kinds)
        changes: dict[str, Any] = {kind: True for kind in kept if self._exists(job.name + SUFFIXES[kind])}
        sized = job.outputs
        if "chunks" in changes:
            sized = replace(
                sized,
                chunk_size=before.chunk_size,
                tokenizer=before.tokenizer,
                chunk_tokens=before.chunk_tokens,
            )
        schema = before.schema if changes.pop("fields", False) else job.outputs.schema
        return replace(sized, **changes, schema=schema)

    def install(self, job: DocumentJob, staged: StagedFiles) -> Outcome:
        """Renames the job if a file of the user's is in the way."""
        with self._store.locked():
            # Another run may have written or renamed this document's files meanwhile.
            name, job.input = job.name, self._inventory.refresh(job.input)
            if name != job.name or self.with_kept_kinds(job) != job.outputs:
                return Outcome.TO_BE_REDONE
            before = self._store.written(job.name)
            if self._is_worse(job, before, staged):
                return Outcome.WITHHELD
            found = {name: self._digest(name) for name in (*staged.digests, *before.digests)}
            if obstacle := self._obstacle(job, before, staged, found):
                self._move_aside(job, before, found)
                self._say(
                    f"{self._folder / obstacle} is not as mmserve wrote it, so it stays; "
                    f"the output of {job.path} is now named {job.name}"
                )
                return Outcome.TO_BE_REDONE
            self._tell_of_dropped_pages(job, before)
            self._replace_files(job, before, staged, found)
            return Outcome.WRITTEN

    def _exists(self, name: str) -> bool:
        return os.path.lexists(self._folder / name)

    def _digest(self, name: str) -> str | None:
        path = self._folder / name
        if not self._exists(name):
            return None
        with suppress(PermissionError):
            if path.is_file() and not path.is_symlink():
                return file_digest(path)
        return NOT_A_FILE

    def _is_worse(self, job: DocumentJob, before: OutputRecord, staged: StagedFiles) -> bool:
        """Whether this run's problems would cost something that the earlier files hold."""
        if not (before.digests and self._exists(job.name + SUFFIXES["markdown"])):
            return False
        earlier = set(before.numbers)
        failed = {number for number, status in staged.incomplete.items() if status is Status.FAILED}
        if failed and not earlier <= set(job.numbers):
            return True
        if any(before.incomplete.get(number) is not Status.FAILED for number in failed & earlier):
            return True
        # A page of a file that has since changed is outdated, however complete. So is one that older checks passed.
        is_rechecked = before.version != DERIVATION_VERSION and before.pages_key in (job.key, "")
        is_comparable = before.input_digest in (job.digest, "") and not is_rechecked
        return is_comparable and bool(earlier.intersection(staged.incomplete).difference(before.incomplete))

    def _obstacle(
        self, job: DocumentJob, before: OutputRecord, staged: StagedFiles, found: Digests
    ) -> str | None:
        for folder in {folder for name in staged.digests for folder in PurePosixPath(name).parents}:
            if is_in_place_of_folder(self._folder / folder):
                return str(folder)
        is_same_reading = (before.pages_key, before.numbers) == (job.key, job.numbers)
        may_stay = is_same_reading and not (before.incomplete or before.may_hold_hidden_text)
        for name, digest in staged.digests.items():
            # An edited file is not in the way if this run has nothing new for it.
            is_needed = found[name] not in (None, digest) and not before.wrote(name, digest)
            if is_needed and not before.wrote(name, found[name]):
                # The first releases kept no digests, and a copy loses the times that vouched for their files.
                if not (may_stay and before.digests.get(name) == []):
                    return name
                self._say(f"{self._folder / name} may have been edited, so it stays; to renew it, delete it")
        return None

    def _move_aside(self, job: DocumentJob, before: OutputRecord, found: Digests) -> None:
        """Leaves the name to the user, but for those of our files that could give hidden text away."""
        if before.may_hold_hidden_text:
            for name in (job.name + SUFFIXES[kind] for kind in before.kinds(job.name)):
                if before.wrote(name, found[name]):
                    (self._folder / name).unlink()
        keys = list(filter(None, [job.key]))
        record = OutputRecord(unfinished_keys=keys, is_inherited=before.is_inherited)
        job.input = self._inventory.rename(job.input, record)

    def _tell_of_dropped_pages(self, job: DocumentJob, before: OutputRecord) -> None:
        markdown = job.name + SUFFIXES["markdown"]
        dropped = sorted(set(before.numbers).difference(job.numbers))
        if dropped and dropped[0] <= job.document.num_pages and self._exists(markdown):
            is_all = len(before.numbers) == job.document.num_pages
            flag = "without --pages" if is_all else f"with --pages {format_pages(before.numbers)}"
            self._say(
                f"{self._folder / markdown} replaces a fuller output, and now lacks page {format_pages(dropped)}; "
                f"to get it back from the stored pages, run the earlier command again, {flag}"
            )

    def _replace_files(
        self, job: DocumentJob, before: OutputRecord, staged: StagedFiles, found: Digests
    ) -> None:
        new = {name: [digest] for name, digest in staged.digests.items()}
        for name in new:
            if before.digests.get(name) == [] and found[name] not in (None, staged.digests[name]):
                new[name] = []  # it stays, and its bytes are still unknown
        # If the run is killed among the files, the next one must know both versions of each as its own.
        both = {name: before.digests.get(name, []) + new.get(name, []) for name in before.digests | new}
        with self._store.transaction():
            if new != before.digests or job.digest != job.input.digest:
                self._inventory.note_outputs(job.input, job.digest, is_first=not before.digests)
            passing = msgspec.structs.replace(before, recipe="", digests=both, is_being_replaced=True)
            self._store.set_written(job.name, passing)
        for name in both:
            is_outdated = before.wrote(name, found[name]) and found[name] != staged.digests.get(name)
            with writing(self._folder / name):
                if is_outdated and name in before.unproven and not before.may_hold_hidden_text:
                    self._keep_copy(name)
                if name in new and (is_outdated or found[name] is None):
                    staged.move(name, self._folder / name)
                elif is_outdated:
                    (self._folder / name).unlink()
        with suppress(OSError):
            (self._folder / (job.name + FIGURES_SUFFIX)).rmdir()  # only if it is now empty
        record = OutputRecord(
            recipe="" if staged.incomplete else job.recipe,
            version=DERIVATION_VERSION,
            input_digest=job.digest,
            pages_key=job.key,
            num_pages=job.document.num_pages,
            numbers=job.numbers,
            status=staged.status,
            incomplete=staged.incomplete,
            page_markers=job.outputs.page_markers,
            chunk_size=job.outputs.chunk_size,
            tokenizer=job.outputs.tokenizer,
            chunk_tokens=job.outputs.chunk_tokens,
            schema=job.outputs.schema,
            digests=new,
            is_inherited=before.is_inherited,
        )
        self._store.set_written(job.name, record)

    def _keep_copy(self, name: str) -> None:
        copy = self._folder / STORE_FOLDER / REPLACED_FOLDER / name
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(self._folder / name, copy)
