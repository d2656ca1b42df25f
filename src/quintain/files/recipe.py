"""`recipe`: writes a Python job that rebuilds a table.

Everything that comes from the table goes into the job through `repr`, so that it stays text, in comments too.
"""

import os
import re
import shlex
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from quintain import commands
from quintain.files.ingest import ledger
from quintain.files.inputs.listing import format_of
from quintain.private import HIDDEN
from quintain.table import filters, remedies, roles
from quintain.table.freshness import Freshness
from quintain.table.layout import DELETES, TAKEDOWNS
from quintain.table.parent import Parent
from quintain.table.snapshot import Snapshot
from quintain.table.steps import Call, Step, steps_of
from quintain.table.store import Location

_HEAD = '''"""Rebuilds a table: python recipe.py [TABLE]."""

import sys
{imports}
import quintain as qt

TABLE = sys.argv[1] if len(sys.argv) > 1 else {name!r}
'''
_LOADER = """

def load_udf(file, name):
    sys.path.append(str(Path(file).parent))
    return getattr(import_module(Path(file).stem), name)

"""
_CHECK = """found = {column["name"]: column.get("fingerprint") for column in qt.status(TABLE)["columns"]}
for name in (name for name in FINGERPRINTS if found.get(name) != FINGERPRINTS[name]):
    print(f"Column {name!r} may differ from the original: its code, model or files have changed.", file=sys.stderr)"""
# What stands between two single quotes, which the job may have escaped.
_QUOTED = re.compile(r"(?<=')[^'\\\n]+(?=\\?')")
_UNKNOWN, _LINE_WIDTH = "# UNKNOWN: ", 120


class _Code(str):
    """Goes into the job as it is."""

    __repr__ = str.__str__


_TABLE = _Code("TABLE")


def _call(function: str, *operands: Any, **options: Any) -> str:
    named = (f"{name}={value!r}" for name, value in options.items() if value is not None)
    arguments = [*map(repr, operands), *named]
    if len(line := f"qt.{function}({', '.join(arguments)})") <= _LINE_WIDTH:
        return line
    return "\n".join([f"qt.{function}(", *(f"    {each}," for each in arguments), ")"])


def recipe(table: Location, *, version: int | str | None = None) -> str:
    """Return a Python job that rebuilds the table from its sources. What the table does not record is marked UNKNOWN.

    Args:
        table: A Lance table's path or URI.
        version: A version or a tag to describe; the latest by default.
    """
    return _job(Snapshot(table, version), names_deleted_rows=True)


def recipe_for_others(table: Snapshot) -> str:
    """Returns the job for an export, which does not say which rows were deleted: some may have been taken down."""
    deleted = set(_deleted_ids(table))
    # A filter or an expression may name such a row too.
    return _QUOTED.sub(lambda found: HIDDEN if found[0] in deleted else found[0], _job(table, names_deleted_rows=False))


def _job(snapshot: Snapshot, names_deleted_rows: bool) -> str:
    parent, deleted = Parent.of(snapshot), _deleted_ids(snapshot)
    lines = list(_child(parent) if parent else _rows(snapshot, len(deleted)))
    if deleted and (parent or ledger.load(snapshot)):
        withheld = f"{_UNKNOWN}{len(deleted):,} rows were deleted. `quintain recipe` on the table lists them."
        lines.append(_call("delete", _TABLE, ids=deleted) if names_deleted_rows else withheld)
    lines.append("")
    lines += _columns(snapshot)
    if made := [f"    {each.columns[0]!r}: {each.provenance.fingerprint!r}," for each in steps_of(snapshot)]:
        lines += ["", "FINGERPRINTS = {", *made, "}", _CHECK]
    if any(line.startswith(_UNKNOWN) for line in lines):
        lines += ["", 'print("This table may differ from the original: see UNKNOWN in the recipe.", file=sys.stderr)']
    loads = any("load_udf(" in line for line in lines)
    imports = "from importlib import import_module\nfrom pathlib import Path\n" * loads
    if any("PosixPath(" in line for line in lines):
        imports += "from pathlib import PosixPath\n"
    head = _HEAD.format(imports=imports, name=os.path.basename(snapshot.uri))
    return "\n".join([head + _LOADER * loads, *lines]).rstrip() + "\n"


