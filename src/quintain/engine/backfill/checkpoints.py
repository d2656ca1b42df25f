"""Checkpoints: one small marker for each finished task, naming the data files that it wrote.

The marker is written last, and is believed only while it parses and its files have the recorded sizes.
The files are the final data, so a commit only has to name them; after that the marker is deleted.
"""

import json
import time
import uuid
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
from lance.fragment import FragmentMetadata

from quintain.errors import QuintainError, require_format
from quintain.table.provenance import ColumnFile, digest
from quintain.table.snapshot import Snapshot, deletions
from quintain.table.store import Store, in_threads

FORMAT = 1
FOLDER = "_quintain/checkpoints"
FAILURES = "_quintain/failures"


@dataclass(frozen=True)
class Result:
    """What one UDF made in one task: a file for each of its columns."""

    udf: str
    fingerprint: str
    columns: list[str]
    key: str
    nonce: str
    sizes: list[int]
    failed: int

    @property
    def files(self) -> list[str]:
        return [ColumnFile(self.key, self.nonce, place).name for place in range(len(self.columns))]


@dataclass(frozen=True)
class Checkpoint:
    # Names the fragment's inputs and the UDFs run on them. Parts with the same name fit together.
    work: str
    # The physical rows that the files hold, and whether those are all of the fragment's.
    start: int
    stop: int
    whole: bool
    # The fragment as it was read. Rows deleted by then are null in the files.
    version: int
    fragment: int
    deletions: str
    results: list[Result]
    written: float = field(default_factory=time.time)
    name: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def columns(self) -> set[str]:
        return {column for result in self.results for column in result.columns}

    @property
    def path(self) -> str:
        return f"{FOLDER}/{self.name}.json"

    def save(self, store: Store) -> None:
        store.write_json(self.path, {"format": FORMAT, **asdict(self)})

    def is_intact(self, store: Store) -> bool:
        return all(
            store.size(f"data/{file}") == size
            for result in self.results
            for file, size in zip(result.files, result.sizes, strict=True)
        )

    def covers(self, table: Snapshot, fragment: FragmentMetadata) -> bool:
        """Whether it has a value for every live row. Restoring a version can bring deleted rows back."""
        if self.deletions in ("", deletions(fragment)):
            return True
        try:
            then = table.at(self.version)
        except QuintainError:
            return False
        source = then.dataset.get_fragment(self.fragment)
        if source is None or deletions(source.metadata) != self.deletions:
            return False
        return bool(np.isin(table.offsets(fragment.id), then.offsets(self.fragment)).all())


def _read(store: Store, path: str) -> Checkpoint | None:
    try:
        record = store.read_json(path)
    except (json.JSONDecodeError, UnicodeDecodeError):
        return None
    if record is None:
        return None
    require_format(record, FORMAT, f"The checkpoint {path}")
    del record["format"]
    checkpoint = Checkpoint(**{**record, "results": [Result(**each) for each in record["results"]]})
    return checkpoint if checkpoint.is_intact(store) else None


def load(store: Store) -> list[Checkpoint]:
    """The intact checkpoints of all backfills that have not committed, running or interrupted."""
    paths = [path for path in store.list(FOLDER) if path.endswith(".json")]
    return [found for found in in_threads(lambda path: _read(store, path), paths) if found]


def discard(store: Store, checkpoints: Iterable[Checkpoint]) -> None:
    in_threads(store.delete, [checkpoint.path for checkpoint in checkpoints])


def scratch(column: str) -> str:
    """The folder for the working files of a column that is made in several stages."""
    return f"_quintain/scratch/{digest(column)[:16]}"


def discard_scratch(store: Store, column: str) -> None:
    in_threads(store.delete, store.list(scratch(column)))


def save_failures(store: Store, nonce: str, failures: list[dict[str, Any]]) -> None:
    """Record the rows that a UDF failed on, each as its `offset` in the fragment, `id` and `error`."""
    store.write_json(f"{FAILURES}/{nonce}.json", {"format": FORMAT, "failures": failures})


def load_failures(store: Store, nonce: str) -> list[dict[str, Any]]:
    path = f"{FAILURES}/{nonce}.json"
    if (record := store.read_json(path)) is None:
        raise QuintainError(
            f"The table's record of failed rows, {path}, is gone. Drop the column and compute it again."
        )
    require_format(record, FORMAT, path)
    return record["failures"]
