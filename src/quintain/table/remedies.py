"""Works out the commands that bring outdated columns up to date."""

from dataclasses import replace
from typing import Any

from quintain import commands
from quintain.table.provenance import Provenance
from quintain.table.snapshot import Snapshot


def update_all(table: Snapshot, columns: list[str]) -> str:
    """Returns the commands that update these columns. A command that is needed twice is given only the last time."""
    return commands.in_order(list(reversed(dict.fromkeys(update(table, name) for name in reversed(columns)))))


def update(table: Snapshot, column: str, **changes: Any) -> str:
    """Returns the command that updates a column, with the latest options of the command that made it.

    One command may make several columns in different runs. A column that its latest options no longer make can only be
    dropped.
    """
    if main := maker_of(table, column):
        return replace(main, **changes).remedy(table.name)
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
