"""The inputs that an output folder knows, and what has become of each since the last run that finished."""

import os
from collections import Counter
from dataclasses import replace
from pathlib import Path

from mmserve.documents.batch import manifest
from mmserve.documents.batch.manifest import LEFT_BEHIND, Change, Entry, as_text
from mmserve.documents.batch.names import follow_moves, free_name, free_source
from mmserve.documents.batch.records import Input, OutputRecord, PassedOver, worst
from mmserve.documents.batch.sources import Found, Sources, is_drawn
from mmserve.documents.batch.staging import writing
from mmserve.documents.batch.store import PARTIAL_SUFFIX, STORE_FOLDER, Store
from mmserve.documents.findings import Status


def is_gone(root: Path, place: Path) -> bool:
    """If its root is missing too, a drive may only be unplugged."""
    try:
        os.lstat(root / place)
    except (FileNotFoundError, NotADirectoryError):
        return os.path.isdir(root)
    except OSError:
        pass  # a folder that cannot be read may still hold it
    return False


def with_change(known: Input, change: Change) -> Input:
    """A change stands until a finished run has reported it."""
    is_still_new = known.change is Change.NEW and not known.is_reported
    if change is Change.CHANGED and (is_still_new or known.change is Change.GONE):
        change = Change.NEW
    return replace(known, change=change, is_reported=False)


