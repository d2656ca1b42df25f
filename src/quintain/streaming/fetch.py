"""Reads windows of lines from a table, with one `take`."""

import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from quintain.errors import QuintainError
from quintain.packers.concat import ranges
from quintain.streaming.order import Line
from quintain.streaming.source import Origin
from quintain.streaming.supply import Supply
from quintain.table.snapshot import Snapshot
from quintain.table.store import with_retries


def fetch(table: Snapshot, supply: Supply, wanted: Sequence[tuple[Line, int]]) -> list[np.ndarray]:
    """Each window's tokens, start and end tokens included. A token that is no target is given as `~id`."""
    origin = supply.origin
    found = [_places(line, np.array([w for _, w in same])) for line, same in itertools.groupby(wanted, lambda w: w[0])]
    counts, documents, first, stop = map(np.concatenate, zip(*found, strict=True))
    # In the table's order, so that Lance reads neighbouring rows in one request.
    rows, places = np.unique(documents, return_inverse=True)
    columns = [origin.column, *filter(None, [origin.assistant_mask])]
    positions = pa.array(supply.documents.positions[rows], pa.int64())
    taken = with_retries(table.uri, lambda: table.dataset.take(positions, columns))
    lengths = supply.documents.lengths[rows].astype(np.int64)
    values = _checked(origin, taken[0].chunk(0), lengths)
    specials = np.array([supply.bos_id or 0, supply.eos_id], np.int32)
    if origin.assistant_mask:
        values, specials = np.where(_mask(origin, taken[1].chunk(0), lengths), values, ~values), ~specials

    # Each place is three slices of one array: the start token, the document's own tokens, the end token.
    opening = int(supply.bos_id is not None)
    first, stop = first - opening, stop - opening
    starts, sizes = np.empty((2, len(documents), 3), np.int64)
    starts[:] = len(values), 0, len(values) + 1
    starts[:, 1] = (np.cumsum(lengths) - lengths)[places] + np.maximum(first, 0)
    sizes[:, 0], sizes[:, 2] = first < 0, stop > lengths[places]
    sizes[:, 1] = stop - first - sizes[:, 0] - sizes[:, 2]
    slices = pa.LargeListViewArray.from_arrays(starts.ravel(), sizes.ravel(), np.concatenate([values, specials]))
    # One array a window, so that a window which is kept does not keep the whole take.
    return [slices[3 * a : 3 * b].flatten().to_numpy() for a, b in itertools.pairwise([0, *np.cumsum(counts).tolist()])]


def _places(line: Line, windows: np.ndarray) -> tuple[np.ndarray, ...]:
    """How many places each window has; and of each place, its document and the stretch of that."""
    counts = line.windows[windows + 1] - line.windows[windows]
    places = ranges(line.windows[windows], counts)
    first = np.zeros_like(places) if line.skips is None else line.skips[places]
    return counts, line.documents[places], first, first + line.bounds[places + 1] - line.bounds[places]


def _checked(origin: Origin, lists: pa.Array, lengths: np.ndarray) -> np.ndarray:
    if lists.null_count or not np.array_equal(lists.value_lengths(), lengths):
        raise QuintainError(
            f'Column "{origin.n_tokens}" does not give the lengths of the lists in "{origin.column}". Mend it, or '
            "drop it to have the lists measured."
        )
    if not (values := lists.flatten()).null_count:
        ids = values.to_numpy()
        if ids.min(initial=0) >= 0 and (ids.dtype == np.int32 or int(ids.max(initial=0)) < 2**31):
            return ids.astype(np.int32, copy=False)
    raise QuintainError(f'Column "{origin.column}" has token ids that are null, negative or beyond 31 bits. Mend them.')


def _mask(origin: Origin, lists: pa.Array, lengths: np.ndarray) -> np.ndarray:
    if lists.null_count or not np.array_equal(lists.value_lengths(), lengths):
        raise QuintainError(f'Column "{origin.assistant_mask}" must have one value for each token. Mend or drop it.')
    return lists.flatten().cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False)
