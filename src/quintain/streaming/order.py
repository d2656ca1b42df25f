"""The order of an epoch: a pure function of the documents' lengths, the seed and the epoch's number.

Runs of neighbouring rows are permuted, because object storage charges by the request. The runs are then
grouped into windows, and the documents within each window are permuted. That puts all tokens on one line,
which is cut into blocks. The blocks are split among lanes and dealt from each lane in turn, so a reader goes
through each of its lanes in sequence, and a long book gives a step one block rather than a hundred.

Saved states depend on every detail here, in the packers and in the schedules.
Any change needs a new `ORDER_VERSION`, beside this one.
"""

import itertools
from dataclasses import dataclass

import numpy as np

from quintain.packers.concat import count_blocks, ranges

ORDER_VERSION = 1
# Work on all documents is done so many at a time, which bounds its memory and changes no result.
SLAB = 1 << 20

_FEWEST_LANES = 1024
_RUN_TOKENS = 16_384
# In a small table runs are shorter, so that each lane still passes through this many.
_RUNS_A_LANE = 32
_RUNS_A_WINDOW = 4
_MASK = (1 << 64) - 1


def _mix(values: np.ndarray) -> np.ndarray:
    """SplitMix64's finalizer, a bijection: different values never tie when sorted by it."""
    values = values + np.uint64(0x9E3779B97F4A7C15)
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


def hashes(things: np.ndarray, *key: int) -> np.ndarray:
    """A different pseudo-random 64-bit number for each different thing."""
    state = np.zeros(1, np.uint64)
    for part in key:
        state = _mix(state ^ np.uint64(part & _MASK))
    return _mix(_mix(things.astype(np.uint64)) ^ state)


def permutation(count: int, *key: int) -> np.ndarray:
    return np.argsort(hashes(np.arange(count), *key))


def default_lanes(batch_size: int, shuffle: bool | str) -> int:
    return -(-_FEWEST_LANES // batch_size) * batch_size if shuffle else 1


def index_type(count: int) -> type[np.signedinteger]:
    return np.int32 if count < 2**31 else np.int64


def running_sum(lengths: np.ndarray) -> np.ndarray:
    """Where each length begins if they lie end to end, and the end."""
    bounds = np.zeros(len(lengths) + 1, np.int64)
    for start in range(0, len(lengths), SLAB):
        bounds[start + 1 : start + 1 + SLAB] = bounds[start] + np.cumsum(lengths[start : start + SLAB], dtype=np.int64)
    return bounds


def _groups(starts: np.ndarray, size: int, shift: int = 0) -> np.ndarray:
    """Where each group begins, and the end, if things that start within the same `size` tokens are a group."""
    return np.append(np.unique(np.searchsorted(starts, np.arange(-shift, starts[-1] + 1, size))), len(starts))


def _run_tokens(tokens: int) -> int:
    return int(np.clip(tokens // (_FEWEST_LANES * _RUNS_A_LANE), 1, _RUN_TOKENS))


@dataclass(frozen=True, eq=False)
class Line:
    """An epoch's documents, end to end. Padding has no place on it."""

    # Which document comes at each place.
    documents: np.ndarray
    # The token at which each place begins, and the end.
    bounds: np.ndarray
    # The place at which each window begins, and the end. A window is read as one.
    windows: np.ndarray
    # Unless blocks are cut evenly: the token at which each begins, and the end,
    blocks: np.ndarray | None = None
    # and how many of its document's tokens come before each place.
    skips: np.ndarray | None = None

    def stretches(self, blocks: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray]:
        """The tokens at which these blocks start and stop."""
        if self.blocks is None:
            return blocks * seq_len, np.minimum((blocks + 1) * seq_len, self.bounds[-1])
        return self.blocks[blocks], self.blocks[blocks + 1]


def lay_out(lengths: np.ndarray, shuffle: bool | str, seed: int, epoch: int) -> Line:
    """`lengths` count each document's start and end tokens, so none is 0."""
    run_tokens = _run_tokens(lengths.sum(dtype=np.int64))
    window_tokens = _RUNS_A_WINDOW * run_tokens
    if shuffle is not True:
        documents = permutation(len(lengths), seed, epoch, 0) if shuffle else np.arange(len(lengths))
        bounds = running_sum(lengths[documents])
        return Line(documents, bounds, _groups(bounds[:-1], window_tokens))

    bounds = running_sum(lengths)
    shift = int(hashes(np.arange(1), seed, epoch, 1)[0]) % run_tokens  # other neighbours in each epoch
    runs = _groups(bounds[:-1], run_tokens, shift)
    order = permutation(len(runs) - 1, seed, epoch, 0)
    window_runs = _groups(running_sum(np.diff(bounds[runs])[order])[:-1], window_tokens)
    del bounds
    firsts, counts = runs[order], np.diff(runs)[order]
    windows = running_sum(counts)[window_runs]
    documents = np.empty(len(lengths), index_type(len(lengths)))
    for a, b in itertools.pairwise(_groups(windows[:-1], SLAB)):
        these = slice(window_runs[a], window_runs[b])
        keys = np.repeat(np.arange(b - a, dtype=np.uint64) << np.uint64(32), np.diff(windows[a : b + 1]))
        keys |= hashes(np.arange(windows[a], windows[b]), seed, epoch, 2) >> np.uint64(32)
        documents[windows[a] : windows[b]] = ranges(firsts[these], counts[these])[np.argsort(keys, kind="stable")]
    return Line(documents, running_sum(lengths[documents]), windows)


def arrange(documents: np.ndarray, heads: np.ndarray, tails: np.ndarray, openers: np.ndarray, seq_len: int) -> Line:
    """The line of documents whose tails a packer has put into blocks.

    A block takes the place of the document that opened it, so blocks are as shuffled as documents were. The heads
    of its documents come just before it, in the same window, so that each document is read once.
    """
    long = np.flatnonzero(heads)
    keys = np.concatenate([2 * openers[long], 2 * openers + 1])
    keys = keys[order := np.argsort(keys, kind="stable")]
    lengths = np.concatenate([heads[long], tails])[order]
    bounds = running_sum(lengths)
    counts = np.where(keys % 2, np.diff(keys, prepend=-1) != 0, lengths // seq_len)  # of the blocks that begin in each
    blocks = np.repeat(bounds[:-1], counts) + ranges(np.zeros_like(counts), counts) * seq_len
    units = np.flatnonzero(np.diff(keys // 2, prepend=-1, append=-1))
    return Line(
        np.concatenate([documents[long], documents])[order],
        bounds,
        units[_groups(bounds[units[:-1]], _RUNS_A_WINDOW * _run_tokens(bounds[-1]))],
        np.append(blocks, bounds[-1]),
        np.concatenate([np.zeros_like(long), heads])[order],
    )


class Deal:
    """Which block of the line comes at each turn of an epoch."""

    def __init__(self, tokens: int, seq_len: int, lanes: int, seed: int, epoch: int) -> None:
        self.blocks, self._full, self.lanes = count_blocks(tokens, seq_len), tokens // seq_len, lanes
        sizes = self._full // lanes + (np.arange(lanes) < self._full % lanes)
        # Lanes that are dealt one after another lie apart on the line, which matters when they are short.
        order = permutation(lanes, seed, epoch, 3)
        self._starts = np.empty(lanes, np.int64)
        self._starts[order] = running_sum(sizes[order])[:-1]

    def blocks_at(self, turns: np.ndarray) -> np.ndarray:
        """The line's last block, if it is not full, comes last of all."""
        return np.where(turns < self._full, self._starts[turns % self.lanes] + turns // self.lanes, self._full)
