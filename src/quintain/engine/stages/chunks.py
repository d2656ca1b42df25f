"""Cuts a table's rows into chunks, one for each task of a shuffle. The cuts do not depend on the cluster."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from quintain.table.rows import read_span
from quintain.table.snapshot import Snapshot

# A row's position is its place among all physical rows, deleted ones too. Users' columns cannot have this name.
POSITION = "_rowoffset"
FEWEST_ROWS, _MOST_ROWS = 32_768, 262_144
_MOST_BYTES = 64_000_000


@dataclass(frozen=True)
class Chunks:
    # The fragments' ids in the table's order; the position at which each begins, and the end.
    fragments: np.ndarray
    bounds: np.ndarray
    # The positions in a chunk.
    size: int

    @classmethod
    def of(cls, table: Snapshot, columns: Sequence[str] = ()) -> "Chunks":
        """`columns` are those that will be read, if they may be large."""
        bounds = np.cumsum([0, *(each.physical_rows for each in table.fragments)])
        size = int(np.clip(bounds[-1] // 64, FEWEST_ROWS, _MOST_ROWS))
        if columns and (stored := sum(table.column_bytes[column] for column in columns)):
            size = max(1, min(size, int(bounds[-1]) * _MOST_BYTES // stored))
        return cls(np.array([each.id for each in table.fragments]), bounds, size)

    @property
    def rows(self) -> int:
        return int(self.bounds[-1])

    def __len__(self) -> int:
        return -(-self.rows // self.size)

    def start_of(self, fragment_id: int) -> int:
        return int(self.bounds[np.flatnonzero(self.fragments == fragment_id)[0]])

    def addresses(self, positions: np.ndarray) -> np.ndarray:
        places = np.searchsorted(self.bounds, positions, "right") - 1
        return (self.fragments[places].astype(np.uint64) << np.uint64(32)) | (positions - self.bounds[places]).astype(
            np.uint64
        )

    def read(
        self, table: Snapshot, chunk: int, columns: Sequence[str], where: str | None, only: np.ndarray | None = None
    ) -> pa.Table:
        return self.read_range(table, chunk * self.size, min((chunk + 1) * self.size, self.rows), columns, where, only)

    def cut_by_size(self, table: Snapshot, column: str, most_bytes: int) -> np.ndarray:
        """Returns the positions that cut the rows into ranges with about equally many stored bytes, and the end."""
        ids = set(table.field_ids[column])
        sizes = [
            sum(f.file_size_bytes or 0 for f in each.files if not ids.isdisjoint(f.fields)) for each in table.fragments
        ]
        totals = np.cumsum([0, *(max(size, 1) for size in sizes)])
        inner = np.interp(np.linspace(0, totals[-1], -(-totals[-1] // most_bytes) + 1), totals, self.bounds)
        return np.unique([0, *inner.astype(np.int64), self.rows])

    def read_range(
        self,
        table: Snapshot,
        start: int,
        stop: int,
        columns: Sequence[str],
        where: str | None,
        only: np.ndarray | None = None,
    ) -> pa.Table:
        """Reads the live rows that match `where` and are among the positions `only`, in order, with `POSITION`."""
        schema = pa.schema([(POSITION, pa.int64()), *((column, table.field(column).type) for column in columns)])
        batches = []
        for place in range(np.searchsorted(self.bounds, start, "right") - 1, np.searchsorted(self.bounds, stop)):
            id, first, end = int(self.fragments[place]), int(self.bounds[place]), int(self.bounds[place + 1])
            wanted = np.full(end - first, only is None and not where)
            if only is not None:
                wanted[only[(first <= only) & (only < end)] - first] = True
            elif where:
                wanted[table.offsets(id, where)] = True
            span = max(start, first) - first, min(stop, end) - first
            for offsets, values in read_span(table, id, *span, columns, {}) if wanted.any() else ():
                batch = pa.record_batch([first + offsets, *(values[column] for column in columns)], schema=schema)
                batches.append(batch.filter(wanted[offsets]))
        return pa.Table.from_batches(batches, schema)
