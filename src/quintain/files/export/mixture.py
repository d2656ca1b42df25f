"""Orders the documents of several sources, so that each has its share of the tokens in every part of an export."""

import numpy as np

from quintain.errors import QuintainError
from quintain.files.export.selection import permutation
from quintain.table.source import Weight, stages_of


def mix(lengths: list[np.ndarray], weights: list[Weight], tokens: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the source of each row to write, and its index there. `lengths` has the tokens of each source's rows.

    Each source is shuffled anew for each pass. A document goes where its source's share reaches its middle.
    """
    stages = {start: now for start, now in stages_of(weights).items() if start < tokens}
    starts = np.array(list(stages))
    shares = np.array([np.divide(now, sum(now)) for now in stages.values()]).T
    indices, places = [], []
    for number, (own, share) in enumerate(zip(lengths, shares, strict=True)):
        before = np.cumsum([0, *share * np.diff(starts, append=tokens)])
        passes = range(int(before[-1] // own.sum()) + 1)
        order = np.concatenate([permutation(len(own), seed, number, each) for each in passes])
        middles = np.cumsum(own[order]) - own[order] / 2
        middles = middles[middles < before[-1]]
        stage = np.searchsorted(before, middles, "right") - 1
        indices.append(order[: len(middles)])
        places.append(starts[stage] + (middles - before[stage]) / share[stage])
    if not len(order := np.argsort(np.concatenate(places), kind="stable")):
        raise QuintainError(f"No document fits into {tokens:,} tokens. Ask for more.")
    return np.repeat(np.arange(len(lengths)), [len(each) for each in indices])[order], np.concatenate(indices)[order]
