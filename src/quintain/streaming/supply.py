"""One source's documents under a stream's limits, and the line of each of its epochs."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from quintain.errors import QuintainError, require_choice
from quintain.packers import limits
from quintain.packers.bins import pack
from quintain.packers.concat import count_blocks
from quintain.progress import counted
from quintain.streaming.documents import find_documents
from quintain.streaming.order import Line, arrange, lay_out
from quintain.streaming.source import Origin


class NoDocuments(QuintainError):
    """The filter leaves nothing to read."""


@dataclass(frozen=True)
class Layout:
    """How documents become blocks."""

    packing: str
    seq_len: int
    max_images: int | None
    too_long: str | None
    shuffle: bool | str
    seed: int
    bos_id: int | None
    eos_id: int | None


class Supply:
    def __init__(self, origin: Origin, layout: Layout) -> None:
        self.origin, self.layout = origin, layout
        self.too_long = layout.too_long or ("error" if origin.is_chat else "split")
        require_choice("too_long", self.too_long, limits.TOO_LONG)
        if origin.is_chat and (layout.packing == "concat" or self.too_long == "split"):
            fix = 'packing="balanced"' if layout.packing == "concat" else 'too_long="drop", "truncate" or "error"'
            raise QuintainError(f'Column "{origin.column}" holds conversations, which are never split. Use {fix}.')
        self.bos_id: int | None = origin.details.get("bos_id") if layout.bos_id is None else int(layout.bos_id)
        if (eos_id := origin.details.get("eos_id") if layout.eos_id is None else layout.eos_id) is None:
            raise QuintainError(
                f'Column "{origin.column}" does not say which token ends a document. Pass eos_id, which is '
                "50256 for GPT-2."
            )
        self.eos_id = int(eos_id)
        self._read_lengths()
        self._counts: dict[int, int] = {}
        self._lines: dict[int, Line] = {}

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_lines": {}}

    def _read_lengths(self) -> None:
        origin, layout = self.origin, self.layout
        self.documents = find_documents(origin.open(), origin)
        if not len(self.documents.lengths):
            raise NoDocuments(
                f'The filter "{origin.where}" matches no document of {origin.name}. Loosen it.'
                if origin.where
                else f"{origin.name} has no document with tokens."
            )
        lengths = self._full_lengths()
        misfits = limits.misfits(self.too_long, lengths, self.documents.images, layout.seq_len, layout.max_images)
        self.dropped_documents = int(misfits.sum())
        if self.dropped_documents and (self.too_long != "drop" or misfits.all()):
            raise self._refusal(misfits, lengths)
        if self.dropped_documents:
            self.documents = self.documents.take(~misfits)
        self.truncated_documents = int((lengths > layout.seq_len).sum()) if self.too_long == "truncate" else 0
        self.tokens = int(self._lengths().sum(dtype=np.int64))
        self.dropped_tokens = int(lengths.sum(dtype=np.int64)) - self.tokens

    def _refusal(self, misfits: np.ndarray, lengths: np.ndarray) -> QuintainError:
        first, images, layout = int(misfits.argmax()), self.documents.images, self.layout
        has, block = counted(int(lengths[first]), "token"), counted(layout.seq_len, "token")
        has += "" if images is None else f" and {counted(int(images[first]), 'image')}"
        block += "" if images is None or layout.max_images is None else f" and {counted(layout.max_images, 'image')}"
        row = self.origin.row(self.origin.open(), int(self.documents.positions[first]))
        why = " One with images is never cut." if self.too_long == "truncate" else ""
        other = "" if misfits.all() else ', or leave them out with too_long="drop"'
        return (NoDocuments if self.too_long == "drop" else QuintainError)(
            f"A block of {block} is too small for {counted(int(misfits.sum()), 'document')}, such as {row}, which "
            f"has {has}.{why} Raise {'seq_len' if lengths[first] > layout.seq_len else 'max_images'}{other}."
        )

    def _full_lengths(self) -> np.ndarray:
        return self.documents.lengths + (1 if self.bos_id is None else 2)

    def _lengths(self) -> np.ndarray:
        lengths = self._full_lengths()
        return np.minimum(lengths, self.layout.seq_len) if self.too_long == "truncate" else lengths

    @cached_property
    def identity(self) -> list[Any]:
        """What a stored state must agree with, beside the layout."""
        return [self.documents.digest(), self.origin.column, self.bos_id, self.eos_id, self.too_long]

    def line(self, epoch: int) -> Line:
        if epoch not in self._lines:
            # A packer's next line is made to count its blocks, a little before the last one is done with.
            kept = None if self.layout.packing == "concat" else epoch - 1
            self._lines = {number: line for number, line in self._lines.items() if number == kept}
            self._lines[epoch] = self._lay_out(epoch)
        return self._lines[epoch]

    def _lay_out(self, epoch: int) -> Line:
        layout, lengths = self.layout, self._lengths()
        line = lay_out(lengths, layout.shuffle, layout.seed, epoch)
        if layout.packing == "concat":
            return line
        heads = limits.heads(lengths := lengths[line.documents], layout.seq_len)
        images = None if self.documents.images is None else self.documents.images[line.documents]
        openers = pack(layout.packing, lengths - heads, layout.seq_len, images, layout.max_images)
        return arrange(line.documents, heads, lengths - heads, openers, layout.seq_len)

    def blocks(self, epoch: int) -> int:
        """How many blocks an epoch has. A packer may need a few more in one order than in another."""
        if self.layout.packing == "concat":
            return count_blocks(self.tokens, self.layout.seq_len)
        if epoch not in self._counts:
            starts = self.line(epoch).blocks
            assert starts is not None
            self._counts[epoch] = len(starts) - 1
        return self._counts[epoch]
