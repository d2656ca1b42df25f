"""The documents that a stream reads: which rows they are and how long, without reading a token."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from quintain.errors import QuintainError
from quintain.streaming.order import SLAB, index_type
from quintain.streaming.source import Origin
from quintain.table import filters
from quintain.table.freshness import Freshness
from quintain.table.provenance import ROW_ADDRESS
from quintain.table.snapshot import Snapshot


@dataclass(frozen=True)
class Documents:
    # Where each stands among the table's rows, as `take` counts them.
    positions: np.ndarray
    lengths: np.ndarray
    # How many images each has; None for a table without images.
    images: np.ndarray | None

    def take(self, chosen: np.ndarray) -> "Documents":
        return Documents(
            self.positions[chosen], self.lengths[chosen], self.images if self.images is None else self.images[chosen]
        )

    def digest(self) -> str:
        state = hashlib.sha256()
        for array, stored in ((self.positions, "<i8"), (self.lengths, "<i4"), (self.images, "<i4")):
            for start in range(0, 0 if array is None else len(array), SLAB):
                state.update(np.asarray(array)[start : start + SLAB].astype(stored).data)
        return state.hexdigest()


def find_documents(table: Snapshot, origin: Origin) -> Documents:
    """The rows that match the filter and whose tokens are not null."""
    counts = [origin.n_tokens or origin.column, *filter(None, [origin.n_images])]
    Freshness(table).require_complete([origin.column, *counts, *filter(None, [origin.assistant_mask])], origin.where)
    # Pages that are never written take no memory, so a narrow filter pays only for its own rows.
    rows, found = table.dataset.count_rows(), 0
    positions, numbers = np.empty(rows, index_type(rows)), np.empty((len(counts), rows), np.int32)
    with filters.translate_errors(table, origin.where):
        for slab in _slabs(table, origin, counts):
            positions[found : found + len(slab)] = table.positions_of(np.asarray(slab[ROW_ADDRESS]))
            for name, values in zip(counts, numbers, strict=True):
                values[found : found + len(slab)] = slab[name]
            found += len(slab)
    for name, values in zip(counts, numbers[:, :found], strict=True):
        if values.min(initial=0) < 0:
            raise QuintainError(f'Column "{name}" has negative counts. Mend or drop it.')
    documents = Documents(positions[:found], numbers[0, :found], numbers[1, :found] if origin.n_images else None)
    if (documents.positions[1:] < documents.positions[:-1]).any():  # an index may answer in any order
        return documents.take(np.argsort(documents.positions))
    return documents


def _slabs(table: Snapshot, origin: Origin, counts: list[str]) -> Iterator[pa.Table]:
    batches, rows = [], 0
    for batch in table.dataset.to_batches(
        counts,
        filters.all_of([origin.where]),
        with_row_address=True,
        batch_size=65_536 if origin.n_tokens else 1024,
        fragment_readahead=256 if origin.n_tokens else 4,
    ):
        columns = {name: batch[name] for name in batch.schema.names}
        if not origin.n_tokens:
            columns[origin.column] = batch[origin.column].value_lengths()
        if origin.n_images:
            columns[origin.n_images] = batch[origin.n_images].fill_null(0)
        batches.append(pa.record_batch(columns).drop_null())
        if (rows := rows + len(batches[-1])) >= SLAB:
            yield pa.Table.from_batches(batches)
            batches, rows = [], 0
    if rows:
        yield pa.Table.from_batches(batches)