def _reading(uri: str, entry: ledger.Entry) -> dict[str, Any]:
    """Returns the options that a file was ingested with."""
    format = None if entry.format in (format_of(uri)[0], "lance") else entry.format
    # A limit counts from a call's first file, so a file that was cut short gets a call of its own.
    limit = None if entry.complete else (entry.rows, uri)
    return {
        **(entry.options or {}),
        "format": format,
        "on_error": "skip" if entry.skip_errors else None,
        "limit": limit,
    }


def _rows(table: Snapshot, deleted: int) -> Iterator[str]:
    entries = ledger.load(table)
    if not entries:
        yield f"{_UNKNOWN}another tool wrote the rows. The steps below need a table that has them."
        return
    if table.store.list(TAKEDOWNS):
        yield f"{_UNKNOWN}documents were taken down. To keep them out, first copy {TAKEDOWNS} to the new table."
    if any(entry.options is None for entry in entries.values()):
        yield f"{_UNKNOWN}Quintain 0.1 did not record the options of ingest, such as text_column and columns."
    for options, group in groupby(entries, lambda uri: _reading(uri, entries[uri])):
        uris = list(group)
        files = [uri for uri in uris if not uri.startswith("memory://") and not commands.has_secret(uri)]
        if len(files) < len(uris):
            yield f"{_UNKNOWN}some rows came from data in memory, or from a URI with a secret in it."
        if files:
            yield _call("ingest", _TABLE, *files, **options | {"limit": options["limit"] and options["limit"][0]})
    if (expected := sum(each.rows for each in entries.values()) - deleted) != (rows := table.dataset.count_rows()):
        yield f"{_UNKNOWN}the table has {rows:,} rows, and this gives {expected:,}. The rest is not recorded."
    for name in filter(Freshness(table).is_merged, table.schema.names):
        yield f"{_UNKNOWN}another tool added the column {name!r}."


def _deleted_ids(table: Snapshot) -> list[str]:
    """Returns the ids that `delete` has recorded, less those that a restore or an ingest has brought back."""
    paths = [path for path in table.store.list(DELETES) if path.endswith(".json")]
    ids = pa.array(sorted({id for path in paths for id in table.store.read_json(path)["ids"]}), pa.large_string())
    for batch in (
        table.dataset.to_batches(["id"], batch_size=1 << 20) if len(ids) and "id" in table.schema.names else ()
    ):
        ids = ids.filter(pc.invert(pc.is_in(ids, batch[0].cast(pa.large_string()))))
    return ids.to_pylist()


def _child(parent: Parent) -> Iterator[str]:
    yield f"# For the parent, print the recipe of {parent.uri!r}."
    if parent.remedy.startswith("quintain ") and (call := Call.parse(shlex.split(parent.remedy)[1:])):
        yield _call(call.function, *call.operands, **call.options | {"out": _TABLE})
    else:
        yield f"{_UNKNOWN}a program made the rows, with {parent.remedy!r}."


def _columns(table: Snapshot) -> list[str]:
    """Orders the steps. One such as `text_hash` has no call of its own, since `dedup` makes it on the way."""
    steps, lines = steps_of(table), list[str]()
    makers = {column: step for step in steps for column in step.columns}
    by_fingerprint = {step.provenance.fingerprint: step for step in steps}
    seen: set[Step] = set()

    def visit(step: Step, waiting: tuple[Step, ...]) -> None:
        maker = remedies.maker_of(table, step.columns[0]) or step.provenance
        main = step if maker.fingerprint == step.provenance.fingerprint else by_fingerprint[maker.fingerprint]
        if main is not step and main in waiting[:-1]:
            # The command needs a column that is made from this one, as in --keep. So it first runs without that option.
            if (call := Call.parse(maker.command)) and main not in seen:
                plain = {name: each for name, each in call.options.items() if name not in ("keep", "by")}
                lines.append(_call(call.function, _TABLE, *call.operands, **plain, where=step.where))
        elif main not in seen and main not in waiting:
            # `dedup` also comes after the flags and verdicts by which it chose its survivors.
            preferred = main.provenance.details.get("preferred_by", []) if main.provenance.built_in else []
            for read in filter(makers.get, Freshness(table).lineage([*main.provenance.reads, *preferred])):
                visit(makers[read], (*waiting, main))
            seen.add(main)
            lines.extend(_step(table, main))

    for step in steps:
        visit(step, ())
    return lines


