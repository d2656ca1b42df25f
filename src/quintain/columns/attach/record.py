"""What an attached column follows from, so that a further `attach` can add to it.

The earlier sources are read again, with the options that they had. Where that is impossible, because a source was in
memory or has been removed, the values that the column has stand in for it.

A column's command names its sources. Its details have a digest of them under "sources"; each of the commands under
"commands", if the sources need different options; and under "kept" a name for each source that cannot be read again.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from quintain import commands
from quintain.errors import QuintainError
from quintain.files.inputs.declared_types import parse_types
from quintain.files.inputs.listing import InputFile, NoSuchFile, find_files
from quintain.files.inputs.options import Options, as_names
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot
from quintain.table.steps import Call, Step

IN_MEMORY = "SOURCE"
MIN_MATCH = 0.05


@dataclass(frozen=True)
class Settings:
    """The options of an `attach` that decide its values."""

    on: tuple[str, ...]
    columns: tuple[str, ...] | None
    prefix: str
    format: str | None
    # The fields of `Options` that say how to parse a file.
    parsing: dict[str, Any]

    @classmethod
    def of(
        cls,
        on: str | Sequence[str] = "id",
        columns: Sequence[str] | None = None,
        prefix: str = "",
        format: str | None = None,
        **parsing: Any,
    ) -> "Settings":
        parsing = {"encoding": "utf-8", "delimiter": None, "quotes": None, "skip_lines": 0} | parsing
        parsing |= {"column_names": as_names(parsing.get("column_names")), "types": parse_types(parsing.get("types"))}
        return cls(as_names(on) or (), as_names(columns), prefix, format, parsing)

    def options(self, table: Snapshot) -> Options:
        has_text = not self.prefix and "text" in table.schema.names
        needs_text = "text" in (*self.on, *(self.columns or ())) or not (self.columns or has_text)
        columns = self.columns and (*self.columns, *self.on, "attributes")
        return Options(columns=columns, without_text=not needs_text, **self.parsing)


@dataclass(frozen=True)
class Reading:
    """Sources that are read with the same options."""

    # Absolute paths, globs and URIs. Data in memory has none.
    places: tuple[str, ...]
    settings: Settings
    min_match: float = MIN_MATCH
    files: list[InputFile] = field(default_factory=list)

    @classmethod
    def parse(cls, command: Sequence[str]) -> "Reading":
        call = Call.parse(command)
        # A record is only data, so it cannot send Quintain to any other kind of server.
        if not call or any("://" in place and not place.startswith(("s3://", "hf://")) for place in call.operands):
            raise QuintainError("The earlier sources of these columns cannot be read. To discard them, pass --replace.")
        options = dict(call.options)
        min_match = float(options.pop("min_match", MIN_MATCH))
        return cls(tuple(place for place in call.operands if place != IN_MEMORY), Settings.of(**options), min_match)

    @property
    def command(self) -> tuple[str, ...]:
        settings = self.settings
        return commands.arguments(
            "attach",
            *(self.places or [IN_MEMORY]),
            on=None if settings.on == ("id",) else settings.on,
            **settings.parsing | {"types": settings.parsing["types"] or None},
            format=settings.format,
            columns=settings.columns,
            prefix=settings.prefix,
            min_match=None if self.min_match == MIN_MATCH else self.min_match,
        )

    def identity(self, table: Snapshot) -> dict[str, Any]:
        stamps = [(file.uri, file.size, file.stamp, file.format) for file in self.files]
        reading = asdict(self.settings.options(table))
        del reading["edited_text"]  # which only `ingest` sets
        options = digest(reading, self.settings.prefix)
        return {"sources": digest(stamps), "options": options}

    def name(self, table: Snapshot) -> str:
        return digest(self.identity(table), self.settings.on)


def readings_of(step: Step) -> list[Reading]:
    return [Reading.parse(command) for command in step.provenance.details.get("commands", [step.provenance.command])]


def kept_by(step: Step) -> list[str]:
    """Names the step's sources that cannot be read again."""
    details = step.provenance.details
    is_in_memory = not readings_of(step)[0].places
    return list(details.get("kept", [details["sources"]] if is_in_memory else []))


@dataclass(frozen=True)
class Sources:
    """All that the columns will follow from: this run's sources, and those of the earlier steps that it adds to."""

    table: Snapshot
    given: Reading
    # Those that can be read again, this run's included, in the order in which they were first attached.
    readings: list[Reading]
    kept: list[str]

    @classmethod
    def of(cls, table: Snapshot, given: Reading, earlier: Sequence[Step], outputs: Sequence[str]) -> "Sources":
        """`outputs` are the columns that this run's sources give."""
        readings, kept = list[Reading](), list[str]()
        given_uris = {file.uri for file in given.files}
        for step in earlier:
            kept += kept_by(step)
            for reading in readings_of(step):
                for place in reading.places:
                    files = _files_at(table, place, reading, given)
                    if not files:
                        kept.append(digest(step.provenance.fingerprint, place))
                        continue
                    # The same files with other options, such as --types, take the place of the earlier reading.
                    is_reread = reading.settings != given.settings and given_uris.issuperset(file.uri for file in files)
                    if not (is_reread and set(step.columns) <= set(outputs)):
                        _add(readings, replace(reading, places=(place,), files=files))
        if given.places:
            _add(readings, given)
        elif readings or set(kept) - {given.name(table)}:
            kept.append(given.name(table))
        else:
            kept = []
        return cls(table, given, readings, list(dict.fromkeys(kept)))

    @property
    def identity(self) -> dict[str, Any]:
        if len(self.readings) <= 1 and not self.kept:
            return (self.readings or [self.given])[0].identity(self.table)
        return {"sources": digest([reading.name(self.table) for reading in self.readings], self.kept)}

    @property
    def details(self) -> dict[str, Any]:
        details: dict[str, Any] = {"sources": digest(self.identity, self.given.settings.on)}
        if len(self.readings) > 1:
            details["commands"] = [list(reading.command) for reading in self.readings]
        if self.kept:
            details["kept"] = self.kept
        return details

    @property
    def command(self) -> tuple[str, ...]:
        """One command is enough to update the columns, since it reads the other sources too."""
        return (self.readings or [self.given])[-1].command

    @property
    def places(self) -> list[str]:
        return list(dict.fromkeys(place for reading in self.readings for place in reading.places))


def _files_at(table: Snapshot, place: str, reading: Reading, given: Reading) -> list[InputFile]:
    if given.places == (place,) and given.settings.format == reading.settings.format:
        return given.files
    with suppress(NoSuchFile):
        return find_files([place], reading.settings.format, table.uri)
    return []


def _add(readings: list[Reading], new: Reading) -> None:
    """Adds a reading to the list, as part of one that has the same options if there is one."""
    for position, old in enumerate(readings):
        if old.settings == new.settings:
            files = {file.uri: file for file in (*old.files, *new.files)}
            places = tuple(dict.fromkeys([*old.places, *new.places]))
            readings[position] = Reading(places, old.settings, min(old.min_match, new.min_match), list(files.values()))
            return
    readings.append(new)
