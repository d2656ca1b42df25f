"""Turns blocks of an epoch's line into arrays of tokens, reading well ahead in a few threads.

Each lane keeps the window that it has reached, so a document is read once however many blocks it fills.
That takes about 256 kB a lane, and a rank has its share of some 1,024 lanes.
"""

import itertools
from collections import Counter, deque
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from quintain.errors import QuintainError
from quintain.packers.concat import pieces
from quintain.streaming.documents import Documents
from quintain.streaming.order import Deal, Line
from quintain.table.snapshot import Snapshot

_TOKENS_A_TAKE = 1_500_000
_TAKES_IN_FLIGHT = 4


@dataclass(frozen=True)
class _Chunk:
    """A few steps' blocks, and the windows to fetch before them and to let go after."""

    blocks: np.ndarray
    # For each piece of a block that lies in one window: its window, where in it, and its length.
    windows: list[int]
    starts: list[int]
    lengths: list[int]
    fetch: list[int]
    release: list[int]


@dataclass(frozen=True)
class Reader:
    table: Snapshot
    column: str
    documents: Documents
    line: Line
    deal: Deal
    seq_len: int
    bos_id: int | None
    eos_id: int

    def read(self, chunks: Iterable[np.ndarray]) -> Generator[tuple[np.ndarray, np.ndarray], None, None]:
        """For each array of turns, the token ids and document numbers of their blocks: `[turns, seq_len]`.

        Turns must rise. Those past the epoch's end give rows of padding.
        """
        edges = self.line.bounds[self.line.windows]
        turns, planned = itertools.tee(chunks)
        ahead, behind = itertools.tee(self._plan(planned, edges))
        held: dict[int, np.ndarray] = {}
        threads = ThreadPoolExecutor(_TAKES_IN_FLIGHT, thread_name_prefix="quintain-stream")
        try:
            fetched = self._fetch_ahead(threads, (window for chunk in ahead for window in chunk.fetch), edges)
            for rows, chunk in zip(map(len, turns), behind, strict=True):
                held.update(zip(chunk.fetch, fetched, strict=False))
                yield self._assemble(rows, chunk, held)
                for window in chunk.release:
                    del held[window]
        finally:
            threads.shutdown(cancel_futures=True)

    def _plan(self, chunks: Iterable[np.ndarray], edges: np.ndarray) -> Iterator[_Chunk]:
        reached: dict[int, int] = {}  # the window that each lane is in
        lanes_in: Counter[int] = Counter()
        for turns in chunks:
            turns = turns[turns < self.deal.blocks]
            blocks = self.deal.blocks_at(turns)
            owners, windows, lengths = pieces(edges, blocks, self.seq_len)
            starts = np.maximum(blocks[owners] * self.seq_len - edges[windows], 0)
            used = dict.fromkeys(windows.tolist())
            fetch = [window for window in used if window not in lanes_in]
            for lane, window in dict(
                zip((turns[owners] % self.deal.lanes).tolist(), windows.tolist(), strict=True)
            ).items():
                if lane in reached:
                    lanes_in[reached[lane]] -= 1
                    used[reached[lane]] = None
                reached[lane] = window
                lanes_in[window] += 1
            release = [window for window in used if not lanes_in[window]]
            for window in release:
                del lanes_in[window]
            yield _Chunk(blocks, windows.tolist(), starts.tolist(), lengths.tolist(), fetch, release)

    def _fetch_ahead(
        self, threads: ThreadPoolExecutor, windows: Iterator[int], edges: np.ndarray
    ) -> Iterator[np.ndarray]:
        flying: deque[Future[list[np.ndarray]]] = deque()
        wanted, tokens = [], 0
        for window in windows:
            wanted.append(window)
            tokens += edges[window + 1] - edges[window]
            if tokens >= _TOKENS_A_TAKE:
                flying.append(threads.submit(self._fetch, np.array(wanted)))
                wanted, tokens = [], 0
                if len(flying) > _TAKES_IN_FLIGHT:
                    yield from flying.popleft().result()
        if wanted:
            flying.append(threads.submit(self._fetch, np.array(wanted)))
        while flying:
            yield from flying.popleft().result()

    def _fetch(self, windows: np.ndarray) -> list[np.ndarray]:
        """Each window's stretch of the line, start and end tokens included."""
        firsts, counts = (
            self.line.windows[windows],
            np.diff(self.line.windows[np.stack([windows, windows + 1])], axis=0)[0],
        )
        ends = np.cumsum(counts)
        documents = self.line.documents[np.repeat(firsts - ends + counts, counts) + np.arange(ends[-1])]
        # In the table's order, so that Lance reads neighbouring rows in one request.
        rows, places = np.unique(documents, return_inverse=True)
        taken = self.table.dataset.take(pa.array(self.documents.positions[rows]), [self.column])
        lists = taken.column(0).chunk(0)
        lengths = self.documents.lengths[rows]
        values = self._checked(lists, lengths)

        # Each document is three slices of one array: the start token, its own tokens, the end token.
        specials = pa.array([self.bos_id or 0, self.eos_id], pa.int32())
        starts = np.empty((len(documents), 3), np.int64)
        starts[:] = len(values), 0, len(values) + 1
        starts[:, 1] = (np.cumsum(lengths) - lengths)[places]
        sizes = np.empty_like(starts)
        sizes[:] = self.bos_id is not None, 0, 1
        sizes[:, 1] = lengths[places]
        slices = pa.LargeListViewArray.from_arrays(starts.ravel(), sizes.ravel(), pa.concat_arrays([values, specials]))
        # One array a window, so that a window which is kept does not keep the whole take.
        return [slices[3 * a : 3 * b].flatten().to_numpy() for a, b in itertools.pairwise([0, *ends.tolist()])]

    def _checked(self, lists: pa.Array, lengths: np.ndarray) -> pa.Array:
        if lists.null_count or not np.array_equal(lists.value_lengths(), lengths):
            raise QuintainError(
                f'Column "{self.documents.lengths_column}" does not give the lengths of the lists in '
                f'"{self.column}". Mend it, or drop it to have the lists measured.'
            )
        values = lists.flatten()
        try:
            if not values.null_count:
                return values.cast(pa.int32())
        except pa.ArrowInvalid:
            pass
        raise QuintainError(f'Column "{self.column}" has token ids that are null or beyond 31 bits. Mend them.')

    def _assemble(self, rows: int, chunk: _Chunk, held: dict[int, np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        # Only the epoch's last block is short, and only padding follows it, so the pieces lie end to end.
        padding = rows * self.seq_len - sum(chunk.lengths)
        parts = [held[w][a : a + n] for w, a, n in zip(chunk.windows, chunk.starts, chunk.lengths, strict=True)]
        ids = np.concatenate([*parts, np.full(padding, self.eos_id)], dtype=np.int64)
        owners, places, lengths = pieces(self.line.bounds, chunk.blocks, self.seq_len)
        numbers = places - places[np.searchsorted(owners, owners)]
        doc_ids = np.repeat(np.append(numbers, -1), np.append(lengths, padding))
        return ids.reshape(rows, -1), doc_ids.reshape(rows, -1)
