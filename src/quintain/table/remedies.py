"""Works out the commands that bring outdated columns up to date."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from quintain import commands
from quintain.table import filters
from quintain.table.provenance import Provenance, union_of
from quintain.table.snapshot import Snapshot


def update_all(table: Snapshot, limits: dict[str, list[str]]) -> str:
    """Returns the commands that update these columns, each within its `limits` as in `filters_within`.

    A command that is needed twice is given only the last time.
    """
    backwards = dict.fromkeys(update(table, column, limit) for column, limit in reversed(limits.items()))
    return commands.in_order(list(reversed(backwards)))


def filters_within(where: list[str], limit: Sequence[str]) -> list[str]:
    """Narrows a column's filters to the rows that match one of the filters in `limit`. No filter means all rows."""
    within = union_of(limit)
    if within is None or not where:
        return where or list(limit)
    if all(filters.repeats_one_of(own, [*limit, within]) for own in where):
        return where
    return [f"({union_of(where)}) AND ({within})"]


def update(table: Snapshot, column: str, limit: Sequence[str] = (), **changes: Any) -> str:
    """Returns the command that updates a column, with the latest options of the command that made it.

    One command may make several columns in different runs. A column that its latest options no longer make can only be
    dropped.
    """
    if main := maker_of(table, column):
        main = replace(main, **changes)
        where = filters_within(main.where, limit)
        return replace(main, where=where).remedy(table.name, replace=where != main.where)
    fingerprint = table.provenance[column].fingerprint
    return commands.shell(
        "drop", table.name, *(c for c, each in table.provenance.items() if each.fingerprint == fingerprint)
    )


def maker_of(table: Snapshot, column: str) -> Provenance | None:
    """Returns the provenance that has the latest options of the column's command, if those still make the column."""
    provenance, others = table.provenance[column], table.provenance.values()
    main = next(
        (each for each in others if each.udf != provenance.udf and _is_main_output(each, provenance)), provenance
    )
    replaced = any(
        table.provenance.get(name, provenance).fingerprint != provenance.fingerprint for name in provenance.outputs
    )
    if (main is not provenance and provenance.outputs[0] not in main.reads) or (replaced and provenance.built_in):
        return None
    return main


def _is_main_output(main: Provenance, provenance: Provenance) -> bool:
    """Whether `main` is the result of the command that also made the other, as `is_dup` is beside `text_hash`."""

    def prefix(command: list[str]) -> list[str]:
        return command[command.index("--prefix") :][:2] if "--prefix" in command else []

    same_command = main.command[:1] == provenance.command[:1] and prefix(main.command) == prefix(provenance.command)
    is_step = provenance.built_in and provenance.role != "source"  # which stands by itself
    return is_step and same_command and main.role in ("flag", "duplicate_of", "edited_text")
