"""Finds each duplicate's survivor, in stages whose tasks each hold one chunk or one partition of the rows.

Rows that may be copies of each other form a group, and a group is settled by one task. For exact duplicates it is
the rows with one hash. For near duplicates it is the rows that a chain of shared band keys links, and rows without
any link, usually most, go no further.
"""

import math
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from quintain.columns.chat.text_input import TextInput
from quintain.columns.hashes.signatures import FEW_SHINGLES, SIGNATURE_SIZE, as_matrix, few_shingles
from quintain.duplicates.components import COMPONENT, find_components
from quintain.duplicates.rules import Order, sort_order
from quintain.engine.stages.chunks import POSITION, Chunks
from quintain.engine.stages.shuffle import Partitioned, RowResults, Shuffle, hash_keys, spread
from quintain.engine.stages.spills import Spill, read_partition
from quintain.table.snapshot import Snapshot

SURVIVOR = "survivor"
# No user's column has these names.
_GROUP, _SHINGLES, _COPIES = COMPONENT, "_rowaddr", "_row_created_at_version"
_TEXTS_PER_TAKE = 8192


@dataclass(frozen=True)
class Bands:
    count: int
    width: int
    # How many values two signatures must share.
    least: int

    @classmethod
    def at(cls, threshold: float) -> "Bands":
        """Picks the same bands as datasketch's `MinHashLSH`, without the second that it takes to import SciPy.

        A false candidate costs one comparison, and a missed one is a duplicate left in, so that weighs 19 times more.
        """
        shapes = [(n, width) for n in range(1, SIGNATURE_SIZE + 1) for width in range(1, SIGNATURE_SIZE // n + 1)]
        counts, widths = np.array(shapes).T[:, :, None]
        nodes, weights = np.polynomial.legendre.leggauss(SIGNATURE_SIZE // 2 + 1)  # exact for these polynomials

        def missed(low: float, high: float) -> np.ndarray:
            """Returns the chance that a pair shares no band, integrated over these similarities."""
            return (1 - (low + (high - low) * (nodes + 1) / 2) ** widths) ** counts @ weights * (high - low) / 2

        cut = min(threshold, 0.95)  # beyond which there would be a single band
        count, width = shapes[np.argmin(0.05 * (cut - missed(0, cut)) + 0.95 * missed(cut, 1))]
        return cls(count, width, math.ceil(threshold * SIGNATURE_SIZE - 1e-9))


@dataclass(frozen=True)
class Matching:
    chunks: Chunks
    # The hashes, or with `bands` the signatures.
    column: str
    bands: Bands | None
    where: str | None
    by: list[str]
    # The row that sorts first survives.
    keep: list[Order]
    text: TextInput

    def run(self, shuffle: Shuffle) -> RowResults:
        """Returns for each duplicate the id of its `SURVIVOR`."""
        chunks = len(self.chunks)
        linked = None
        if self.bands:
            keys = shuffle.run("bands", self._band_keys, chunks, chunks)
            links = shuffle.run("links", partial(self._links, keys), chunks, 1)
            linked = find_components(shuffle, links)
        parts = sum(each.bounds[-1] for each in linked) // self.chunks.size + 1 if linked else chunks
        # For near duplicates these stages have other names, since the first release's checkpoints lack the shingles.
        names = ("signatures", "matches", "flags") if self.bands else ("candidates", "survivors", "duplicates")
        members = shuffle.run(names[0], partial(self._members, linked, parts), chunks, parts)
        verdicts = shuffle.run(names[1], partial(self._verdicts, members), parts, chunks)
        return shuffle.gather(names[2], verdicts)

    def _read(self, table: Snapshot, chunk: int, columns: list[str], only: np.ndarray | None = None) -> pa.Table:
        rows = self.chunks.read(table, chunk, list(dict.fromkeys([self.column, *columns])), self.where, only)
        return rows.filter(rows[self.column].is_valid()) if rows[self.column].null_count else rows

    def _band_keys(self, table: Snapshot, chunk: int) -> Partitioned:
        from quintain.duplicates.lsh import band_keys

        assert self.bands
        rows = self._read(table, chunk, self.by)
        keys = band_keys(
            as_matrix(rows[self.column]), hash_keys(rows, self.by), self.bands.count, self.bands.width
        ).ravel()
        positions = np.repeat(rows[POSITION].to_numpy(), self.bands.count)
        return pa.table({"key": keys, POSITION: positions}), keys % np.uint64(len(self.chunks))

    def _links(self, keys: list[Spill], table: Snapshot, partition: int) -> Partitioned:
        """Links each row to the first of its bucket, which joins them all with as few links as can be."""
        rows = read_partition(table.store, keys, partition)
        order = np.argsort(rows["key"].to_numpy())
        buckets, positions = rows["key"].to_numpy()[order], rows[POSITION].to_numpy()[order]
        starts = np.flatnonzero(np.append(True, buckets[1:] != buckets[:-1])[: len(buckets)])
        firsts = np.repeat(np.minimum.reduceat(positions, starts), np.diff(starts, append=len(buckets)))
        later = np.flatnonzero(positions != firsts)
        return pa.table({"a": positions[later], "b": firsts[later]}), np.zeros(len(later))

    def _members(self, linked: list[Spill] | None, parts: int, table: Snapshot, chunk: int) -> Partitioned:
        columns = ["id", *(key.column for key in self.keep)]
        if linked:
            found = read_partition(table.store, linked, chunk)
            positions, once = np.unique(found[POSITION].to_numpy(), return_index=True)
            rows = self._read(table, chunk, columns, positions)
            rows = rows.append_column(_GROUP, found[_GROUP].take(once).cast(pa.uint64()))
            rows = self._one_of_each(rows.append_column(_SHINGLES, [self._shingles(table, rows)]))
        else:
            rows = self._read(table, chunk, [*columns, *self.by])
            rows = rows.append_column(_GROUP, [_halves(rows[self.column])[:, 0] + hash_keys(rows, self.by)])
        return rows, spread(rows[_GROUP].to_numpy(), parts)

    def _one_of_each(self, rows: pa.Table) -> pa.Table:
        """Of rows that matching cannot tell apart, keeps the preferred one, with the positions of its `_COPIES`.

        So a text that occurs a million times costs the task that settles its group only a few bytes for each.
        """
        from quintain.duplicates.lsh import band_keys

        order, signatures = self._preferred_first(rows), as_matrix(rows[self.column])
        keys = band_keys(signatures, np.array(rows[_GROUP]), 1, SIGNATURE_SIZE)[:, 0]
        firsts = _first_equal(np.stack([keys, as_matrix(rows[_SHINGLES]).sum(axis=1)], axis=1)[order])
        is_copy = firsts != np.arange(len(rows))
        copies = order[is_copy][np.argsort(firsts[is_copy], kind="stable")]
        offsets = np.cumsum([0, *np.bincount(firsts)[np.flatnonzero(~is_copy)] - 1])
        lists = pa.LargeListArray.from_arrays(offsets, rows[POSITION].to_numpy()[copies])
        return rows.take(order[~is_copy]).append_column(_COPIES, [lists])

    def _preferred_first(self, rows: pa.Table) -> np.ndarray:
        return sort_order(rows, [*self.keep, Order(POSITION, "ascending")])

    def _shingles(self, table: Snapshot, rows: pa.Table) -> pa.Array:
        """Reads the text of only those rows whose signatures show them to be short."""
        from quintain.columns.hashes.minhash import count_shingles

        short = np.flatnonzero(count_shingles(as_matrix(rows[self.column])) <= FEW_SHINGLES)
        positions = table.positions_of(self.chunks.addresses(rows[POSITION].to_numpy()[short]))
        matrix = np.zeros((len(rows), FEW_SHINGLES), np.uint64)
        for start in range(0, len(short), _TEXTS_PER_TAKE):
            some = slice(start, start + _TEXTS_PER_TAKE)
            taken = table.dataset.take(positions[some], self.text.columns)
            matrix[short[some]] = few_shingles(self.text.said(*(each.combine_chunks() for each in taken.columns)))
        return pa.FixedSizeListArray.from_arrays(matrix.ravel(), FEW_SHINGLES)

    def _verdicts(self, members: list[Spill], table: Snapshot, partition: int) -> Partitioned:
        rows = read_partition(table.store, members, partition)
        rows = rows.take(self._preferred_first(rows))
        groups = np.array(rows[_GROUP])
        if self.bands:
            from quintain.duplicates.lsh import survivors

            bands, shingles = self.bands, as_matrix(rows[_SHINGLES])
            chosen = survivors(as_matrix(rows[self.column]), groups, bands.count, bands.width, bands.least, shingles)
        else:
            chosen = _first_equal(np.stack([groups, _halves(rows[self.column])[:, 1]], axis=1))
        copies = np.flatnonzero(chosen != np.arange(len(rows)))
        positions = rows[POSITION].to_numpy()[copies]
        if self.bands:  # the copies that a row stands for get the same survivor
            lists = rows[_COPIES].combine_chunks()
            positions, copies = np.append(positions, lists.flatten()), np.append(copies, lists.value_parent_indices())
        return pa.table({POSITION: positions, SURVIVOR: rows["id"].take(chosen[copies])}), positions // self.chunks.size


def _halves(hashes: pa.ChunkedArray) -> np.ndarray:
    flat = hashes.combine_chunks()
    return np.frombuffer(flat.buffers()[1] or b"", "<u8", 2 * len(flat), 16 * flat.offset).reshape(-1, 2)


def _first_equal(keys: np.ndarray) -> np.ndarray:
    """Returns, for each row of `keys`, the index of the first row that equals it."""
    _, firsts, which = np.unique(keys.view("V16").ravel(), return_index=True, return_inverse=True)
    return firsts[which]
