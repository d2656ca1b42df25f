"""Shuffles: stages whose tasks hand rows on to the next stage's by partition, through files in the scratch area."""

import hashlib
import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.engine.executors.executor import Executor
from quintain.engine.stages.chunks import POSITION, Chunks
from quintain.engine.stages.stage import Output, Stage
from quintain.table.retries import with_retries
from quintain.table.rows import scatter
from quintain.table.snapshot import Snapshot, offsets_of
from quintain.table.store import FileWriter, Store, in_threads

# What a task gives: rows, and the partition of each.
Partitioned = tuple[pa.Table, np.ndarray]
# The same, with counts for the driver.
Counted = tuple[pa.Table, np.ndarray, dict[str, int]]
# A task, as a function of the table and the task's number.
Produce = Callable[[Snapshot, int], Partitioned | Counted]


@dataclass(frozen=True)
class Spill:
    """One task's rows, in a file that is sorted by partition."""

    path: str
    size: int
    # The row at which each partition begins, and the end.
    bounds: Sequence[int]
    counts: dict[str, int] = field(default_factory=dict)


def read_partition(store: Store, spills: Sequence[Spill], partition: int = 0) -> pa.Table:
    """Reads a partition's rows, in the order of the tasks that wrote them."""

    def read(spill: Spill) -> pa.Table:
        start, stop = spill.bounds[partition : partition + 2]
        reader = store.session.open_reader(spill.path)
        if start == stop:
            return reader.metadata().schema.empty_table()
        return reader.read_range(start, stop - start, batch_size=65_536).to_table()

    holding = [each for each in spills if each.bounds[partition] < each.bounds[partition + 1]] or spills[:1]
    return pa.concat_tables(with_retries(store.root, lambda: in_threads(read, holding)))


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


@dataclass
class _ShuffleStage(Stage[int]):
    produce: Produce
    produce_after_loss: Produce
    partitions: int

    def name(self, item: int) -> str:
        return str(item)

    def compute(self, item: int, after_loss: bool) -> Output:
        rows, partitions, *counts = (self.produce_after_loss if after_loss else self.produce)(self.table, item)
        partitions = partitions.astype(np.min_scalar_type(self.partitions))  # which NumPy sorts by radix
        order = np.argsort(partitions, kind="stable")
        path = f"{self.folder}/{item}-{secrets.token_hex(8)}.lance"
        writer = FileWriter(self.store, path, rows.schema, "2.2")
        for start in range(0, max(len(order), 1), 65_536):
            writer.write(rows.take(order[start : start + 65_536]))
        bounds = np.cumsum([0, *np.bincount(partitions, minlength=self.partitions)]).tolist()
        spill = Spill(path, writer.close(len(order)), bounds, *counts)
        return {path: spill.size}, asdict(spill)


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

    def run(
        self, name: str, produce: Produce, tasks: int, partitions: int, after_loss: Produce | None = None
    ) -> list[Spill]:
        """Runs a map or a reduce, and returns each task's file. `after_loss` reruns a task whose worker died."""
        folder = f"{self.folder}/{name}"
        stage = _ShuffleStage(self.table.uri, self.table.version, folder, produce, after_loss or produce, partitions)
        done = stage.run_all(list(range(tasks)), self.executor, f"{self.label}, {name}", announce=False)
        return [Spill(**each.result) for each in done]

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
