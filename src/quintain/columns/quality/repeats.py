"""How much of a text is repeated: lines or paragraphs, and n-grams of tokens."""

import numpy as np

from quintain.columns.unicode import BASE, mix
from quintain.jit import njit


@njit(cache=True, nogil=True)
def _firsts(hashes: np.ndarray) -> np.ndarray:
    """Returns, for each hash, the index of the first one that equals it."""
    size = 4
    while size < 2 * len(hashes):
        size *= 2
    slots, firsts = np.full(size, -1, np.int32), np.empty(len(hashes), np.int32)
    for place in range(len(hashes)):
        slot = np.int64(hashes[place] & np.uint64(size - 1))
        while slots[slot] >= 0 and hashes[slots[slot]] != hashes[place]:
            slot = (slot + 1) & (size - 1)
        if slots[slot] < 0:
            slots[slot] = place
        firsts[place] = slots[slot]
    return firsts


@njit(cache=True, nogil=True)
def repeated(hashes: np.ndarray, lengths: np.ndarray) -> tuple[int, int]:
    """Counts the lines or paragraphs that repeat an earlier one, and sums their lengths."""
    firsts, count, length = _firsts(hashes), 0, 0
    for place in range(len(hashes)):
        if firsts[place] != place:
            count, length = count + 1, length + lengths[place]
    return count, length


@njit(cache=True, nogil=True)
def repeated_grams(starts: np.ndarray, stops: np.ndarray, tokens: np.ndarray) -> np.ndarray:
    """Counts characters, indexed by n: in all copies of the commonest n-gram for 2 to 4, in any repeats for 5 to 10."""
    found, before = np.zeros(11, np.int64), np.zeros(len(tokens) + 1, np.int64)
    for place in range(len(tokens)):
        before[place + 1] = before[place] + stops[place] - starts[place]
    # An n-gram repeats only if the shorter one at its start does, so each round has fewer places to look at.
    places, grams, live = np.arange(len(tokens)), tokens.copy(), len(tokens)
    for n in range(2, min(10, len(tokens)) + 1):
        while live and places[live - 1] + n > len(tokens):
            live -= 1
        for each in range(live):
            grams[each] = mix(grams[each] * BASE * BASE + mix(tokens[places[each] + n - 1]))
        firsts, counts = _firsts(grams[:live]), np.zeros(live, np.int32)
        for each in range(live):
            counts[firsts[each]] += 1
        most, top, kept, covered, seen = 1, 0, 0, 0, np.zeros(live, np.bool_)
        for each in range(live):
            place, first = places[each], firsts[each]
            if counts[first] > 1:
                if counts[first] > most:
                    most, top = counts[first], place
                if place >= covered:  # repeats do not overlap
                    if seen[first]:
                        found[n], covered = found[n] + before[place + n] - before[place], place + n
                    seen[first] = True
                places[kept], grams[kept] = place, grams[each]
                kept += 1
        live = kept
        if n < 5:
            found[n] = most * (before[top + n] - before[top] + n - 1)
    return found
