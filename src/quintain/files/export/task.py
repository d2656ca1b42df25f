"""Writes one shard: reads its rows in bounded batches, fills a local file, and then uploads it."""

import hashlib
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from quintain.engine.stages.stage import Output, Stage
from quintain.errors import writing
from quintain.files.export import shards
from quintain.files.export.folder import Shard
from quintain.files.export.selection import Rows
from quintain.table.rows import BATCH_BYTES, read_offsets
from quintain.table.snapshot import Snapshot, offsets_of
from quintain.table.store import Store

_MAX_ROWS_PER_TAKE = 65_536


@dataclass(frozen=True, eq=False)
class ShardRows:
    number: int
    rows: Rows

    def __str__(self) -> str:
        return f"shard {self.number}"


@dataclass
class ExportStage(Stage[ShardRows]):
    out: str
    format: str
    # The URI and version of each source's table.
    sources: list[tuple[str, int]]
    # The table's name for each column of `schema`.
    columns: list[str]
    schema: pa.Schema
    framing: shards.Framing | None
    # Whether the rows are all of one table, and in its order.
    in_order: bool
    count: int

    unit, noun = "rows", "shard"

    @cached_property
    def store(self) -> Store:
        return Store(self.out)

    @cached_property
    def tables(self) -> list[Snapshot]:
        return [self.table, *(Snapshot(*each) for each in self.sources[1:])]

    def name(self, shard: ShardRows) -> str:
        """The number is enough, since a folder belongs to one export."""
        return str(shard.number)

    def size(self, shard: ShardRows, result: dict[str, Any] | None = None) -> int:
        return len(shard.rows)

    def compute(self, shard: ShardRows, after_loss: bool) -> Output:
        tokens = None
        batches = self._scan(shard.rows.addresses) if self.in_order else self._take(shard.rows)
        with (
            tempfile.TemporaryDirectory(prefix="quintain-export-") as scratch,
            writing(f"{shard} in {scratch}", also_reads=True),
        ):
            # `datasets` takes files named so as the split "train", and no other file with them.
            stem = Path(scratch, f"train-{shard.number:05}-of-{self.count:05}")
            if self.framing:
                tokens = shards.write_megatron(stem, batches, self.framing)
            elif self.format == "parquet":
                shards.write_parquet(stem, batches, self.schema)
            else:
                shards.write_jsonl(stem, batches)
            files = {path.name: path.stat().st_size for path in sorted(Path(scratch).iterdir())}
            checksums = {}
            for name in files:
                with open(Path(scratch, name), "rb") as file:
                    checksums[name] = hashlib.file_digest(file, "sha256").hexdigest()
                self.store.upload(Path(scratch, name), name)
        return files, asdict(Shard(shard.number, len(shard.rows), tokens, files, checksums))

    def _batch(self, values: dict[str, pa.Array] | pa.RecordBatch) -> pa.RecordBatch:
        return pa.record_batch([values[column] for column in self.columns], self.schema)

    def _scan(self, addresses: np.ndarray) -> Iterator[pa.RecordBatch]:
        fragments, columns = addresses >> np.uint64(32), list(set(self.columns))
        for some in np.split(addresses, np.flatnonzero(fragments[1:] != fragments[:-1]) + 1):
            for _, values in read_offsets(self.table, int(some[0]) >> 32, offsets_of(some), columns):
                yield self._batch(values)

    def _take(self, rows: Rows) -> Iterator[pa.RecordBatch]:
        start, count = 0, 16
        while start < len(rows):
            taken = rows[start : start + count].take(self.tables, list(set(self.columns)))
            yield from (self._batch(each) for each in taken.to_batches() if len(each))
            fitting = 2 * BATCH_BYTES * len(taken) // max(taken.nbytes, 1)
            start, count = start + count, max(1, min(fitting, 4 * count, _MAX_ROWS_PER_TAKE))