def _step(table: Snapshot, step: Step) -> Iterator[str]:
    provenance = step.provenance
    lenient = {"on_error": "null"} if provenance.failed else {}
    if lost := [name for name in provenance.reads if name not in table.schema.names and not provenance.keeps_without]:
        yield f"{_UNKNOWN}{step.columns!r} was made from {lost!r}, which was dropped or renamed."
    elif not provenance.built_in:
        yield from _users_udf(step, lenient)
    elif (
        not remedies.maker_of(table, step.columns[0])
        or not (call := Call.parse(provenance.command))
        or call.operands == ["SOURCE"]
    ):
        yield f"{_UNKNOWN}{step.columns!r} came from data in memory, or from options that were replaced since."
    elif call.function == "dedup" and _is_from_prepare(table, step, call) and (entries := ledger.load(table)):
        uri, tokenizer = next(iter(entries)), table.details("input_ids").get("tokenizer")
        options = _reading(uri, entries[uri]) | {name: call.options.get(name) for name in ("threshold", "keep", "by")}
        yield "# This adds no row. Unlike dedup, prepare prefers the copies that pass the quality rules."
        yield _call("prepare", _TABLE, uri, tokenizer=tokenizer, **options | {"limit": 1})
    else:
        if provenance.details.get("kept"):
            yield f"{_UNKNOWN}some values of {step.columns!r} came from memory, or from files that are gone."
        # `attach` and `decontaminate` need a call for each way of reading their files.
        others = [*provenance.details.get("earlier_commands", []), *provenance.details.get("commands", [])]
        for earlier in filter(None, (Call.parse(other) for other in others if other != provenance.command)):
            yield _call(earlier.function, _TABLE, *earlier.operands, **earlier.options, where=provenance.covered)
        options = call.options | (lenient if call.function == "tokenize" else {})
        if call.function == "tokenize" and provenance.where and not options.get("prefix"):
            options["replace"] = True  # `prepare` may have tokenized all rows before
        for where in provenance.where or [str(options.get("where", ""))]:
            yield _call(call.function, _TABLE, *call.operands, **options | {"where": where or None})


def _is_from_prepare(table: Snapshot, step: Step, call: Call) -> bool:
    named = filters.mentioned(
        " ".join([call.options.get("keep", ""), *call.options.get("by", ()), *step.provenance.where]),
        step.provenance.reads,
    )
    return any(roles.of(table, name) == "verdict" and name not in named for name in step.provenance.reads)


def _users_udf(step: Step, lenient: dict[str, str]) -> Iterator[str]:
    provenance, bound = step.provenance, step.bound(with_paths=True)
    described = f"the UDF {provenance.call or provenance.udf!r}, whose fingerprint was {provenance.fingerprint!r}"
    udf: str
    if provenance.command[1:]:
        file, _, name = provenance.command[1].rpartition(":")
        udf = f"{provenance.file if provenance.file and file.endswith('.py') else file}:{name}"
    elif provenance.file and bound:
        udf = _Code(f"load_udf({provenance.file!r}, {bound[0]!r})" + f".bind(**{bound[1]!r})" * bool(bound[1]))
    else:
        yield f"{_UNKNOWN}a program made {step.columns!r} with {described}, under the filters {provenance.where!r}."
        return
    yield f"# This is {described}."
    for where in provenance.where or [""]:
        yield _call("backfill", _TABLE, udf, where=where or None, **lenient)
