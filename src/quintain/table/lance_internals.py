"""Every use of Lance's private API. Its public one cannot build a schema whose fields have chosen ids."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa
from lance import fragment
from lance.lance import LanceSchema

# For each column, its field and the fields nested in it, as Lance pickles them.
Protos = dict[str, list[bytes]]


class DataFile(fragment.DataFile):
    """Lance's own defines a class each time that `path` is read, which is most of a large commit's time."""

    @property
    def path(self) -> str:
        return self._path


def with_plain_paths(metadata: fragment.FragmentMetadata) -> fragment.FragmentMetadata:
    for file in metadata.files:
        file.__class__ = DataFile
    return metadata


def field_ids(field: Any) -> Iterator[int]:
    """Yields the ids of a Lance field and of everything nested in it, parents first."""
    yield field.id()
    for child in field.children():
        yield from field_ids(child)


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
