"""Which block of which source fills each row of each step: epoch after epoch, or a mixture."""

import itertools
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

import numpy as np

from quintain.errors import QuintainError
from quintain.packers.concat import count_blocks
from quintain.streaming.order import Deal, Line, index_type, permutation
from quintain.streaming.supply import Supply

# A source's share of the blocks is a multiple of one part in so many.
_WHOLE = 1 << 30


@dataclass(frozen=True)
class Position:
    """Between two steps."""

    # Steps since the stream's beginning.
    step: int
    # The epoch, and how many of its blocks are consumed. A mixture is one endless epoch.
    epoch: int
    blocks: int
    lanes: int


@dataclass(frozen=True)
class Part:
    """The rows of some steps that come from one line."""

    supply: Supply
    line: Line
    # For each row, rising: its number within those steps, its lane, and the tokens where its block starts and stops.
    rows: np.ndarray
    lanes: np.ndarray
    starts: np.ndarray
    stops: np.ndarray

    def of_rank(self, rank: int, rows: int, batch_size: int) -> "Part":
        """Those of a rank that has `rows` rows a step, numbered among its own."""
        steps, places = np.divmod(self.rows, batch_size)
        mine = places // rows == rank
        numbers = steps * rows + places % rows
        return Part(self.supply, self.line, numbers[mine], self.lanes[mine], self.starts[mine], self.stops[mine])


@dataclass(frozen=True)
class Steps:
    """A few whole steps."""

    # The position after each.
    ends: list[Position]
    parts: list[Part]
    # The real tokens in each row: [steps, batch_size].
    lengths: np.ndarray
    # The positions in each step's rows, padding included.
    widths: np.ndarray


def rows_of_a_rank(batch_size: int, world_size: int) -> int:
    if batch_size % world_size:
        raise QuintainError(
            f"batch_size counts the rows of all ranks, so it must be a multiple of world_size: "
            f"{batch_size} is not a multiple of {world_size}."
        )
    return batch_size // world_size


class Schedule:
    """One source, epoch after epoch. An epoch's last step is filled with empty rows."""

    def __init__(self, supplies: Sequence[Supply], batch_size: int) -> None:
        self.supplies, self.batch_size, self.layout = supplies, batch_size, supplies[0].layout

    def steps_in_epoch(self, position: Position) -> int:
        """Those that are left."""
        return count_blocks(self.supplies[0].blocks(position.epoch) - position.blocks, self.batch_size)

    def after(self, position: Position, steps: int) -> Position:
        reached, left = position, steps
        while left > (in_epoch := self.steps_in_epoch(reached)):
            reached, left = replace(reached, epoch=reached.epoch + 1, blocks=0), left - in_epoch
        blocks = min(reached.blocks + left * self.batch_size, self.supplies[0].blocks(reached.epoch))
        return Position(position.step + steps, reached.epoch, blocks, position.lanes)

    def walk(self, origin: Position, steps: range, together: int) -> Iterator[Steps]:
        """These steps, counted from `origin`, at most `together` at a time."""
        position = origin
        for at in range(0, len(steps), together):
            firsts, ends = [], []
            for step in steps[at : at + together]:
                position = self.after(position, origin.step + step - position.step)
                ends.append(self.after(position, 1))
                firsts.append(position.blocks if position.epoch == ends[-1].epoch else 0)
            parts = list(self._parts(np.add.outer(firsts, np.arange(self.batch_size)).ravel(), ends))
            lengths = np.zeros(len(ends) * self.batch_size, np.int64)
            for part in parts:
                lengths[part.rows] = part.stops - part.starts
            by_step, narrow = lengths.reshape(len(ends), -1), self.layout.packing == "pad_longest"
            yield Steps(ends, parts, by_step, by_step.max(1) if narrow else np.full(len(ends), self.layout.seq_len))

    def _parts(self, turns: np.ndarray, ends: list[Position]) -> Iterator[Part]:
        supply, lanes, seq_len = self.supplies[0], ends[0].lanes, self.layout.seq_len
        epochs = np.repeat([end.epoch for end in ends], self.batch_size)
        for epoch in dict.fromkeys(end.epoch for end in ends):
            line = supply.line(epoch)
            size = (supply.tokens, seq_len) if line.blocks is None else (len(line.blocks) - 1, 1)
            deal = Deal(*size, lanes, self.layout.seed, epoch)
            rows = np.flatnonzero((epochs == epoch) & (turns < deal.blocks))
            yield Part(supply, line, rows, turns[rows] % lanes, *line.stretches(deal.blocks_at(turns[rows]), seq_len))

    def passes(self, origin: Position, steps: int) -> list[float]:
        """How often so many steps go through each source."""
        end = self.after(origin, steps)
        return [end.epoch - origin.epoch + end.blocks / self.supplies[0].blocks(end.epoch)]


