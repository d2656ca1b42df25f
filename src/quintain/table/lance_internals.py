"""Every use of Lance's private API. Its public one cannot build a schema whose fields have chosen ids."""

from collections.abc import Iterator, Sequence
from typing import Any

import lance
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


class _Fragment(fragment.LanceFragment):
    def scanner(self, **options: Any) -> Any:
        options["use_scalar_index"] = False
        return super().scanner(**options)

    def count_rows(self, filter: Any = None) -> int:
        if filter is None:
            return super().count_rows()
        return self.scanner(columns=[], filter=filter, with_row_id=True).count_rows()


class _Dataset(lance.LanceDataset):
    ignored_indices: Sequence[str] = ()

    def scanner(self, *arguments: Any, **options: Any) -> Any:
        options["ignored_scalar_indices"] = list(self.ignored_indices)
        return super().scanner(*arguments, **options)

    def count_rows(self, filter: Any = None, **options: Any) -> int:
        if filter is None:
            return super().count_rows(**options)
        return self.scanner(columns=[], filter=filter, with_row_id=True).count_rows()

    def get_fragment(self, fragment_id: int) -> Any:
        if (found := super().get_fragment(fragment_id)) is not None:
            found.__class__ = _Fragment
        return found

    def get_fragments(self, *arguments: Any, **options: Any) -> Any:
        for each in (found := super().get_fragments(*arguments, **options)):
            each.__class__ = _Fragment
        return found


def ignore_indices(dataset: Any, names: Sequence[str]) -> None:
    """Has every filter on a dataset do without these indices. Lance's default options miss counts and fragments."""
    if names:
        dataset.__class__ = _Dataset
        dataset.ignored_indices = names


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
