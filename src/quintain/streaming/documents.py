"""The documents that a stream reads: which rows they are and how long, without reading a token."""

import hashlib
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from quintain.errors import QuintainError
from quintain.table import filters
from quintain.table.freshness import Freshness
from quintain.table.provenance import ROW_ADDRESS
from quintain.table.snapshot import Snapshot


@dataclass(frozen=True)
class Documents:
    version: int
    # Where each stands among the table's rows, as `take` counts them.
    positions: np.ndarray
    lengths: np.ndarray
    # The column that the lengths came from.
    lengths_column: str
    digest: str


def require_tokens(table: Snapshot, column: str) -> None:
    fix = f"To make tokens, run: quintain tokenize {table.name}"
    kind = table.field(column, fix).type
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind)
    if not (is_list and pa.types.is_integer(kind.value_type)):
        raise QuintainError(f'Column "{column}" holds {kind}, not lists of token ids. {fix}')


def _lengths_column(table: Snapshot, column: str) -> str:
    """The column of token counts that belongs to `column`, or `column` itself if there is none."""
    name = column.removesuffix("input_ids") + "n_tokens"
    if not column.endswith("input_ids") or name not in table.schema.names:
        return column
    ours, theirs = table.provenance.get(column), table.provenance.get(name)
    together = (ours and ours.fingerprint) == (theirs and theirs.fingerprint)
    return name if together and pa.types.is_integer(table.field(name).type) else column


def find_documents(table: Snapshot, column: str, where: str | None) -> Documents:
    """The rows that match `where` and whose tokens are not null."""
    source = _lengths_column(table, column)
    Freshness(table).require_whole([column, source], where)
    addresses, lengths = [np.empty(0, np.uint64)], [np.empty(0, np.int32)]
    counted = source != column
    with filters.blaming(table, where):
        for batch in table.dataset.to_batches(
            [source],
            filters.all_of([where]),
            with_row_address=True,
            batch_size=65_536 if counted else 1024,
            fragment_readahead=256 if counted else 4,
        ):
            batch = batch.drop_null()
            addresses.append(np.asarray(batch[ROW_ADDRESS]))
            lengths.append(np.asarray(batch[source] if counted else batch[source].value_lengths(), np.int32))
    positions, sizes = table.positions_of(np.concatenate(addresses)), np.concatenate(lengths)
    if (np.diff(positions) < 0).any():  # an index may answer in any order
        order = np.argsort(positions)
        positions, sizes = positions[order], sizes[order]
    if len(sizes) and sizes.min() < 0:
        raise QuintainError(f'Column "{source}" has negative lengths. Mend or drop it.')
    state = hashlib.sha256(positions.astype("<i8", copy=False).data)
    state.update(sizes.astype("<i4", copy=False).data)
    return Documents(table.version, positions, sizes, source, state.hexdigest())
