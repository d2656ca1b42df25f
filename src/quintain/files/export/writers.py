"""Rows as JSON Lines, and as CSV that is safe to open in a spreadsheet."""

import base64
import csv
import io
import json
import math
import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from quintain.progress import inert

# A spreadsheet takes a cell that starts so for a formula.
_FORMULA = re.compile(r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\n]")


def _plain(value: Any) -> str:
    return base64.b64encode(value).decode() if isinstance(value, bytes) else str(value)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


_encode = json.JSONEncoder(ensure_ascii=False, allow_nan=False, default=_plain, separators=(",", ":")).encode


def _json(value: Any) -> str:
    try:
        return _encode(value)
    except ValueError:  # JSON has no NaN
        return _encode(_finite(value))


def json_lines(batch: pa.RecordBatch) -> bytes:
    """Bytes become base64, times and decimals text, and a number that is not finite null."""
    data = "".join(_json(row) + "\n" for row in batch.to_pylist()).encode()
    # JSON leaves the second range of control characters as it is, and terminals obey some of them.
    return re.sub(rb"\xc2([\x80-\x9f])", lambda found: b"\\u%04x" % found[1][0], data)


def _cell(value: Any) -> Any:
    if isinstance(value, dict | list | bytes):
        value = _plain(value) if isinstance(value, bytes) else _json(value)
    return "'" * bool(_FORMULA.match(value)) + inert(value) if isinstance(value, str) else value


def csv_lines(rows: Iterable[Iterable[Any]]) -> bytes:
    """Text that a spreadsheet would run gets an apostrophe in front, and control characters are spelt out."""
    # All text is quoted, or a spreadsheet that splits at semicolons would find new cells in it.
    csv.writer(out := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC, lineterminator="\n").writerows(
        map(_cell, row) for row in rows
    )
    return out.getvalue().encode()
