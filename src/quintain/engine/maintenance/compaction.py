"""Joins small fragments and removes deleted rows, while the columns that were current stay current.

Lance does the rewriting. Its new files are not named after keys, so before the commit, a proof is stored for each
column that was current in all the fragments that went into a new one.

Lance orders fragments by id and gives new ones the highest. So that rows keep their order, the fragments after a
rewritten one get new ids too, with the files that they have.
"""

import json
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import lance
from lance.fragment import FragmentMetadata
from lance.optimize import Compaction

from quintain import commands
from quintain.engine.executors.executor import Executor
from quintain.engine.maintenance.proofs import Rewrite, in_order, proofs_for
from quintain.engine.maintenance.status import unfinished
from quintain.engine.stages import scratch
from quintain.engine.stages.stage import Output, Stage
from quintain.errors import QuintainError
from quintain.progress import counted, say
from quintain.table import indices
from quintain.table.fragment_size import FRAGMENT_BYTES, FRAGMENT_ROWS, scale_of, stored_bytes
from quintain.table.freshness import Freshness, save_proofs
from quintain.table.provenance import ROW_ADDRESS, ColumnFile, digest
from quintain.table.retries import Conflict, with_restarts, with_retries
from quintain.table.snapshot import Snapshot, deletions, paths_by_field
from quintain.table.store import Location


@dataclass(frozen=True)
class Compacted:
    version: int
    fragments_before: int
    fragments_after: int
    # The deleted rows that the latest version's files no longer have, and those that they still have.
    rows_shed: int = 0
    rows_left: int = 0


@dataclass(frozen=True)
class _Group:
    """Neighbouring fragments to rewrite, as Lance planned it."""

    task: Any

    def __str__(self) -> str:
        return f"the fragments from {self.task.fragments[0].id}"


@dataclass
class _CompactionStage(Stage[_Group]):
    unit = "rows"

    def name(self, item: _Group) -> str:
        stored = [(each.id, deletions(each), paths_by_field(each)) for each in item.task.fragments]
        return digest(stored, self.table.field_ids)

    def size(self, item: _Group, result: dict[str, Any] | None = None) -> int:
        return sum(each.num_rows for each in item.task.fragments)

    def compute(self, item: _Group, after_loss: bool) -> Output:
        with self.store.writing("data/"):
            fragments = item.task.execute(self.table.dataset).new_fragments
        files = {f"data/{file.path}": file.file_size_bytes for each in fragments for file in each.files}
        return files, {"fragments": [each.to_json() for each in fragments]}


def compact(table: Location, *, workers: int | None = None, address: str | None = None, wait: float = 600) -> Compacted:
    first = Snapshot(table)
    return with_restarts(
        first.uri, lambda: _compact(first.latest(), Executor(workers, address, wait=wait, written=(first.uri,)))
    )


def _compact(before: Snapshot, executor: Executor) -> Compacted:
    if pending := unfinished(before):
        columns = [each["columns"][0] for each in pending]
        giving_up = commands.shell("drop", before.name, *dict.fromkeys(columns), unfinished=True)
        raise QuintainError(
            f"The backfill of {', '.join(columns)} is running or interrupted, and compacting would waste its "
            f"checkpoints. Finish it, or give it up with: {giving_up}"
        )
    before = indices.repair(before)  # the new fragments would hide that an index is outdated
    freshness, after = Freshness(before), before
    if groups := _plan(freshness):
        folder = scratch.Scratch(before, ROW_ADDRESS, "compact", before.schema.names).open("compact")
        done = _CompactionStage(before.uri, before.version, folder).run_all(groups, executor, "compact")
        rewrites = [
            (group.task.fragments, [FragmentMetadata.from_json(json.dumps(f)) for f in checkpoint.result["fragments"]])
            for group, checkpoint in zip(groups, done, strict=True)
        ]
        save_proofs(before.store, proofs_for(freshness, rewrites))
        after = before.at(_commit(before, rewrites))
        if after.dataset.describe_indices():
            with suppress(Conflict):  # Lance scans the rows that an index lacks
                with_retries(after.uri, after.dataset.optimize.optimize_indices)
    before.store.delete_all(scratch.spent_files(after, ROW_ADDRESS))
    had, left = (sum(each.num_deletions for each in table.fragments) for table in (before, after))
    return Compacted(after.dataset.version, len(before.fragments), len(after.fragments), max(had - left, 0), left)


def _plan(freshness: Freshness) -> list[_Group]:
    table = freshness.table
    options: Any = {"target_rows_per_fragment": _target_rows(table), "materialize_deletions_threshold": 0}
    planned = Compaction.plan(table.dataset, options).tasks
    merged = [column for column in table.schema.names if freshness.unmerged(column)]
    tasks = [task for task in planned if _loses_nothing(freshness, merged, task.fragments)]
    # A file of deletions is named after its fragment's id, so that id must stay, and with it all the ids before.
    rewritten = {each.id for task in tasks for each in task.fragments}
    fixed = max((each.id for each in table.fragments if each.deletion_file and each.id not in rewritten), default=-1)
    tasks = [task for task in tasks if task.fragments[0].id > fixed]
    if held := sum(len(task.fragments) for task in planned) - sum(len(task.fragments) for task in tasks):
        say(f"Leaving {counted(held, 'fragment')} alone, since a column is partly done or has failed rows.")
    return [_Group(task) for task in tasks]


def _target_rows(table: Snapshot) -> int:
    """Fragments with fewer rows than this are joined, into ones that are still a single task."""
    rows = sum(each.physical_rows for each in table.fragments)
    return max(1, min(FRAGMENT_ROWS, rows * scale_of(table) * FRAGMENT_BYTES // max(stored_bytes(table), 1)))


def _loses_nothing(freshness: Freshness, merged: list[str], fragments: list[FragmentMetadata]) -> bool:
    table = freshness.table
    if not all(table.identity(each, column) for column in merged for each in fragments):  # its gaps would become nulls
        return False
    for column, provenance in table.provenance.items():
        files = [ColumnFile.parse(table.identity(each, column)) for each in fragments]
        if any(file and file.nonce in provenance.failed for file in files):  # those are recorded by position
            return False
        if len({freshness.follows_from_inputs(each, column) for each in fragments}) > 1:
            return False
    return True


def _commit(table: Snapshot, rewrites: list[Rewrite]) -> int:
    first = min(old[0].id for old, _ in rewrites)
    moved = [(old, new) for old, new in in_order(table.latest(), rewrites) if old[0].id >= first]
    if any(each.deletion_file for _, new in moved for each in new):
        raise Conflict(f"Other writers kept deleting rows of {table.name}. Nothing is lost: compact again later.")
    # With the id 0, Lance assigns the next one.
    groups = [lance.LanceOperation.RewriteGroup(old, [replace(each, id=0) for each in new]) for old, new in moved]
    operation = lance.LanceOperation.Rewrite(groups, [])
    return lance.LanceDataset.commit(
        table.uri, operation, read_version=table.version, commit_message="quintain: compact"
    ).version
