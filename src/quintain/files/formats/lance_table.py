"""Reads another Lance table, a few fragments at a time."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from quintain.errors import QuintainError
from quintain.files.inputs.listing import InputFile
from quintain.files.inputs.options import Options
from quintain.files.inputs.pieces import Piece
from quintain.table import filters, roles
from quintain.table.fragment_size import FRAGMENT_BYTES
from quintain.table.freshness import Freshness
from quintain.table.rows import read_offsets
from quintain.table.snapshot import Snapshot


def _columns(table: Snapshot, options: Options) -> list[str]:
    """Hashes and other intermediate columns are read only if the user names them."""
    kept = filter(options.keeps, table.schema.names)
    return [name for name in kept if options.columns is not None or roles.of(table, name) != "intermediate"]


def check(sources: list[InputFile], options: Options) -> Options:
    """Refuses columns that are incomplete or stale, and returns the options with the filter checked."""
    for source in sources:
        if source.format == "lance":
            table = Snapshot(source.location, source.version)
            options = replace(options, where=filters.checked(table, options.where))
            Freshness(table).require_complete(_columns(table, options), options.where)
        elif options.where:
            raise QuintainError(
                f"--where is for sources that are Lance tables, and {source.uri} is none. Leave it out."
            )
    return options


def split(source: InputFile, options: Options) -> list[Piece]:
    """Cuts the table's physical rows into even pieces."""
    rows = sum(each.physical_rows for each in Snapshot(source.location, source.version).fragments)
    count = max(min(-(-2 * source.size // FRAGMENT_BYTES), rows), 1)  # text takes about half its size in a table
    cuts = [(rows * index // count, rows * (index + 1) // count) for index in range(count)]
    return [Piece(source, a, b, 2 * source.size // count, share=1 / count, last=b == rows) for a, b in cuts]


def read(piece: Piece, options: Options) -> Iterator[pa.Table]:
    table, first = Snapshot(piece.source.location, piece.source.version), 0
    columns, stop = _columns(table, options), np.inf if piece.stop is None else piece.stop
    yield pa.schema([table.field(name) for name in columns]).empty_table()
    for fragment in table.fragments:
        if piece.start < first + fragment.physical_rows and first < stop:
            with filters.translate_errors(table, options.where):
                offsets = table.offsets(fragment.id, options.where)
            offsets = offsets[(piece.start <= first + offsets) & (first + offsets < stop)]
            for _, values in read_offsets(table, fragment.id, offsets, columns):
                yield pa.table({name: values[name] for name in columns})
        first += fragment.physical_rows
