"""Which earlier input a file is, and what a new one and its outputs are called."""

import os
from collections import defaultdict
from collections.abc import Container, Iterator
from dataclasses import replace
from itertools import count
from pathlib import Path

from mmserve.documents.batch.manifest import as_text
from mmserve.documents.batch.records import Input
from mmserve.documents.batch.sources import Found, is_drawn, real
from mmserve.documents.batch.store import Store
from mmserve.documents.options import FIGURES_SUFFIX, SUFFIXES

MAX_NAME_BYTES = 200


def numbered(name: str) -> Iterator[str]:
    yield name
    yield from (f"{name}-{number}" for number in count(2))


def shortened(name: str) -> str:
    return name.encode(errors="replace")[:MAX_NAME_BYTES].decode(errors="ignore")


def is_in_place_of_folder(path: Path) -> bool:
    return os.path.lexists(path) and not os.path.isdir(path)


def free_name(store: Store, place: Path) -> str:
    """`place` without its ending, unless another input or a file that is not ours has that."""
    folder = Path()
    for part in place.parent.parts:
        folders = (folder / name for name in numbered(as_text(part)))
        folder = next(each for each in folders if not is_in_place_of_folder(store.folder / each))

    def is_free(name: str) -> bool:
        files = (store.folder / (name + end) for end in (*SUFFIXES.values(), FIGURES_SUFFIX))
        return not store.has_name(name) and not any(map(os.path.lexists, files))

    name = (folder / shortened(place.stem)).as_posix()
    if not is_drawn(place.name) and not is_free(name):
        name = (folder / shortened(place.name)).as_posix()
    return next(filter(is_free, numbered(name)))


def free_source(root: Path, place: Path, taken: Container[str]) -> str:
    """`place`, after as many of the folders above it as tell it from other inputs."""
    for folder in (root, *root.parents):
        if (source := as_text((root / place).relative_to(folder))) not in taken:
            return source
    return next(each for each in numbered(source) if each not in taken)


def follow_moves(inputs: list[Input], digests: dict[Found, str], home: Path) -> tuple[list[Input], set[Path]]:
    """The inputs that were moved or copied, as they lie now, and the folders that went as a whole.

    A file is an earlier input if it has that one's bytes and place, and that one is missing or was last seen from
    another output folder than `home`. Where most of a folder's inputs are found so, the rest go with them.
    """
    taken = {each.file for each in inputs}
    unknown = [found for found in digests if found.file not in taken]
    if not unknown:
        return [], set()
    in_run = {found.file for found in digests}
    under: defaultdict[Path, dict[Path, Input]] = defaultdict(dict)
    holders: defaultdict[tuple[str, Path], list[Path]] = defaultdict(list)
    for each in inputs:
        if each.file not in in_run and (each.home != home or not os.path.exists(each.file)):
            for folder in each.location.parents:
                place = each.location.relative_to(folder)
                under[folder][place] = each
                holders[each.digest, place].append(folder)
    matches: defaultdict[tuple[Path, Path], set[Path]] = defaultdict(set)
    for found in unknown:
        for old in holders[digests[found], found.place]:
            # A file that moves within its folder gets outputs at its new place.
            if digests[found] and under[old][found.place].root != found.root:
                matches[old, found.root].add(found.place)

    moved: dict[str, Input] = {}
    whole = set()
    for (old, new), places in sorted(matches.items(), key=lambda item: -len(item[1])):
        has_left_home = under[old][min(places)].home not in (home, None)
        is_whole = 2 * len(places) + has_left_home > len(under[old])
        for place in under[old] if is_whole else places:
            each, file = under[old][place], real(new / place)
            may_go = place in places or each.home or not os.path.exists(each.file)
            if may_go and each.name not in moved and file not in taken:
                moved[each.name] = relocated(each, new, place, file)
                taken.add(file)
                whole.update([old] * is_whole)
    return list(moved.values()), whole


def relocated(earlier: Input, folder: Path, place: Path, file: Path) -> Input:
    """It keeps its place under its root, if its new path ends in that."""
    parts, depth = (folder / place).parts, len(earlier.place.parts)
    if parts[-depth:] == earlier.place.parts:
        return replace(earlier, file=file, root=Path(*parts[:-depth]))
    return replace(earlier, file=file, root=folder, place=place)
