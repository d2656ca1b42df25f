"""An ingest task: reads a bundle of pieces, writes data files, and checkpoints what it wrote.

Each file gets the columns that its own rows have. The driver works out the table's columns afterwards, so
a field may first appear anywhere without the input being read twice.
"""

import base64
import json
import secrets
from dataclasses import asdict, dataclass, field
from typing import Any, Self

import pyarrow as pa
import pyarrow.compute as pc

from quintain.errors import QuintainError, require_format
from quintain.files import formats
from quintain.files.inputs.column_mapping import SOURCE_FILE, ColumnMapping, map_columns
from quintain.files.inputs.options import (
    FRAGMENT_BYTES,
    FRAGMENT_ROWS,
    MAX_SKIPPED_LINES,
    BadInput,
    NeedsFlag,
    Note,
    Options,
)
from quintain.files.inputs.partitions import with_partition
from quintain.files.inputs.pieces import Bundle, Piece, checksum
from quintain.files.inputs.schemas import SchemaConflict, SchemaUnion, convert
from quintain.table.provenance import digest
from quintain.table.store import Store

FORMAT = 1
FOLDER = "_quintain/ingest"


@dataclass(frozen=True)
class DataFile:
    path: str
    size: int


@dataclass(frozen=True)
class StagedFragment:
    file: DataFile
    shape: SchemaUnion
    # Whose rows it has, in order: a source's URI and how many.
    runs: list[tuple[str, int]]
    lacks_ids: bool


