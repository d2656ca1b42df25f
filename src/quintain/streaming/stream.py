"""`Stream`: a table's token column as shuffled, packed batches."""

import copy
import os
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import IterableDataset, get_worker_info

from quintain.errors import QuintainError, require_at_least, require_choice, require_format
from quintain.packers.concat import count_blocks
from quintain.streaming.documents import Documents, find_documents, require_tokens
from quintain.streaming.order import ORDER_VERSION, Deal, default_lanes, lay_out
from quintain.streaming.reader import Reader
from quintain.table import filters
from quintain.table.freshness import NotWhole
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, absolute

STATE_FORMAT = 1
NO_TARGET = -100
# Small steps are put together this many tokens at a time.
_CHUNK_TOKENS = 131_072

Batch = dict[str, torch.Tensor]


class NoDocuments(QuintainError):
    """The filter leaves nothing to read."""


@dataclass(frozen=True)
class _Position:
    """Between two steps."""

    # Steps since the stream's beginning; the epoch, and how many of its blocks those have consumed.
    step: int
    epoch: int
    blocks: int
    lanes: int


class Stream(IterableDataset[Batch]):
    """Batches of packed tokens. Step n depends only on the table's version and these arguments.

    Args:
        table: A Lance table's path or URI.
        where: A SQL filter for the documents.
        seq_len: The tokens in a block, which is one row of a batch.
        batch_size: The blocks in a step over all ranks. Each rank gets `batch_size // world_size`.
        seed, epoch: Together they choose the order.
        rank, world_size: This process among the data-parallel ones.
        steps: Give this many steps, running on into later epochs, in place of one epoch.
        version: The table version or tag to read; the latest by default.
        column: The column of token ids.
        bos_id, eos_id: The tokens put before and after each document; by default, the column's tokenizer's.
        shuffle: True permutes runs of neighbouring rows, "documents" single rows, and False nothing.
        packing: "concat" puts documents end to end and cuts them into blocks.
        isolate_documents: Add `position_ids`, and give a document's first token no label.
    """

    def __init__(
        self,
        table: Location,
        *,
        where: str | None = None,
        seq_len: int = 1024,
        batch_size: int = 8,
        seed: int = 0,
        epoch: int = 0,
        rank: int = 0,
        world_size: int = 1,
        steps: int | None = None,
        version: int | str | None = None,
        column: str = "input_ids",
        bos_id: int | None = None,
        eos_id: int | None = None,
        shuffle: bool | str = True,
        packing: str = "concat",
        isolate_documents: bool = False,
    ) -> None:
        require_at_least(1, seq_len=seq_len, batch_size=batch_size, world_size=world_size)
        require_at_least(0, epoch=epoch, rank=rank, steps=steps, bos_id=bos_id, eos_id=eos_id)
        require_choice("packing", packing, ["concat"])
        if shuffle not in (True, False, "documents"):
            raise QuintainError(f'shuffle must be True, False or "documents", not {shuffle!r}.')
        if rank >= world_size:
            raise QuintainError(f"rank must be below world_size, which is {world_size}, not {rank}.")
        if batch_size % world_size:
            raise QuintainError(
                f"batch_size counts the rows of all ranks, so it must be a multiple of world_size: "
                f"{batch_size} is not a multiple of {world_size}."
            )
        self._uri, self._name, self._where, self._column = absolute(table), os.fspath(table), where, column
        self._seq_len, self._batch_size, self._steps = int(seq_len), int(batch_size), steps
        self._rank, self._world_size, self._isolate = rank, world_size, isolate_documents
        self._seed, self._shuffle = int(seed), shuffle if isinstance(shuffle, str) else bool(shuffle)
        self._special_ids = bos_id, eos_id
        self._beginning = _Position(0, int(epoch), 0, default_lanes(self._batch_size, shuffle))
        # Where the latest pass began, how many steps it has handed out, and where the next begins.
        self._origin, self._handed, self._next = self._beginning, 0, self._beginning
        # A state may yet be loaded that names an earlier, whole version. If not, first use refuses.
        with suppress(*[NotWhole] if version is None else []):
            self._look_at(version)

    def _open(self, version: int | str | None) -> Snapshot:
        # Never kept: a dataset that was opened before a fork can deadlock after it.
        table = Snapshot(self._uri, version) if version is not None else Snapshot(self._name)
        table.name = self._name
        return table

    def _look_at(self, version: int | str | None) -> None:
        table = self._open(version)
        self._version: int = table.version
        self._found: Documents | None = None
        require_tokens(table, self._column)
        details = table.provenance[self._column].details if self._column in table.provenance else {}
        bos_id, eos_id = self._special_ids
        self._bos_id = details.get("bos_id") if bos_id is None else int(bos_id)
        if (eos_id := details.get("eos_id") if eos_id is None else eos_id) is None:
            raise QuintainError(
                f'Column "{self._column}" does not say which token ends a document. Pass eos_id, which is '
                "50256 for GPT-2."
            )
        self._eos_id = int(eos_id)
        found = find_documents(table, self._column, filters.checked(table, self._where))
        if not len(found.lengths):
            raise NoDocuments(
                f'The filter "{self._where}" matches no document of {self._name}. Loosen it.'
                if self._where
                else f"{self._name} has no document with tokens."
            )
        self._found = found
        self._tokens = int(self._lengths().sum(dtype=np.int64))
        self._blocks = count_blocks(self._tokens, self._seq_len)

    def _documents(self) -> Documents:
        if self._found is None:
            self._look_at(self._version)
        assert self._found is not None
        return self._found

    def _lengths(self) -> np.ndarray:
        return self._documents().lengths + (1 if self._bos_id is None else 2)

    def _steps_left(self, position: _Position) -> int:
        self._documents()
        if self._steps is not None:
            return max(self._steps - position.step, 0)
        return count_blocks(self._blocks - position.blocks, self._batch_size)

    def _after(self, position: _Position, steps: int) -> _Position:
        left = count_blocks(self._blocks - position.blocks, self._batch_size)
        epoch, blocks = position.epoch, position.blocks + steps * self._batch_size
        if steps > left:
            epochs, taken = divmod(steps - left - 1, count_blocks(self._blocks, self._batch_size))
            epoch, blocks = epoch + epochs + 1, (taken + 1) * self._batch_size
        return _Position(position.step + steps, epoch, min(blocks, self._blocks), position.lanes)

    def __len__(self) -> int:
        """The steps of a whole pass, the same on every rank."""
        return self._steps_left(self._beginning)

    def __iter__(self) -> Iterator[Batch]:
        self._origin, self._handed, self._next = self._next, 0, self._beginning
        return self._pass(self._origin, self._steps_left(self._origin))

    def _pass(self, origin: _Position, steps: int) -> Iterator[Batch]:
        # A DataLoader takes from its workers in turn, so each gives every so-manyth step.
        worker = get_worker_info()
        mine = range(worker.id, steps, worker.num_workers) if worker else range(steps)
        table = self._open(self._version)
        while mine:
            after = self._after(origin, mine[0] + 1)
            first = self._after(origin, mine[0])
            start = first.blocks if first.epoch == after.epoch else 0
            starts = range(start, self._blocks, mine.step * self._batch_size)[: len(mine)]
            with closing(self._epoch(table, after.epoch, origin.lanes, starts)) as batches:
                for step, batch in zip(mine, batches, strict=False):
                    self._handed = step + 1
                    yield batch
            mine = mine[len(starts) :]

    def _epoch(self, table: Snapshot, epoch: int, lanes: int, starts: range) -> Generator[Batch, None, None]:
        """This rank's batches for the steps that begin at these turns of an epoch."""
        line = lay_out(self._lengths(), self._shuffle, self._seed, epoch)
        deal = Deal(self._tokens, self._seq_len, lanes, self._seed, epoch)
        reader = Reader(table, self._column, self._documents(), line, deal, self._seq_len, self._bos_id, self._eos_id)
        rows = self._batch_size // self._world_size
        mine = self._rank * rows + np.arange(rows)
        together = max(1, _CHUNK_TOKENS // (rows * self._seq_len))
        chunks = (np.add.outer(starts[at : at + together], mine).ravel() for at in range(0, len(starts), together))
        with closing(reader.read(chunks)) as arrays:
            for ids, doc_ids in arrays:
                batch = _label(ids, doc_ids, self._isolate)
                for at in range(0, len(ids), rows):
                    yield {key: torch.from_numpy(array[at : at + rows]) for key, array in batch.items()}

    def _fingerprint(self) -> str:
        documents = self._documents().digest
        return digest(
            documents,
            self._column,
            self._seq_len,
            self._seed,
            self._shuffle,
            self._bos_id,
            self._eos_id,
            "concat",
        )

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The state after the batches handed out so far, which is the same on every rank.

        Behind a `DataLoader` with workers, give `step`: the steps done since the stream's very beginning.
        """
        fingerprint, origin = self._fingerprint(), self._origin
        if step is not None:
            origin = origin if step >= origin.step else self._beginning
            if not 0 <= step - origin.step <= self._steps_left(origin):
                raise QuintainError(f"The stream has {origin.step + self._steps_left(origin)} steps, not {step}.")
        position = self._after(origin, self._handed if step is None else int(step) - origin.step)
        header = {"format": STATE_FORMAT, "order": ORDER_VERSION, "version": self._version}
        return {**header, **asdict(position), "fingerprint": fingerprint}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start the next pass after `state`, on the table version that it names, with any `world_size`."""
        if not isinstance(state, Mapping) or not {"format", "fingerprint"} <= state.keys():
            raise QuintainError("That is not a Stream's state. Pass what state_dict() returned.")
        require_format(state, STATE_FORMAT, "The stream's state")
        require_format({"format": state["order"]}, ORDER_VERSION, "The order in the stream's state")
        loaded = copy.copy(self)
        if state["version"] != self._version:
            loaded._look_at(state["version"])
        if state["fingerprint"] != loaded._fingerprint():
            raise QuintainError(
                "The state is from a stream with other documents or another order. Use the table, where, "
                "column, seq_len, seed, shuffle, bos_id and eos_id that it was saved with."
            )
        vars(self).update(vars(loaded))
        position = _Position(state["step"], state["epoch"], state["blocks"], state["lanes"])
        self._origin, self._handed, self._next = position, 0, position


def _label(ids: np.ndarray, doc_ids: np.ndarray, isolate: bool) -> dict[str, np.ndarray]:
    labels = ids.copy()
    batch = {"input_ids": ids, "labels": labels, "doc_ids": doc_ids}
    if doc_ids[-1, -1] < 0:  # padding comes only at the very end
        labels[doc_ids < 0] = NO_TARGET
    if isolate:
        first = np.diff(doc_ids, prepend=-2) != 0
        columns = np.arange(ids.shape[1])
        batch["position_ids"] = columns - np.maximum.accumulate(np.where(first, columns, 0), axis=1)
        labels[first] = NO_TARGET
    return batch
