"""Parses a block of JSON lines with Arrow, and goes line by line only to find what Arrow refuses."""

import json
import re
from collections.abc import Callable, Iterator
from itertools import groupby, pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from quintain.errors import cause
from quintain.files.options import MAX_FIELDS, MAX_NESTING, TOO_DEEP, BadInput, Options
from quintain.files.shapes import Unfit, map_leaves, require_within_limits

_SAMPLE_BYTES = 30_000
# Arrow's parser takes no line of a megabyte or more.
_LONG_LINE_BYTES = 900_000
_STRING = re.compile(rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"')
_CONTENT_IN_PARTS = re.compile(rb'"content"\s*:\s*\[\s*\{')
# Python writes these though JSON has none of them. pandas puts NaN for any missing value, in text columns too.
_CONSTANTS = {"NaN": None, "Infinity": float("inf"), "-Infinity": float("-inf")}
_KINDS = {
    bool: "true or false",
    int: "a number",
    float: "a number",
    str: "text",
    list: "a list",
    dict: "an object",
}


class BlockParser:
    def __init__(self, options: Options) -> None:
        self._options = options
        # Set once Arrow has taken some text for a time, to save parsing every later block twice.
        self._schema: pa.Schema | None = None
        self._sampled = False

    def parse(self, block: bytes, line: Callable[[int], int]) -> Iterator[pa.Table | BadInput]:
        """`line` gives the number in the file of each line of the block."""
        if not block or block.isspace():
            return
        try:
            if _may_be_deep(block):
                raise Unfit(TOO_DEEP)
            yield self._by_arrow(block)
        except (pa.ArrowException, Unfit, UnicodeError):
            for kind, run in groupby(self._line_by_line(block, line), type):
                lines: list[Any] = list(run)
                try:
                    yield from [self._by_arrow(b"\n".join(lines), exact=True)] if kind is bytes else lines
                except (pa.ArrowException, Unfit) as error:
                    raise BadInput(cause(error)) from None

    def _by_arrow(self, block: bytes, exact: bool = False) -> pa.Table:
        if not self._sampled and (end := block.find(b"\n", _SAMPLE_BYTES)) > 0:
            # Objects whose keys are data would take rows times keys of memory. Better to learn that early.
            self._sampled = True
            self._by_arrow(block[:end], exact)
        try:
            table = _read(block, self._schema)
        except pa.ArrowInvalid:
            if self._schema is None:
                raise
            table, self._schema = _read(block, None), None
        require_within_limits(table.schema)
        fields = [field.with_type(map_leaves(field.type, _untimed)) for field in table.schema]
        if fields != list(table.schema):
            self._schema = pa.schema(fields)
            table = _read(block, self._schema)
        # Arrow rounds integers beyond int64 to floats. Hashes are often such.
        for path in [
            path for name in table.column_names for path in _huge_floats(table[name].combine_chunks(), (name,))
        ]:
            try:
                table = _read(block, pa.schema(_unsigned(pa.struct(table.schema), path)))
            except pa.ArrowInvalid:
                if not exact:  # otherwise each line was checked, so these were floats in the file too
                    raise
        table.validate(full=True)
        return table

    def _line_by_line(self, block: bytes, line: Callable[[int], int]) -> Iterator[bytes | pa.Table | BadInput]:
        """Each good line (as a table, if Arrow would refuse it), and what is wrong with each bad one, in order."""
        kinds: dict[str, str] = {}
        in_parts = bool(_CONTENT_IN_PARTS.search(block))
        for place, data in enumerate(block.split(b"\n")):
            try:
                if text := data.decode().removeprefix("\ufeff").strip():
                    yield self._checked(text, kinds, in_parts)
            except UnicodeDecodeError:
                yield BadInput(self._options.undecodable, line(place))
            except (Unfit, pa.ArrowInvalid, OverflowError) as error:
                yield BadInput(str(error), line(place))

    def _checked(self, text: str, kinds: dict[str, str], in_parts: bool) -> bytes | pa.Table:
        try:
            value = json.loads(text, object_pairs_hook=_without_repeats, parse_constant=_CONSTANTS.get)
        except RecursionError:
            raise Unfit(TOO_DEEP) from None
        except ValueError as error:
            where = f"{error.msg}, at character {error.pos + 1:,}" if isinstance(error, json.JSONDecodeError) else error
            raise Unfit(f"it is not JSON ({where}). Mend the line") from None
        if not isinstance(value, dict):
            raise Unfit('it is not an object. Write each document like {"text": "..."}')
        value = {name: each for name, each in value.items() if self._options.keeps(name)}
        if in_parts:
            _put_content_in_parts(value)
        found: dict[str, str] = {}
        _collect_kinds(value, "", 0, kinds, found)
        if len(kinds) + len(found) > 2 * MAX_FIELDS:
            raise BadInput(f"it has more than {MAX_FIELDS:,} different fields. Choose some with --columns")
        try:
            line = json.dumps(value, ensure_ascii=False).encode()
        except UnicodeEncodeError:
            raise Unfit("it has half of a surrogate pair, which is no character. Mend the line") from None
        kinds.update(found)
        if len(line) >= _LONG_LINE_BYTES or (b"Infinity" in line and b"Infinity" in _STRING.sub(b"", line)):
            return pa.Table.from_pylist([value], pa.schema(_type_of([value])))
        return line


def _put_content_in_parts(row: dict[str, Any]) -> None:
    for message in (item for value in row.values() if isinstance(value, list) for item in value):
        if isinstance(message, dict) and "role" in message and isinstance(text := message.get("content"), str):
            message["content"] = [{"type": "text", "text": text}]


def _type_of(values: list[Any]) -> pa.DataType:
    """The type that Arrow's parser would give values of one JSON kind."""
    present = [value for value in values if value is not None]
    if not present:
        return pa.null()
    if isinstance(present[0], dict):
        names = dict.fromkeys(name for value in present for name in value)
        return pa.struct((name, _type_of([value.get(name) for value in present])) for name in names)
    if isinstance(present[0], list):
        return pa.list_(_type_of([item for value in present for item in value]))
    unsigned = all(type(value) is int for value in present) and max(present) >= 2**63
    return pa.uint64() if unsigned else pa.infer_type(present)


def _read(block: bytes, schema: pa.Schema | None) -> pa.Table:
    options = pyarrow.json.ReadOptions(use_threads=False, block_size=len(block) + 1)
    return pyarrow.json.read_json(pa.BufferReader(block), options, pyarrow.json.ParseOptions(schema))


def _untimed(leaf: pa.DataType) -> pa.DataType:
    return pa.string() if pa.types.is_timestamp(leaf) else leaf


def _huge_floats(values: pa.Array, path: tuple[str, ...]) -> Iterator[tuple[str, ...]]:
    """The paths of the fields with a float too large to hold an integer exactly."""
    if pa.types.is_struct(values.type):
        for name, member in zip(values.type.names, values.flatten(), strict=True):
            yield from _huge_floats(member, (*path, name))
    elif pa.types.is_list(values.type):
        yield from _huge_floats(values.flatten(), path)
    elif pa.types.is_floating(values.type) and 2**53 <= (pc.max(pc.abs(values)).as_py() or 0) < float("inf"):
        yield path


def _unsigned(kind: pa.DataType, path: tuple[str, ...]) -> pa.DataType:
    if pa.types.is_struct(kind):
        return pa.struct(
            each.with_type(_unsigned(each.type, path[1:])) if each.name == path[0] else each for each in kind
        )
    return pa.list_(_unsigned(kind.value_type, path)) if pa.types.is_list(kind) else pa.uint64()


def _may_be_deep(block: bytes) -> bool:
    """Whether a line nests so deep that Arrow's parser, which recurses, might crash on it."""
    stride = 400
    opens = np.flatnonzero(np.frombuffer(block, np.uint8) | 0x20 == ord("{"))[::stride].tolist()  # { and [
    looked = 0
    for first, last in pairwise(opens):
        if first >= looked and block.find(b"\n", first, last) < 0:
            start, looked = block.rfind(b"\n", 0, first) + 1, block.find(b"\n", last) % (len(block) + 1)
            bare = np.frombuffer(_STRING.sub(b"", block[start:looked]), np.uint8) | 0x20
            brackets = bare[(bare == ord("{")) | (bare == ord("}"))]
            if np.cumsum(np.where(brackets == ord("{"), 1, -1), dtype=np.int32).max(initial=0) > stride:
                return True
    return False


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        names = [name for name, _ in pairs]
        repeated = next(a for a, b in pairwise(sorted(names)) if a == b)
        raise Unfit(f'it has the field "{repeated}" twice. Remove one')
    return members


def _collect_kinds(value: Any, path: str, depth: int, known: dict[str, str], found: dict[str, str]) -> None:
    if value is None:
        return
    if depth > MAX_NESTING:
        raise Unfit(TOO_DEEP)
    kind, name = _KINDS[type(value)], path.lstrip(".")
    if (other := known.get(path) or found.setdefault(path, kind)) != kind:
        raise Unfit(f'"{name}" is {kind} here and {other} before. Give it one type, or leave it out with --columns')
    if type(value) is int and not -(2**63) <= value < 2**64:
        raise Unfit(f'"{name}" is an integer beyond 64 bits. Put it in quotes, or leave it out with --columns')
    if isinstance(value, dict):
        for member, each in value.items():
            _collect_kinds(each, f"{path}.{member}", depth + 1, known, found)
    elif isinstance(value, list):
        for each in value:
            _collect_kinds(each, f"{path}[]", depth + 1, known, found)
