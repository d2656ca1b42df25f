"""Counts what a stream pads, cuts and drops, from the documents' lengths alone."""

from dataclasses import dataclass

import numpy as np

from quintain.streaming.planning.packed_source import PackedSource
from quintain.streaming.planning.schedule import MixtureSchedule, PlannedSteps, Position, Schedule

# A mixture has no epoch to measure, so its padding is measured on at most this many of its first blocks.
_MIXTURE_BLOCKS = 1_000_000
_BLOCKS_AT_ONCE = 65_536


@dataclass(frozen=True)
class Stats:
    """Counts for the stream's first epoch, on all ranks together. Tokens include start and end tokens."""

    # What the stream yields.
    documents: int
    tokens: int
    images: int
    blocks: int
    # Documents that lie in more than one block, and their tokens beyond the first.
    cut_documents: int
    cut_tokens: int
    truncated_documents: int
    dropped_documents: int
    # The tokens lost by dropping and by truncating.
    dropped_tokens: int
    # The share of positions that are padding, in rows that are not empty.
    padding: float
    # How many times the entire stream goes through these documents.
    passes: float
    # For a mixture, the statistics of each source. The counts above are then their sums.
    sources: tuple["Stats", ...] = ()


def images_in_rows(steps: PlannedSteps, batch_size: int) -> np.ndarray:
    counts = np.zeros(len(steps.ends) * batch_size, np.int64)
    for spans in steps.spans:
        if (images := spans.source.documents.images) is not None:
            rows, documents, _, _ = spans.documents()
            np.add.at(counts, rows, images[documents])
    return counts


def _counts(source: PackedSource, epoch: int) -> list[int]:
    """Returns the integer fields of `Stats`, in their order."""
    order, images, seq_len = source.order(epoch), source.documents.images, source.options.seq_len
    # How many of each document's tokens are beyond its first block.
    if order.skips is None:
        beyond = order.bounds[1:] - (order.bounds[:-1] // seq_len + 1) * seq_len
    else:
        beyond = order.skips + np.diff(order.bounds) * (order.skips > 0) - seq_len
    kept = [len(source.documents.lengths), source.tokens, 0 if images is None else int(images.sum())]
    lost = [source.truncated_documents, source.dropped_documents, source.dropped_tokens]
    return [*kept, source.blocks(epoch), int((beyond > 0).sum()), int(beyond[beyond > 0].sum()), *lost]


def measure(schedule: Schedule, start: Position, steps: int) -> Stats:
    mixed, sources, batch_size = isinstance(schedule, MixtureSchedule), schedule.sources, schedule.batch_size
    counts = [_counts(source, start.epoch) for source in sources]
    measured = min(steps, -(-_MIXTURE_BLOCKS // batch_size)) if mixed else schedule.steps_left_in_epoch(start)
    tokens, positions = np.zeros((2, len(sources)), np.int64)
    for planned in schedule.walk(start, range(measured), -(-_BLOCKS_AT_ONCE // batch_size)):
        for spans in planned.spans:
            tokens[index := sources.index(spans.source)] += (spans.stops - spans.starts).sum()
            positions[index] += planned.widths[spans.rows // batch_size].sum()
    passes = schedule.passes(start, steps)

    def total(chosen: slice, parts: tuple[Stats, ...] = ()) -> Stats:
        sums, room = np.sum(counts[chosen], axis=0).tolist(), int(positions[chosen].sum())
        times = float(np.average(passes[chosen], weights=[source.tokens for source in sources[chosen]]))
        return Stats(*sums, (room - int(tokens[chosen].sum())) / max(room, 1), times, parts)  # type: ignore[call-arg]

    return total(slice(None), tuple(total(slice(at, at + 1)) for at in range(len(sources)) if mixed))
