"""`dedup`: hashes the texts, matches them, and writes the verdicts as `is_dup` and `dup_of`."""

import time
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.columns.flagged import Flagged, tally
from quintain.columns.hashes import text_hash
from quintain.columns.signatures import signature
from quintain.duplicates.chunks import POSITION, Chunks
from quintain.duplicates.matching import SURVIVOR, Bands, Matching
from quintain.duplicates.rules import Rules
from quintain.duplicates.stages import Spill, Stages, read_partition
from quintain.engine import checkpoints
from quintain.engine.backfill import TableChanged, backfill, run
from quintain.engine.recipes import recipes_for, require_free_names
from quintain.engine.rows import scatter
from quintain.engine.task import Task
from quintain.engine.udf import Udf, udf
from quintain.engine.workers import Workers
from quintain.errors import QuintainError
from quintain.table import filters
from quintain.table.freshness import Freshness, NotWhole
from quintain.table.provenance import ROW_ADDRESS, digest
from quintain.table.snapshot import Snapshot, offsets_of
from quintain.table.store import Location, Store

_ATTEMPTS = 4


def dedup(
    table: Location,
    *,
    near: bool = False,
    threshold: float | None = None,
    keep: str | None = None,
    by: Sequence[str] = (),
    where: str | None = None,
    text_column: str = "text",
    prefix: str = "",
    workers: int | None = None,
    address: str | None = None,
) -> Flagged:
    """Flag repeated texts with `is_dup`, and name the row that survives in their place, by its `id`, in `dup_of`.

    Also writes `text_hash` and `n_chars`, and with `near`, `minhash`. Nothing is deleted. A null is no duplicate.

    Args:
        table: A Lance table's path or URI.
        near: Match texts that are similar, and not only those that are equal.
        threshold: With `near`, the least Jaccard similarity of two texts' word 5-grams; 0.75 by default.
        keep: Which row survives, such as "score DESC". Ties, and by default all, go to the first row.
        by: A column, or several. Rows match only if they have the same values there.
        where: A SQL filter. Only these rows compete, and the others stay null.
        text_column: The column to read.
        prefix: Put before the new columns' names.
        workers: The most tasks to run at once; 0 runs them in this process.
        address: The Ray cluster to use.
    """
    began = time.monotonic()
    rules = Rules.parse(near, threshold, keep, by, text_column, prefix)
    snapshot = Snapshot(table)
    snapshot.require_text(text_column)
    where, hashes = filters.checked(snapshot, where), hashing(rules)
    flags = _flags(snapshot, rules, hashes, where)
    pool = Workers(workers, address, written=(snapshot.uri,))
    for _ in range(_ATTEMPTS):
        hashed = backfill(table, hashes, where=where, timeout=0, workers=workers, address=address)
        try:
            snapshot = snapshot.at(_flag(snapshot.at(hashed.version), flags, rules, where, pool))
        except TableChanged:
            continue
        except NotWhole:  # because rows came in meanwhile, or else the user must mend a column
            Freshness(snapshot).require_whole(set(rules.columns) - set(hashes[0].columns), where)
            continue
        flag, chars = filters.name(flags.columns[0]), hashes[0].columns[1]
        batches = snapshot.dataset.to_batches([chars], filters.narrowed(where, flag), batch_size=65_536)
        reasons = tally(
            (pa.repeat("near duplicate" if near else "duplicate", len(each)), each[chars]) for each in batches
        )
        rows, flagged = snapshot.dataset.count_rows(where), sum(reason.documents for reason in reasons)
        kept = filters.narrowed(where, f"NOT {flag}")
        return Flagged(snapshot.version, rows, flagged, reasons, kept, time.monotonic() - began)
    raise QuintainError(
        f"The rows of {snapshot.name} changed during each of {_ATTEMPTS} tries to match them. The hashes are "
        "kept: run the same command again once the other writers have finished."
    )


def hashing(rules: Rules) -> list[Udf]:
    """The UDFs that read the text. The last one's first column is what is matched."""
    makers = [text_hash] if rules.threshold is None else [text_hash, signature]
    return [replace(make(rules.text_column, rules.prefix), command=rules.command) for make in makers]


