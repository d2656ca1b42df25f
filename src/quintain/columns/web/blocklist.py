"""`blocklist`: writes each row's domain, and flags the rows whose URL is on a list."""

import os
import time
from collections.abc import Sequence

import pyarrow as pa

from quintain import commands
from quintain.columns.flagged import Flagged, tally
from quintain.columns.web.lists import Blocklist
from quintain.engine.backfill.backfill import backfill
from quintain.engine.udfs.udf import udf
from quintain.errors import QuintainError
from quintain.table import filters
from quintain.table.arrow_types import TEXT
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, absolute
from quintain.table.urls import domain_of


def _flags(urls: pa.Array, *, entries: Blocklist) -> tuple[pa.Array, pa.Array]:
    return entries(urls)


def blocklist(
    table: Location,
    *lists: Location | Sequence[Location],
    url_column: str = "url",
    prefix: str = "",
    where: str | None = None,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Flagged:
    """Write `domain`, `is_blocked`, and `blocked_by`: the entry that matched. Without lists, write only `domain`.

    Args:
        table: A Lance table's path or URI.
        lists: Files, folders and globs with a domain or a URL in each line. A domain covers its subdomains.
        url_column: The column to read.
        prefix: Put before the new columns' names.
        where, replace, workers, address, wait: As in `backfill`.
    """
    began, snapshot = time.monotonic(), Snapshot(table)
    if (kind := snapshot.field(url_column, "Name the URLs with --url-column.").type) not in TEXT:
        raise QuintainError(f'Column "{url_column}" holds {kind}, not URLs. Name another with --url-column.')
    places = [absolute(each) for some in lists for each in ([some] if isinstance(some, str | os.PathLike) else some)]
    options, flag, by = {"url_column": url_column, "prefix": prefix}, f"{prefix}is_blocked", f"{prefix}blocked_by"
    domains = udf(pa.string(), name=f"{prefix}domain", inputs=[url_column], version=1, role="source")(domain_of)
    udfs = [domains.for_command(commands.arguments("blocklist", **options))]
    if places:
        entries, outputs = Blocklist.read(places, snapshot.uri), {flag: pa.bool_(), by: pa.string()}
        declared = udf(
            outputs,
            name="blocklist",
            inputs=[url_column],
            version=1,
            identity={"lists": entries.digest},
            role={flag: "flag"},
        )
        udfs.append(
            declared(_flags).bind(entries=entries).for_command(commands.arguments("blocklist", *places, **options))
        )
    version = backfill(
        table, udfs, where=where, replace=replace, timeout=0, workers=workers, address=address, wait=wait
    ).version
    dataset, where = snapshot.at(version).dataset, filters.checked(snapshot, where)
    batches = dataset.to_batches([by], where, batch_size=65_536) if places else ()
    reasons = tally((batch[0], pa.repeat(0, len(batch))) for batch in batches)
    kept = filters.narrowed(where, f"NOT {filters.name(flag)}" if places else "true")
    return Flagged(
        version,
        dataset.count_rows(where),
        sum(each.documents for each in reasons),
        reasons,
        kept,
        time.monotonic() - began,
    )
