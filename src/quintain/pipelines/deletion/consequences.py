"""Lists what a purge would break, and where else its rows are."""

import os
from collections.abc import Iterator
from typing import Any

from quintain.engine.expand.following import children_of
from quintain.errors import QuintainError
from quintain.pipelines.deletion.choice import among, ids_at
from quintain.progress import counted, listed
from quintain.table import readers
from quintain.table.snapshot import Snapshot


def consequences(table: Snapshot, ids: list[Any]) -> Iterator[str]:
    versions = counted(len(table.dataset.versions()), "version")
    yield f"The {versions} that {table.name} has so far will go, and no stream state saved from them will load."
    if tags := sorted(table.dataset.tags.list()):
        yield f"So will its tags: {listed(tags)}."
    if indices := [each.name for each in table.dataset.describe_indices()]:
        yield f"So will its indices: {listed(indices)}. `quintain search` builds its own again."
    for run in filter(_exists, readers.load(table.store, "run")):
        yield f"The run {run['uri']} will not resume, trace or validate. Its model may have learnt from these rows."
    for export in filter(_exists, readers.load(table.store, "export")):
        try:
            if count := len(among(table.at(export["version"]), "id", ids, export["where"])):
                holds = "may hold" if export["sampled"] else "holds"
                yield f"The export {export['uri']} {holds} {count:,} of these rows. Remove it, and export again."
        except (QuintainError, ValueError):  # its version is gone, or the table has no ids
            yield f"The export {export['uri']} may hold these rows. Remove it, and export again."
    for child in children_of(table):
        yield from consequences(child, ids_at(child, among(child, "parent_id", ids)))


def _exists(reader: dict[str, Any]) -> bool:
    return "://" in reader["uri"] or os.path.exists(reader["uri"])
