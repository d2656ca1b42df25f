"""What a stream pads, cuts and drops, from lengths alone."""

from dataclasses import dataclass

import numpy as np

from quintain.packers.concat import pieces
from quintain.streaming.schedule import Mixture, Position, Schedule, Steps
from quintain.streaming.supply import Supply

# A mixture has no epoch to measure, so its padding is that of at most so many of its first blocks.
_MIXTURE_BLOCKS = 1_000_000
_BLOCKS_AT_ONCE = 65_536


@dataclass(frozen=True)
class Stats:
    """Of the stream's first epoch, on all ranks together. Tokens include start and end tokens."""

    # What is given.
    documents: int
    tokens: int
    images: int
    blocks: int
    # Documents that lie in more than one block, and their tokens beyond the first.
    cut_documents: int
    cut_tokens: int
    truncated_documents: int
    dropped_documents: int
    # Of the dropped and the truncated documents.
    dropped_tokens: int
    # The share of positions that are padding, in rows that are not empty.
    padding: float
    # How often the whole stream goes through these documents.
    passes: float
    # For a mixture, the same of each source. The counts above are then their sums.
    sources: tuple["Stats", ...] = ()


def images_in_rows(steps: Steps) -> np.ndarray:
    """`[steps, batch_size]`"""
    counts = np.zeros(steps.lengths.size, np.int64)
    for part in steps.parts:
        if (images := part.supply.documents.images) is not None:
            owners, places, _ = pieces(part.line.bounds, part.starts, part.stops)
            np.add.at(counts, part.rows[owners], images[part.line.documents[places]])
    return counts.reshape(steps.lengths.shape)


def _counts(supply: Supply, epoch: int) -> list[int]:
    line, images, seq_len = supply.line(epoch), supply.documents.images, supply.layout.seq_len
    # How many of each document's tokens are beyond its first block.
    if line.skips is None:
        beyond = line.bounds[1:] - (line.bounds[:-1] // seq_len + 1) * seq_len
    else:
        beyond = line.skips + np.diff(line.bounds) * (line.skips > 0) - seq_len
    given = [len(supply.documents.lengths), supply.tokens, 0 if images is None else int(images.sum())]
    lost = [supply.truncated_documents, supply.dropped_documents, supply.dropped_tokens]
    return [*given, supply.blocks(epoch), int((beyond > 0).sum()), int(beyond[beyond > 0].sum()), *lost]


def measure(schedule: Schedule, beginning: Position, steps: int) -> Stats:
    mixed, supplies = isinstance(schedule, Mixture), schedule.supplies
    counts = [_counts(supply, beginning.epoch) for supply in supplies]
    measured = min(steps, -(-_MIXTURE_BLOCKS // schedule.batch_size)) if mixed else schedule.steps_in_epoch(beginning)
    tokens, positions = np.zeros((2, len(supplies)), np.int64)
    for some in schedule.walk(beginning, range(measured), -(-_BLOCKS_AT_ONCE // schedule.batch_size)):
        for part in some.parts:
            tokens[source := supplies.index(part.supply)] += (part.stops - part.starts).sum()
            positions[source] += some.widths[part.rows // schedule.batch_size].sum()
    passes = schedule.passes(beginning, steps)

    def of(sources: slice, parts: tuple[Stats, ...] = ()) -> Stats:
        sums, room = np.sum(counts[sources], axis=0).tolist(), int(positions[sources].sum())
        often = float(np.average(passes[sources], weights=[supply.tokens for supply in supplies[sources]]))
        return Stats(*sums, (room - int(tokens[sources].sum())) / max(room, 1), often, parts)  # type: ignore[call-arg]

    return of(slice(None), tuple(of(slice(at, at + 1)) for at in range(len(supplies)) if mixed))
