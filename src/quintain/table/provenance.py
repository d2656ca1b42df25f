"""What made a column, and the file names that prove it.

A column's field metadata says which UDF made it from which columns. Each of its data files is named
after a *key*: a hash of that UDF and of the very files that it read. Data files never change, so the
manifest alone shows whether a fragment's values still follow from its inputs, whoever wrote it last.
"""

import hashlib
import json
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import pyarrow as pa

from quintain.errors import require_format

FORMAT = 1
METADATA_KEY = b"quintain:provenance"
ROW_ADDRESS = "_rowaddr"

_FILE_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})-(\d+)\.q1\.lance")


def digest(*values: Any) -> str:
    """A 128-bit hash of JSON values. It is part of the stored formats and must never change."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def command_line(*words: str, **options: Any) -> tuple[str, ...]:
    """A command with those of its options that differ from their defaults, for `Provenance.command`."""
    defaults = {
        "tokenizer": "gpt2",
        "text_column": "text",
        "prefix": "",
        "vector_column": "embedding",
        "image_tokens": 64,
        "ngram": 13,
        "encoding": "utf-8",
        "skip_lines": 0,
    }
    flags = [(f"--{key.replace('_', '-')}", str(value)) for key, value in options.items() if value != defaults.get(key)]
    return (*words, *(word for flag in flags for word in flag))


@dataclass(frozen=True)
class Provenance:
    udf: str
    fingerprint: str
    # A hash for each thing that the fingerprint covers, to tell the user which one changed.
    ingredients: dict[str, str]
    # The UDF's inputs, then the columns that `where` mentions.
    reads: list[str]
    outputs: list[str]
    # The column covers the rows that match any of these filters; all rows if there is none.
    where: list[str] = field(default_factory=list)
    # A value depends on other rows, so any change to the table's rows outdates all of them.
    whole_table: bool = False
    # The command that makes the column, less "quintain" and the table; empty if a program made it.
    command: list[str] = field(default_factory=list)
    # How many rows the UDF failed on, by the nonce of each result that has any.
    failed: dict[str, int] = field(default_factory=dict)
    # For the column's readers, such as a tokenizer's special ids.
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, column: pa.Field) -> Self | None:
        stored = (column.metadata or {}).get(METADATA_KEY)
        if stored is None:
            return None
        record = json.loads(stored)
        require_format(record, FORMAT, f'The provenance of column "{column.name}"')
        del record["format"]
        return cls(**record)

    def stamp(self, column: pa.Field) -> pa.Field:
        record = json.dumps({"format": FORMAT, **asdict(self)})
        return column.with_metadata({**(column.metadata or {}), METADATA_KEY: record})

    def key(self, rows: int, identities: Sequence[str], basis: str) -> str:
        """Names this UDF's result on a fragment whose `reads` lie in the files `identities`."""
        return digest(self.fingerprint, self.where, rows, identities, basis)

    def covers(self, input: Self) -> bool:
        """Whether this column's command also brings that input of it up to date."""
        return self.whole_table and self.command[:1] == input.command[:1] and not input.whole_table

    def remedy(self, table: str) -> str:
        """What to run to make the column whole."""
        if self.command:
            where = ["--where", self.where[-1]] if self.where else []
            return shlex.join(["quintain", self.command[0], table, *self.command[1:], *where])
        arguments = f", where={self.where[-1]!r}" if self.where else ""
        return f"quintain.backfill({table!r}, {self.udf}{arguments})"


@dataclass(frozen=True)
class ColumnFile:
    """The parts of a data file's name. The key comes first, which spreads object-store prefixes."""

    key: str
    # Random, so that no file is ever written twice. The outputs of one call share it.
    nonce: str
    output: int

    @property
    def name(self) -> str:
        return f"{self.key}-{self.nonce}-{self.output}.q1.lance"

    @classmethod
    def parse(cls, name: str) -> Self | None:
        match = _FILE_NAME.fullmatch(name)
        return cls(match[1], match[2], int(match[3])) if match else None
