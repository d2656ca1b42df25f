"""What made a column, and the file names that prove it.

A column's field metadata says which UDF made it from which columns. Each of its data files is named
after a *key*: a hash of that UDF and of the very files that it read. Data files never change, so the
manifest alone shows whether a fragment's values still follow from its inputs, whoever wrote it last.
"""

import hashlib
import json
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import pyarrow as pa

from quintain import commands
from quintain.errors import require_format

FORMAT = 1
METADATA_KEY = b"quintain:provenance"
# Apart from the record above, whose fields are fixed for its version.
_CALL_KEY = b"quintain:call"
ROW_ADDRESS = "_rowaddr"

_FILE_NAME = re.compile(r"([0-9a-f]{32})-([0-9a-f]{16})-(\d+)\.q1\.lance")


def digest(*values: Any) -> str:
    """A 128-bit hash of JSON values. It is part of the stored formats and must never change."""
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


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
    # For a user's UDF: the Python expression for it, with its bound parameters. The first release recorded none.
    call: str | None = None

    @classmethod
    def of(cls, column: pa.Field) -> Self | None:
        stored = (column.metadata or {}).get(METADATA_KEY)
        if stored is None:
            return None
        record = json.loads(stored)
        require_format(record, FORMAT, f'The provenance of column "{column.name}"')
        del record["format"]
        call = column.metadata.get(_CALL_KEY)
        return cls(**record, call=call and call.decode())

    def stamp(self, column: pa.Field) -> pa.Field:
        record = {"format": FORMAT, **asdict(self)}
        call = {_CALL_KEY: text} if (text := record.pop("call")) else {}
        return column.with_metadata({**(column.metadata or {}), METADATA_KEY: json.dumps(record), **call})

    @property
    def built_in(self) -> str | None:
        """The UDF's name if it is one of Quintain's own. A user's UDF may have the same name."""
        return self.udf if is_built_in(self.command) else None

    def key(self, rows: int, identities: Sequence[str], basis: str) -> str:
        """Names this UDF's result on a fragment whose `reads` lie in the files `identities`."""
        return digest(self.fingerprint, self.where, rows, identities, basis)

    def remedy(self, table: str) -> str:
        """What to run to compute the column again as it was computed."""
        lenient = self.failed and self.command[:1] in ([], ["backfill"], ["tokenize"])
        options = {"where": self.where[-1] if self.where else None, "on_error": "null" if lenient else None}
        if self.command:
            return commands.recorded(self.command, table, **options)
        names = [name.removeprefix("parameter ") for name in self.ingredients if name.startswith("parameter ")]
        return commands.backfill_call(
            table, self.call or commands.bound(self.udf, dict.fromkeys(names, ...)), **options
        )


def is_built_in(command: Sequence[str]) -> bool:
    return bool(command) and command[0] != "backfill"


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
