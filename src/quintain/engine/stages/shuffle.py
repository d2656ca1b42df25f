"""Checkpointed stages of tasks that hand rows on by partition, through files beside the table."""

import json
import secrets
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass

import numpy as np
import pyarrow as pa

from quintain.engine.executors.workers import Workers
from quintain.errors import require_format
from quintain.progress import Progress
from quintain.table.snapshot import Snapshot
from quintain.table.store import Store, in_threads

FORMAT = 1

# From the table and a task's number: rows, and the partition of each.
Produce = Callable[[Snapshot, int], tuple[pa.Table, np.ndarray]]


@dataclass(frozen=True)
class Spill:
    """One task's rows, in a file that is sorted by partition."""

    path: str
    size: int
    # The row at which each partition begins, and the end.
    bounds: Sequence[int]


def read_partition(store: Store, spills: Sequence[Spill], partition: int) -> pa.Table:
    def read(spill: Spill) -> pa.Table:
        start, stop = spill.bounds[partition : partition + 2]
        reader = store.session.open_reader(spill.path)
        return reader.read_range(start, stop - start, batch_size=65_536).to_table()

    holding = [each for each in spills if each.bounds[partition] < each.bounds[partition + 1]]
    if not holding:
        return store.session.open_reader(spills[0].path).metadata().schema.empty_table()
    return pa.concat_tables(in_threads(read, holding))


@dataclass
class _Task:
    uri: str
    version: int
    folder: str
    produce: Produce
    partitions: int
    _table: Snapshot | None = None

    def __call__(self, number: int) -> Spill:
        table = self._table = self._table or Snapshot(self.uri, self.version, metadata_cache_size_bytes=64_000_000)
        rows, partitions = self.produce(table, number)
        partitions = partitions.astype(np.min_scalar_type(self.partitions))  # which NumPy sorts by radix
        order = np.argsort(partitions, kind="stable")
        path = f"{self.folder}/{number}-{secrets.token_hex(8)}.lance"
        session = table.store.session
        with table.store.writing(path), session.open_writer(path, schema=rows.schema, version="2.2") as writer:
            for start in range(0, max(len(order), 1), 65_536):
                writer.write_batch(rows.take(order[start : start + 65_536]))
        bounds = np.cumsum([0, *np.bincount(partitions, minlength=self.partitions)]).tolist()
        spill = Spill(path, table.store.size(path) or 0, bounds)
        table.store.write_json(f"{self.folder}/{number}.json", {"format": FORMAT, **asdict(spill)})
        return spill


@dataclass(frozen=True)
class Stages:
    table: Snapshot
    # Its name must cover all that decides the stages' results.
    folder: str
    pool: Workers
    # For the progress.
    command: str = "dedup"

    def run(self, name: str, produce: Produce, tasks: int, partitions: int) -> list[Spill]:
        """Each task's spill. Only those without an intact checkpoint run."""
        folder = f"{self.folder}/{name}"
        saved = set(self.table.store.list(folder))
        markers = [f"{folder}/{number}.json" for number in range(tasks)]
        found = in_threads(lambda path: self._load(path) if path in saved else None, markers)
        spills = {number: spill for number, spill in enumerate(found) if spill}
        if queue := deque(number for number in range(tasks) if number not in spills):
            task = _Task(self.table.uri, self.table.version, folder, produce, partitions)
            with Progress(f"{self.command}, {name}", len(queue), "tasks", announce=False) as progress:
                for number, spill in self.pool.run(task, queue):
                    spills[number] = spill
                    progress.advance(1)
        return [spills[number] for number in range(tasks)]

    def _load(self, path: str) -> Spill | None:
        try:
            record = self.table.store.read_json(path)
        except (json.JSONDecodeError, UnicodeDecodeError):
            return None
        if record is None:
            return None
        require_format(record, FORMAT, path)
        spill = Spill(record["path"], record["size"], record["bounds"])
        return spill if self.table.store.size(spill.path) == spill.size else None
