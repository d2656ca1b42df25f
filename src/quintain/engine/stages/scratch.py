"""The scratch area, where a step with several stages keeps its files until it commits.

Each column has a folder there, and in it a folder for each run with other inputs or parameters. A run first writes a
record of what it reads. From that, any process can tell whether the run's files may still be needed.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from quintain.errors import require_format
from quintain.table.freshness import Freshness
from quintain.table.layout import SCRATCH
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot

FORMAT = 1
_RECORD = "inputs"


def folder_of(column: str) -> str:
    return f"{SCRATCH}/{digest(column)[:16]}"


@dataclass(frozen=True)
class Scratch:
    """The scratch area of one run, which makes `column` with this `fingerprint` from all rows of `reads`."""

    table: Snapshot
    column: str
    fingerprint: str
    reads: Sequence[str]

    @property
    def rows(self) -> str:
        return Freshness(self.table).rows(self.reads)

    def open(self, key: str) -> str:
        """Returns the folder for `key`, which must cover everything that decides the stages' results."""
        folder, table = f"{folder_of(self.column)}/{key}", self.table
        record = {"column": self.column, "fingerprint": self.fingerprint, "reads": self.reads, "rows": self.rows}
        table.store.write_json(f"{folder}/{_RECORD}", {"format": FORMAT, "version": table.version, **record})
        return folder


def spent_files(table: Snapshot, column: str | None = None) -> list[str]:
    """Lists the files, of one column or all, of the runs whose result is committed or whose inputs have changed.

    The first release wrote no records. Its files are spent once their column is current.
    """
    freshness, runs = Freshness(table), defaultdict(list)
    for path in table.store.list(SCRATCH if column is None else folder_of(column)):
        runs[tuple(path.split("/")[:4])].append(path)

    def is_spent(folder: str) -> bool:
        if (record := table.store.read_json(f"{folder}/{_RECORD}")) is None:
            return column is not None
        require_format(record, FORMAT, f"{folder}/{_RECORD}")
        if record["version"] > table.version:  # it began after this version was opened
            return False
        provenance = table.provenance.get(record["column"])
        committed = provenance and provenance.fingerprint == record["fingerprint"]
        return bool(committed and not freshness.gaps(record["column"])) or (
            freshness.rows(record["reads"]) != record["rows"]
        )

    return [path for parts, paths in runs.items() if is_spent("/".join(parts)) for path in paths]
