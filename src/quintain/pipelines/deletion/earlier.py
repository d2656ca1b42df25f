"""Finds, in a table's older versions, the rows that a purge names and that were deleted or overwritten since."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from quintain.errors import QuintainError
from quintain.pipelines.deletion.choice import Choice
from quintain.table.addresses import among, ids_at, values_at
from quintain.table.snapshot import Snapshot
from quintain.table.takedowns import document_columns, hashes_at

# Lance's operations that can put other values in a row's place.
_OVERWRITING = "Update", "Overwrite", "DataReplacement", "Restore"


@dataclass(frozen=True)
class Earlier:
    table: Snapshot
    rows: np.ndarray
    # Whether they were overwritten, so that a row with the same id may live on with another text.
    is_updated: bool


def find_earlier(table: Snapshot, choice: Choice, text_column: str) -> Iterator[Earlier]:
    """Yields the chosen rows of each version after which Quintain or Lance removed some of them."""
    versions: list[Any] = table.dataset.versions()
    for before, after in pairwise(versions):
        transaction = table.dataset.read_transaction(after["version"])
        is_updated = transaction is not None and type(transaction.operation).__name__ in _OVERWRITING
        has_fewer = int(after["metadata"]["total_rows"]) < int(before["metadata"]["total_rows"])
        if is_updated or has_fewer or after["version"] > before["version"] + 1:
            then, later = table.at(before["version"]), table.at(after["version"])
            with suppress(QuintainError):  # that version lacks a column that the choice reads
                if not choice.where:
                    choice.check(then)
                rows = choice.find(then)
                if is_updated or not has_fewer or after["version"] > before["version"] + 1:
                    rows, is_updated = _without_survivors(then, rows, later, text_column), True
                else:
                    rows = np.setdiff1d(rows, _live(later))
                if len(rows):
                    yield Earlier(then, rows, is_updated)


def _live(table: Snapshot) -> np.ndarray:
    return np.asarray(table.dataset.to_table([], with_row_address=True)[0])


def _without_survivors(then: Snapshot, rows: np.ndarray, later: Snapshot, text_column: str) -> np.ndarray:
    """Leaves out the rows that live on with the same documents, since only another column was corrected."""
    if not len(rows):
        return rows
    columns = [name for name in document_columns(then, text_column) if name in later.schema.names]
    has_ids = "id" in then.schema.names and "id" in later.schema.names

    def documents(table: Snapshot, addresses: np.ndarray) -> list[tuple[Any, ...]]:
        hashes = hashes_at(table, addresses, columns)
        ids = [id for part in values_at(table, addresses, "id") for id in part.to_pylist()] if has_ids else None
        return list(zip(ids or [None] * len(addresses), *(hashes[column] for column in columns), strict=True))

    surviving = set(documents(later, among(later, "id", ids_at(then, rows)) if has_ids else _live(later)))
    return rows[np.array([document not in surviving for document in documents(then, rows)], bool)]
