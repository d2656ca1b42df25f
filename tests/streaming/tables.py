"""Tables of token ids that can be traced, and ways to compare streams."""

from itertools import groupby

import lance
import numpy as np
import pyarrow as pa
import torch

import quintain as qt

EOS, BOS = 0, 1


def token_table(path, lengths, counted=True, first=2, **options):
    """Every token is a different number from `first` up, so a test can tell where each went."""
    offsets = np.concatenate([[0], np.cumsum(lengths)]).astype(np.int32)
    ids = pa.ListArray.from_arrays(offsets, np.arange(first, offsets[-1] + first, dtype=np.int32))
    columns = {"n": range(len(lengths)), "input_ids": ids} | ({"n_tokens": lengths} if counted else {})
    lance.write_dataset(pa.table(columns), path, max_rows_per_file=max(1, len(lengths) // 3), **options)
    return path


def steps_of(batches):
    return [{key: value.tolist() for key, value in batch.items()} for batch in batches]


def all_ranks(table, world_size, state=None, **arguments):
    streams = [qt.Stream(table, rank=rank, world_size=world_size, **arguments) for rank in range(world_size)]
    for stream in streams if state else ():
        stream.load_state_dict(state)
    return steps_of({key: torch.cat([b[key] for b in step]) for key in step[0]} for step in zip(*streams, strict=True))


def real_tokens(steps):
    return [token for step in steps for row in step["labels"] for token in row if token != -100]


def documents_of(steps):
    """The tokens of each piece of a document, in the stream's order."""
    return [
        [id for id, _ in run]
        for step in steps
        for row in zip(step["input_ids"], step["doc_ids"], strict=True)
        for document, run in groupby(zip(*row, strict=True), lambda pair: pair[1])
        if document >= 0
    ]
