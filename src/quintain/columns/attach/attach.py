"""`attach`: joins rows from other files or tables to the table by a key, and writes their columns."""

import dataclasses
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from quintain.columns.attach import earlier
from quintain.columns.attach.join import WAYS_ON, Join, Side, require_key_type
from quintain.columns.attach.record import MIN_MATCH, Reading, Settings, Sources
from quintain.columns.attach.source import SourceRows
from quintain.engine.backfill.backfill import backfill
from quintain.engine.executors.executor import Executor
from quintain.engine.stages import scratch
from quintain.engine.stages.shuffle import Lookup, RowResults
from quintain.engine.udfs.udf import Udf, udf
from quintain.errors import QuintainError, require_at_least
from quintain.files.formats import lance_table
from quintain.files.ingest.ingest import find_sources
from quintain.files.inputs.column_mapping import SOURCE_FILE
from quintain.files.inputs.listing import NoSuchFile
from quintain.files.inputs.schemas import SchemaConflict, SchemaUnion
from quintain.progress import listed, say
from quintain.table.freshness import Freshness
from quintain.table.provenance import ROW_ADDRESS
from quintain.table.retries import with_restarts
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


@dataclass(frozen=True)
class Attached:
    columns: list[str]
    version: int
    # The table's rows that these sources matched, those that no source matches, and the keys that the table lacks.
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
    replace: bool = False,
    min_match: float = MIN_MATCH,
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
    """Write the sources' columns to the rows that have the same key. Other rows keep what was attached before.

    Args:
        table: A Lance table's path or URI.
        sources: Files, folders, Lance tables and data in memory, as `ingest` takes them.
        on: The key: a column, or several, that both sides have. No key may have two values in a column.
        columns: The sources' columns to attach; by default all that the table lacks.
        prefix: Put before the new columns' names.
        replace: Discard what earlier sources gave these columns, instead of adding to it.
        min_match: It is an error unless this share of the sources' keys, or of the table's rows, match.
        format, encoding, delimiter, quotes, skip_lines, column_names, types: How to read files, as for `ingest`.
        workers, address, wait: As in `backfill`.
    """
    began, snapshot = time.monotonic(), Snapshot(table)
    require_at_least(0, skip_lines=skip_lines, min_match=float(min_match))
    parsing: dict[str, Any] = {"encoding": encoding, "delimiter": delimiter, "quotes": quotes, "skip_lines": skip_lines}
    settings = Settings.of(on, columns, prefix, format, **parsing, column_names=column_names, types=types)
    keys, options = list(settings.on), settings.options(snapshot)
    _require_keys(snapshot, keys)
    executor = Executor(workers, address, wait=wait, written=(snapshot.uri,))
    with tempfile.TemporaryDirectory() as folder:
        try:
            files, places, executor = find_sources(sources, format, snapshot.uri, folder, executor)
        except NoSuchFile as error:
            advice = " If you attached it before, leave it out: its values are kept." if len(sources) > 1 else ""
            raise NoSuchFile(f"{error}{advice}") from None
        lance_table.check(files, options)
        given = Reading(tuple(places), settings, float(min_match), files)
        if made := _up_to_date(snapshot, given, replace):
            return Attached(made, snapshot.version, None, None, None, time.monotonic() - began)
        # Until the sources are read, their columns are unknown, so these files are kept under a name of no column.
        area, name = scratch.Scratch(snapshot, f"{ROW_ADDRESS} attach", "attach", keys), given.name(snapshot)
        counts: dict[str, int] = {}

        def run() -> Any:
            values = _declared(snapshot.latest(), given, replace, f"{snapshot.uri}/{area.open(name)}", executor, counts)
            return backfill(table, values, replace=replace, timeout=0, workers=workers, address=address, wait=wait)

        done = with_restarts(snapshot.uri, run)
    snapshot.store.delete_all(snapshot.store.list(f"{scratch.folder_of(area.column)}/{name}"))
    found = counts.get("matched"), counts.get("unmatched"), counts.get("unknown")
    return Attached(done.columns, done.version, *found, time.monotonic() - began)


