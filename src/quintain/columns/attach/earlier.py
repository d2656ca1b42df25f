"""The earlier side of an `attach` that adds to columns: which steps made them, and the rows of their sources."""

from collections.abc import Iterator, Sequence

from quintain.columns.attach.join import WAYS_ON, Side
from quintain.columns.attach.record import Reading, Sources, kept_by, readings_of
from quintain.columns.attach.source import SourceRows
from quintain.engine.executors.executor import Executor
from quintain.errors import QuintainError
from quintain.files.formats import lance_table
from quintain.files.inputs.listing import InputFile
from quintain.files.inputs.options import Options
from quintain.progress import listed, say
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot
from quintain.table.steps import Step, steps_of


def attach_steps(table: Snapshot) -> list[Step]:
    return [step for step in steps_of(table) if step.provenance.command[:1] == ["attach"]]


def has_read(table: Snapshot, step: Step, given: Reading) -> bool:
    """Whether these sources, with these options, are among the step's."""
    if not given.places:
        return given.name(table) in kept_by(step)
    return any(old.settings == given.settings and set(given.places) <= set(old.places) for old in readings_of(step))


def steps_to_add_to(table: Snapshot, given: Reading, outputs: Sequence[str]) -> list[Step]:
    """Returns the steps that made any of these columns, unless this run reads all of a step's files itself."""
    steps = []
    for step in attach_steps(table):
        if set(step.columns).isdisjoint(outputs):
            continue
        readings = readings_of(step)
        places = {place for reading in readings for place in reading.places}
        if places <= set(given.places) and set(kept_by(step)) <= {given.name(table)}:
            continue
        if readings[0].settings.on != given.settings.on:
            raise QuintainError(
                f"{listed(step.columns)} came from other sources, by the key {listed(list(readings[0].settings.on))}. "
                f"To add to that, pass the same --on. {WAYS_ON}"
            )
        steps.append(step)
    return steps


def earlier_sides(sources: Sources, steps: list[Step], root: str, executor: Executor) -> Iterator[Side]:
    """Reads the steps' sources into the folder `root`, less the files that this run has read already."""
    table, given = sources.table, sources.given
    names = {column.lower(): column for step in steps for column in step.columns}
    for reading in sources.readings:
        settings = reading.settings
        read_already = {file.uri for file in given.files} if settings == given.settings else set()
        if files := [file for file in reading.files if file.uri not in read_already]:
            lance_table.check(files, settings.options(table))
            rows = SourceRows.read(root, files, settings.options(table), executor)
            key = [rows.column(name) for name in settings.on]
            wanted = map(str.lower, settings.columns or rows.schema.names)
            columns = [name for name in map(rows.find, wanted) if name and name not in key]
            stored = {name: names.get((settings.prefix + name).lower()) for name in columns}
            yield Side(rows, key, {name: output for name, output in stored.items() if output})
    if steps and sources.kept:
        yield _stored_values(table, list(given.settings.on), list(names.values()), root, executor)


def _stored_values(table: Snapshot, keys: list[str], columns: list[str], root: str, executor: Executor) -> Side:
    freshness = Freshness(table)
    for fragment in table.fragments:
        for column in columns:
            if table.identity(fragment, column) and not freshness.follows_from_inputs(fragment, column):
                raise QuintainError(
                    f'Rows have changed since "{column}" was attached, and some of its sources were in memory or have '
                    "been removed. Attach all of its sources again, with --replace for the first."
                )
    say(
        f"Note: some sources of {listed(columns)} were in memory or have been removed. Their values are kept. A "
        "key that the table has gained since gets a value from them only if you attach them again."
    )
    size = sum(table.column_bytes[column] for column in (*keys, *columns))
    file = InputFile(table.uri, size, table.stored_rows, "lance", None, version=table.version)
    options = Options(columns=(*keys, *columns), without_text="text" not in (*keys, *columns))
    rows = SourceRows.read(root, [file], options, executor)
    return Side(rows, list(map(rows.column, keys)), {rows.column(name): name for name in columns}, is_stored=True)
