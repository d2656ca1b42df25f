"""Frees the space of old versions, and of files that nothing needs.

Lance's own clean-up takes any uncommitted file that is a week old for rubbish, and a long backfill's
checkpoints are such files. So Lance is only asked what it would delete.
"""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

from quintain.engine.backfill.results import SpanResult
from quintain.engine.stages import checkpoints, scratch
from quintain.errors import require_at_least
from quintain.table import layout
from quintain.table.parent import Parent
from quintain.table.provenance import ColumnFile
from quintain.table.retries import with_restarts
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, in_threads

# A file this young may belong to a task that is about to write its checkpoint.
_GRACE = timedelta(hours=1)


@dataclass(frozen=True)
class Reclaimed:
    versions: int
    files: int
    bytes: int
    # The tags that kept versions which were old enough to go.
    pinned: list[str]


def reclaim(table: Location, older_than_days: float = 7, dry_run: bool = False) -> Reclaimed:
    require_at_least(0, older_than=older_than_days)
    first = Snapshot(table)
    return with_restarts(first.uri, lambda: _reclaim(first.at(None), older_than_days, dry_run))


def _reclaim(first: Snapshot, older_than_days: float, dry_run: bool) -> Reclaimed:
    store, now, spent = first.store, datetime.now(UTC), set(scratch.spent_files(first))
    # Checkpoints before versions: one that is committed in between is then seen as one or the other.
    folders = *layout.CHECKPOINTS, layout.SCRATCH
    saved = checkpoints.load_all(store, {path for folder in folders for path in store.list(folder)} - spent)
    snapshot = first.at(None)
    committed = {f"data/{file.path}" for each in snapshot.fragments for file in each.files}
    live = [each for each in saved if not (each.files and committed.issuperset(each.files))]
    backfills = (SpanResult.of(each) for each in live if each.path.startswith(layout.BACKFILL_CHECKPOINTS))
    superseded = {each.checkpoint.path for each in backfills if each.is_superseded(snapshot)}
    live = [each for each in live if each.path not in superseded]
    needed = {path for each in live for path in (each.path, *each.files)}

    dataset, cutoff = snapshot.dataset, now - timedelta(days=older_than_days)
    listed: list[Any] = dataset.versions()
    # A version's age counts from when it was replaced: until then, readers were opening it.
    old = {each["version"] for each, successor in pairwise(listed) if successor["timestamp"].astimezone() <= cutoff}
    pins = {name: tag["version"] for name, tag in dataset.tags.list().items() if tag["version"] in old}
    old -= {*pins.values(), *(each.version for each in live)}

    unwanted: dict[str, int] = {}
    if old:
        explained = dataset.explain_cleanup_old_versions(
            versions=sorted(old), error_if_tagged_old_versions=False, include_files=True, max_files=2**31
        )
        unwanted = {relative(file.path): file.size_bytes for file in explained.candidate_files}
    kept = [each["version"] for each in listed if each["version"] not in old]
    unwanted |= _leftovers(snapshot, kept, now, needed, unwanted, spent)
    unwanted = {path: size for path, size in unwanted.items() if path not in needed}
    manifests = [path for path in unwanted if path.startswith("_versions/")]
    if not dry_run:  # manifests first, so that no version is ever listed without its files
        store.delete_all(manifests)
        store.delete_all(unwanted.keys() - manifests)
    return Reclaimed(len(manifests), len(unwanted), sum(unwanted.values()), sorted(pins))


def relative(path: str) -> str:
    """Lance names the files from the root of the store."""
    return path[
        max(path.rfind(f"/{folder}/") for folder in ("data", "_versions", "_transactions", "_deletions", "_indices"))
        + 1 :
    ]


def _leftovers(
    table: Snapshot, kept: list[int], now: datetime, needed: set[str], unwanted: dict[str, int], spent: set[str]
) -> dict[str, int]:
    """Returns the sizes of Quintain's own files that no kept version and no unfinished work needs."""
    tracked = {path for batch in table.dataset.tracked_files() for path in batch["path"].to_pylist()}
    used = (tracked - unwanted.keys()) | needed
    nonces = {file.nonce for path in used if (file := ColumnFile.parse(path.removeprefix("data/")))}
    used |= {f"{layout.FAILURES}/{nonce}.json" for nonce in nonces}
    used.update(*in_threads(lambda version: named_by_metadata(table.at(version)), kept))
    return {
        path: each["size_bytes"]
        for batch in table.dataset.all_files()
        for each in batch.to_pylist()
        if (path := each["path"]) in spent
        or _is_plan_of_removed_version(path, kept)
        or (path not in used and _is_own(path) and each["last_modified"] < now - _GRACE)
    }


def _is_plan_of_removed_version(path: str, kept: list[int]) -> bool:
    found = re.match(rf"{layout.PLANS}/(\d+)-", path)
    return found is not None and int(found[1]) < max(kept) and int(found[1]) not in kept


def named_by_metadata(table: Snapshot) -> list[str]:
    """Lists a version's ledger, its record of its parent, and the files that this record names."""
    parent = Parent.of(table)
    return [*table.dataset.schema_metadata.values(), *(parent.fragments.values() if parent else ())]


def _is_own(path: str) -> bool:
    """Whether Quintain wrote this file. Another tool's may be on its way to a commit."""
    name = path.removeprefix("data/")
    if ColumnFile.parse(name) or layout.INGEST_FILE.fullmatch(name):
        return True
    if path.startswith("_quintain/") and layout.TEMPORARY_FILE.fullmatch(path.rpartition("/")[2]):
        return True
    return path.startswith((*layout.CHECKPOINTS, layout.FAILURES, layout.LEDGERS, layout.PARENTS, layout.PROBE))
