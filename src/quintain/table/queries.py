"""SQL over a table, by the DataFusion that is part of Lance. The table is called `corpus`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import pyarrow as pa

from quintain.errors import QuintainError, cause, choices
from quintain.table.snapshot import Snapshot


def quote(column: str) -> str:
    return '"' + column.replace('"', '""') + '"'


@contextmanager
def blaming(table: Snapshot) -> Iterator[None]:
    """Report what the engine says of a query as the user's mistake. Storage errors pass through."""
    try:
        yield
    except (OSError, ValueError) as error:
        if "LanceError(IO)" in (text := str(error)):
            raise OSError(text) from None
        if missing := re.search(r'No field named (?:\w+\.)?"?([^\n]*?)"?\.(\s|$)', text):
            reason = f'there is no column "{missing[1]}". {choices(missing[1], table.schema.names)}'
            reason += " A name with capitals needs double quotes." * ("case sensitive" in text)
        elif missing := re.search(r"table '(?:datafusion\.public\.)?(.*)' not found", text):
            reason = f'there is no table "{missing[1]}". In a query, the table is called corpus.'
        else:
            reason = f"{cause(error).removeprefix('External error: ')}."
        raise QuintainError(f"Cannot run the SQL: {reason}") from None


def without_views(schema: pa.Schema) -> pa.Schema:
    """The engine gives some text as views, which Parquet's and Lance's writers do not take."""
    plain = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}

    def change(kind: pa.DataType) -> pa.DataType:
        return pa.list_(change(kind.value_type)) if pa.types.is_list(kind) else plain.get(kind, kind)

    return pa.schema((field.name, change(field.type)) for field in schema)


def run(table: Snapshot, query: str) -> pa.RecordBatchReader:
    """Reads only the columns that the query needs, and gives its answer as it goes."""
    with blaming(table):
        reader = table.dataset.sql(query).table_name("corpus").batch_size(2048).build().to_stream_reader()
    schema = without_views(reader.schema)

    def batches() -> Iterator[pa.RecordBatch]:
        with blaming(table):
            yield from (batch.cast(schema) for batch in reader)

    return pa.RecordBatchReader.from_batches(schema, batches())
