"""What a backfill's task records in its checkpoint, and its list of the rows that a UDF failed on.

The files that a task writes are the final data, so a commit only has to name them. Then the checkpoint is deleted.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from lance.fragment import FragmentMetadata

from quintain.engine.stages import checkpoints
from quintain.engine.stages.checkpoints import Checkpoint
from quintain.errors import QuintainError, require_format
from quintain.table.layout import BACKFILL_CHECKPOINTS, FAILURES
from quintain.table.provenance import ColumnFile
from quintain.table.snapshot import Snapshot, deletions
from quintain.table.store import Store

_FAILURES_FORMAT = 1


@dataclass(frozen=True)
class UdfResult:
    """What one UDF made in one task: a file for each of its columns."""

    udf: str
    fingerprint: str
    columns: list[str]
    key: str
    nonce: str
    sizes: list[int]
    failed: int
    # The rows with inputs that it computed without an error. Checkpoints of formats 1 and 2 do not say.
    succeeded: int | None = None

    @property
    def files(self) -> list[str]:
        return [ColumnFile(self.key, self.nonce, place).name for place in range(len(self.columns))]


@dataclass(frozen=True)
class SpanResult:
    checkpoint: Checkpoint
    # Names the fragment's inputs and the UDFs run on them. Parts with the same name fit together.
    work: str
    # The physical rows that the files hold, and whether those are all of the fragment's.
    start: int
    stop: int
    whole: bool
    # The fragment as it was read. Rows deleted by then are null in the files.
    fragment: int
    deletions: str
    results: list[UdfResult]
    written: float
    # Whether a UDF saw rows of other fragments. Checkpoints of formats 1 and 2 do not say.
    reads_other_rows: bool = True

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        record = {key: value for key, value in checkpoint.result.items() if key not in ("name", "version")}  # format 1
        return cls(checkpoint, **{**record, "results": [UdfResult(**each) for each in record["results"]]})

    @property
    def columns(self) -> set[str]:
        return {column for result in self.results for column in result.columns}

    def is_superseded(self, table: Snapshot) -> bool:
        """Whether the table already has the same results. A task may end after another run has committed them."""
        if (fragment := table.dataset.get_fragment(self.fragment)) is None:
            return False

        def is_stored(result: UdfResult) -> bool:
            file = ColumnFile.parse(table.identity(fragment.metadata, column := result.columns[0]))
            provenance = table.provenance.get(column)
            return bool(file and provenance and file.key == result.key and file.nonce not in provenance.failed)

        return all(map(is_stored, self.results))

    def covers(self, table: Snapshot, fragment: FragmentMetadata) -> bool:
        """Whether it has a value for every live row. Restoring a version can bring deleted rows back."""
        if self.deletions in ("", deletions(fragment)):
            return True
        try:
            then = table.at(self.checkpoint.version)
        except QuintainError:
            return False
        source = then.dataset.get_fragment(self.fragment)
        if source is None or deletions(source.metadata) != self.deletions:
            return False
        return bool(np.isin(table.offsets(fragment.id), then.offsets(self.fragment)).all())


def load(store: Store) -> list[SpanResult]:
    """Returns the results of all backfills that have not committed, running or interrupted."""
    return [SpanResult.of(each) for each in checkpoints.load_all(store, store.list(BACKFILL_CHECKPOINTS))]


def save_failures(store: Store, nonce: str, failures: list[dict[str, Any]]) -> None:
    """Records the rows that a UDF failed on, each as its `offset` in the fragment, `id` and `error`."""
    store.write_json(f"{FAILURES}/{nonce}.json", {"format": _FAILURES_FORMAT, "failures": failures})


def load_failures(store: Store, nonce: str) -> list[dict[str, Any]]:
    path = f"{FAILURES}/{nonce}.json"
    if (record := store.read_json(path)) is None:
        raise QuintainError(
            f"The table's record of failed rows, {path}, is gone. Drop the column and compute it again."
        )
    require_format(record, _FAILURES_FORMAT, path)
    return record["failures"]
