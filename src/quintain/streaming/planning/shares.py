"""Spreads a mixture's sources over the slots as evenly as their shares allow, in stages whose shares differ.

Within a stage, the first source takes its share of all slots by Bresenham's rounding, the second its share of those
that are left, and so on. So the source of any slot can be computed directly, with no need to replay the earlier ones.
"""

from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np

# A share is a fixed-point number, in which this stands for 1.
_ONE = 1 << 30


def _fixed_point(wants: Sequence[Fraction]) -> list[int]:
    """Returns each source's share of the slots that those before it leave."""

    def share(want: Fraction, later: Fraction) -> int:
        return 0 if not want else _ONE if not later else min(max(round(_ONE * want / (want + later)), 1), _ONE - 1)

    return [share(want, sum(wants[index + 1 :], Fraction())) for index, want in enumerate(wants)]


def _taken_before(shares: list[int], slots: np.ndarray) -> np.ndarray:
    taken = []
    for share in shares:
        taken.append((slots * share + _ONE // 2) // _ONE)
        slots = slots - taken[-1]
    return np.array(taken)


class Shares:
    def __init__(self, stages: Mapping[int, Sequence[Fraction]]) -> None:
        """`stages` has the sources' weights in blocks, by the slot from which they hold. The first is 0."""
        self._starts, self._shares = np.array(sorted(stages)), [_fixed_point(stages[start]) for start in sorted(stages)]
        lengths = zip(self._shares, np.diff(self._starts), strict=False)
        # The blocks that each source has given before each stage: [stages, sources].
        self._before = np.cumsum([[0] * len(stages[0]), *(_taken_before(*each) for each in lengths)], axis=0)

    def taken_before(self, slots: np.ndarray) -> np.ndarray:
        """Returns `[sources, slots]`: how many blocks each source has given before each of these slots."""
        stages = np.searchsorted(self._starts, slots, "right") - 1
        taken = self._before[stages].T
        for stage in np.unique(stages):
            taken[:, stages == stage] += _taken_before(
                self._shares[stage], slots[stages == stage] - self._starts[stage]
            )
        return taken

    def slots_of(self, index: int, taken: np.ndarray) -> np.ndarray:
        """Inverts `taken_before`: returns the slot in which a source gives its next block after `taken` others."""
        stages, slots = np.searchsorted(self._before[:, index], taken, "right") - 1, taken.copy()
        for stage, shares in enumerate(self._shares):
            if shares[index]:  # otherwise the source has ended, and these blocks are never read
                own = ((taken[stages == stage] - self._before[stage, index]) * _ONE + _ONE // 2 - 1) // shares[index]
                for share in reversed(shares[:index]):
                    own = (own * _ONE + _ONE // 2) // (_ONE - share)
                slots[stages == stage] = self._starts[stage] + own
        return slots