class Mixture(Schedule):
    """Sources take turns as evenly as their shares allow, and each goes through its epochs by itself.

    The first source takes its share of all turns as a line is drawn on pixels, the second its share of those that
    are left, and so on. So any turn is a little arithmetic away.
    """

    def __init__(self, supplies: Sequence[Supply], batch_size: int, weights: Sequence[float]) -> None:
        super().__init__(supplies, batch_size)
        # Weights are in tokens, so a source whose blocks have more padding gets more of them.
        wants = [
            Fraction(weight) * each.blocks(0) / each.tokens for weight, each in zip(weights, supplies, strict=True)
        ]
        shares = [round(_WHOLE * want / sum(wants[index:])) for index, want in enumerate(wants[:-1])]
        self._shares = [*(min(max(share, 1), _WHOLE - 1) for share in shares), _WHOLE]
        self._dealt: dict[int, tuple[tuple[int, ...], np.ndarray]] = {}
        self._firsts: dict[tuple[int, int], list[int]] = {}

    def after(self, position: Position, steps: int) -> Position:
        return replace(position, step=position.step + steps, blocks=position.blocks + steps * self.batch_size)

    def _had(self, turns: np.ndarray) -> list[np.ndarray]:
        """How many turns each source has had before each of these."""
        had = []
        for share in self._shares:
            had.append((turns * share + _WHOLE // 2) // _WHOLE)
            turns = turns - had[-1]
        return had

    def _turns(self, source: int, own: np.ndarray) -> np.ndarray:
        """At which of all turns a source has these turns of its own."""
        turns = (own * _WHOLE + _WHOLE // 2 - 1) // self._shares[source]
        for share in reversed(self._shares[:source]):
            turns = (turns * _WHOLE + _WHOLE // 2) // (_WHOLE - share)
        return turns

    def _pass_of(self, source: int, epoch: int, own: int) -> tuple[int, int]:
        """The pass that a source's own turn is in, counted from `epoch`, and the turn at which that began."""
        firsts = self._firsts.setdefault((source, epoch), [0])
        while firsts[-1] <= own:
            firsts.append(firsts[-1] + self.supplies[source].blocks(epoch + len(firsts) - 1))
        number = bisect_right(firsts, own) - 1
        return number, firsts[number]

    def _deal(self, source: int, epoch: int, first: int, lanes: int) -> np.ndarray:
        """The block for each turn of a pass: each lane gets neighbouring blocks, so each rank reads on in its own."""
        if source not in self._dealt or self._dealt[source][0] != (epoch, first, lanes):
            count = self.supplies[source].blocks(epoch)
            places = permutation(lanes, self.layout.seed, epoch, 3).astype(np.min_scalar_type(lanes))
            order = np.argsort(places[self._turns(source, first + np.arange(count)) % lanes], kind="stable")
            blocks = np.empty(count, index_type(count))
            blocks[order] = np.arange(count)
            self._dealt[source] = (epoch, first, lanes), blocks
        return self._dealt[source][1]

    def _parts(self, turns: np.ndarray, ends: list[Position]) -> Iterator[Part]:
        lanes = ends[0].lanes
        for source, supply, before, after in zip(
            itertools.count(), self.supplies, self._had(turns), self._had(turns + 1)
        ):
            rows = np.flatnonzero(after > before)
            while len(rows):
                number, first = self._pass_of(source, ends[0].epoch, int(before[rows[0]]))
                dealt = self._deal(source, epoch := ends[0].epoch + number, first, lanes)
                these, rows = np.split(rows, [np.searchsorted(before[rows], first + len(dealt))])
                line, blocks = supply.line(epoch), dealt[before[these] - first].astype(np.int64)
                yield Part(supply, line, these, turns[these] % lanes, *line.stretches(blocks, self.layout.seq_len))

    def passes(self, origin: Position, steps: int) -> list[float]:
        had = self._had(np.array(steps * self.batch_size))
        return [int(turns) / supply.blocks(origin.epoch) for turns, supply in zip(had, self.supplies, strict=True)]
