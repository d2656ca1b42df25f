"""The stages of `attach`: both sides are shuffled by key, joined, and shuffled back into the table's order."""

from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.columns.attach.source import SourceRows
from quintain.columns.buffers import text_buffers
from quintain.engine.executors.executor import Executor
from quintain.engine.stages import chunks as chunking
from quintain.engine.stages.chunks import POSITION, Chunks
from quintain.engine.stages.scratch import Scratch
from quintain.engine.stages.shuffle import Counted, Partitioned, RowResults, Shuffle
from quintain.engine.stages.spills import Spill, read_partition
from quintain.errors import QuintainError
from quintain.files.ingest.staging import StagedFragment
from quintain.table.arrow_types import BYTES
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot

_KEY = "_rowid"  # which no user's column is called
_SEPARATOR = "\x1f"
# The most that one task holds of either side. The bytes are as stored, which is about half of those in memory.
_TASK_ROWS, _TASK_BYTES = 250_000, 16_000_000


@dataclass(frozen=True)
class Join:
    source: SourceRows
    # The key's columns in the table and in the source, and the source's columns to attach.
    on: list[str]
    their_key: list[str]
    columns: list[str]

    def run(self, scratch: Scratch, executor: Executor) -> tuple[RowResults, dict[str, int]]:
        """Returns the values of the rows that match, with the counts of `matched` rows and `unknown` keys."""
        table, bundles = scratch.table, list(self.source.bundles(_TASK_ROWS, _TASK_BYTES))
        chunks, rows = Chunks.of(table), sum(count for each in self.source.fragments for _, count in each.runs)
        fitting = _TASK_BYTES * rows // sum(each.file.size for each in self.source.fragments)
        chunks = replace(chunks, size=max(min(max(chunks.rows // 8, chunking.FEWEST_ROWS), _TASK_ROWS, fitting), 1))
        folder, parts = (
            scratch.open(digest(scratch.fingerprint, scratch.rows, chunks.size)),
            max(len(chunks), len(bundles)),
        )
        shuffle = Shuffle(table, chunks, folder, executor, "attach")
        theirs = shuffle.run("source", partial(self._source_rows, bundles, parts), len(bundles), parts)
        ours = shuffle.run("keys", partial(self._table_keys, chunks, parts), len(chunks), parts)
        joined = shuffle.run("join", partial(self._join, chunks, ours, theirs), parts, len(chunks))
        counts = {name: sum(each.counts.get(name, 0) for each in (*theirs, *joined)) for name in ("matched", "unknown")}
        if not counts["matched"]:
            mine, other = (
                table.dataset.to_table(self.on, limit=1),
                self.source.load(bundles[0][:1]).select(self.their_key),
            )
            raise QuintainError(
                f"No key of the sources is in {table.name}. The table has keys such as {mine.to_pylist()[0]}, and the "
                f"sources such as {other[:1].to_pylist()[0]}. Check --on."
            )
        return shuffle.gather("values", joined), counts

    def _source_rows(self, bundles: list[list[StagedFragment]], parts: int, table: Snapshot, task: int) -> Counted:
        rows = self.source.load(bundles[task])
        keyed = _with_key(rows, self.their_key, self.columns)
        return keyed, _partitions(keyed, parts), {"unknown": len(rows) - len(keyed)}

    def _table_keys(self, chunks: Chunks, parts: int, table: Snapshot, chunk: int) -> Partitioned:
        keyed = _with_key(chunks.read(table, chunk, self.on, None), self.on, [POSITION])
        return keyed, _partitions(keyed, parts)

    def _join(self, chunks: Chunks, ours: list[Spill], theirs: list[Spill], table: Snapshot, partition: int) -> Counted:
        rows, values = (read_partition(table.store, spills, partition) for spills in (ours, theirs))
        # Keys are numbered as they first appear, so a source row's key gets that row's number, unless it is repeated.
        keys = pa.chunked_array([*values[_KEY].chunks, *rows[_KEY].chunks], pa.large_string()).combine_chunks()
        own, wanted = np.split(keys.dictionary_encode().indices.to_numpy(), [len(values)])
        if len(repeated := np.flatnonzero(own != np.arange(len(own)))):
            key = dict(zip(self.on, keys[repeated[0]].as_py().split(_SEPARATOR, len(self.on) - 1), strict=True))
            named = " and ".join(f"{name} = {each!r}" for name, each in key.items())
            raise QuintainError(
                f"The sources have several rows with {named}. "
                "Remove the repeats, or give --on more columns. Files with different columns need an attach each."
            )
        positions, wanted = rows[POSITION].to_numpy()[wanted < len(values)], wanted[wanted < len(values)]
        counts = {"matched": len(wanted), "unknown": len(values) - int(np.count_nonzero(np.bincount(wanted)))}
        matches = values.select(self.columns).take(wanted).append_column(POSITION, [positions])
        return matches, positions // chunks.size, counts


def require_key_type(name: str, kind: pa.DataType) -> None:
    if pa.types.is_nested(kind) or kind in BYTES or pa.types.is_fixed_size_binary(kind):
        raise QuintainError(f'The key "{name}" holds {kind}. Join on text, numbers or times.')


def _as_text(keys: pa.ChunkedArray) -> pa.ChunkedArray:
    """Spells equal numbers alike whatever their types, and equal times too."""
    if pa.types.is_timestamp(keys.type):
        keys = keys.cast(pa.timestamp("ns" if keys.type.unit == "ns" else "us", keys.type.tz and "UTC"))
        return pc.replace_substring_regex(keys.cast(pa.large_string()), r"\.?0*(Z?)$", r"\1", max_replacements=1)
    if pa.types.is_floating(keys.type):
        is_whole = pc.and_(pc.equal(pc.floor(keys), keys), pc.less(pc.abs(keys), 2.0**63))
        integers = pc.if_else(is_whole, keys, None).cast(pa.int64(), safe=False)
        return pc.coalesce(integers.cast(pa.large_string()), keys.cast(pa.large_string()))
    return keys.cast(pa.large_string())


def _with_key(rows: pa.Table, on: list[str], kept: list[str]) -> pa.Table:
    """Keys are compared as text, since a file may spell a number either way. Rows with a null key are left out."""
    texts = [_as_text(rows[column]) for column in on]
    keys = pc.binary_join_element_wise(*texts, pa.scalar(_SEPARATOR, pa.large_string())) if texts[1:] else texts[0]
    keyed = rows.select(kept).append_column(_KEY, keys)
    return (keyed.filter(keys.is_valid()) if keys.null_count else keyed).combine_chunks()


def _partitions(rows: pa.Table, parts: int) -> np.ndarray:
    from quintain.columns.hashes.strings import hash_each

    return hash_each(*text_buffers(rows[_KEY].combine_chunks())) % np.uint64(parts) if len(rows) else np.zeros(0)
