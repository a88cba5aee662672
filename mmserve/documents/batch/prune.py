"""Drops from an output folder's store what no output needs."""

import os
import shutil
import time

from mmserve.documents.batch.inventory import Inventory
from mmserve.documents.batch.manifest import Change
from mmserve.documents.batch.store import PARTIAL_SUFFIX, REPLACED_FOLDER, STORE_FOLDER, Store

ABANDONED_SECONDS = 24 * 3600  # a younger leftover may be that of a run that is going on


def prune(store: Store) -> str:
    """Keeps the pages of the outputs that still exist, and of unfinished documents. Returns a summary."""
    inventory = Inventory(store)
    keys: set[str] = set()
    gone = {each.name for each in store.inputs() if each.change is Change.GONE and each.is_reported}
    for name, record in store.records():
        keys.update(record.unfinished_keys)
        if any(os.path.lexists(store.folder / file) for file in record.digests):
            keys.add(record.pages_key)
        elif name in gone or (record.digests and not record.unfinished_keys):
            store.release_name(name)
    inventory.publish()
    size = store.path.stat().st_size
    num_dropped = store.keep_only(keys)
    home = store.folder / STORE_FOLDER
    shutil.rmtree(home / REPLACED_FOLDER, ignore_errors=True)
    for leftover in home.glob(f"*{PARTIAL_SUFFIX}"):
        if leftover.stat().st_mtime < time.time() - ABANDONED_SECONDS:
            if leftover.is_dir():
                shutil.rmtree(leftover)
            else:
                leftover.unlink()
    return (
        f"{num_dropped} stored page(s) pruned; "
        f"{store.path} went from {size / 1e6:.1f} MB to {store.path.stat().st_size / 1e6:.1f} MB"
    )
