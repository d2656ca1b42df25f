"""The families of Arrow types that Quintain treats alike."""

import pyarrow as pa

TEXT = pa.string(), pa.large_string()
BYTES = pa.binary(), pa.large_binary()


def is_number(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def is_list(kind: pa.DataType) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)
