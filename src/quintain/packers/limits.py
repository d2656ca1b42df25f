"""What becomes of a document that does not fit in a block."""

import numpy as np

TOO_LONG = ("split", "truncate", "drop", "error")


def misfits(
    too_long: str, lengths: np.ndarray, images: np.ndarray | None, seq_len: int, max_images: int | None
) -> np.ndarray:
    """Which documents are over a limit and may not be cut. One with images never may."""
    over = lengths > seq_len
    if too_long in ("split", "truncate"):
        over &= False if images is None else images > 0
    return over if images is None or max_images is None else over | (images > max_images)


def heads(lengths: np.ndarray, seq_len: int) -> np.ndarray:
    """The tokens of each document that fill blocks by themselves. They leave from 1 to `seq_len` to be packed."""
    return (lengths.astype(np.int64) - 1) // seq_len * seq_len
