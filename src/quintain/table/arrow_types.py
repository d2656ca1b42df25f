"""The families of Arrow types that Quintain treats alike."""

from collections.abc import Iterator

import pyarrow as pa

TEXT = pa.string(), pa.large_string()
BYTES = pa.binary(), pa.large_binary()


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def is_blob(field: pa.Field) -> bool:
    """Whether Lance stores the column's values apart from its rows, in either of its two ways."""
    return b"lance-encoding:blob" in (field.metadata or {}) or "lance.blob" in getattr(field.type, "extension_name", "")


def nested_types(kind: pa.DataType) -> Iterator[pa.DataType]:
    """Yields the type and every type inside it."""
    yield (kind := getattr(kind, "storage_type", kind))
    for index in range(kind.num_fields):
        yield from nested_types(kind.field(index).type)
