"""The packers that keep each sample whole, behind one function."""

import itertools

import numpy as np

PACKINGS = ("concat", "pad_longest", "pad", "greedy", "first_fit", "best_fit", "balanced")

# Samples are packed so many at a time, which keeps the time linear. Stored stream states depend on it.
_WINDOW = 16_384


def pack(
    packing: str, lengths: np.ndarray, seq_len: int, images: np.ndarray | None = None, max_images: int | None = None
) -> np.ndarray:
    """The block of each sample, which is named by the index of the sample that opened it.

    Every sample must fit in a block by itself, and have at least one token.
    """
    if packing in ("pad", "pad_longest"):
        return np.arange(len(lengths))
    from quintain.packers import balanced, fits  # numba takes a second to load

    lengths = lengths.astype(np.int32, copy=False)
    images = np.zeros(len(lengths), np.int32) if images is None else images.astype(np.int32, copy=False)
    most = np.iinfo(np.int32).max
    limits = min(seq_len, most), most if max_images is None else min(max_images, most)
    if packing == "greedy":
        return fits.greedy(lengths, images, *limits)
    kernel = getattr(balanced if packing == "balanced" else fits, packing)
    blocks, windows = np.empty(len(lengths), np.int64), max(-(-len(lengths) // _WINDOW), 1)
    for start, stop in itertools.pairwise(np.arange(windows + 1) * len(lengths) // windows):
        order = start + np.argsort(-lengths[start:stop], kind="stable")
        blocks[order] = order[kernel(lengths[order], images[order], *limits)]
    return blocks
