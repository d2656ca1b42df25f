"""Every use of Lance's private API. Its public one cannot build a schema whose fields have chosen ids."""

from typing import Any

import pyarrow as pa
from lance.lance import LanceSchema

from quintain.table.snapshot import field_ids

# For each column, its field and the fields nested in it, as Lance pickles them.
Protos = dict[str, list[bytes]]


def lance_schema(*fields: pa.Field) -> LanceSchema:
    return LanceSchema.from_pyarrow(pa.schema(fields))


def split_schema(schema: LanceSchema) -> tuple[str, Protos]:
    """Returns a schema's metadata, as JSON, and its columns."""
    pickled: Any = schema.__reduce__()
    metadata, *protos = pickled[1]
    rest = iter(protos)
    return metadata, {field.name(): [next(rest) for _ in field_ids(field)] for field in schema.fields()}


def join_schema(metadata: str, columns: Protos) -> LanceSchema:
    return LanceSchema._from_protos(metadata, *(proto for column in columns.values() for proto in column))
