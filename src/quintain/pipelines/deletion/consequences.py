"""Lists what a purge would break, and where else its rows are."""

import os
import re
from collections.abc import Iterator
from typing import Any

from quintain.engine.maintenance.carriers import carried_into, carriers
from quintain.errors import QuintainError
from quintain.progress import counted, listed
from quintain.table import readers
from quintain.table.addresses import among, ids_at
from quintain.table.family import Children
from quintain.table.freshness import Freshness
from quintain.table.parent import Parent
from quintain.table.snapshot import Snapshot

_QUOTES_TEXT = re.compile(r"^search |\b(i?like|contains|strpos|regexp_\w+)\b", re.IGNORECASE)


def consequences(table: Snapshot, ids: list[Any], is_below: bool = False) -> Iterator[str]:
    versions = counted(len(table.dataset.versions()), "version")
    yield f"The {versions} that {table.name} has so far will go, and no stream state saved from them will load."
    if tags := sorted(table.dataset.tags.list()):
        yield f"So will its tags: {listed(tags)}."
    if indices := [each.name for each in table.dataset.describe_indices()]:
        yield f"So will its indices: {listed(indices)}. `quintain search` builds its own again."
    yield from _about_columns(table)
    if not is_below and (parent := Parent.of(table)):
        yield f"Its parent {parent.uri} keeps the rows that these came from. For a takedown, purge those."
    noted = [*readers.load(table.store, "run"), *readers.load(table.store, "export")]
    if lost := [reader["uri"] for reader in noted if not _exists(reader)]:
        yield f"These were made from it, and are no longer there: {listed(lost)}. If moved, they may hold the rows."
    for run in filter(_exists, readers.load(table.store, "run")):
        yield f"The run {run['uri']} will not resume, trace or validate. Its model may have learnt from these rows."
    for export in filter(_exists, readers.load(table.store, "export")):
        try:
            if count := len(among(table.at(export["version"]), "id", ids, export["where"])):
                holds = "may hold" if export["sampled"] else "holds"
                yield f"The export {export['uri']} {holds} {count:,} of these rows. Remove it, and export again."
        except (QuintainError, ValueError):  # its version is gone, or the table has no ids
            yield f"The export {export['uri']} may hold these rows. Remove it, and export again."
    children = Children.of(table)
    for uri in children.lost:
        yield f"The child table {uri} cannot be reached, so it will not be purged."
    for uri in children.unfinished:
        yield f"The unfinished expand into {uri} will start again."
    for child in children.tables:
        if carried := carried_into(child, table):
            yield f"All rows of {child.name} will go until you expand again: they were made from {listed(carried)}."
        yield from consequences(child, ids_at(child, among(child, "parent_id", ids)), is_below=True)


def _about_columns(table: Snapshot) -> Iterator[str]:
    freshness, made = Freshness(table), table.provenance.items()
    stale = [
        name
        for name, provenance in made
        if not provenance.whole_table
        and any(
            table.identity(each, name) and not freshness.follows_from_inputs(each, name) for each in table.fragments
        )
    ]
    if stale:
        yield f"Run `quintain refresh` first, or {listed(stale)} must be computed again for many rows."
    if carrying := carriers(table):
        yield f"{listed(carrying)} may hold text from other rows, and will be empty until `quintain refresh`."
    if quoting := [name for name, each in made if _QUOTES_TEXT.search(" ".join([*each.command, *each.where]))]:
        yield f"The query that made {listed(quoting)} stays in the table. If it quotes these rows, drop that first."


def _exists(reader: dict[str, Any]) -> bool:
    return "://" in reader["uri"] or os.path.exists(reader["uri"])