def _declared(
    table: Snapshot, given: Reading, replace: bool, root: str, executor: Executor, counts: dict[str, int]
) -> Udf:
    """Reads the sources into the folder `root`, and returns the UDF that joins them. It fills in `counts`."""
    rows, keys = SourceRows.read(root, given.files, given.settings.options(table), executor), list(given.settings.on)
    their_key = [rows.column(name, "Name the key with --on.") for name in keys]
    for name in their_key:
        require_key_type(name, rows.schema.field(name).type)
    chosen = _chosen(table, rows, their_key, given.settings)
    outputs = list(chosen.values())
    steps = [] if replace else earlier.steps_to_add_to(table, given, outputs)
    sources = Sources.of(table, given, steps, outputs)
    sides = [Side(rows, their_key, chosen), *earlier.earlier_sides(sources, steps, root, executor)]
    schema = _common_schema(sides, [column for step in steps for column in step.provenance.outputs])
    join = Join(sides, keys, schema, given.min_match)

    def prepare(scratch: scratch.Scratch, executor: Executor) -> dict[str, Any]:
        results, found = join.run(scratch, executor)
        counts.update(found, unmatched=scratch.table.dataset.count_rows() - found["filled"])
        return {"results": results, "columns": schema.names}

    inputs = [ROW_ADDRESS, *keys]
    declare = udf(schema, name="attach", inputs=inputs, version=1, identity=sources.identity, details=sources.details)
    return dataclasses.replace(declare(_Values), prepare=prepare, command=sources.command).watching(sources.places)


def _common_schema(sides: list[Side], earlier_order: list[str]) -> pa.Schema:
    """Returns the columns of all the sides. Those that were attached before keep their order."""
    union = SchemaUnion()
    try:
        for side in (*sides[1:], sides[0]):
            schema = pa.schema({output: side.rows.schema.field(name).type for name, output in side.columns.items()})
            union.add(SchemaUnion.of(schema, side.rows.fragments[0].runs[0][0]))
    except SchemaConflict as error:
        raise QuintainError(f"The sources do not fit those that were attached before: {error}. {WAYS_ON}") from None
    if union.notes:
        raise QuintainError(
            f'"{next(iter(union.notes))}" has another type than in the sources that were attached before. Give it '
            f"that type with --types. {WAYS_ON}"
        )
    names = dict.fromkeys([*(name for name in earlier_order if name in union.schema.names), *union.schema.names])
    return pa.schema(union.schema.field(name) for name in names)


def _require_keys(table: Snapshot, keys: list[str]) -> None:
    if not keys or not table.dataset.count_rows():
        raise QuintainError("attach needs a table with rows, and a key. Ingest the documents first, and check --on.")
    for name in keys:
        require_key_type(name, table.field(name, "Name the key with --on.").type)
    Freshness(table).require_complete(keys, None)


def _up_to_date(table: Snapshot, given: Reading, replace: bool) -> list[str]:
    """Returns the columns that were attached from these very sources, if all of them are there and current."""
    gaps = Freshness(table).gaps
    for step in earlier.attach_steps(table):
        if set(step.columns) != set(step.provenance.outputs) or any(map(gaps, step.columns)):
            continue
        if step.provenance.details == {"sources": given.name(table)} or (
            not replace
            and earlier.has_read(table, step, given)
            and Sources.of(table, given, [step], step.columns).details == step.provenance.details
        ):
            return step.columns
    return []


def _chosen(table: Snapshot, source: SourceRows, key: list[str], settings: Settings) -> dict[str, str]:
    """Chooses the source's columns to write, and their names. Of the table's, those may only be attached columns."""
    wanted, prefix = settings.columns, settings.prefix
    attached = {name.lower(): name for step in earlier.attach_steps(table) for name in step.columns}
    names = [name for name in (map(source.column, wanted) if wanted else source.schema.names) if name not in key]
    names = [name for name in names if wanted or name != f"original_{SOURCE_FILE}"]  # another table's own record
    taken = {name.lower() for name in table.schema.names if name not in attached.values()}
    fix = "To attach them under other names, pass --prefix."
    if (skipped := [name for name in names if (prefix + name).lower() in taken]) and (wanted or skipped == names):
        raise QuintainError(f"{table.name} already has the columns {listed(skipped)}. {fix}")
    if skipped:
        say(f"Note: {table.name} already has the columns {listed(skipped)}, which stay as they are. {fix}")
    if not names:
        raise QuintainError("The sources have no column but the key, so there is nothing to attach.")
    return {name: attached.get((prefix + name).lower(), prefix + name) for name in names if name not in skipped}
