"""Frees the space of old versions, and of files that nothing needs.

Lance's own clean-up takes any uncommitted file that is a week old for rubbish, and a long backfill's
checkpoints are such files. So Lance is only asked what it would delete.
"""

from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from itertools import pairwise
from typing import Any

from quintain.engine.backfill import checkpoints
from quintain.errors import require_at_least
from quintain.files.ingest import ledger, staging
from quintain.table.provenance import ColumnFile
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
    store, now = Snapshot(table).store, datetime.now(UTC)
    # Checkpoints before versions: one that is committed in between is then seen as one or the other.
    live = checkpoints.load(store)
    staged = in_threads(lambda path: staging.Staged.load(store, path), store.list(staging.FOLDER))
    needed = {f"data/{file}" for each in live for result in each.results for file in result.files}
    needed |= {f"data/{fragment.file.path}" for each in staged if each for fragment in each.fragments}

    snapshot = Snapshot(table)
    dataset, cutoff = snapshot.dataset, now - timedelta(days=older_than_days)
    listed: list[Any] = dataset.versions()
    # A version's age counts from when it was replaced: until then, readers were opening it.
    old = {each["version"] for each, successor in pairwise(listed) if successor["timestamp"].astimezone() <= cutoff}
    pins = {name: tag["version"] for name, tag in dataset.tags.list().items() if tag["version"] in old}
    old -= {*pins.values(), *(each.version for each in live)}

    doomed: dict[str, int] = {}
    if old:
        explained = dataset.explain_cleanup_old_versions(
            versions=sorted(old), error_if_tagged_old_versions=False, include_files=True, max_files=2**31
        )
        doomed = {_relative(file.path): file.size_bytes for file in explained.candidate_files}
    doomed |= _leftovers(
        snapshot, [each["version"] for each in listed if each["version"] not in old], now, needed, doomed
    )
    doomed = {path: size for path, size in doomed.items() if path not in needed}
    manifests = [path for path in doomed if path.startswith("_versions/")]
    if not dry_run:  # manifests first, so that no version is ever listed without its files
        in_threads(store.delete, manifests)
        in_threads(store.delete, doomed.keys() - manifests)
    return Reclaimed(len(manifests), len(doomed), sum(doomed.values()), sorted(pins))


def _relative(path: str) -> str:
    """Lance names the files from the root of the store."""
    return path[
        max(path.rfind(f"/{folder}/") for folder in ("data", "_versions", "_transactions", "_deletions", "_indices"))
        + 1 :
    ]


def _leftovers(
    table: Snapshot, kept: list[int], now: datetime, needed: set[str], doomed: dict[str, int]
) -> dict[str, int]:
    """Quintain's own files that no kept version and no checkpoint names."""
    used = (
        {path for batch in table.dataset.tracked_files() for path in batch["path"].to_pylist()} - doomed.keys()
    ) | needed
    nonces = {file.nonce for path in used if (file := ColumnFile.parse(path.removeprefix("data/")))}
    used |= {f"{checkpoints.FAILURES}/{nonce}.json" for nonce in nonces}
    used.update(filter(None, in_threads(lambda version: ledger.path_of(table.at(version)), kept)))
    return {
        path: each["size_bytes"]
        for batch in table.dataset.all_files()
        for each in batch.to_pylist()
        if (path := each["path"]) not in used
        and each["last_modified"] < now - _GRACE
        and (ColumnFile.parse(path.removeprefix("data/")) or path.startswith((checkpoints.FAILURES, ledger.FOLDER)))
    }