class _Verdicts:
    """Looks rows up in what matching left for their chunk."""

    def __init__(self, uri: str, chunks: Chunks, duplicates: list[Spill]) -> None:
        self._store, self._chunks, self._duplicates = Store(uri), chunks, duplicates
        self._held: tuple[range, pa.Table] | None = None

    def __call__(self, address: pa.Array) -> tuple[np.ndarray, pa.Array]:
        positions = self._chunks.start_of(address[0].as_py() >> 32) + offsets_of(address)
        wanted = range(positions[0] // self._chunks.size, positions[-1] // self._chunks.size + 1)
        if not self._held or self._held[0] != wanted:
            self._held = wanted, read_partition(self._store, [self._duplicates[chunk] for chunk in wanted], 0)
        copies, survivors = self._held[1][POSITION].to_numpy(), self._held[1][SURVIVOR]
        found = np.searchsorted(copies, positions)
        is_dup = found < np.searchsorted(copies, positions, "right")
        return is_dup, scatter(survivors.take(found[is_dup]).combine_chunks(), np.flatnonzero(is_dup), len(positions))


def _flags(table: Snapshot, rules: Rules, hashes: list[Udf], where: str | None) -> Udf:
    id_type = table.field("id", "`dup_of` needs one to name rows by, and `quintain ingest` adds it.").type
    outputs = {f"{rules.prefix}is_dup": pa.bool_(), f"{rules.prefix}dup_of": id_type}
    rules.check({each.name: each.type for each in (*table.schema, *hashes[0].outputs) if each.name not in outputs})
    flags = replace(
        udf(outputs, name="dedup", inputs=[ROW_ADDRESS], version=1)(_Verdicts),
        whole_table=(hashes[-1].columns[0], hashes[0].columns[0], "id", *rules.columns),
        # Other rows competing would give other verdicts, so here a new filter cannot just add to the old.
        identity={"threshold": str(rules.threshold), "keep": str(rules.keep), "by": str(rules.by), "where": str(where)},
        command=rules.command,
    )
    require_free_names(table, [flags])
    return flags


def _flag(table: Snapshot, flags: Udf, rules: Rules, where: str | None, pool: Workers) -> int:
    (recipe,) = recipes_for(table, [flags], where)
    freshness = Freshness(table)
    if all(recipe.previous(table, column) and not freshness.gaps(column) for column in flags.columns):
        return table.version
    compared, hash_column = flags.whole_table[:2]
    bands, chunks = None if rules.threshold is None else Bands.at(rules.threshold), Chunks.of(table)
    key = digest(recipe.made.fingerprint, freshness.rows(recipe.made), str(bands), chunks.size)
    stages = Stages(table, f"{checkpoints.scratch(flags.columns[0])}/{key}", pool)
    duplicates = Matching(chunks, compared, bands, where, rules.by, rules.keep).run(stages) if len(chunks) else []
    _require_telling_ids(table, duplicates, hash_column, where)
    recipe = replace(recipe, udf=flags.bind(uri=table.uri, chunks=chunks, duplicates=duplicates))
    version = run(table, Task(table.uri, [recipe], lenient=False, timeout=None), pool, time.monotonic()).version
    checkpoints.discard_scratch(table.store, flags.columns[0])
    return version


def _require_telling_ids(table: Snapshot, duplicates: list[Spill], hash_column: str, where: str | None) -> None:
    """Refuse if `dup_of` would name no row, or rows with different texts."""
    fix = "Give each row an id of its own: `quintain ingest` makes them if the files have no id column."
    named = [read_partition(table.store, [each], 0)[SURVIVOR].unique() for each in duplicates if each.bounds[-1]]
    if not named:
        return
    survivors = pa.chunked_array(named).unique()
    if survivors.null_count:
        raise QuintainError(f"A repeated text has a null id, so `dup_of` could not name it. {fix}")
    # Each look-up hashes all the survivors again, so a group of rows is never smaller than that.
    held, found = [], []
    for batch in table.dataset.to_batches(["id", hash_column], where, batch_size=65_536):
        held.append(batch)
        if sum(map(len, held)) >= len(survivors):
            found.append((rows := pa.Table.from_batches(held)).filter(pc.is_in(rows["id"], survivors)))
            held = []
    texts = pa.concat_tables([*found, *(pa.table(batch) for batch in held)])
    texts = texts.filter(pc.is_in(texts["id"], survivors)).group_by("id").aggregate([(hash_column, "count_distinct")])
    if len(shared := texts["id"].filter(pc.greater(texts[f"{hash_column}_count_distinct"], 1))):
        raise QuintainError(
            f"Rows with different texts share the id {shared[0].as_py()!r}, so `dup_of` could not tell "
            f"them apart. {fix}"
        )
