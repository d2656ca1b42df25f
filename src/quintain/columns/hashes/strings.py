"""A 64-bit hash of each string in a buffer."""

import numpy as np

from quintain.columns.unicode import BASE, mix
from quintain.jit import njit


@njit(cache=True, nogil=True)
def hash_each(offsets: np.ndarray, data: np.ndarray) -> np.ndarray:
    """Hashes each string. The hash of an empty string is 0."""
    out = np.empty(len(offsets) - 1, np.uint64)
    for place in range(len(out)):
        value = np.uint64(offsets[place + 1] - offsets[place])
        for byte in data[offsets[place] : offsets[place + 1]]:
            value = (value ^ (value >> np.uint64(32)) ^ np.uint64(byte)) * BASE
        out[place] = mix(value)
    return out
