"""Finds the duplicates and near-duplicates of some given texts in a table."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from quintain.columns.hashes.signatures import SIGNATURE_SIZE, as_matrix, sign
from quintain.engine.executors.executor import Executor
from quintain.engine.stages.chunks import POSITION, Chunks
from quintain.engine.stages.stage import Output, Stage
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot
from quintain.table.store import Store

_STORED_BYTES_A_TASK = 24_000_000


def _signatures(texts: pa.Array) -> np.ndarray:
    return as_matrix(pa.chunked_array([sign(texts.fill_null(""))]))


@dataclass
class _FindCopies(Stage[tuple[int, int]]):
    """Each task gives the addresses of those rows in a range that are like one of the known texts."""

    out: str
    chunks: Chunks
    text: str
    known: np.ndarray
    similarity: float

    unit = "rows"

    @cached_property
    def store(self) -> Store:
        return Store(self.out)

    def name(self, item: tuple[int, int]) -> str:
        return "{}-{}".format(*item)

    def size(self, item: tuple[int, int], result: object = None) -> int:
        return item[1] - item[0]

    def compute(self, item: tuple[int, int], after_loss: bool) -> Output:
        rows = self.chunks.read_range(self.table, *item, [self.text], None)
        found = [
            batch[POSITION].to_numpy()[self._are_alike(_signatures(batch[1]))]
            for batch in rows.to_batches()
            if len(batch)
        ]
        return {}, {"addresses": self.chunks.addresses(np.concatenate([np.empty(0, int), *found])).tolist()}

    @cached_property
    def _bands(self) -> list[tuple[np.ndarray, np.ndarray]]:
        """Two values of a signature make a band. This has each band's sorted values, and whose they are."""
        return [np.unique(band, return_index=True) for band in self.known.view(np.uint64).T]

    def _are_alike(self, signatures: np.ndarray) -> np.ndarray:
        alike = np.zeros(len(signatures), bool)
        for own, (known, owners) in zip(signatures.view(np.uint64).T, self._bands, strict=True):
            places = np.searchsorted(known, own).clip(max=len(known) - 1)
            rows = np.flatnonzero((known[places] == own) & ~alike)
            equal = signatures[rows] == self.known[owners[places[rows]]]
            alike[rows] = equal.sum(axis=1) >= self.similarity * SIGNATURE_SIZE
        return alike


def find_copies(
    table: Snapshot, column: str, texts: list[str], similarity: float, place: tuple[str, str], executor: Executor
) -> np.ndarray:
    """Returns the addresses of the rows whose text has at least this Jaccard similarity to one of these.

    This reads all of the column. The checkpoints go under `place`: the root of a store, and a folder in it.
    """
    parts = (pa.array(texts[at : at + 1024], pa.large_string()) for at in range(0, len(texts), 1024))
    chunks, folder = Chunks.of(table), f"{place[1]}/{digest(table.stored_rows, column, texts, similarity)}"
    known = np.concatenate(list(map(_signatures, parts)))
    stage = _FindCopies(table.uri, table.version, folder, place[0], chunks, column, known, similarity)
    ranges = list(pairwise(chunks.cut_by_size(table, column, _STORED_BYTES_A_TASK).tolist()))
    done = stage.run_all(ranges, executor, "looking for copies", announce=False)
    return np.array([address for each in done for address in each.result["addresses"]], np.uint64)
