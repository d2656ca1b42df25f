"""Chooses the held-out set that all arms share, and finds its duplicates and near-duplicates."""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import pyarrow as pa

from quintain.columns.hashes.signatures import SIGNATURE_SIZE, as_matrix, sign
from quintain.engine.executors.executor import Executor
from quintain.engine.stages.chunks import POSITION, Chunks
from quintain.engine.stages.stage import Output, Stage
from quintain.errors import QuintainError
from quintain.streaming.token_column import find_token_column
from quintain.table import filters, queries, roles
from quintain.table.freshness import Freshness
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot
from quintain.table.store import Store

# By default the set has a twentieth of a run's tokens, within these limits.
_FEWEST_TOKENS, _MOST_TOKENS, _FEWEST_DOCUMENTS, _LARGEST_SHARE = 20_000, 4_000_000, 30, 0.1
# A row is left out from this Jaccard similarity on, which is below dedup's so that no near-duplicate is missed.
_SIMILARITY = 0.5
_STORED_BYTES_A_TASK = 24_000_000


def text_behind(table: Snapshot, column: str) -> str:
    """Names the text that a token column was made from."""
    if not (found := find_token_column(table, column)).details or found.is_chat:
        raise QuintainError(
            f'An ablation measures bits per byte of text, so column "{column}" of {table.name} must come from '
            "`quintain tokenize`, without --chat."
        )
    return roles.source_text(table, column)


def candidates(table: Snapshot, column: str, where: str | None) -> str:
    """Returns the filter for the rows that may be held out: those that have tokens, and match `where`."""
    made = Freshness(table).lineage([column], lambda each: not each.is_filter)
    covered = dict.fromkeys(filters.any_of(table.provenance[name].where) for name in made)
    return filters.all_of([*covered, filters.checked(table, where)]) or "true"


def default_share(table: Snapshot, column: str, where: str, run_tokens: int) -> float:
    counts = find_token_column(table, column).n_tokens
    Freshness(table).require_complete([column], where)
    total = f"sum({filters.quote(counts)})" if counts else f"sum(array_length({filters.quote(column)}))"
    rows = table.dataset.count_rows()
    mean = (queries.run(table, f"SELECT {total} FROM corpus").read_all()[0][0].as_py() or 1) / max(rows, 1)
    documents = max(np.clip(run_tokens / 20, _FEWEST_TOKENS, _MOST_TOKENS) / mean, _FEWEST_DOCUMENTS)
    return float(f"{min(documents / max(table.dataset.count_rows(where), 1), _LARGEST_SHARE):.2g}")


def _signatures(texts: pa.Array) -> np.ndarray:
    return as_matrix(pa.chunked_array([sign(texts.fill_null(""))]))


@dataclass
class _FindCopies(Stage[tuple[int, int]]):
    """Each task gives the addresses of those rows in a range that are like a held-out document."""

    out: str
    chunks: Chunks
    text: str
    held_out: np.ndarray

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
        return [np.unique(band, return_index=True) for band in self.held_out.view(np.uint64).T]

    def _are_alike(self, signatures: np.ndarray) -> np.ndarray:
        alike = np.zeros(len(signatures), bool)
        for own, (known, owners) in zip(signatures.view(np.uint64).T, self._bands, strict=True):
            places = np.searchsorted(known, own).clip(max=len(known) - 1)
            rows = np.flatnonzero((known[places] == own) & ~alike)
            equal = signatures[rows] == self.held_out[owners[places[rows]]]
            alike[rows] = equal.sum(axis=1) >= _SIMILARITY * SIGNATURE_SIZE
        return alike


def find_copies(table: Snapshot, text: str, held_out: list[str], out: str, executor: Executor) -> list[int]:
    """Returns the positions of the rows whose text is one of these, or nearly so. This reads all of the text."""
    signatures = np.concatenate(
        [_signatures(pa.array(held_out[at : at + 1024], pa.large_string())) for at in range(0, len(held_out), 1024)]
    )
    chunks, folder = Chunks.of(table), f"_quintain/copies/{digest(table.stored_rows, text, held_out)}"
    stage = _FindCopies(table.uri, table.version, folder, out, chunks, text, signatures)
    ranges = list(pairwise(chunks.cut_by_size(table, text, _STORED_BYTES_A_TASK).tolist()))
    done = stage.run_all(ranges, executor, "copies of held-out documents", announce=False)
    addresses = np.array([address for each in done for address in each.result["addresses"]], np.uint64)
    return table.positions_of(addresses).tolist()