class Inventory:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._home = store.home
        with store.locked(), store.transaction():
            if store.is_empty():  # it may have been deleted
                self.leave_behind(manifest.listed_outputs(store.folder))

    def take_in(self, sources: Sources, digests: dict[Found, str]) -> dict[Found, Input]:
        """Gives each document its source and its outputs' name. What lies outside the run stays as it is."""
        store = self._store
        with store.locked(), store.transaction():
            stored = {each.name: each for each in store.inputs()}
            moved, old_folders = follow_moves(list(stored.values()), digests, self._home)
            for each in moved:
                store.update(each)
                stored[each.name] = each
            inputs = self._claim(digests, list(stored.values()))
            for each in inputs.values():
                stored.pop(each.name, None)
            self._note_gone(list(stored.values()), sources.roots)
            self._note_skipped(sources, old_folders)
        return inputs

    def refresh(self, known: Input) -> Input:
        """Another run may have renamed or pruned it."""
        if current := self._store.input_of(known.file):
            return current
        with self._store.transaction():
            current = replace(known, name=free_name(self._store, known.place))
            self._store.add(current)
        return current

    def rename(self, known: Input, record: OutputRecord) -> Input:
        """Leaves the files of its name to the user."""
        with self._store.transaction():
            self.leave_behind(list(self._store.written(known.name).digests))
            self._store.release_name(known.name)
            renamed = self.refresh(with_change(known, Change.CHANGED))
            self._store.set_written(renamed.name, record)
        return renamed

    def leave_behind(self, files: list[str]) -> None:
        """They are never written again, and never taken for inputs."""
        self._store.pass_over([PassedOver(self._home, Path(file), LEFT_BEHIND) for file in files])

    def note_outputs(self, known: Input, digest: str, *, is_first: bool) -> None:
        """Call it before they change, so that a run that is killed among them hides no change."""
        is_new = is_first and known.change is not Change.CHANGED
        self._store.update(
            with_change(replace(known, digest=digest), Change.NEW if is_new else Change.CHANGED)
        )

    def note_problem(self, known: Input, reason: str) -> None:
        with self._store.transaction():
            self._store.update(replace(self.refresh(known), problem=as_text(reason)))

    def publish(self, *, is_finished: bool = False) -> Counter[Change]:
        """Writes the manifest. Returns the changes that no finished run has reported before."""
        store = self._store
        with store.locked():
            inputs = store.inputs()
            records = dict(store.records())
            entries = [self._entry(each, records.get(each.name, OutputRecord())) for each in inputs]
            entries += [
                Entry(
                    source=as_text(each.place),
                    path=as_text(store.relative(each.root / each.place)),
                    status=manifest.SKIPPED,
                    reason=as_text(each.reason),
                )
                for each in store.passed_over()
                if not is_gone(each.root, each.place)
            ]
            entries.sort(key=lambda entry: (entry.source, entry.path))
            with writing(store.folder / manifest.MANIFEST):
                partial = store.folder / STORE_FOLDER / (manifest.MANIFEST + PARTIAL_SUFFIX)
                manifest.write_manifest(store.folder, entries, partial=partial)
            if is_finished:
                store.mark_reported()
        return Counter(each.change for each in inputs if not each.is_reported)

    def _claim(self, digests: dict[Found, str], stored: list[Input]) -> dict[Found, Input]:
        by_file = {each.file: each for each in stored}
        in_run = {found.file for found in digests}
        relinked = {each.location: each for each in stored if each.file not in in_run}
        taken = {each.source for each in stored}
        roots = {each.root for each in stored if each.is_searched}
        roots.update(found.root for found in digests if found.is_searched)
        inputs = {}
        # Earlier releases read only PDFs and images, so programs expect those to get the plain names.
        for found in sorted(digests, key=lambda found: not is_drawn(found.place.name)):
            # A run over a part of a folder puts its files where a run over the whole would.
            root = next(filter(roots.__contains__, reversed(found.root.parents)), found.root)
            place = found.root.relative_to(root) / found.place
            earlier = by_file.get(found.file) or relinked.pop(root / place, None)
            known = earlier or Input(
                name=free_name(self._store, place), file=found.file, root=root, place=place
            )
            known = self._seen(replace(known, file=found.file), digests[found])
            is_placed = known.source and len(known.place.parts) >= len(place.parts)
            if not (is_placed and os.path.lexists(known.location)):
                taken.discard(known.source)
                source = free_source(root, place, taken)
                taken.add(source)
                if known.source not in ("", source):
                    known = replace(with_change(known, Change.CHANGED), was=known.was or known.source)
                known = replace(known, root=root, place=place, source=source)
            inputs[found] = known = replace(known, is_searched=known.root in roots)
            if not earlier:
                self._store.add(known)
            elif known != earlier:
                self._store.update(known)
        return {found: inputs[found] for found in digests}

    def _seen(self, known: Input, digest: str) -> Input:
        """`digest` is empty for a file that cannot be opened."""
        known = replace(known, home=self._home, problem="", was="" if known.is_reported else known.was)
        if known.change is Change.GONE or digest not in ("", known.digest):
            return with_change(replace(known, digest=digest or known.digest), Change.CHANGED)
        return replace(known, change=Change.UNCHANGED) if known.is_reported else known

    def _note_gone(self, unseen: list[Input], searched: set[Path]) -> None:
        for each in unseen:
            root = next(filter(searched.__contains__, each.root.parents), each.root)
            if each.change is not Change.GONE and is_gone(root, each.location.relative_to(root)):
                self._store.update(with_change(replace(each, problem=""), Change.GONE))

    def _note_skipped(self, sources: Sources, old_folders: set[Path]) -> None:
        documents = {found.root / found.place for found in sources.documents}
        rows = {}
        for found, (reason, _) in sources.skipped.items():
            rows[found.root / found.place] = PassedOver(found.root, found.place, reason)
        outdated = []
        for each in self._store.passed_over():
            location = each.root / each.place
            has_moved = each.reason != LEFT_BEHIND and not old_folders.isdisjoint(location.parents)
            if has_moved or location in documents or is_gone(each.root, each.place):
                outdated.append(each)
            elif location in rows and rows[location].reason == each.reason:
                del rows[location]
        self._store.forget(outdated)
        self._store.pass_over(list(rows.values()))

    def _entry(self, known: Input, record: OutputRecord) -> Entry:
        outputs = {
            file: digests[-1] if digests else None
            for file, digests in sorted(record.digests.items())
            if os.path.lexists(self._store.folder / file)
        }
        is_made = bool(outputs) and record.input_digest == known.digest and not record.is_being_replaced
        made = record.status or worst([Status.UNVERIFIED, *record.incomplete.values()])
        return Entry(
            source=known.source or as_text(known.place),
            was=known.was or None,
            path=as_text(self._store.relative(known.location)),
            sha256=known.digest or None,
            change=known.change,
            status=made if is_made else manifest.UNREAD if known.problem else manifest.PENDING,
            reason=known.problem or None,
            pages=len(record.numbers) if outputs else 0,
            incomplete=sorted(record.incomplete) or None,
            outputs=outputs,
        )
