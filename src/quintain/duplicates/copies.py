"""Finds a table's copies and near-copies of some known documents, in one pass and without a shuffle."""

import hashlib
import math
from collections import defaultdict
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, pairwise
from typing import TYPE_CHECKING, Protocol

import numpy as np
import pyarrow as pa

from quintain.columns.buffers import text_buffers
from quintain.columns.chat.text_input import TextInput
from quintain.columns.hashes.signatures import SIGNATURE, as_matrix, few_shingles, sign
from quintain.engine.executors.executor import Executor
from quintain.engine.stages.chunks import POSITION, Chunks
from quintain.engine.stages.stage import Output, Stage
from quintain.table.addresses import values_at
from quintain.table.freshness import Freshness
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot
from quintain.table.store import Store

if TYPE_CHECKING:
    from quintain.duplicates.lookup import Index

# Texts are near-copies from this Jaccard similarity on. It is below dedup's, so that no near-duplicate is missed.
SIMILARITY = 0.5
_STORED_BYTES_A_TASK = 24_000_000

# `[rows, values]` of uint32, and which rows have anything to compare.
Signatures = tuple[np.ndarray, np.ndarray]


class Signer(Protocol):
    """Says what makes two rows copies: their signatures share `similarity` of their values."""

    @property
    def columns(self) -> list[str]: ...

    @property
    def similarity(self) -> float: ...

    def sign(self, *arrays: pa.Array) -> Signatures: ...


@dataclass(frozen=True)
class ByText:
    text: TextInput
    # A column in which `dedup` has already stored these signatures.
    stored: str | None = None
    similarity: float = SIMILARITY

    @classmethod
    def of(cls, table: Snapshot, text: TextInput) -> "ByText":
        for column, made in table.provenance.items():
            is_signature = made.built_in and made.udf.endswith("minhash") and table.field(column).type == SIGNATURE
            if is_signature and made.reads == text.columns and not made.where and not Freshness(table).gaps(column):
                return cls(text, column)
        return cls(text)

    @property
    def columns(self) -> list[str]:
        return [self.stored] if self.stored else self.text.columns

    def sign(self, *arrays: pa.Array) -> Signatures:
        signatures = arrays[0] if self.stored else sign(self.text.said(*arrays))
        present = signatures.is_valid().to_numpy(zero_copy_only=False)
        matrix = np.zeros((len(signatures), SIGNATURE.list_size), np.uint32)
        matrix[present] = as_matrix(pa.chunked_array([signatures.drop_null()]))
        return matrix, present


@dataclass(frozen=True)
class ByTokens:
    column: str

    similarity = 1.0

    @property
    def columns(self) -> list[str]:
        return [self.column]

    def sign(self, *arrays: pa.Array) -> Signatures:
        lengths = arrays[0].value_lengths().fill_null(0).to_numpy()
        ids = arrays[0].flatten().fill_null(0).to_numpy().astype("<u4")
        return _exact(4 * np.cumsum(np.append(0, lengths), dtype=np.int64), ids.view(np.uint8))


def sign_strings(strings: pa.Array) -> Signatures:
    """Gives signatures that only equal strings share."""
    return _exact(*text_buffers(strings.fill_null("")))


def _exact(offsets: np.ndarray, data: np.ndarray) -> Signatures:
    from quintain.columns.hashes.strings import hash_each

    return hash_each(offsets, data).view(np.uint32).reshape(-1, 2), np.diff(offsets) > 0


@dataclass(frozen=True, eq=False)
class Query:
    """What to look for, and among which rows."""

    known: np.ndarray
    signer: Signer
    where: str | None
    # The positions of rows to pass over.
    skipped: np.ndarray
    # So many copies of one document are enough. Each task may give that many. With None, each copy is given once.
    enough: int | None

    @property
    def key(self) -> str:
        arrays = [hashlib.sha256(array.tobytes()).hexdigest() for array in (self.known, self.skipped)]
        return digest(
            arrays, type(self.signer).__name__, self.signer.columns, self.signer.similarity, self.where, self.enough
        )


