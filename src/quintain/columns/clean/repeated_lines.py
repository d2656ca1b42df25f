"""Finds the lines that many documents have, in two stages of tasks, partitioned by the line's hash."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.engine.stages.chunks import Chunks
from quintain.engine.stages.shuffle import Spill, Stages, read_partition
from quintain.table.snapshot import Snapshot
from quintain.table.store import Store


def _distinct(lines: np.ndarray, documents: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The different pairs, sorted by line."""
    order = np.lexsort((documents, lines))
    lines, documents, first = lines[order], documents[order], np.ones(len(order), bool)
    first[1:] = (lines[1:] != lines[:-1]) | (documents[1:] != documents[:-1])
    return lines[first], documents[first]


@dataclass(frozen=True)
class CommonLines:
    chunks: Chunks
    # The column of each text's line hashes.
    column: str
    where: str | None
    # A line is common if so many different documents have it.
    least: int

    def run(self, stages: Stages) -> list[Spill]:
        count = len(self.chunks)
        pairs = stages.run("lines", self._pairs, count, count)
        return stages.run("counts", lambda table, partition: self._common(table, pairs, partition), count, 1)

    def _pairs(self, table: Snapshot, chunk: int) -> tuple[pa.Table, np.ndarray]:
        hashes = self.chunks.read(table, chunk, [self.column], self.where)[self.column].combine_chunks()
        lines, owners = hashes.flatten().to_numpy(), pc.list_parent_indices(hashes).to_numpy()
        # A document is named by its lines, so that copies of one count once and are not wiped out.
        names = np.zeros(len(hashes), np.uint64)
        np.add.at(names, owners, lines)
        lines, documents = _distinct(lines, names[owners])
        # Beyond `least` of them nothing changes, so a footer on every page does not swamp its partition.
        needed = np.ones(len(lines), bool)
        needed[self.least :] = lines[self.least :] != lines[: -self.least]
        rows = pa.table({"line": lines[needed], "document": documents[needed]})
        return rows, lines[needed] % np.uint64(len(self.chunks))

    def _common(self, table: Snapshot, pairs: list[Spill], partition: int) -> tuple[pa.Table, np.ndarray]:
        rows = read_partition(table.store, pairs, partition)
        lines, counts = np.unique(_distinct(*(each.to_numpy() for each in rows.columns))[0], return_counts=True)
        common = lines[counts >= self.least]
        return pa.table({"line": common}), np.zeros(len(common), int)


def load_common(uri: str, spills: list[Spill]) -> np.ndarray:
    """The common lines' hashes, sorted."""
    return np.sort(read_partition(Store(uri), spills, 0)["line"].to_numpy())
