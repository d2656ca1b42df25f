"""The rows that an ablation's runs leave out, as a file of row positions for each table and token column."""

import numpy as np

from quintain.errors import QuintainError, require_format
from quintain.table.provenance import digest
from quintain.table.store import Store

FORMAT = 1


def save(folder: str, table: str, column: str, positions: list[int]) -> None:
    Store(folder).write_json(f"{digest(table, column)}.json", {"format": FORMAT, "positions": positions})


def load(folder: str, table: str, column: str) -> np.ndarray:
    if (record := Store(folder).read_json(path := f"{digest(table, column)}.json")) is None:
        raise QuintainError(f"{folder}/{path} is gone, which lists the rows that this run leaves out. Restore it.")
    require_format(record, FORMAT, f"{folder}/{path}")
    return np.array(record["positions"], np.int64)