@dataclass
class _FindCopies(Stage[tuple[int, int]]):
    """Each task gives those rows in a range that are like a known document, with that document's number."""

    out: str
    chunks: Chunks
    query: Query

    unit = "rows"

    @cached_property
    def store(self) -> Store:
        return Store(self.out)

    @cached_property
    def _index(self) -> "Index":
        from quintain.duplicates.lookup import Index

        return Index.of(self.query.known)

    def name(self, item: tuple[int, int]) -> str:
        return "{}-{}".format(*item)

    def size(self, item: tuple[int, int], result: object = None) -> int:
        return item[1] - item[0]

    def compute(self, item: tuple[int, int], after_loss: bool) -> Output:
        from quintain.duplicates.lookup import Search

        query = self.query
        search = Search(self._index, math.ceil(query.signer.similarity * query.known.shape[1]), query.enough)
        rows = self.chunks.read_range(self.table, *item, query.signer.columns, query.where)
        places, wanted = rows[POSITION].to_numpy(), np.ones(len(rows), bool)
        if len(query.skipped):
            wanted = ~np.isin(self.table.positions_of(self.chunks.addresses(places)), query.skipped)
        found, start = [np.empty((0, 2), np.int64)], 0
        for batch in filter(len, rows.to_batches()):
            signatures, present = query.signer.sign(*batch.columns[1:])
            own = np.flatnonzero(present & wanted[start : start + len(batch)])
            pairs = search.pairs(signatures[own])
            pairs[:, 1] = places[start + own[pairs[:, 1]]]
            found.append(pairs)
            start += len(batch)
        return {}, {"pairs": np.concatenate(found).ravel().tolist()}


def find_pairs(
    table: Snapshot, query: Query, place: tuple[str, str], executor: Executor
) -> tuple[np.ndarray, np.ndarray]:
    """Returns for each match the number of the known document, and the address of the row that is a copy of it.

    The checkpoints go under `place`: the root of a store, and a folder in it.
    """
    chunks, found = Chunks.of(table), []
    if len(query.known) and chunks.rows:
        folder = f"{place[1]}/{digest(table.stored_rows, query.key)}"
        stage = _FindCopies(table.uri, table.version, folder, place[0], chunks, query)
        ranges = list(pairwise(chunks.cut_by_size(table, query.signer.columns[0], _STORED_BYTES_A_TASK).tolist()))
        done = stage.run_all(ranges, executor if len(ranges) > 1 else Executor(0), "looking for copies", announce=False)
        found = [np.array(checkpoint.result["pairs"], np.int64) for checkpoint in done]
    pairs = np.concatenate([np.empty(0, np.int64), *found]).reshape(-1, 2)
    return pairs[:, 0], chunks.addresses(pairs[:, 1])


def find_copies(
    table: Snapshot, column: str, texts: list[str], similarity: float, place: tuple[str, str], executor: Executor
) -> np.ndarray:
    """Returns the addresses of the rows whose text has at least this Jaccard similarity to one of these."""
    signer = ByText(TextInput([column]), similarity=similarity)
    parts = (pa.array(texts[start : start + 1024], pa.large_string()) for start in range(0, len(texts), 1024))
    known = np.concatenate([signer.sign(part.fill_null(""))[0] for part in parts])
    numbers, rows = find_pairs(table, Query(known, signer, None, np.empty(0, np.int64), None), place, executor)
    return rows[_are_alike(table, column, texts, numbers, rows, similarity)] if len(rows) else rows


def _are_alike(
    table: Snapshot, column: str, texts: list[str], numbers: np.ndarray, rows: np.ndarray, similarity: float
) -> np.ndarray:
    """Checks matches between short texts by their shingles, as `dedup` does, since their signatures may collide."""
    parts = (pa.array(texts[start : start + 1024], pa.large_string()) for start in range(0, len(texts), 1024))
    known = [shingles for part in parts for shingles in _shingle_sets(part)]
    found = [shingles for part in values_at(table, rows, column) for shingles in _shingle_sets(part.combine_chunks())]
    with_shingle = defaultdict(list)
    for shingles in known:
        for shingle in shingles:
            with_shingle[shingle].append(shingles)
    alike = np.ones(len(rows), bool)
    for place, (number, own) in enumerate(zip(numbers, found, strict=True)):
        if own and known[number]:  # the search gave only the first match, which may be the one by chance
            others = chain([known[number]], *(with_shingle[shingle] for shingle in own))
            alike[place] = any(len(own & other) >= similarity * len(own | other) for other in others)
    return alike


def _shingle_sets(texts: pa.Array) -> list[set[int]]:
    """Gives an empty set for a text that is not short."""
    return [set(shingles) - {0} for shingles in few_shingles(texts).tolist()]
