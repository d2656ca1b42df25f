"""One rank's batches: the schedule's blocks, read, padded and labelled."""

import itertools
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass

import numpy as np
import torch

from quintain.packers.concat import pieces
from quintain.streaming.reader import read
from quintain.streaming.schedule import Part, Position, Schedule
from quintain.streaming.supply import Supply
from quintain.table.snapshot import Snapshot

NO_TARGET = -100
# Small steps are put together this many tokens at a time.
_CHUNK_TOKENS = 131_072

Batch = dict[str, torch.Tensor]


@dataclass(frozen=True)
class Step:
    batch: Batch
    end: Position
    # The documents with images, in the order of their placeholders: each one's row, source and number.
    illustrated: list[tuple[int, Supply, int]]


def batches(
    tables: Mapping[Supply, Snapshot],
    schedule: Schedule,
    origin: Position,
    wanted: range,
    rank: int,
    rows: int,
    isolate: bool,
) -> Generator[Step, None, None]:
    layout = schedule.layout
    ahead, behind = itertools.tee(schedule.walk(origin, wanted, max(1, _CHUNK_TOKENS // (rows * layout.seq_len))))
    mine = ([part.of_rank(rank, rows, schedule.batch_size) for part in steps.parts] for steps in ahead)
    with closing(read(tables, ([part for part in parts if len(part.rows)] for parts in mine))) as chunks:
        for steps, filled in zip(behind, chunks, strict=True):
            widths = steps.widths.tolist()
            arrays = _label(*_pad(filled, len(widths) * rows, max(widths), schedule.supplies[0].eos_id), isolate)
            illustrated: list[list[tuple[int, Supply, int]]] = [[] for _ in widths]
            for row, supply, document in sorted(_illustrated(filled), key=lambda each: each[0]):
                illustrated[row // rows].append((row % rows, supply, document))
            for at, (end, width) in enumerate(zip(steps.ends, widths, strict=True)):
                views = {key: array[at * rows : (at + 1) * rows, :width] for key, array in arrays.items()}
                yield Step(
                    {key: torch.from_numpy(view).contiguous() for key, view in views.items()}, end, illustrated[at]
                )


def _pad(filled: list[tuple[Part, np.ndarray]], rows: int, width: int, pad_id: int) -> tuple[np.ndarray, np.ndarray]:
    padding = np.full(width, ~pad_id, np.int32)
    if len(filled) == 1 and len(filled[0][0].rows) == rows:  # the usual case, which saves a copy
        return _rows(*filled[0], padding)
    ids, doc_ids = np.tile(padding, (rows, 1)), np.full((rows, width), -1, np.int64)
    for part, tokens in filled:
        ids[part.rows], doc_ids[part.rows] = _rows(part, tokens, padding)
    return ids, doc_ids


def _rows(part: Part, tokens: np.ndarray, padding: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A part's tokens and document numbers, with each row as wide as `padding`."""
    owners, places, lengths = pieces(part.line.bounds, part.starts, part.stops)
    numbers, sizes = places - places[np.searchsorted(owners, owners)], part.stops - part.starts
    if len(short := np.flatnonzero(sizes < len(padding))):
        gaps, ends = len(padding) - sizes[short], np.searchsorted(owners, short, "right")
        numbers, lengths = np.insert(numbers, ends, -1), np.insert(lengths, ends, gaps)
        runs = zip(np.split(tokens, np.cumsum(sizes)[short]), [*gaps, 0], strict=True)
        tokens = np.concatenate([each for run, gap in runs for each in (run, padding[:gap])])
    return tokens.reshape(len(sizes), -1), np.repeat(numbers, lengths).reshape(len(sizes), -1)


def _label(tokens: np.ndarray, doc_ids: np.ndarray, isolate: bool) -> dict[str, np.ndarray]:
    ids = tokens.astype(np.int64)
    labels = ids.copy()
    if tokens.min() < 0:
        untargeted = tokens < 0
        np.invert(ids, out=ids, where=untargeted)
        labels[untargeted] = NO_TARGET
    batch = {"input_ids": ids, "labels": labels, "doc_ids": doc_ids}
    if isolate:
        first = np.diff(doc_ids, prepend=-2) != 0
        columns = np.arange(ids.shape[1])
        batch["position_ids"] = columns - np.maximum.accumulate(np.where(first, columns, 0), axis=1)
        labels[first] = NO_TARGET
    return batch


def _illustrated(filled: list[tuple[Part, np.ndarray]]) -> Iterator[tuple[int, Supply, int]]:
    for part, _ in filled:
        if (images := part.supply.documents.images) is not None:
            owners, places, _ = pieces(part.line.bounds, part.starts, part.stops)
            documents = part.line.documents[places]
            some = images[documents] > 0
            yield from zip(part.rows[owners[some]].tolist(), itertools.repeat(part.supply), documents[some].tolist())
