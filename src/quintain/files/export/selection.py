"""What an export takes from a table: which columns, which rows in which order, and how many to a shard."""

import re
from collections.abc import Sequence

import numpy as np

from quintain.errors import QuintainError, require_at_least
from quintain.files.export.shards import Framing
from quintain.table import filters, roles
from quintain.table.provenance import ROW_ADDRESS, digest
from quintain.table.snapshot import Snapshot

_SIZE = re.compile(r"(\d+(?:\.\d+)?) ?([kmg])(i?)b", re.IGNORECASE)
_SAMPLED_ROWS, _MOST_SHARDS = 1024, 100_000


def default_columns(table: Snapshot) -> list[str]:
    """Leaves out intermediate columns, such as the hashes that `dedup` matches by."""
    return [name for name in table.schema.names if roles.of(table, name) != "intermediate"]


def framing_of(table: Snapshot, columns: Sequence[str], eos_id: int | None) -> Framing:
    if len(columns) != 1:
        raise QuintainError("Megatron's files hold one column of tokens. Name just that with --columns.")
    table.require_tokens(column := columns[0])
    details = table.details(column)
    if details.get("chat"):
        raise QuintainError(
            f'Column "{column}" holds conversations, and Megatron\'s files have no place for their masks or images. '
            "Export them as Parquet."
        )
    if (eos_id := details.get("eos_id") if eos_id is None else eos_id) is None:
        raise QuintainError(f'Column "{column}" does not record its end-of-text token. Give it with --eos-id.')
    if not 0 <= eos_id < 2**31:
        raise QuintainError(f"eos_id must be a token's id, not {eos_id}.")
    small = max(details.get("vocab_size", 2**31), eos_id) < 65_500  # where Megatron draws the line
    return Framing("uint16" if small else "int32", eos_id, details.get("bos_id"))


def addresses(table: Snapshot, where: str | None, tokens: str | None, seed: int | None) -> np.ndarray:
    """Returns the addresses of the rows to write, shuffled if there is a seed. Null `tokens` are left out."""
    if tokens and roles.of(table, tokens) == "tokens":  # whose counts are far quicker to read
        tokens = roles.sibling(table, tokens, "token_count") or tokens
    with filters.translate_errors(table, where):
        narrowed = filters.all_of([where, tokens and f"{filters.quote(tokens)} IS NOT NULL"])
        scanner = table.dataset.scanner([], narrowed, with_row_address=True, fragment_readahead=256, batch_size=65_536)
        found = np.asarray(scanner.to_table()[ROW_ADDRESS])
    if not len(found):
        raise QuintainError(
            f'The filter "{where}" matches no row. Loosen it.' if where else f"{table.name} has no rows."
        )
    found = found[np.argsort(table.positions_of(found), kind="stable")]
    if seed is None:
        return found
    keys = np.arange(len(found), dtype=np.uint64) + np.uint64(int(digest(seed)[:16], 16))
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):  # SplitMix64, a bijection
        keys = (keys ^ (keys >> np.uint64(shift))) * np.uint64(factor)
    return found[np.argsort(keys)]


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


def rows_per_shard(table: Snapshot, columns: list[str], rows: np.ndarray, size: tuple[int, str]) -> int:
    amount, unit = size
    if unit == "bytes":
        sample = table.positions_of(np.sort(rows[:: -(-len(rows) // _SAMPLED_ROWS)]))
        weight = sum(
            table.dataset.take(some, columns).nbytes for some in np.array_split(sample, -(-len(sample) // 128))
        )
        count = max(1, -(-weight * len(rows) // (len(sample) * amount)))
        amount = -(-len(rows) // count)
    if len(rows) > amount * _MOST_SHARDS:
        raise QuintainError(f"That shard size would make over {_MOST_SHARDS:,} shards. Give a larger one, such as 1GB.")
    return amount
