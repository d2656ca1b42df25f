"""Drops columns, or gives up the backfills that have not finished making them."""

from collections.abc import Sequence

from quintain.engine.backfill import results
from quintain.engine.stages import saved_calls, scratch
from quintain.errors import QuintainError
from quintain.table import filters, indices
from quintain.table.freshness import Freshness
from quintain.table.retries import with_restarts
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


def drop(table: Location, columns: Sequence[str], unfinished_only: bool = False) -> int:
    """Returns the table's version afterwards."""
    first = Snapshot(table)
    return with_restarts(first.uri, lambda: _drop(first.at(None), columns, unfinished_only))


def _drop(snapshot: Snapshot, columns: Sequence[str], unfinished_only: bool) -> int:
    # A UDF's saved calls are filed under its first column.
    firsts = {column: each["columns"][0] for each in saved_calls.load(snapshot.store) for column in each["columns"]}
    folders = {
        column: (scratch.folder_of(column), saved_calls.folder_of(firsts.get(column, column))) for column in columns
    }
    scratch_files = {
        column: [path for each in own for path in snapshot.store.list(each)] for column, own in folders.items()
    }
    pending = [each for each in results.load(snapshot.store) if each.columns.intersection(columns)]
    for column in columns:
        if not any(column in each.columns for each in pending) and not scratch_files[column]:
            snapshot.field(column)
    stored = [] if unfinished_only else [column for column in snapshot.schema.names if column in columns]
    freshness, needy = Freshness(snapshot), []
    for column, provenance in snapshot.provenance.items():
        if column in stored or set(provenance.reads).isdisjoint(stored):
            continue
        if not provenance.keeps_without or provenance.keeps_without in set(snapshot.schema.names) - set(stored):
            needy.append(column)
        elif freshness.gaps(column):
            raise QuintainError(
                f'Some rows still need "{provenance.keeps_without}" for "{column}". '
                f"First run: {freshness.remedy(column)}"
            )
    if needy:
        raise QuintainError(
            f"{', '.join(needy)} would be stale for good without {', '.join(stored)}. Drop them too, or keep it."
        )
    if len(stored) == len(snapshot.schema):
        raise QuintainError("A table must keep at least one column. To remove the table, delete its folder.")
    # One task's other results are of no use without these: they may have been computed from them.
    snapshot.store.delete_all(each.checkpoint.path for each in pending)
    snapshot.store.delete_all(path for paths in scratch_files.values() for path in paths)
    if stored:
        indices.forget(snapshot, stored)
        snapshot.dataset.drop_columns([filters.quote(column) for column in stored])
    return snapshot.dataset.version
