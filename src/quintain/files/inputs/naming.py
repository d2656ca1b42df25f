"""Fits a file's columns to the table: picks the text and the id, and mends names and types Lance refuses."""

import re
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from quintain.errors import choices
from quintain.files.inputs.declared_types import convert_declared
from quintain.files.inputs.options import MAX_DOCUMENT_BYTES, TOO_LARGE, BadInput, NeedsFlag, Options
from quintain.files.inputs.schemas import SchemaConflict, convert, map_leaves, require_within_limits, storable_leaf

SOURCE_FILE = "source_file"
_LIKELY_TEXT = ("content", "contents", "raw_content", "body", "document", "article")
_LIKELY_CONVERSATIONS = ("messages", "texts", "conversations", "conversation", "instruction", "prompt")


@dataclass(frozen=True)
class Fitting:
    """Which of a file's columns go into the table, and as what."""

    places: list[int]
    schema: pa.Schema
    notes: list[str]
    # The file's own names for all its columns, in lower case.
    originals: list[str]
    # The places of the columns whose types the user gave.
    declared: set[int]

    def apply(self, table: pa.Table) -> pa.Table:
        columns = []
        for place, wanted in zip(self.places, self.schema, strict=True):
            column = table.column(place)
            if place in self.declared:
                column = pa.chunked_array([convert_declared(chunk, wanted) for chunk in column.chunks], wanted.type)
            elif column.type != wanted.type:
                column = pa.chunked_array([convert(chunk, wanted.type) for chunk in column.chunks], wanted.type)
            is_flat = wanted.type in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
            if is_flat and column.nbytes > MAX_DOCUMENT_BYTES < pc.max(pc.binary_length(column)).as_py():
                raise BadInput(f'a value of "{wanted.name}" is too large: {TOO_LARGE}')
            columns.append(column)
        return pa.Table.from_arrays(columns, schema=self.schema)


def fit(schema: pa.Schema, options: Options, first: bool) -> Fitting:
    """`first` is whether these are a file's first rows, which must have the columns that the user named."""
    places = [place for place, name in enumerate(schema.names) if options.keeps(name)]
    try:
        kept = [schema.field(place) for place in places]
        require_within_limits(pa.schema(each for each in kept if each.name.strip().lower() not in options.types))
    except SchemaConflict as error:
        raise BadInput(str(error)) from None
    roles = {}
    for role, wanted in (("text", options.text_column), ("id", options.id_column)):
        place = _find(schema.names, wanted or role, role)
        # Files may differ: some have the column that the user named, and others the usual one.
        if (place := _find(schema.names, role, role) if place is None else place) is not None:
            roles[place] = role
        elif wanted and first:
            raise NeedsFlag(f'it has no column "{wanted}" for --{role}-column. {choices(wanted, schema.names)[:-1]}')
    places = sorted({*places, *roles})
    if first and "text" not in roles.values():
        _require_one_likely_text([schema.names[place] for place in places])
    fields, notes, declared, taken = [], [], set(), {"text", "id", SOURCE_FILE}
    for place in places:
        old = schema.field(place)
        name = roles.get(place) or _free_name(old.name, place, taken)
        if place not in roles and name != old.name:
            notes.append(f'Column "{old.name}" is stored as "{name}": its own name is taken, or not allowed.')
        kind = map_leaves(old.type, storable_leaf)
        if given := options.types.get(old.name.strip().lower()) or options.types.get(name.lower()):
            kind = pa.type_for_alias(given)
            declared.add(place)
        elif kind != map_leaves(old.type, lambda leaf: leaf):
            notes.append(f'Column "{name}" is stored as {kind}, since Lance cannot store {old.type}.')
        fields.append(pa.field(name, kind))
    return Fitting(places, pa.schema(fields), notes, [name.strip().lower() for name in schema.names], declared)


def _find(names: list[str], wanted: str, role: str) -> int | None:
    found = [place for place, name in enumerate(names) if name == wanted]
    found = found or [place for place, name in enumerate(names) if name.strip().lower() == wanted.lower()]
    if len(found) > 1:
        both = " and ".join(f'"{names[place]}"' for place in found)
        raise NeedsFlag(f"{both} could each be the {role}. Rename one, or choose with --{role}-column")
    return found[0] if found else None


def likely_text(names: list[str]) -> list[str]:
    return [name for name in names if name.lower() in _LIKELY_TEXT]


def text_names(options: Options) -> set[str]:
    """The names, in lower case, by which a file's column is known to hold documents or conversations."""
    return {(options.text_column or "text").lower(), "text", *_LIKELY_TEXT, *_LIKELY_CONVERSATIONS}


def _require_one_likely_text(names: list[str]) -> None:
    if len(likely := likely_text(names)) > 1:
        both = " and ".join(f'"{name}"' for name in likely)
        raise NeedsFlag(f"{both} could each be the text. Choose with --text-column")


def _free_name(name: str, place: int, taken: set[str]) -> str:
    name = re.sub(r"[.`]", "_", name.strip()) or f"column_{place + 1}"
    if name.lower() in ("text", "id", SOURCE_FILE) or re.fullmatch(r"_row(id|addr|offset|_\w+_version)", name):
        name = f"original_{name.lstrip('_')}"
    stem, number = name, 1
    while name.lower() in taken:
        name = f"{stem}_{(number := number + 1)}"
    taken.add(name.lower())
    return name
