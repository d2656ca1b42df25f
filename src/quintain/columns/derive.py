"""`derive`: a column made from a SQL expression."""

import dataclasses
from contextlib import suppress
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from quintain.columns.windows import Windows
from quintain.engine.backfill.backfill import Backfilled, backfill
from quintain.engine.backfill.groups import Groups
from quintain.engine.backfill.targets import require_own_name
from quintain.engine.udfs.udf import udf
from quintain.errors import FatalError, QuintainError
from quintain.table import expressions, filters
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


class Expression:
    def __init__(self, expression: str, columns: list[str], kind: pa.DataType) -> None:
        self._evaluate, self._columns = expressions.Evaluator(expression, kind), columns

    def __call__(self, *columns: pa.Array | None) -> tuple[pa.Array]:
        return (self._evaluate(pa.table(list(columns), self._columns)),)


class WindowExpression(Expression):
    """Gets complete partitions, in the table's order."""

    def __call__(self, *columns: pa.Array | None) -> tuple[pa.Array]:
        try:
            return super().__call__(*columns)
        except QuintainError as error:  # which no single row would show
            raise FatalError(f"derive failed: {error}") from None


def _as_filter(table: Snapshot, expression: str, columns: list[str], where: str | None) -> str | None:
    """Returns the expression as a filter, if it reads columns that were computed only for some rows.

    It is then checked like any filter: each such column must cover the rows that the other conditions leave.
    """
    freshness, own = Freshness(table), None
    if any(table.provenance[name].where for name in freshness.lineage(columns)):
        with suppress(QuintainError):
            own = filters.checked(table, expression)
        with suppress(QuintainError):
            freshness.require_complete(columns, filters.checked(table, where))
            return None
    return own and filters.all_of([filters.checked(table, where), own])


def _nan_history(table: Snapshot, name: str, expression: str, differences: list[str], where: str | None) -> str:
    """Returns "corrected" if the column once had values in which a NaN passed or came first, and otherwise "guarded".

    Only the former needs a fingerprint of its own, so an older column that never met a NaN stays current.
    """
    details = table.details(name)
    if details.get("expression", "").strip() != expression.strip():
        return "guarded"
    if "nan" in details:
        return details["nan"]
    differs = " OR ".join(differences)
    columns = filters.mentioned(differs, table.schema.names)
    try:
        parts = expressions.Expression(differs, columns, pa.bool_()).evaluate(table, filters.checked(table, where))
        return "corrected" if any(pc.any(found).as_py() for _, found in parts) else "guarded"
    except QuintainError:  # a part of the expression that fails outside its CASE
        return "corrected"


def derive(
    table: Location,
    name: str,
    expression: str,
    *,
    where: str | None = None,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Backfilled:
    """Write a column from a SQL expression over other columns, such as `n_chars / n_tokens`.

    Args:
        table: A Lance table's path or URI.
        name: The name of the new column.
        expression: As in a `SELECT` of `sql`, without subqueries. Aggregates need a window, such as
            `percent_rank() OVER (PARTITION BY source ORDER BY score)`, which sees only the rows under `where`.
            NaN counts as null in comparisons and windows, and both rank last.
        where, replace, workers, address, wait: As in `backfill`.
    """
    snapshot = Snapshot(table)
    require_own_name(snapshot, name, "derive")
    if set(operators := expressions.operators(snapshot, expression)) - {"WindowAggr"}:
        raise QuintainError(
            "A derived value must follow from its own row or from a window, so it cannot use a plain aggregate or a "
            "subquery. Write a window, as in avg(score) OVER (), or work the number out with `quintain sql`."
        )
    kind, has_windows, names = expressions.type_of(snapshot, expression), bool(operators), snapshot.schema.names
    # A window such as row_number() OVER () names no column, and any will do to count the rows.
    columns = filters.mentioned(expression, names) or (["id" if "id" in names else names[0]] if has_windows else [])
    if not columns or pa.types.is_null(kind):
        raise QuintainError("The expression reads no column. For a random but repeatable number, hash one: md5(id).")
    identity = {"expression": expression.strip()}
    details: dict[str, Any] = {"expression": expression}
    as_filter = _as_filter(snapshot, expression, columns, where) if kind == pa.bool_() and not has_windows else None
    if has_windows:  # other rows would give other values, so here a new filter cannot just add to the old
        identity["where"] = str(where := filters.checked(snapshot, where))
    guarded = expressions.without_nans(snapshot, expression)
    if guarded.differences:
        details["nan"] = _nan_history(snapshot, name, expression, guarded.differences, where)
        if details["nan"] == "corrected":
            identity["nan"] = "corrected"
    declared = udf(
        {name: kind},
        name="derive",
        inputs=columns,
        version=1,
        identity=identity,
        details=details | ({"is_filter": True} if as_filter else {}),
    )
    command = ("derive", name, f" {expression}" if expression.startswith("-") else expression)
    computed = f"(\n{guarded.text}\n) IS TRUE" if as_filter else guarded.text
    values = dataclasses.replace(
        declared(Expression).bind(expression=computed, columns=columns, kind=kind),
        command=command,
        reads_where=as_filter,
    )
    if has_windows:
        windows = Windows.of(guarded.text, [column for column in columns if not snapshot.field(column).type.num_fields])
        values = dataclasses.replace(values, function=WindowExpression).bind(expression=windows.expression)
        values = dataclasses.replace(
            Groups(values, where, False, None, windows.keys).as_lookup(), whole_table=tuple(columns)
        )
    return backfill(table, values, where=where, replace=replace, timeout=0, workers=workers, address=address, wait=wait)
