"""Shuffles: stages whose tasks hand rows on to the next stage's by partition, through files in the scratch area."""

import hashlib
import secrets
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.engine.executors.executor import Executor
from quintain.engine.executors.resources import Resources
from quintain.engine.stages.chunks import POSITION, Chunks
from quintain.engine.stages.spills import (
    Merge,
    Spill,
    level_widths,
    plan_merges,
    read_merge,
    read_partition,
    write_spill,
)
from quintain.engine.stages.stage import Item, Output, Stage
from quintain.table.rows import scatter
from quintain.table.snapshot import Snapshot, offsets_of
from quintain.table.store import Store

# What a task gives: rows, and the partition of each.
Partitioned = tuple[pa.Table, np.ndarray]
# The same, with counts for the driver.
Counted = tuple[pa.Table, np.ndarray, dict[str, int]]
# A task, as a function of the table and the task's number.
Produce = Callable[[Snapshot, int], Partitioned | Counted]


def encode_keys(keys: pa.ChunkedArray) -> pa.DictionaryArray:
    """Numbers the different keys. Null is a key too."""
    kind = keys.type.value_type if pa.types.is_dictionary(keys.type) else keys.type
    is_bytes = pa.types.is_fixed_size_binary(kind) or kind in (pa.binary(), pa.large_binary())
    values = keys.cast(kind).cast(pa.large_binary() if is_bytes else pa.large_string()).combine_chunks()
    if pa.types.is_floating(kind):
        values = pc.replace_substring_regex(values, "^-0$", "0")
    return values.dictionary_encode("encode")


def hash_keys(rows: pa.Table, columns: Sequence[str]) -> np.ndarray:
    """Hashes each row's values in these columns, the same way in every process."""
    hashes = np.zeros(len(rows), np.uint64)
    for column in columns:
        keys = encode_keys(rows[column])
        values = (hashlib.sha256(repr((column, each)).encode()).digest()[:8] for each in keys.dictionary.to_pylist())
        hashes += np.frombuffer(b"".join(values), "<u8")[keys.indices.to_numpy()]
    return hashes


def spread(numbers: np.ndarray, partitions: int) -> np.ndarray:
    """Gives each integer a partition. Integers with a pattern are spread evenly too."""
    return ((numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)) % np.uint64(partitions)


@dataclass
class _SpillStage(Stage[Item]):
    # The place for the files.
    root: str
    width: int

    @cached_property
    def store(self) -> Store:
        return Store(self.root)

    def spill(self, item: Item, rows: pa.Table, numbers: np.ndarray, partitions: range) -> Spill:
        path = f"{self.folder}/{self.name(item)}-{secrets.token_hex(8)}.lance"
        return write_spill(self.store, path, rows, numbers, partitions, self.width)


@dataclass
class _ShuffleStage(_SpillStage[int]):
    produce: Produce
    produce_after_loss: Produce
    partitions: int

    def name(self, item: int) -> str:
        return str(item)

    def compute(self, item: int, after_loss: bool) -> Output:
        rows, numbers, *counts = (self.produce_after_loss if after_loss else self.produce)(self.table, item)
        spill = replace(self.spill(item, rows, numbers, range(self.partitions)), counts=dict(*counts))
        return {spill.path: spill.size}, asdict(spill)


@dataclass
class _MergeStage(_SpillStage[Merge]):
    spills: list[Spill]

    def name(self, merge: Merge) -> str:
        return f"{merge.partitions.start}-{merge.spills[0]}-{merge.spills[-1]}"

    def compute(self, merge: Merge, after_loss: bool) -> Output:
        spill = self.spill(merge, *read_merge(self.store, self.spills, merge), merge.partitions)
        return {spill.path: spill.size}, asdict(spill)


@dataclass(frozen=True)
class RowResults:
    """Results for some of a table's rows: for each chunk, a file that is sorted by `POSITION`."""

    uri: str
    chunks: Chunks
    spills: list[Spill]


@dataclass(frozen=True)
class Shuffle:
    """Runs the stages of one step."""

    table: Snapshot
    chunks: Chunks
    # From `Scratch.open`.
    folder: str
    executor: Executor
    label: str
    # The place that `folder` is in, if not the table.
    root: str | None = None

    def run(
        self, name: str, produce: Produce, tasks: int, partitions: int, after_loss: Produce | None = None
    ) -> list[Spill]:
        """Runs a map or a reduce, and returns its spills. With one partition, each task has its own.

        `after_loss` reruns a task whose worker died.
        """
        widths, folder, label = level_widths(tasks, partitions), f"{self.folder}/{name}", f"{self.label}, {name}"
        table, root = (self.table.uri, self.table.version), self.root or self.table.uri
        stage = _ShuffleStage(*table, folder, root, widths[0], produce, after_loss or produce, partitions)
        spills = [Spill(**each.result) for each in stage.run_all(list(range(tasks)), self.executor, label, False)]
        most_rows, counts = max((each.bounds[-1] for each in spills), default=0), Counter[str]()
        for each in spills:
            counts.update(each.counts)
        for wide, narrow in pairwise(widths if most_rows else []):
            merging = _MergeStage(*table, f"{folder}-merged-{narrow}", root, narrow, spills)
            merges, executor = list(plan_merges(spills, wide, most_rows)), replace(self.executor, resources=Resources())
            spills = [Spill(**each.result) for each in merging.run_all(merges, executor, f"{label}, merging", False)]
            spills[0].counts.update(counts)
        return spills

    def gather(self, name: str, spills: list[Spill]) -> RowResults:
        """Brings rows back into the table's order. They have a `POSITION`, and their partition is its chunk."""

        def in_order(table: Snapshot, chunk: int) -> Partitioned:
            rows = read_partition(table.store, spills, chunk)
            return rows.sort_by(POSITION), np.zeros(len(rows))

        return RowResults(self.table.uri, self.chunks, self.run(name, in_order, len(self.chunks), 1))


class Lookup:
    """The base of a UDF that reads rows' addresses, and takes its values from `RowResults`."""

    def __init__(self, results: RowResults) -> None:
        self._store, self._chunks, self._spills = Store(results.uri), results.chunks, results.spills
        self._held: tuple[range, pa.Table] | None = None

    def find(self, addresses: pa.Array) -> dict[str, pa.Array]:
        """Returns the results by column, for ascending addresses in one fragment. A row without any gets nulls."""
        positions = self._chunks.start_of(addresses[0].as_py() >> 32) + offsets_of(addresses)
        wanted = range(positions[0] // self._chunks.size, positions[-1] // self._chunks.size + 1)
        if not self._held or self._held[0] != wanted:
            self._held = wanted, read_partition(self._store, [self._spills[chunk] for chunk in wanted]).combine_chunks()
        known = self._held[1][POSITION].to_numpy()
        places = np.searchsorted(known, positions)
        found = np.flatnonzero(places < np.searchsorted(known, positions, "right"))
        rows = self._held[1].take(places[found])
        return {name: scatter(rows[name].combine_chunks(), found, len(positions)) for name in rows.column_names}
