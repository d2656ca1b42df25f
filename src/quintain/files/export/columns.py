"""Which columns an export writes, and under which names."""

import re
from collections.abc import Sequence

import pyarrow as pa

from quintain.errors import QuintainError
from quintain.files.export.shards import Framing
from quintain.progress import say
from quintain.table import roles
from quintain.table.freshness import Freshness, IncompleteColumnError
from quintain.table.snapshot import Snapshot

_RENAMED = re.compile(r"(.+?)\s+AS\s+(\S.*)", re.IGNORECASE)


def default_columns(tables: list[Snapshot]) -> list[str]:
    """Returns the columns that all tables have, less intermediate ones such as the hashes that `dedup` matches by."""
    shared = [name for name in tables[0].schema.names if all(name in each.schema.names for each in tables)]
    return [name for name in shared if roles.of(tables[0], name) != "intermediate"]


def renamed(table: Snapshot, columns: Sequence[str]) -> dict[str, str]:
    """Maps each name in the files to its column in the table. `clean_text AS text` gives a column another name."""
    found: dict[str, str] = {}
    for each in columns:
        match = None if each in table.schema.names else _RENAMED.fullmatch(each)
        column, name = match.groups() if match else (each, each)
        if found.setdefault(name, column) != column:
            raise QuintainError(f'Both "{found[name]}" and "{column}" would be written as "{name}". Leave one out.')
    return found


def schema_of(table: Snapshot, columns: dict[str, str], where: str | None) -> pa.Schema:
    """Checks the columns, and returns their schema without the provenance, which holds only in the table."""
    for column in columns.values():
        table.field(column)
    Freshness(table).require_complete([], where)
    try:
        Freshness(table).require_complete(columns.values(), where)
    except IncompleteColumnError as error:
        raise IncompleteColumnError(f"Fix this column, or leave it out with --columns. {error}") from None
    # A scan gives the bytes of a blob column, and so has another type for it than the table.
    read = table.dataset.scanner(list(set(columns.values())), blob_handling="all_binary").projected_schema
    return pa.schema(read.field(column).remove_metadata().with_name(name) for name, column in columns.items())


def note_raw_text(table: Snapshot, columns: dict[str, str]) -> None:
    """Warns when the files will hold a text of which the table has a cleaned version."""
    for edited in (name for name in table.provenance if roles.of(table, name) == "edited_text"):
        if (raw := roles.source_text(table, edited)) in columns.values():
            say(
                f'Note: "{raw}" is the text before cleaning, with any emails and other personal data still in it. '
                f'To write only the cleaned text, add: --columns "id,{edited} AS {raw}"'
            )


def framing_of(table: Snapshot, columns: Sequence[str], eos_id: int | None) -> Framing:
    if len(columns) != 1:
        raise QuintainError("Megatron's files hold one column of tokens. Name just that with --columns.")
    table.require_tokens(column := columns[0])
    details = table.details(column)
    if details.get("chat"):
        raise QuintainError(
            f'Column "{column}" holds conversations, and Megatron\'s files have no place for their masks or images. '
            "Export them as Parquet."
        )
    if (eos_id := details.get("eos_id") if eos_id is None else eos_id) is None:
        raise QuintainError(f'Column "{column}" does not record its end-of-text token. Give it with --eos-id.')
    if not 0 <= eos_id < 2**31:
        raise QuintainError(f"eos_id must be a token's id, not {eos_id}.")
    small = max(details.get("vocab_size", 2**31), eos_id) < 65_500  # where Megatron draws the line
    return Framing("uint16" if small else "int32", eos_id, details.get("bos_id"))
