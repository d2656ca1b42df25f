"""Tells a reader how many flagged rows, such as duplicates, its filter lets through."""

from collections.abc import Callable

from quintain.progress import counted, say
from quintain.table import filters
from quintain.table.snapshot import Snapshot

# Each table version and filter that has been looked at.
_noted: set[tuple[str, int, str | None]] = set()


def count_flagged(table: Snapshot, where: str | None) -> dict[str, int]:
    names = [filters.name(column) for column, provenance in table.provenance.items() if provenance.role == "flag"]
    with filters.translate_errors(table, where):
        return {name: table.dataset.count_rows(filters.narrowed(where, name)) for name in names}


def note_flagged(
    table: Snapshot, where: str | None, count: Callable[[Snapshot, str | None], dict[str, int]] = count_flagged
) -> None:
    if (key := (table.uri, table.version, where)) in _noted:
        return
    _noted.add(key)
    for name, number in count(table, where).items():
        if number:
            rows = counted(number, "row")
            say(f"Note: {rows} flagged in {name} will be read. To leave them out, add to your filter: NOT {name}")
