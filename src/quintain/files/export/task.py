"""Writes one shard: reads its rows in bounded batches, fills a local file, and then uploads it."""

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
from quintain.table.rows import BATCH_BYTES, read_offsets
from quintain.table.snapshot import Snapshot, offsets_of
from quintain.table.store import Store

_MAX_ROWS_PER_TAKE = 65_536


@dataclass(frozen=True, eq=False)
class ShardRows:
    number: int
    # The rows' addresses, in the order to write them.
    addresses: np.ndarray

    def __str__(self) -> str:
        return f"shard {self.number}"


@dataclass
class ExportStage(Stage[ShardRows]):
    out: str
    format: str
    schema: pa.Schema
    framing: shards.Framing | None
    shuffled: bool
    count: int

    unit, noun = "rows", "shard"

    @cached_property
    def store(self) -> Store:
        return Store(self.out)

    def name(self, shard: ShardRows) -> str:
        """The number is enough, since a folder belongs to one export."""
        return str(shard.number)

    def size(self, shard: ShardRows, result: dict[str, Any] | None = None) -> int:
        return len(shard.addresses)

    def compute(self, shard: ShardRows, after_loss: bool) -> Output:
        table, tokens = self.table, None
        batches = self._anywhere(table, shard.addresses) if self.shuffled else self._in_order(table, shard.addresses)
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
            for name in files:
                self.store.upload(Path(scratch, name), name)
        return files, asdict(Shard(shard.number, len(shard.addresses), tokens, files))

    def _in_order(self, table: Snapshot, addresses: np.ndarray) -> Iterator[pa.RecordBatch]:
        fragments = addresses >> np.uint64(32)
        for some in np.split(addresses, np.flatnonzero(fragments[1:] != fragments[:-1]) + 1):
            for _, values in read_offsets(table, int(some[0]) >> 32, offsets_of(some), self.schema.names):
                yield pa.record_batch([values[name] for name in self.schema.names], self.schema)

    def _anywhere(self, table: Snapshot, addresses: np.ndarray) -> Iterator[pa.RecordBatch]:
        positions, start, count = table.positions_of(addresses), 0, 16
        while start < len(positions):
            rows = table.dataset.take(positions[start : start + count], self.schema.names)
            yield from (pa.record_batch(each.columns, self.schema) for each in rows.to_batches() if len(each))
            fitting = 2 * BATCH_BYTES * len(rows) // max(rows.nbytes, 1)
            start, count = start + count, max(1, min(fitting, 4 * count, _MAX_ROWS_PER_TAKE))
