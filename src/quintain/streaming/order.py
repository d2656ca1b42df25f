"""The order of an epoch: a pure function of the documents' lengths, the seed and the epoch's number.

Runs of neighbouring rows are permuted, because object storage charges by the request. The runs are then
grouped into windows, and the documents within each window are permuted. That puts all tokens on one line,
which is cut into blocks. The blocks are split among lanes and dealt from each lane in turn, so a reader goes
through each of its lanes in sequence, and a long book gives a step one block rather than a hundred.

Saved states depend on every detail here. Any change needs a new `ORDER_VERSION`, beside this one.
"""

from dataclasses import dataclass

import numpy as np

from quintain.packers.concat import count_blocks

ORDER_VERSION = 1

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


def hashes(count: int, *key: int) -> np.ndarray:
    """A different pseudo-random 64-bit number for each of `count` things."""
    state = np.zeros(1, np.uint64)
    for part in key:
        state = _mix(state ^ np.uint64(part & _MASK))
    return _mix(_mix(np.arange(count, dtype=np.uint64)) ^ state)


def permutation(count: int, *key: int) -> np.ndarray:
    return np.argsort(hashes(count, *key))


def default_lanes(batch_size: int, shuffle: bool | str) -> int:
    return -(-_FEWEST_LANES // batch_size) * batch_size if shuffle else 1


def _bounds(lengths: np.ndarray) -> np.ndarray:
    bounds = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=bounds[1:])
    return bounds


def _groups(starts: np.ndarray, size: int) -> np.ndarray:
    """Where each group begins, and the end, if things that start within the same `size` tokens are a group."""
    return np.append(np.flatnonzero(np.diff(starts // size, prepend=-1)), len(starts))


@dataclass(frozen=True)
class Line:
    """An epoch's documents, end to end."""

    # Which document comes at each place.
    documents: np.ndarray
    # The token at which each place begins, and the end.
    bounds: np.ndarray
    # The place at which each window begins, and the end. A window is read as one.
    windows: np.ndarray


def lay_out(lengths: np.ndarray, shuffle: bool | str, seed: int, epoch: int) -> Line:
    """`lengths` count each document's start and end tokens, so none is 0."""
    bounds = _bounds(lengths)
    run_tokens = int(np.clip(bounds[-1] // (_FEWEST_LANES * _RUNS_A_LANE), 1, _RUN_TOKENS))
    window_tokens = _RUNS_A_WINDOW * run_tokens
    if shuffle is not True:
        documents = permutation(len(lengths), seed, epoch, 0) if shuffle else np.arange(len(lengths))
        bounds = _bounds(lengths[documents])
        return Line(documents, bounds, _groups(bounds[:-1], window_tokens))

    shift = int(hashes(1, seed, epoch, 1)[0]) % run_tokens  # other neighbours in each epoch
    runs = _groups(bounds[:-1] + shift, run_tokens)
    order = permutation(len(runs) - 1, seed, epoch, 0)
    counts = np.diff(runs)[order]
    places = _bounds(counts)
    documents = np.repeat(runs[order] - places[:-1], counts) + np.arange(len(lengths))
    windows = places[_groups(_bounds(np.diff(bounds[runs])[order])[:-1], window_tokens)]
    keys = np.repeat(np.arange(len(windows) - 1, dtype=np.uint64) << np.uint64(32), np.diff(windows))
    keys |= hashes(len(lengths), seed, epoch, 2) >> np.uint64(32)
    documents = documents[np.argsort(keys, kind="stable")]
    return Line(documents, _bounds(lengths[documents]), windows)


class Deal:
    """Which block of the line comes at each turn of an epoch."""

    def __init__(self, tokens: int, seq_len: int, lanes: int, seed: int, epoch: int) -> None:
        self.blocks, self._full, self.lanes = count_blocks(tokens, seq_len), tokens // seq_len, lanes
        sizes = self._full // lanes + (np.arange(lanes) < self._full % lanes)
        # Lanes that are dealt one after another lie apart on the line, which matters when they are short.
        order = permutation(lanes, seed, epoch, 3)
        self._starts = np.empty(lanes, np.int64)
        self._starts[order] = _bounds(sizes[order])[:-1]

    def blocks_at(self, turns: np.ndarray) -> np.ndarray:
        """The line's last block, if it is not full, comes last of all."""
        return np.where(turns < self._full, self._starts[turns % self.lanes] + turns // self.lanes, self._full)
