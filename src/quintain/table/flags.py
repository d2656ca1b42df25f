"""Tells a reader how many flagged rows, such as duplicates, its filter lets through."""

from quintain.progress import counted, say
from quintain.table import filters
from quintain.table.snapshot import Snapshot

# Each table version and filter that has been looked at.
_noted: set[tuple[str, int, str | None]] = set()


def note_flagged(table: Snapshot, where: str | None) -> None:
    if (key := (table.uri, table.version, where)) in _noted:
        return
    _noted.add(key)
    for column, provenance in table.provenance.items():
        if provenance.role == "flag":
            with filters.translate_errors(table, where):
                count = table.dataset.count_rows(filters.narrowed(where, name := filters.name(column)))
            if count:
                rows = counted(count, "row")
                say(f"Note: {rows} flagged in {name} will be read. To leave them out, add to your filter: NOT {name}")
