"""What the user asks of a dedup, checked against the table."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import pyarrow as pa
import pyarrow.compute as pc

from quintain import commands
from quintain.errors import QuintainError, choices
from quintain.table import numeric_text

DEFAULT_THRESHOLD = 0.75
_LEAST_THRESHOLD = 0.3
_ORDER = re.compile(r"\s*(?:`([^`]+)`|(\w+))(?:\s+(asc|desc))?\s*(?:,|$)", re.IGNORECASE)


@dataclass(frozen=True)
class Order:
    """One key of the order in which copies compete."""

    column: str
    # "ascending" or "descending".
    direction: str
    # What is sorted: the values, the numbers that they spell, or whether a quality verdict is "ok".
    by: Literal["value", "number", "ok"] = "value"

    def values(self, rows: pa.Table) -> pa.ChunkedArray:
        if self.by == "number":
            return numeric_text.as_numbers(rows[self.column])
        return pc.equal(rows[self.column], "ok") if self.by == "ok" else rows[self.column]


@dataclass(frozen=True)
class Rules:
    # None for exact duplicates.
    threshold: float | None
    # Columns with "ascending" or "descending".
    keep: list[tuple[str, str]]
    by: list[str]
    text_column: str
    prefix: str

    @classmethod
    def parse(
        cls, near: bool, threshold: float | None, keep: str | None, by: Sequence[str], text_column: str, prefix: str
    ) -> "Rules":
        if threshold is not None and not near:
            raise QuintainError("A threshold is for near duplicates. Add --near, or leave it out.")
        if threshold is not None and not _LEAST_THRESHOLD <= threshold <= 1:
            raise QuintainError(f"threshold is a Jaccard similarity from {_LEAST_THRESHOLD} to 1, not {threshold}.")
        terms = list(_ORDER.finditer(keep or ""))
        if "".join(term[0] for term in terms) != (keep or ""):
            raise QuintainError(
                f'Cannot keep by "{keep}". Give columns, each with ASC or DESC, such as "score DESC, n_chars DESC". '
                "For an expression, compute it as a column first."
            )
        order = [
            (term[1] or term[2], "descending" if (term[3] or "").lower() == "desc" else "ascending") for term in terms
        ]
        groups = [by] if isinstance(by, str) else list(dict.fromkeys(by))
        return cls(float(threshold or DEFAULT_THRESHOLD) if near else None, order, groups, text_column, prefix)

    @property
    def columns(self) -> list[str]:
        return [*(column for column, _ in self.keep), *self.by]

    def check(self, columns: dict[str, pa.DataType]) -> None:
        for column in self.columns:
            if column not in columns:
                raise QuintainError(f'There is no column "{column}" to keep or match by. {choices(column, columns)}')
            kind = columns[column]
            is_label = pa.types.is_dictionary(kind) and column not in dict(self.keep)
            if not (is_label or pa.types.is_primitive(kind) or kind in (pa.string(), pa.large_string())):
                raise QuintainError(f'Column "{column}" holds {kind}. Keep or match by text, numbers or times.')

    @property
    def command(self) -> tuple[str, ...]:
        return commands.arguments(
            "dedup",
            *([] if self.threshold is None else ["--near"]),
            *(f"--by={column}" for column in self.by),
            threshold=None if self.threshold == DEFAULT_THRESHOLD else self.threshold,
            keep=", ".join(f"`{column}` {order.removesuffix('ending')}" for column, order in self.keep) or None,
            text_column=self.text_column,
            prefix=self.prefix,
        )
