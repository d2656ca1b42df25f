"""`blocklist`: writes each row's domain, and flags the rows whose URL is on a list."""

import os
import time
from collections.abc import Sequence

import pyarrow as pa

from quintain import commands, private
from quintain.columns.flagged import Flagged, tally
from quintain.columns.web import list_copies
from quintain.columns.web.lists import Blocklist, files_at
from quintain.engine.backfill.backfill import backfill
from quintain.engine.backfill.targets import has_results
from quintain.engine.udfs.udf import Udf, udf
from quintain.errors import QuintainError
from quintain.progress import counted, say
from quintain.table import filters
from quintain.table.arrow_types import TEXT
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot
from quintain.table.steps import Call
from quintain.table.store import Location, absolute
from quintain.table.urls import domain_of

# In the flag's details: the name of the table's copy of each list, by a hash of the list's place.
_COPIES = "copies"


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

    The lists add to those of earlier runs. Each counts as it is now, or if it is gone, as it was when last read.

    Args:
        table: A Lance table's path or URI.
        lists: Files, folders and globs of domains and URLs: plain, or as hosts, dnsmasq or adblock lists. A domain
            covers its subdomains.
        url_column: The column to read.
        prefix: Put before the new columns' names.
        replace: Forget the lists of earlier runs. Otherwise as in `backfill`.
        where, workers, address, wait: As in `backfill`.
    """
    began, snapshot = time.monotonic(), Snapshot(table)
    if (kind := snapshot.field(url_column, "Name the URLs with --url-column.").type) not in TEXT:
        raise QuintainError(f'Column "{url_column}" holds {kind}, not URLs. Name another with --url-column.')
    places = [absolute(each) for some in lists for each in ([some] if isinstance(some, str | os.PathLike) else some)]
    options, flag, by = {"url_column": url_column, "prefix": prefix}, f"{prefix}is_blocked", f"{prefix}blocked_by"
    domains = udf(pa.string(), name=f"{prefix}domain", inputs=[url_column], version=1, role="source")(domain_of)
    udfs = [domains.for_command(commands.arguments("blocklist", **options))]
    if places:
        udfs.append(_flags_with_lists(snapshot, places, url_column, prefix, replace))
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


def _flags_with_lists(table: Snapshot, given: list[str], url_column: str, prefix: str, replace: bool) -> Udf:
    """Returns the UDF that flags by the given lists and by those of earlier runs, of which it keeps copies."""
    flag = f"{prefix}is_blocked"
    provenance = table.provenance.get(flag)
    call = Call.parse(provenance.command) if provenance and provenance.udf == "blocklist" else None
    by_key = {_key(place): place for place in given}
    recorded = [by_key.get(_key(place), place) for place in call.operands] if call else []
    earlier = [] if replace else recorded
    if call and earlier and (read := call.options.get("url_column", "url")) != url_column:
        raise QuintainError(
            f'Column "{flag}" flags the URLs in "{read}", and this run reads "{url_column}". To add lists, pass '
            f"--url-column {read}. For a second flag, pass --prefix, and to discard the first, --replace."
        )
    # The order decides only how an entry of several lists is spelt. It is fixed, so that no value changes with it.
    places = earlier if set(given) <= set(earlier) else sorted({*earlier, *given})
    copies = table.details(flag).get(_COPIES, {})
    found = {place: _read(table, place, copies.get(_key(place)), place in given) for place in places}
    lists = {place: entries for place, entries in found.items() if entries is not None}
    new = [place for place in lists if place not in recorded]
    if new and not any(len(lists[place]) for place in new):
        raise QuintainError(f"There is no domain and no URL in {', '.join(new)}. Give a file with one in each line.")
    entries = Blocklist.union(list(lists.values()))
    declared = udf(
        {flag: pa.bool_(), f"{prefix}blocked_by": pa.string()},
        name="blocklist",
        inputs=[url_column],
        version=1,
        identity={"lists": entries.digest},
        role={flag: "flag"},
        details={_COPIES: {_key(place): part.digest for place, part in lists.items()}},
    )(_flags)
    command = commands.arguments("blocklist", *lists, url_column=url_column, prefix=prefix)
    flags = declared.bind(entries=entries).for_command(command).watching(list(lists))
    # Without a copy, a list can be left out only if the others have all its entries, as they do if it was moved.
    lost = [place for place in places if place not in lists]
    if lost and not has_results(table, flags):
        raise QuintainError(
            f'Column "{flag}" was made with the list {lost[0]}, which is gone, and the table has no copy of it. Put '
            "that list back, or pass --replace with all the lists that you want."
        )
    for part in lists.values():
        list_copies.save(table.store, part)
    say(f"Blocking {len(entries):,} different entries, from {counted(len(lists), 'list')}.")
    return flags


def _key(place: str) -> str:
    """Names a place as the recorded command has it, which is without any secret."""
    return digest(private.scrub_argument(place))


def _read(table: Snapshot, place: str, copy: str | None, is_given: bool) -> Blocklist | None:
    """Reads a list, or else the table's copy of it. Returns None for an earlier list that is gone and has no copy."""
    files = None
    # A place that only the table names never makes Quintain call a server, other than S3 and the Hub.
    if is_given or "://" not in place or place.startswith(("s3://", "hf://")):
        try:
            files = files_at(place, table.uri)
        except QuintainError:
            if is_given and not copy:
                raise
    if files is not None:
        return Blocklist.read(files)
    entries = list_copies.load(table.store, copy) if copy else None
    if entries is not None:
        say(f"Note: {place} cannot be read here, so the table's copy of that list is used.")
    elif is_given:
        raise QuintainError(f"The list {place} is gone, and so is the table's copy of it. Put that list back.")
    return entries
