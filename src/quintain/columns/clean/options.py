"""The options of `clean`: those that the user gives, on top of those that the column was made with."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from quintain import commands
from quintain.table.provenance import Provenance
from quintain.table.steps import Call


@dataclass(frozen=True)
class Options:
    c4: bool = False
    emails: bool = True
    ips: bool = True
    crlf: bool = True
    repeated_lines: int | None = None
    repeated_spans: int | None = None
    text_column: str = "text"
    prefix: str = ""

    @classmethod
    def recorded_in(cls, provenance: Provenance | None) -> "Options | None":
        """Returns the options that a column was made with, or None unless `clean` made it."""
        call = Call.parse(provenance.command) if provenance else None
        return cls().changed(**call.options) if call and call.function == "clean" else None

    def changed(self, **given: Any) -> "Options":
        """Returns these options with the given ones in their place. None leaves an option as it is."""
        names = [field.name for field in dataclasses.fields(self)]
        return dataclasses.replace(self, **{name: given[name] for name in names if given.get(name) is not None})

    @property
    def counts_repeats(self) -> bool:
        return bool(self.repeated_lines or self.repeated_spans)

    @property
    def does_more_than_crlf(self) -> bool:
        return self.c4 or self.emails or self.ips or self.counts_repeats

    @property
    def command(self) -> tuple[str, ...]:
        words = ["--c4" if self.c4 else "--no-c4"]
        words += [f"--no-{part}" for part in ("emails", "ips", "crlf") if not getattr(self, part)]
        if not self.does_more_than_crlf:
            words.append("--crlf")
        return commands.arguments(
            "clean",
            *words,
            repeated_lines=self.repeated_lines,
            repeated_spans=self.repeated_spans,
            text_column=self.text_column,
            prefix=self.prefix,
        )

    def identity(self, where: str | None) -> dict[str, str]:
        """Returns all that decides the values, for the fingerprint."""
        identity = {part: str(bool(getattr(self, part))) for part in ("c4", "emails", "ips")}
        if self.crlf:
            identity["crlf"] = "True"
        if self.repeated_lines:
            identity["repeated_lines"] = str(self.repeated_lines)
        if self.repeated_spans:
            identity["repeated_spans"] = str(self.repeated_spans)
        if self.counts_repeats:  # other rows would give other counts, so here a new filter cannot just add to the old
            identity["where"] = str(where)
        return identity
