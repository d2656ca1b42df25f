"""Drops columns, or gives up the backfills that have not finished making them."""

from collections.abc import Sequence

from quintain.engine.backfill import checkpoints
from quintain.errors import QuintainError
from quintain.table import filters
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


def drop(table: Location, columns: Sequence[str], unfinished_only: bool = False) -> int:
    """Returns the table's version afterwards."""
    snapshot = Snapshot(table)
    pending = [each for each in checkpoints.load(snapshot.store) if each.columns.intersection(columns)]
    for column in columns:
        if not any(column in each.columns for each in pending) and not snapshot.store.list(checkpoints.scratch(column)):
            snapshot.field(column)
    stored = [] if unfinished_only else [column for column in snapshot.schema.names if column in columns]
    if needy := [
        c for c, provenance in snapshot.provenance.items() if c not in stored and set(provenance.reads) & set(stored)
    ]:
        raise QuintainError(
            f"{', '.join(needy)} would be stale for good without {', '.join(stored)}. Drop them too, or keep it."
        )
    if len(stored) == len(snapshot.schema):
        raise QuintainError("A table must keep at least one column. To remove the table, delete its folder.")
    # One task's other results are of no use without these: they may have been computed from them.
    checkpoints.discard(snapshot.store, pending)
    for column in columns:
        checkpoints.discard_scratch(snapshot.store, column)
    if stored:
        snapshot.dataset.drop_columns([filters.quote(column) for column in stored])
    return snapshot.dataset.version
