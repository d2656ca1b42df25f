"""Which rows an export takes from a table, and how many go into a shard."""

import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from quintain.errors import QuintainError, require_at_least
from quintain.table import filters, roles
from quintain.table.provenance import ROW_ADDRESS, digest
from quintain.table.repeats import Repeat, Repeats, none_left, place_copies
from quintain.table.rows import take_rows
from quintain.table.snapshot import Snapshot

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmg])(i?)b", re.IGNORECASE)
_SAMPLED_ROWS, _MOST_SHARDS = 1024, 100_000


@dataclass(frozen=True, eq=False)
class Rows:
    """Rows in the order to write them: which table each is in, and its address there."""

    tables: np.ndarray
    addresses: np.ndarray

    def __len__(self) -> int:
        return len(self.addresses)

    def __getitem__(self, chosen: slice | np.ndarray) -> "Rows":
        return Rows(self.tables[chosen], self.addresses[chosen])

    def take(self, tables: list[Snapshot], columns: list[str]) -> pa.Table:
        """Reads the rows, wherever they lie."""
        parts = [
            take_rows(tables[number], self.addresses[self.tables == number], columns)
            for number in np.unique(self.tables)
        ]
        places = np.argsort(np.argsort(self.tables, kind="stable"))
        return parts[0] if len(parts) == 1 else pa.concat_tables(parts, promote_options="default").take(places)


def find(table: Snapshot, where: str | None, tokens: str | None, repeat: Repeat, seed: int) -> tuple[Rows, np.ndarray]:
    """Returns the rows to write, each as often as `repeat` says.

    With `tokens`, it leaves out the rows that are null in that column, and returns the others' lengths too.
    """
    counts = tokens and (roles.sibling(table, tokens, "token_count") if roles.of(table, tokens) == "tokens" else None)
    columns: Any = (
        {"length": filters.quote(counts) if counts else f"array_length({filters.quote(tokens)})"} if tokens else []
    )
    with filters.translate_errors(table, where):
        narrowed = filters.all_of([where, tokens and f"{filters.quote(counts or tokens)} IS NOT NULL"])
        found = table.dataset.to_table(
            columns, narrowed, with_row_address=True, fragment_readahead=256, batch_size=65_536
        )
    if not len(found):
        raise QuintainError(
            f'The filter "{where}" matches no row. Loosen it.' if where else f"{table.name} has no rows."
        )
    addresses = np.asarray(found[ROW_ADDRESS])
    order = np.argsort(positions := table.positions_of(addresses), kind="stable")
    if repeats := Repeats.checked(table, repeat, where, seed):
        rows, numbers, places = place_copies(repeats.counts(table, positions[order]))
        if not len(order := order[rows[np.lexsort((numbers, places))]]):
            raise none_left(repeat, table.name)
    lengths = np.asarray(found["length"].fill_null(0), np.int64)[order] if tokens else np.empty(0)
    return Rows(np.zeros(len(order), np.uint16), addresses[order]), lengths


def permutation(count: int, *key: int) -> np.ndarray:
    keys = np.arange(count, dtype=np.uint64) + np.uint64(int(digest(*key)[:16], 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # SplitMix64, a bijection
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return np.argsort(keys)


def parse_size(size: int | str) -> tuple[int, str]:
    """Parses a shard size into an amount, and "rows" or "bytes"."""
    if found := _SIZE.fullmatch(text := str(size).strip()):
        factor = (1024 if found[3] else 1000) ** ("kmg".index(found[2].lower()) + 1)
        amount, unit = int(float(found[1]) * factor), "bytes"
    elif text.isdecimal():
        amount, unit = int(text), "rows"
    else:
        raise QuintainError(f'Cannot read the shard size "{size}". Give a number of rows, or a size such as 500MB.')
    require_at_least(1, shard_size=amount)
    return amount, unit


def rows_per_shard(tables: list[Snapshot], columns: list[str], rows: Rows, size: tuple[int, str]) -> int:
    amount, unit = size
    if unit == "bytes":
        sample = rows[:: -(-len(rows) // _SAMPLED_ROWS)]
        weight = sum(sample[at : at + 128].take(tables, columns).nbytes for at in range(0, len(sample), 128))
        count = max(1, -(-weight * len(rows) // (len(sample) * amount)))
        amount = -(-len(rows) // count)
    if len(rows) > amount * _MOST_SHARDS:
        raise QuintainError(f"That shard size would make over {_MOST_SHARDS:,} shards. Give a larger one, such as 1GB.")
    return amount
