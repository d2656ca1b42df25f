"""`dedup`: flags every row whose text an earlier row has, byte for byte."""

import time
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.columns.hashes import text_hash
from quintain.engine.backfill import TableChanged, backfill, run
from quintain.engine.recipes import recipes_for, require_free_names
from quintain.engine.rows import scatter
from quintain.engine.task import Task
from quintain.engine.udf import Udf, udf
from quintain.engine.workers import Workers
from quintain.errors import QuintainError
from quintain.table import filters
from quintain.table.freshness import Freshness, NotWhole
from quintain.table.provenance import ROW_ADDRESS, command_line
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location

_ATTEMPTS = 4


@dataclass(frozen=True)
class Deduplicated:
    version: int
    rows: int
    duplicates: int
    seconds: float


def dedup(
    table: Location,
    *,
    text_column: str = "text",
    prefix: str = "",
    workers: int | None = None,
    address: str | None = None,
) -> Deduplicated:
    """Keep the first row of each text, and flag the others with `is_dup` and `dup_of`, the first one's `id`.

    Also writes `text_hash` and `n_chars`. Nothing is deleted. A null text is no duplicate.

    Args:
        table: A Lance table's path or URI.
        text_column: The column to read.
        prefix: Put before the names of the four new columns.
        workers: The most tasks to run at once; 0 runs them in this process.
        address: The Ray cluster to use.
    """
    began = time.monotonic()
    snapshot = Snapshot(table)
    snapshot.require_text(text_column)
    id_type = snapshot.field("id", "`dup_of` needs one to name rows by, and `quintain ingest` adds it.").type
    command = command_line("dedup", text_column=text_column, prefix=prefix)
    hashes = replace(text_hash(text_column, prefix), command=command)
    flags = replace(_flags(hashes.columns[0], prefix, id_type), command=command)
    require_free_names(snapshot, [flags])
    for _ in range(_ATTEMPTS):
        snapshot = snapshot.at(backfill(table, hashes, timeout=0, workers=workers, address=address).version)
        try:
            snapshot = snapshot.at(_flag(snapshot, flags, Workers(workers, address)))
        except (TableChanged, NotWhole):
            continue
        dataset = snapshot.dataset
        duplicates = dataset.count_rows(filters.quote(flags.columns[0]))
        return Deduplicated(snapshot.version, dataset.count_rows(), duplicates, time.monotonic() - began)
    raise QuintainError(
        f"The rows of {snapshot.name} changed during each of {_ATTEMPTS} tries to match them. The hashes are "
        "kept: run the same command again once the other writers have finished."
    )


def _look_up(
    address: pa.Array, hash: pa.Array, id: pa.Array, *, copies: np.ndarray, survivors: pa.Array
) -> tuple[np.ndarray, pa.Array]:
    # The hash and the id are inputs so that a change to either outdates the flags.
    addresses = np.asarray(address)
    found = np.searchsorted(copies, addresses)
    is_dup = found < np.searchsorted(copies, addresses, "right")
    return is_dup, scatter(survivors.take(found[is_dup]), np.flatnonzero(is_dup), len(addresses))


def _flags(hash_column: str, prefix: str, id_type: pa.DataType) -> Udf:
    outputs = {f"{prefix}is_dup": pa.bool_(), f"{prefix}dup_of": id_type}
    declared = udf(outputs, name="dedup", inputs=[ROW_ADDRESS, hash_column, "id"], version=1)(_look_up)
    return replace(declared, whole_table=True, identity={})


def _flag(table: Snapshot, flags: Udf, pool: Workers) -> int:
    (recipe,) = recipes_for(table, [flags], None)
    freshness = Freshness(table)
    if all(recipe.previous(table, column) and not freshness.gaps(column) for column in flags.columns):
        return table.version
    copies, survivors = _match(table, flags.inputs[1])
    recipe = replace(recipe, udf=flags.bind(copies=copies, survivors=survivors))
    return run(table, Task(table.uri, [recipe], lenient=False, timeout=None), pool, time.monotonic()).version


def _match(table: Snapshot, hash_column: str) -> tuple[np.ndarray, pa.Array]:
    """The sorted addresses of all repeats, and the id of the row that each repeats. Takes some 80 bytes a row."""
    rows = table.dataset.to_table([hash_column], with_row_address=True).drop_null()
    # Codes number the hashes in order of first appearance, so a row that brings no new code is a repeat.
    codes = np.asarray(rows[hash_column].combine_chunks().dictionary_encode().indices)
    first = np.diff(np.maximum.accumulate(codes), prepend=-1) > 0
    addresses = np.asarray(rows[ROW_ADDRESS])
    originals, which = np.unique(addresses[first][codes[~first]], return_inverse=True)
    if not len(originals):
        return addresses[:0], pa.array([], table.field("id").type)
    ids = table.dataset.take(table.positions_of(originals), ["id"])["id"].combine_chunks()
    _require_telling_ids(table, ids, hash_column)
    order = np.argsort(addresses[~first])
    return addresses[~first][order], ids.take(which[order])


def _require_telling_ids(table: Snapshot, survivors: pa.Array, hash_column: str) -> None:
    """Refuse if `dup_of` would name no row, or rows with different texts."""
    fix = "Give each row an id of its own: `quintain ingest` makes them if the files have no id column."
    if survivors.null_count:
        raise QuintainError(f"A repeated text has a null id, so `dup_of` could not name it. {fix}")
    batches = table.dataset.to_batches(["id", hash_column], batch_size=1_000_000)
    named = pa.Table.from_batches(batch.filter(pc.is_in(batch["id"], survivors)) for batch in batches)
    texts = named.group_by("id").aggregate([(hash_column, "count_distinct")])
    if len(shared := texts["id"].filter(pc.greater(texts[f"{hash_column}_count_distinct"], 1))):
        raise QuintainError(
            f"Rows with different texts share the id {shared[0].as_py()!r}, so `dup_of` could not tell "
            f"them apart. {fix}"
        )
