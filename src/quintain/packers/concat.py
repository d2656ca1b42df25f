"""`concat` packing: documents end to end on one line of tokens, cut into blocks of equal length."""

import numpy as np


def count_blocks(tokens: int, seq_len: int) -> int:
    return -(-tokens // seq_len)


def pieces(bounds: np.ndarray, blocks: np.ndarray, seq_len: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """How blocks of the line are made up of its segments, where segment i is `bounds[i]:bounds[i + 1]`.

    Returns, for each piece in order: which of `blocks` it is in, its segment, and its length.
    """
    starts = blocks * seq_len
    stops = np.minimum(starts + seq_len, bounds[-1])
    first = np.searchsorted(bounds, starts, "right") - 1
    counts = np.searchsorted(bounds, stops, "left") - first
    owners = np.repeat(np.arange(len(blocks)), counts)
    segments = first[owners] + np.arange(len(owners)) - np.repeat(np.cumsum(counts) - counts, counts)
    lengths = np.minimum(bounds[segments + 1], stops[owners]) - np.maximum(bounds[segments], starts[owners])
    return owners, segments, lengths
