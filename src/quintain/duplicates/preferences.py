"""The flags and verdicts by which copies compete, so that a text is not lost with its survivor.

They are no inputs of `is_dup`. Whatever happens to them, each flagged row is still a copy of its survivor, so readers
go on accepting the column, and they can be dropped, or computed again under `NOT is_dup`. It is only that a better
survivor may turn up, which the next `dedup` or `refresh` looks for.
"""

from collections.abc import Collection, Iterator, Sequence
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.columns.quality.quality import RULES
from quintain.duplicates.rules import Order, sort_order
from quintain.table import filters, roles
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot

_DUPLICATES_AT_ONCE = 8_000_000
_BATCH_ROWS = 262_144


def preferences(table: Snapshot, named: Collection[str], pending_verdicts: Sequence[str] = ()) -> list[Order]:
    """Returns the order by flags and then verdicts, less those that the user has `named` in an order of their own.

    A column that follows from any dedup is left out, since it would change with the choice that it decides.
    """
    freshness = Freshness(table)

    def usable(role: str) -> list[str]:
        return [
            column
            for column in sorted(roles.with_role(table, role))
            if column not in named
            and not any(table.provenance[source].udf == "dedup" for source in freshness.lineage([column]))
        ]

    failing = {column for column, provenance in table.provenance.items() if provenance.failed}
    verdicts = {*usable("verdict"), *pending_verdicts}
    ranked = [*(column for column in RULES if column in verdicts), *sorted(verdicts.difference(RULES))]
    return [
        # Readers also leave out a row on which a flag's UDF failed.
        *(Order(flag, "ascending", "value" if flag in failing else "marked") for flag in usable("flag")),
        *(Order(verdict, "descending", "ok") for verdict in ranked),
    ]


def has_better_survivor(table: Snapshot, flag: str, survivor: str, order: Sequence[Order]) -> bool:
    """Whether any duplicate comes before its survivor in this order. A tie leaves the survivor as it is."""
    columns = list(dict.fromkeys(key.column for key in order))
    for duplicates in _slabs(table, list(dict.fromkeys([survivor, *columns])), filters.quote(flag)) if order else ():
        wanted = duplicates[survivor].unique()
        originals = pa.concat_tables(
            rows.filter(pc.is_in(rows["id"], wanted))
            for rows in _slabs(table, list(dict.fromkeys(["id", *columns])), f"NOT {filters.quote(flag)}")
        )
        # Survivors go first, so that they win ties. After sorting, the first row of each id should be its survivor.
        ids = pa.chunked_array(chain(originals["id"].chunks, duplicates[survivor].chunks), wanted.type)
        ranked = sort_order(pa.concat_tables([originals.select(columns), duplicates.select(columns)]), order)
        _, firsts = np.unique(pc.index_in(ids, wanted).to_numpy()[ranked], return_index=True)
        if (ranked[firsts] >= len(originals)).any():
            return True
    return False


def _slabs(table: Snapshot, columns: list[str], where: str) -> Iterator[pa.Table]:
    """Reads the matching rows in parts that fit in memory."""
    batches: list[pa.RecordBatch] = []
    rows = 0
    for batch in table.dataset.to_batches(columns, where, batch_size=_BATCH_ROWS):
        batches.append(batch)
        rows += len(batch)
        if rows >= _DUPLICATES_AT_ONCE:
            yield pa.Table.from_batches(batches)
            batches, rows = [], 0
    if rows:
        yield pa.Table.from_batches(batches)
