"""Joins small fragments and sheds deleted rows, while the columns that were current stay current.

Lance does the rewriting. Its new files are not named after keys, so for each column that was current in
all the fragments that went into one, a voucher is stored, before the commit, that says so.

Lance orders fragments by id and gives new ones the highest. So that rows keep their order, the fragments after a
rewritten one get new ids too, with the files that they have.
"""

import secrets
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import lance
from lance.commit import CommitConflictError
from lance.fragment import FragmentMetadata
from lance.optimize import Compaction

from quintain import commands
from quintain.engine.backfill.spans import TASK_BYTES, TASK_ROWS
from quintain.engine.executors.workers import Workers
from quintain.engine.maintenance.status import unfinished
from quintain.errors import QuintainError
from quintain.progress import Progress, counted, say
from quintain.table.freshness import MERGED, VOUCHER_FORMAT, VOUCHERS, Freshness, voucher
from quintain.table.provenance import ColumnFile
from quintain.table.snapshot import Snapshot, identity, paths_by_field
from quintain.table.store import Location


@dataclass(frozen=True)
class Compacted:
    version: int
    fragments_before: int
    fragments_after: int


@dataclass
class _Rewrite:
    uri: str
    version: int
    _table: Snapshot | None = None

    def __call__(self, task: Any) -> Any:
        self._table = self._table or Snapshot(self.uri, self.version)
        with self._table.store.writing("data/"):
            return task.execute(self._table.dataset)


def compact(table: Location, *, workers: int | None = None, address: str | None = None) -> Compacted:
    before = Snapshot(table)
    if pending := unfinished(before):
        columns = [each["columns"][0] for each in pending]
        giving_up = commands.shell("drop", before.name, *dict.fromkeys(columns), unfinished=True)
        raise QuintainError(
            f"The backfill of {', '.join(columns)} is running or interrupted, and compacting would waste its "
            f"checkpoints. Finish it, or give it up with: {giving_up}"
        )
    freshness = Freshness(before)
    tasks = _plan(freshness)
    if not tasks:
        return Compacted(before.version, len(before.fragments), len(before.fragments))
    rewrites = []
    with Progress("compact", sum(each.num_rows for task in tasks for each in task.fragments), "rows") as progress:
        pool = Workers(workers, address, written=(before.uri,))
        for task, rewrite in pool.run(_Rewrite(before.uri, before.version), deque(tasks)):
            rewrites.append(rewrite)
            progress.advance(sum(each.num_rows for each in task.fragments))
    rewrites.sort(key=lambda rewrite: rewrite.original_fragments[0].id)
    merged = list(filter(freshness.is_merged, before.schema.names))
    _save(before, (each for rewrite in rewrites for each in _vouchers(freshness, merged, rewrite)))
    try:
        renumbered = _commit(before, rewrites)
    except CommitConflictError:
        raise _changed_meanwhile(before) from None
    after = before.at(None)
    _save(before, _whole_table_vouchers(freshness, after, rewrites))
    if renumbered and after.dataset.describe_indices():  # which cover none of the fragments with new ids
        after.dataset.optimize.optimize_indices()
    return Compacted(after.dataset.version, len(before.fragments), len(after.fragments))


def _plan(freshness: Freshness) -> list[Any]:
    table = freshness.table
    options: Any = {"target_rows_per_fragment": _target_rows(table), "materialize_deletions_threshold": 0}
    planned = Compaction.plan(table.dataset, options).tasks
    merged = [column for column in table.schema.names if freshness.unmerged(column)]
    tasks = [task for task in planned if _loses_nothing(freshness, merged, task.fragments)]
    # A file of deletions is named after its fragment's id, so that must stay, and with it all fragments before.
    rewritten = {each.id for task in tasks for each in task.fragments}
    fixed = max((each.id for each in table.fragments if each.deletion_file and each.id not in rewritten), default=-1)
    tasks = [task for task in tasks if task.fragments[0].id > fixed]
    if held := sum(len(task.fragments) for task in planned) - sum(len(task.fragments) for task in tasks):
        say(f"Leaving {counted(held, 'fragment')} alone, since a column is partly done or has failed rows.")
    return tasks


