"""`derive`: a column made from a SQL expression."""

import re
import uuid
from contextlib import suppress
from dataclasses import replace
from typing import Any

import lance
import pyarrow as pa

from quintain.engine.backfill.backfill import Backfilled, backfill
from quintain.engine.backfill.targets import require_own_name
from quintain.engine.udfs.udf import udf
from quintain.errors import QuintainError, cause
from quintain.table import filters, queries
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


def _select(expression: str, table: str) -> str:
    return f"SELECT (\n{expression}\n) AS value FROM {table}"  # on a line of its own, in case it ends in a comment


class Expression:
    def __init__(self, expression: str, columns: list[str], kind: pa.DataType) -> None:
        self._query, self._columns, self._kind = _select(expression, "batch"), columns, kind
        # Lance offers its SQL engine only as a method of a dataset.
        self._engine = lance.write_dataset(pa.table({"unused": [0]}), f"memory://{uuid.uuid4().hex}")

    def __call__(self, *columns: pa.Array | None) -> tuple[pa.Array]:
        query = self._engine.sql(self._query).register_arrow("batch", pa.table(list(columns), self._columns))
        try:
            return (query.build().to_stream_reader().read_all()[0].cast(self._kind),)
        except (OSError, ValueError) as error:
            raise QuintainError(f"{cause(error)}. Guard the expression with CASE, NULLIF or TRY_CAST.") from None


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


def derive(
    table: Location,
    name: str,
    expression: str,
    *,
    where: str | None = None,
    workers: int | None = None,
    address: str | None = None,
) -> Backfilled:
    """Write a column from a SQL expression over each row's other columns, such as `n_chars / n_tokens`.

    Args:
        table: A Lance table's path or URI.
        name: The name of the new column.
        expression: As in a `SELECT` of `sql`, without aggregates, windows or subqueries.
        where, workers, address: As in `backfill`.
    """
    snapshot = Snapshot(table)
    require_own_name(snapshot, name, "derive")
    plan = queries.plan_of(snapshot, _select(expression, "corpus"))
    operators = re.findall(r"^(?:  )*([A-Z]\w+(?: Join)?):", re.sub(r'"[^"]*"', "", plan), re.MULTILINE)
    if [operator for operator in operators if operator != "Projection"] != ["TableScan"]:
        raise QuintainError(
            "A derived value must follow from its own row, so it cannot use an aggregate, a window or a subquery. "
            "Work that number out with `quintain sql`, and write it into the expression."
        )
    queries.require_number_order(snapshot, _select(expression, "corpus"))
    (kind,) = queries.run(snapshot, f"{_select(expression, 'corpus')} LIMIT 0").schema.types
    if not (columns := filters.mentioned(expression, snapshot.schema.names)) or pa.types.is_null(kind):
        raise QuintainError("The expression reads no column. For a random but repeatable number, hash one: md5(id).")
    identity = {"expression": expression.strip()}
    details: dict[str, Any] = {"expression": expression}
    as_filter = _as_filter(snapshot, expression, columns, where) if kind == pa.bool_() else None
    declared = udf(
        {name: kind},
        name="derive",
        inputs=columns,
        version=1,
        identity=identity,
        details=details | ({"is_filter": True} if as_filter else {}),
    )
    command = ("derive", name, f" {expression}" if expression.startswith("-") else expression)
    computed = f"(\n{expression}\n) IS TRUE" if as_filter else expression
    values = replace(
        declared(Expression).bind(expression=computed, columns=columns, kind=kind),
        command=command,
        reads_where=as_filter,
    )
    return backfill(table, values, where=where, timeout=0, workers=workers, address=address)
