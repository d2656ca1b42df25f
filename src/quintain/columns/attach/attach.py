"""`attach`: joins rows from other files or tables to the table by a key, and writes their columns."""

import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa

from quintain import commands
from quintain.columns.attach.join import Join, require_key_type
from quintain.columns.attach.source import SourceRows
from quintain.engine.backfill.backfill import backfill
from quintain.engine.executors.executor import Executor
from quintain.engine.stages import scratch
from quintain.engine.stages.shuffle import Lookup, RowResults
from quintain.engine.udfs.udf import udf
from quintain.errors import QuintainError, require_at_least
from quintain.files.formats import lance_table
from quintain.files.ingest.ingest import find_sources
from quintain.files.inputs.column_mapping import SOURCE_FILE
from quintain.files.inputs.declared_types import parse_types
from quintain.files.inputs.options import Options, as_names
from quintain.progress import listed, say
from quintain.table.freshness import Freshness
from quintain.table.provenance import ROW_ADDRESS, digest
from quintain.table.retries import with_restarts
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


@dataclass(frozen=True)
class Attached:
    columns: list[str]
    version: int
    # The table's rows that got values and those left null, and the sources' rows whose key the table lacks.
    # They are None if the columns were up to date, since nothing is read then.
    matched: int | None
    unmatched: int | None
    unknown: int | None
    seconds: float


class _Values(Lookup):
    def __init__(self, results: RowResults, columns: list[str]) -> None:
        super().__init__(results)
        self._columns = columns

    def __call__(self, addresses: pa.Array, *keys: pa.Array) -> list[pa.Array]:
        found = self.find(addresses)
        return [found[name] for name in self._columns]


def attach(
    table: Location,
    *sources: Any,
    on: str | Sequence[str] = "id",
    columns: Sequence[str] | None = None,
    prefix: str = "",
    format: str | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    quotes: bool | None = None,
    skip_lines: int = 0,
    column_names: Sequence[str] | None = None,
    types: Mapping[str, Any] | None = None,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Attached:
    """Write the sources' columns to the rows that have the same key. Other rows get null.

    Args:
        table: A Lance table's path or URI.
        sources: Files, folders, Lance tables and data in memory, as `ingest` takes them.
        on: The key: a column, or several, that both sides have. No key may occur twice in the sources.
        columns: The sources' columns to attach; by default all that the table lacks.
        prefix: Put before the new columns' names.
        format, encoding, delimiter, quotes, skip_lines, column_names, types: How to read files, as for `ingest`.
        workers, address, wait: As in `backfill`.
    """
    began, snapshot, keys, wanted = time.monotonic(), Snapshot(table), list(as_names(on) or ()), as_names(columns)
    require_at_least(0, skip_lines=skip_lines)
    _require_keys(snapshot, keys)
    reading: dict[str, Any] = {"encoding": encoding, "delimiter": delimiter, "quotes": quotes, "skip_lines": skip_lines}
    reading |= {"column_names": as_names(column_names), "types": parse_types(types)}
    needs_text = "text" in (*keys, *(wanted or ())) or not (wanted or (not prefix and "text" in snapshot.schema.names))
    options = Options(columns=wanted and (*wanted, *keys, "attributes"), without_text=not needs_text, **reading)
    executor = Executor(workers, address, wait=wait, written=(snapshot.uri,))
    with tempfile.TemporaryDirectory() as folder:
        files, specs, executor = find_sources(sources, format, snapshot.uri, folder, executor)
        lance_table.check(files, options)
        stamps = [(each.uri, each.size, each.stamp, each.format) for each in files]
        identity = {"sources": digest(stamps), "options": digest(asdict(options), prefix)}
        flags = {**reading, "types": reading["types"] or None, "format": format, "columns": wanted, "prefix": prefix}
        command = commands.arguments("attach", *(specs or ["SOURCE"]), on=None if keys == ["id"] else keys, **flags)
        if made := _up_to_date(snapshot, details := {"sources": digest(identity, keys)}):
            return Attached(made, snapshot.version, None, None, None, time.monotonic() - began)
        # Until the sources are read, their columns are unknown, so these files are kept under a name of no column.
        area = scratch.Scratch(snapshot, f"{ROW_ADDRESS} attach", "attach", keys)
        counts: dict[str, int] = {}

        def run() -> Any:
            source = SourceRows.read(f"{snapshot.uri}/{area.open(details['sources'])}", files, options, executor)
            their_key = [source.column(name, "Name the key with --on.") for name in keys]
            for name in their_key:
                require_key_type(name, source.schema.field(name).type)
            join = Join(source, keys, their_key, _chosen(snapshot, source, their_key, wanted, prefix))

            def prepare(scratch: scratch.Scratch, executor: Executor) -> dict[str, Any]:
                results, found = join.run(scratch, executor)
                counts.update(found, unmatched=scratch.table.dataset.count_rows() - found["matched"])
                return {"results": results, "columns": join.columns}

            outputs = {prefix + name: source.schema.field(name).type for name in join.columns}
            declared = udf(
                outputs, name="attach", inputs=[ROW_ADDRESS, *keys], version=1, identity=identity, details=details
            )
            values = replace(declared(_Values), prepare=prepare, command=command)
            return backfill(table, values, timeout=0, workers=workers, address=address, wait=wait)

        done = with_restarts(snapshot.uri, run)
    snapshot.store.delete_all(snapshot.store.list(f"{scratch.folder_of(area.column)}/{details['sources']}"))
    found = counts.get("matched"), counts.get("unmatched"), counts.get("unknown")
    return Attached(done.columns, done.version, *found, time.monotonic() - began)


def _require_keys(table: Snapshot, keys: list[str]) -> None:
    if not keys or not table.dataset.count_rows():
        raise QuintainError("attach needs a table with rows, and a key. Ingest the documents first, and check --on.")
    for name in keys:
        require_key_type(name, table.field(name, "Name the key with --on.").type)
    Freshness(table).require_complete(keys, None)


def _up_to_date(table: Snapshot, details: dict[str, str]) -> list[str]:
    """Returns the columns that were attached from these very sources, if all of them are there and current."""
    gaps, made = Freshness(table).gaps, [name for name, each in table.provenance.items() if each.details == details]
    return made if made and set(made) == set(table.provenance[made[0]].outputs) and not any(map(gaps, made)) else []


def _chosen(
    table: Snapshot, source: SourceRows, key: list[str], wanted: Sequence[str] | None, prefix: str
) -> list[str]:
    """Chooses the source's columns to write. They may replace only columns that an earlier attach wrote."""
    attached = {name for name, each in table.provenance.items() if each.command[:1] == ["attach"]}
    names = [name for name in (map(source.column, wanted) if wanted else source.schema.names) if name not in key]
    names = [name for name in names if wanted or name != f"original_{SOURCE_FILE}"]  # another table's own record
    taken = {name.lower() for name in table.schema.names if name not in attached}
    fix = "To attach them under other names, pass --prefix."
    if (skipped := [name for name in names if (prefix + name).lower() in taken]) and (wanted or skipped == names):
        raise QuintainError(f"{table.name} already has the columns {listed(skipped)}. {fix}")
    if skipped:
        say(f"Note: {table.name} already has the columns {listed(skipped)}, which stay as they are. {fix}")
    if not names:
        raise QuintainError("The sources have no column but the key, so there is nothing to attach.")
    return [name for name in dict.fromkeys(names) if name not in skipped]
