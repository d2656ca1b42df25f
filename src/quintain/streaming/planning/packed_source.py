"""Applies a stream's limits to the documents of one source, and packs them into blocks for each epoch."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from quintain.errors import QuintainError, require_choice
from quintain.packers.bins import TOO_LONG, head_lengths, over_limits, pack
from quintain.packers.concat import count_blocks
from quintain.progress import counted
from quintain.streaming.planning.documents import find_documents
from quintain.streaming.planning.order import EpochOrder, order_by_block, shuffle_documents
from quintain.streaming.token_column import TokenColumn
from quintain.table.repeats import Repeat, copies


class NoDocumentsError(QuintainError):
    """The filter leaves nothing to read."""


@dataclass(frozen=True)
class PackingOptions:
    packing: str
    seq_len: int
    max_images: int | None
    too_long: str | None
    shuffle: bool | str
    seed: int
    bos_id: int | None
    eos_id: int | None
    repeat: Repeat = None


class PackedSource:
    """The documents of one source that a stream keeps, with the order and the number of blocks of each epoch."""

    def __init__(self, column: TokenColumn, options: PackingOptions, excluded: np.ndarray | None = None) -> None:
        self.column, self.options = column, options
        self.too_long = options.too_long or ("error" if column.is_chat else "split")
        require_choice("too_long", self.too_long, TOO_LONG)
        if column.is_chat and (options.packing == "concat" or self.too_long == "split"):
            fix = 'packing="balanced"' if options.packing == "concat" else 'too_long="drop", "truncate" or "error"'
            raise QuintainError(f'Column "{column.name}" holds conversations, which are never split. Use {fix}.')
        self.bos_id: int | None = column.details.get("bos_id") if options.bos_id is None else int(options.bos_id)
        if (eos_id := column.details.get("eos_id") if options.eos_id is None else options.eos_id) is None:
            raise QuintainError(
                f'Column "{column.name}" does not say which token ends a document. Pass eos_id, which is '
                "50256 for GPT-2."
            )
        self.eos_id = int(eos_id)
        self._read_lengths(excluded)
        self._block_counts: dict[int, int] = {}
        self._orders: dict[int, EpochOrder] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_orders": {}}

    def _read_lengths(self, excluded: np.ndarray | None) -> None:
        column, options = self.column, self.options
        self.documents = find_documents(table := column.open_table(), column)
        if excluded is not None:
            self.documents = self.documents.take(~np.isin(self.documents.positions, excluded))
        if not len(self.documents.lengths):
            raise NoDocumentsError(
                f'The filter "{column.where}" matches no document of {column.table_name}. Loosen it.'
                if column.where
                else f"{column.table_name} has no document with tokens."
            )
        self.has_copies = False
        if options.repeat is not None:
            chosen = copies(table, options.repeat, column.where, self.documents.positions, options.seed)
            self.documents, self.has_copies = self.documents.take(chosen), bool(np.bincount(chosen).max() > 1)
        lengths = self._full_lengths()
        over = over_limits(self.too_long, lengths, self.documents.images, options.seq_len, options.max_images)
        self.dropped_documents = int(over.sum())
        if self.dropped_documents and (self.too_long != "drop" or over.all()):
            raise self._too_long_error(over, lengths)
        if self.dropped_documents:
            self.documents = self.documents.take(~over)
        self.truncated_documents = int((lengths > options.seq_len).sum()) if self.too_long == "truncate" else 0
        self.tokens = int(self._lengths().sum(dtype=np.int64))
        self.dropped_tokens = int(lengths.sum(dtype=np.int64)) - self.tokens

    def _too_long_error(self, over: np.ndarray, lengths: np.ndarray) -> QuintainError:
        first, images, options = int(over.argmax()), self.documents.images, self.options
        has, block = counted(int(lengths[first]), "token"), counted(options.seq_len, "token")
        has += "" if images is None else f" and {counted(int(images[first]), 'image')}"
        block += "" if images is None or options.max_images is None else f" and {counted(options.max_images, 'image')}"
        row = self.column.describe_row(self.column.open_table(), int(self.documents.positions[first]))
        why = " One with images is never cut." if self.too_long == "truncate" else ""
        other = "" if over.all() else ', or leave them out with too_long="drop"'
        return (NoDocumentsError if self.too_long == "drop" else QuintainError)(
            f"A block of {block} is too small for {counted(int(over.sum()), 'document')}, such as {row}, which "
            f"has {has}.{why} Raise {'seq_len' if lengths[first] > options.seq_len else 'max_images'}{other}."
        )

    def _full_lengths(self) -> np.ndarray:
        return self.documents.lengths + (1 if self.bos_id is None else 2)

    def _lengths(self) -> np.ndarray:
        lengths = self._full_lengths()
        return np.minimum(lengths, self.options.seq_len) if self.too_long == "truncate" else lengths

    @cached_property
    def identity(self) -> list[Any]:
        """Lists what a stored state must agree with, besides the packing options."""
        return [self.documents.digest(), self.column.name, self.bos_id, self.eos_id, self.too_long]

    def order(self, epoch: int) -> EpochOrder:
        if epoch not in self._orders:
            # With a bin packer, the next epoch is packed to count its blocks while this one is still being read.
            kept = None if self.options.packing == "concat" else epoch - 1
            self._orders = {number: order for number, order in self._orders.items() if number == kept}
            self._orders[epoch] = self._shuffle_and_pack(epoch)
        return self._orders[epoch]

    def _shuffle_and_pack(self, epoch: int) -> EpochOrder:
        options, lengths = self.options, self._lengths()
        order = shuffle_documents(lengths, options.shuffle, options.seed, epoch)
        if options.packing == "concat":
            return order
        heads = head_lengths(lengths := lengths[order.documents], options.seq_len)
        images = None if self.documents.images is None else self.documents.images[order.documents]
        openers = pack(options.packing, lengths - heads, options.seq_len, images, options.max_images)
        return order_by_block(order.documents, heads, lengths - heads, openers, options.seq_len)

    def blocks(self, epoch: int) -> int:
        """Counts an epoch's blocks. A bin packer may need a few more in one order than in another."""
        if self.options.packing == "concat":
            return count_blocks(self.tokens, self.options.seq_len)
        if epoch not in self._block_counts:
            starts = self.order(epoch).blocks
            assert starts is not None
            self._block_counts[epoch] = len(starts) - 1
        return self._block_counts[epoch]