@dataclass
class Staged:
    fragments: list[StagedFragment] = field(default_factory=list)
    # By source URI: its checksum; why it cannot be read; what is wrong with the lines that were skipped.
    checksums: dict[str, int | None] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)
    skipped: dict[str, list[str]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # The sources' own names for the columns that they had.
    seen: list[str] = field(default_factory=list)
    # The source in which it stopped, because it had all the rows that could be wanted.
    stopped_in: str | None = None
    # The source at which an error ended it. The driver raises that, unless the rows before are enough.
    failed_in: str | None = None
    error: str = ""

    @property
    def rows(self) -> int:
        return sum(rows for each in self.fragments for uri, rows in each.runs if uri not in self.broken)

    def save(self, store: Store, path: str) -> None:
        fragments = [
            {
                "file": asdict(each.file),
                "schema": base64.b64encode(each.shape.schema.serialize()).decode(),
                "origins": each.shape.first_files,
                "runs": each.runs,
                "lacks_ids": each.lacks_ids,
            }
            for each in self.fragments
        ]
        store.write_json(path, {"format": FORMAT, **vars(self), "fragments": fragments})

    @classmethod
    def load(cls, store: Store, path: str) -> Self | None:
        """None unless the checkpoint and all its files are intact."""
        try:
            record = store.read_json(path)
        except (json.JSONDecodeError, UnicodeDecodeError):
            return None
        if record is None:
            return None
        require_format(record, FORMAT, f"The checkpoint {path}")
        del record["format"]
        staged = cls(**{**record, "fragments": [_fragment(each) for each in record["fragments"]]})
        intact = all(store.size(f"data/{each.file.path}") == each.file.size for each in staged.fragments)
        return staged if intact else None


def _fragment(record: dict[str, Any]) -> StagedFragment:
    schema = pa.ipc.read_schema(pa.py_buffer(base64.b64decode(record["schema"])))
    shape = SchemaUnion(SchemaUnion.of(schema, "").columns, record["origins"])
    runs = [(uri, rows) for uri, rows in record["runs"]]
    return StagedFragment(DataFile(**record["file"]), shape, runs, record["lacks_ids"])


def write_data_file(store: Store, table: pa.Table, version: str) -> DataFile:
    path = f"{secrets.token_hex(20)}.lance"  # as `INGEST_FILE` knows it
    with store.writing(f"data/{path}"):
        writer = store.session.open_writer(f"data/{path}", schema=table.schema, version=version)
        writer.write_batch(table)
        written = writer.close()
    if written != table.num_rows:
        raise RuntimeError(f"Wrote {written} rows in place of {table.num_rows}.")
    return DataFile(path, writer.size_bytes or 0)


def is_blank(ids: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Which rows have no id. An empty cell is how CSV says so."""
    return pc.equal(ids, "").fill_null(True) if ids.type in (pa.string(), pa.large_string()) else ids.is_null()


@dataclass(frozen=True)
class Stage:
    uri: str
    version: str
    options: Options
    limit: int | None

    def checkpoint(self, bundle: Bundle) -> str:
        pieces = [
            (p.source.uri, p.source.size, p.source.stamp, p.source.format, p.start, p.stop) for p in bundle.pieces
        ]
        # What was read without an error serves either policy, so that is not part of the name.
        options = {name: value for name, value in asdict(self.options).items() if name != "skip_errors"}
        options["quotes"] = self.options.quotes is not False
        options["partitions"] = [piece.source.partition for piece in bundle.pieces if piece.source.partition]
        # These count only where they are set, so that the first release's checkpoints keep their names.
        options = {k: v for k, v in options.items() if v or k not in ("column_names", "types", "partitions")}
        return f"{FOLDER}/{digest(pieces, options, self.version)}.json"

    def can_use(self, staged: Staged) -> bool:
        enough = staged.stopped_in is None or (self.limit is not None and staged.rows >= self.limit)
        return enough and (self.options.skip_errors or not (staged.broken or staged.skipped))

    def __call__(self, bundle: Bundle) -> Staged:
        store = Store(self.uri)
        writer = _Writer(store, self.version, self.options)
        for piece in bundle.pieces:
            writer.read(piece, self.limit)
            if writer.staged.stopped_in or writer.staged.failed_in:
                break
        writer.flush()
        if not writer.staged.error:
            writer.staged.save(store, self.checkpoint(bundle))
        return writer.staged


class _Writer:
    """Gathers tables, from one file or many, into fragments."""

    def __init__(self, store: Store, version: str, options: Options) -> None:
        self._store, self._version, self._options = store, version, options
        self.staged = Staged()
        self._fittings: dict[tuple[pa.Schema, bool], ColumnMapping] = {}
        self._tables: list[tuple[str, pa.Table]] = []
        self._shape = SchemaUnion()
        self._rows = self._bytes = 0
        self._kept = 0

    def read(self, piece: Piece, limit: int | None) -> None:
        uri, staged, first, before = piece.source.uri, self.staged, piece.start == 0, self._kept
        try:
            for item in formats.read(piece, self._options):
                if isinstance(item, Note):
                    self._note(item)
                elif not isinstance(item, BadInput):
                    self._add(uri, self._fitted(with_partition(item, piece.source.partition), first))
                    first = False
                elif not self._options.skip_errors:
                    raise item
                elif len(skipped := staged.skipped.setdefault(uri, [])) < MAX_SKIPPED_LINES:
                    skipped.append(item.describe(uri))
                else:
                    del staged.skipped[uri]
                    raise BadInput(f"it has over {MAX_SKIPPED_LINES:,} broken lines. Check its format")
                if limit is not None and self._kept >= limit:
                    staged.stopped_in = uri
                    break
            if piece.start == 0:
                staged.checksums[uri] = checksum(piece.source)
        except SchemaConflict as conflict:
            staged.failed_in, staged.error = uri, f"{conflict}."
        except NeedsFlag as unclear:
            staged.failed_in, staged.error = uri, unclear.describe(uri)
        except BadInput as bad:
            if self._options.skip_errors:
                staged.broken[uri], self._kept = bad.describe(uri), before
            else:
                staged.failed_in = uri
                staged.error = f"{bad.describe(uri)} To go on without it, pass --on-error skip."

    def _note(self, *notes: str) -> None:
        self.staged.notes += [str(note) for note in dict.fromkeys(notes) if note not in self.staged.notes]

    def _fitted(self, table: pa.Table, first: bool) -> pa.Table:
        if (key := (table.schema.remove_metadata(), first)) not in self._fittings:
            fitting = self._fittings[key] = map_columns(table.schema, self._options, first)
            self._note(*fitting.notes)
            self.staged.seen = list(dict.fromkeys([*self.staged.seen, *fitting.originals]))
        if not self._fittings[key].indices:  # rows with none of the wanted columns are still rows
            return pa.table({"id": pa.nulls(table.num_rows)})
        return self._fittings[key].apply(table)

    def _add(self, uri: str, table: pa.Table) -> None:
        while table.num_rows:
            if self._rows == FRAGMENT_ROWS or self._bytes >= 1.25 * FRAGMENT_BYTES:
                self.flush()
            part = table.slice(0, FRAGMENT_ROWS - self._rows)
            if not self._tables or part.schema != self._tables[-1][1].schema:
                self._shape.add(SchemaUnion.of(part.schema, uri))
            self._tables.append((uri, part))
            self._rows, self._bytes = self._rows + part.num_rows, self._bytes + part.nbytes
            self._kept += part.num_rows
            table = table.slice(part.num_rows)

    def flush(self) -> None:
        if not self._tables:
            return
        runs: list[tuple[str, int]] = []
        for uri, table in self._tables:
            before = runs.pop()[1] if runs and runs[-1][0] == uri else 0
            runs.append((uri, before + table.num_rows))
        schema = self._shape.schema
        table = pa.concat_tables([conform(table, schema, uri) for uri, table in self._tables])
        files = pa.concat_arrays([pa.repeat(uri, rows) for uri, rows in runs])
        table = table.append_column(SOURCE_FILE, files)
        if len(self._tables) > 64:
            table = table.combine_chunks()
        lacks_ids = "id" not in schema.names or pc.any(is_blank(table["id"])).as_py()
        self._shape.add(SchemaUnion.of(table.schema, runs[0][0]))
        file = write_data_file(self._store, table, self._version)
        self._note(*self._shape.notes.values())
        self.staged.fragments.append(StagedFragment(file, self._shape, runs, lacks_ids))
        self._tables, self._shape, self._rows, self._bytes = [], SchemaUnion(), 0, 0


def conform(table: pa.Table, schema: pa.Schema, origin: str) -> pa.Table:
    """The table with just the columns of `schema`, and with its types."""
    if table.schema == schema:
        return table
    have = {name.lower(): table[name] for name in table.column_names}
    columns = []
    for wanted in schema:
        chunks = have[key].chunks if (key := wanted.name.lower()) in have else [pa.nulls(table.num_rows)]
        try:
            columns.append(pa.chunked_array([convert(chunk, wanted.type) for chunk in chunks], wanted.type))
        except pa.ArrowException as error:
            raise QuintainError(
                f'"{wanted.name}" must become {wanted.type} to fit the other rows, but that would change its '
                f"values in {origin} ({error}). Keep it as text with --types, or leave it out with --columns."
            ) from None
    return pa.Table.from_arrays(columns, schema=schema)
