"""Parquet and Arrow IPC."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from quintain.files.options import (
    FRAGMENT_BYTES,
    FRAGMENT_ROWS,
    MAX_DOCUMENT_BYTES,
    TOO_LARGE,
    BadInput,
    Options,
)
from quintain.files.pieces import Piece, open_bytes, open_raw
from quintain.files.sources import Source

_BATCH_BYTES = 4_000_000


def split_parquet(source: Source, options: Options) -> list[Piece]:
    with open_raw(source) as file:
        footer = pq.read_metadata(file)
    pieces, start, size, rows = [], 0, 0, 0
    groups = [footer.row_group(place) for place in range(footer.num_row_groups)]
    for stop, group in enumerate(groups, 1):
        size, rows = size + group.total_byte_size, rows + group.num_rows
        following = groups[stop] if stop < len(groups) else None
        if (
            following is None
            or size + following.total_byte_size > FRAGMENT_BYTES
            or rows + following.num_rows > FRAGMENT_ROWS
        ):
            pieces.append(Piece(source, start, stop, size, rows, rows / max(footer.num_rows, 1), following is None))
            start, size, rows = stop, 0, 0
    return pieces


@contextmanager
def _seekable(source: Source) -> Iterator[Any]:
    with open_raw(source) as file:
        # "data.parquet.gzip" is the usual name for a Parquet file whose pages are compressed.
        if not source.compression or file.read_at(4, 0) == b"PAR1":
            yield file
            return
    with open_bytes(source) as stream, tempfile.NamedTemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.flush()
        with pa.OSFile(copy.name) as file:
            yield file


def read_parquet(piece: Piece, options: Options) -> Iterator[pa.Table]:
    with _seekable(piece.source) as file:
        # From far storage, a piece of the usual size is fetched in a few large requests.
        at_once = "://" in piece.source.location and 0 < (piece.bytes or 0) <= 4 * FRAGMENT_BYTES
        reader = pq.ParquetFile(file, pre_buffer=at_once, buffer_size=0 if at_once else 1 << 22)
        places = range(piece.start, reader.num_row_groups if piece.stop is None else piece.stop)
        groups = [reader.metadata.row_group(place) for place in places]
        row_bytes = max((group.total_byte_size // max(group.num_rows, 1) for group in groups), default=0)
        if row_bytes > MAX_DOCUMENT_BYTES:
            raise BadInput(f"a row is too large: {TOO_LARGE}")
        names = reader.schema_arrow.names
        columns = [name for name in names if options.keeps(name)] or names[:1]
        # The footer counts a repeated value once, so the rows are bounded as well as the bytes.
        rows = max(1, min(2048, _BATCH_BYTES // max(row_bytes, 1)))
        wanted = None if columns == names else columns
        yield reader.schema_arrow.empty_table()
        for batch in reader.iter_batches(rows, list(places), wanted, use_threads=False) if groups else ():
            yield pa.Table.from_batches([batch])


def read_arrow(piece: Piece, options: Options) -> Iterator[pa.Table]:
    with _seekable(piece.source) as file:
        if file.read_at(6, 0) == b"ARROW1":
            reader = pa.ipc.open_file(file)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            file.seek(0)
            batches = reader = pa.ipc.open_stream(file)
        yield pa.Table.from_batches([], reader.schema)
        for batch in batches:
            batch.validate(full=True)  # unlike the other formats, nothing has checked these bytes
            rows = max(1, _BATCH_BYTES * batch.num_rows // max(batch.get_total_buffer_size(), 1))
            for start in range(0, batch.num_rows, rows):
                yield pa.Table.from_batches([batch.slice(start, rows)])