def _commit(table: Snapshot, rewrites: list[Any]) -> bool:
    """Returns whether other fragments had to get new ids."""
    dataset = table.at(table.version).dataset  # a copy, which the commit moves on
    rewritten = {each.id for rewrite in rewrites for each in rewrite.original_fragments}
    later = [each for each in table.latest().fragments if each.id > min(rewritten) and each.id not in rewritten]
    if not later:
        Compaction.commit(dataset, rewrites)
        return False
    if any(each.deletion_file for each in later):
        raise _changed_meanwhile(table)
    group = lance.LanceOperation.RewriteGroup
    groups = [group(each.original_fragments, each.new_fragments) for each in rewrites]
    groups += [group([each], [replace(each, id=0)]) for each in later]  # Lance assigns the id
    operation = lance.LanceOperation.Rewrite(sorted(groups, key=lambda each: next(iter(each.old_fragments)).id), [])
    lance.LanceDataset.commit(dataset, operation, read_version=table.version, commit_message="quintain: compact")
    return True


def _changed_meanwhile(table: Snapshot) -> QuintainError:
    return QuintainError(f"Another writer changed {table.name} meanwhile. Nothing is lost: compact again.")


def _target_rows(table: Snapshot) -> int:
    """Fragments under this are joined, into ones that are still a single task."""
    size = sum(file.file_size_bytes or 0 for each in table.fragments for file in each.files)
    rows = sum(each.physical_rows for each in table.fragments)
    return max(1, min(TASK_ROWS // 2, rows * (TASK_BYTES // 3) // max(size, 1)))


def _loses_nothing(freshness: Freshness, merged: list[str], fragments: list[FragmentMetadata]) -> bool:
    table = freshness.table
    if not all(table.identity(each, column) for column in merged for each in fragments):  # its gaps would become nulls
        return False
    for column, provenance in table.provenance.items():
        files = [ColumnFile.parse(table.identity(each, column)) for each in fragments]
        if any(file and file.nonce in provenance.failed for file in files):  # those are recorded by position
            return False
        if len({each.id in freshness.gaps(column) for each in fragments}) > 1:
            return False
    return True


def _vouchers(freshness: Freshness, merged: list[str], rewrite: Any) -> Iterable[str]:
    table = freshness.table
    for fragment in rewrite.new_fragments:
        paths = paths_by_field(fragment)
        identities = {column: identity(paths, ids) for column, ids in table.field_ids.items()}
        yield from (voucher(identities[column], MERGED) for column in merged)
        for column, provenance in table.provenance.items():
            if not provenance.whole_table and rewrite.original_fragments[0].id not in freshness.gaps(column):
                key = provenance.key(fragment.physical_rows, [identities[read] for read in provenance.reads], "")
                yield voucher(identities[column], key)


def _whole_table_vouchers(before: Freshness, after: Snapshot, rewrites: list[Any]) -> Iterable[str]:
    """These keys cover the ids that the commit gave the new fragments, so they cannot be known before it."""
    table, freshness = before.table, Freshness(after)
    gone = {each.id for rewrite in rewrites for each in rewrite.original_fragments}
    expected = [each for each in table.fragments if each.id not in gone]
    expected += [each for rewrite in rewrites for each in rewrite.new_fragments]

    def contents(fragments: list[FragmentMetadata]) -> list[Any]:
        return sorted((sorted(paths_by_field(each).items()), each.num_rows) for each in fragments)

    if contents(expected) == contents(after.fragments) and after.provenance == table.provenance:  # nobody else wrote
        for column, provenance in table.provenance.items():
            if provenance.whole_table and not before.gaps(column):
                yield from (
                    voucher(after.identity(each, column), freshness.key(provenance, each)) for each in after.fragments
                )


def _save(table: Snapshot, vouchers: Iterable[str]) -> None:
    if listed := list(vouchers):
        table.store.write_json(
            f"{VOUCHERS}/{secrets.token_hex(16)}.json", {"format": VOUCHER_FORMAT, "vouchers": listed}
        )
