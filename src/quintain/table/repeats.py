"""`repeat`: a SQL expression that says how often each row is read. A fraction decides by a hash of the row's id."""

import numpy as np
import pyarrow as pa

from quintain.errors import QuintainError
from quintain.table.arrow_types import is_number
from quintain.table.expressions import evaluate, id_hashes
from quintain.table.freshness import IncompleteColumnError
from quintain.table.snapshot import Snapshot

Repeat = str | float | None
_MOST_COPIES = 1000
# Up to this many neighbouring rows stay neighbours in their copies, since storage reads them together.
_RUN_ROWS = 256


def copies(table: Snapshot, repeat: Repeat, where: str | None, positions: np.ndarray, seed: int) -> np.ndarray:
    """Returns indices into the ascending `positions`, each as often as `repeat` says, with its copies spread evenly.

    Stored stream states depend on every detail here.
    """
    counts = _counts(table, str(repeat), where, seed)[positions]
    if not counts.any():
        raise QuintainError(f'repeat="{repeat}" leaves no document of {table.name}. Raise it.')
    rows = np.repeat(np.arange(len(counts)), counts)
    numbers = np.arange(len(rows)) - np.repeat(np.cumsum(counts) - counts, counts)
    run = np.clip(len(counts) // 64, 1, _RUN_ROWS)
    places = (rows // run * run + numbers * len(counts) // counts[rows]) % len(counts)
    return rows[np.lexsort((numbers, places))]


def _counts(table: Snapshot, repeat: str, where: str | None, seed: int) -> np.ndarray:
    """Returns the number of copies for each live row of the table; 0 outside the filter."""
    counts, fractions = np.zeros((2, table.dataset.count_rows()))
    try:
        for addresses, values in evaluate(table, repeat, where):
            positions = table.positions_of(addresses)
            fractions[positions], counts[positions] = np.modf(_checked(values))
    except IncompleteColumnError:
        raise
    except QuintainError as error:
        raise QuintainError(f'Cannot use repeat="{repeat}". {error}') from None
    if fractions.any():
        table.field("id", "A repeat with a fraction chooses documents by it.")
        for addresses, shares in id_hashes(table, f"repeat {seed} ", where):
            positions = table.positions_of(addresses)
            counts[positions] += shares < fractions[positions]
    return counts.astype(np.int64)


def _checked(values: pa.ChunkedArray) -> np.ndarray:
    if not (is_number(values.type) or pa.types.is_decimal(values.type)):
        raise QuintainError(f"It gives {values.type}, and must give a number. Use CASE WHEN ... THEN 2 ELSE 1 END.")
    numbers = values.cast(pa.float64(), safe=False).to_numpy()
    if len(wrong := numbers[~((numbers >= 0) & (numbers <= _MOST_COPIES))]):
        found = "null" if np.isnan(wrong[0]) else f"{wrong[0]:g}"
        raise QuintainError(f"It gives {found} for some rows, and must be from 0 to {_MOST_COPIES:,}. Use CASE.")
    return numbers
