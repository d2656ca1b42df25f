"""Reads the window functions in a SQL expression: what they are partitioned by, and where ties need an order."""

import re
from dataclasses import dataclass
from itertools import accumulate

from quintain.errors import QuintainError
from quintain.table import filters
from quintain.table.expressions import ORDER

# These give tied rows different values. Ranks give them the same, and so do aggregates without a frame of ROWS.
_BY_ROW = ("row_number", "ntile", "lag", "lead", "first_value", "last_value", "nth_value", "array_agg", "string_agg")
_FRAMES = ("rows", "range", "groups")


@dataclass(frozen=True)
class Windows:
    # The expression, with ties broken by the table's order wherever they would matter.
    expression: str
    # The columns that every window is partitioned by. Without any, one task computes all rows.
    keys: tuple[str, ...]

    @classmethod
    def of(cls, expression: str, columns: list[str]) -> "Windows":
        tokens = [each for each in filters.TOKEN.finditer(expression) if not each["comment"]]
        words = [each[0].lower() for each in tokens]
        depths = list(accumulate((word == "(") - (word == ")") for word in words))
        keys, insertions = set(columns), []
        for over in (at for at, word in enumerate(words) if word == "over" and words[at + 1 : at + 2] == ["("]):
            end = depths.index(depths[over], over + 1)
            clauses = {words[at]: at for at in range(end - 1, over, -1) if depths[at] == depths[over] + 1}
            frame = min((clauses[word] for word in _FRAMES if word in clauses), default=end)
            partition = words[clauses["partition"] + 2 : clauses.get("order", frame)] if "partition" in clauses else []
            terms = {term.strip(' "`') for term in " ".join(partition).split(",")} if "(" not in partition else set()
            keys = {name for name in keys if name.lower() in terms}
            if _function(words, depths, over) in _BY_ROW or "rows" in clauses:
                if "range" in clauses or "groups" in clauses:
                    raise QuintainError("Over a frame of RANGE or GROUPS, ties would decide this value. Use ROWS.")
                insertions.append((tokens[frame].start(), f"\n{',' if 'order' in clauses else 'ORDER BY'} {ORDER} "))
        for place, text in reversed(insertions):
            expression = expression[:place] + text + expression[place:]
        return cls(expression, tuple(sorted(keys)))


def _function(words: list[str], depths: list[int], over: int) -> str:
    """Names the function before the word OVER, past any FILTER (...) or IGNORE NULLS."""
    calls = (words[at - 1] for at in range(over, 0, -1) if words[at] == "(" and depths[at] == depths[over] + 1)
    return next((name for name in calls if re.fullmatch(r"\w+", name) and name != "filter"), "")
