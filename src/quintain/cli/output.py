"""Prints results on standard output. Users' data is escaped, so it is never read as markup or terminal codes."""

import os
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quintain.errors import QuintainError, writing
from quintain.progress import counted, duration, inert, scaled

_FAILURES_SHOWN = 5


def show(text: str) -> None:
    print(inert(text), flush=True)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """Opens a temporary file for writing, which replaces `path` only once it is complete."""
    if path.is_dir() or not path.parent.is_dir():
        raise QuintainError(f"Cannot write {path}. Name a file in a local folder that exists.")
    draft = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        with writing(path, also_reads=True), open(draft, "wb") as file:
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def show_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(box=None, pad_edge=False)
    for name in header:
        table.add_column(Text(inert(name)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(inert(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else 10_000).print(table)


def cell(value: Any, width: int = 60) -> str:
    text = "null" if value is None else " ".join(str(value)[: 10 * width].split())
    return text if len(text) <= width else text[: width - 3] + "..."


def show_sample(rows: Any) -> None:
    show_table(
        rows.column_names,
        (list(map(cell, row)) for row in zip(*(each.to_pylist() for each in rows.columns), strict=True)),
    )


def closing(done: Any) -> str:
    """Ends the summary of each command that writes to the table."""
    return f"in {duration(done.seconds)}. Now at version {done.version}."


def show_ingested(done: Any, table: str) -> None:
    if done.rows:
        added = f"{counted(done.rows, 'row')} from {counted(done.files, 'file')}"
        show(f"Added {added} {closing(done)}")
    else:
        show(f"Nothing new to add: {table} stays at version {done.version}.")


def show_flagged(done: Any, noun: str, with_filter: bool = True) -> None:
    show(f"Flagged {counted(done.flagged, noun)} among {counted(done.rows, 'row')} {closing(done)}")
    if done.reasons:
        show_table(
            ["reason", "documents", "of rows", "characters"],
            ([r.name, f"{r.documents:,}", f"{r.documents / done.rows:.2%}", f"{r.characters:,}"] for r in done.reasons),
        )
    if with_filter:
        show(f"To leave them out, filter with: {done.filter}")


def show_backfilled(done: Any) -> None:
    columns = ", ".join(done.columns)
    if done.rows:
        show(f"Computed {columns}: {counted(done.rows, 'row')} {closing(done)}")
    else:
        show(f"Nothing to compute: {columns} up to date at version {done.version}.")
    if done.failed:
        show(f"{counted(done.failed, 'row')} failed and left null. `status` lists them; a rerun retries them.")


def show_expanded(done: Any, child: str) -> None:
    if done.parents or done.removed:
        changes = f"added {counted(done.added, 'row')} and removed {done.removed:,}"
        show(f"Expanded {counted(done.parents, 'row')} in {duration(done.seconds)}: {changes}.")
    show(f"{child} is up to date at version {done.version}, with {counted(done.rows, 'row')}.")


def show_status(status: dict[str, Any]) -> None:
    show(
        f"{status['table']}: version {status['version']}, "
        f"{counted(status['rows'], 'row')} in {counted(status['fragments'], 'fragment')}"
    )
    show_table(
        ["column", "type", "bytes", "made by", "state"],
        (
            [each["name"], cell(each["type"], 30), scaled(each["bytes"], "B"), _made_by(each), _state(each)]
            for each in status["columns"]
        ),
    )
    if parent := status["parent"]:
        state = {"current": "Up to date with", "behind": "Behind", "unknown": "Cannot open"}[parent["state"]]
        fix = f" To update it, run: {parent['remedy']}" * (parent["state"] == "behind")
        show(f"{state} its parent {parent['table']}, from which the UDF {parent['udf']} made it.{fix}")
    for remedy in dict.fromkeys(each["remedy"] for each in status["columns"] if each.get("remedy")):
        show(f"To fix, run: {remedy}")
    for udf, failures in {
        each["made_by"]: each["failures"] for each in status["columns"] if each.get("failures")
    }.items():
        show(f"{udf} failed on {counted(len(failures), 'row')} (--json has them all, with tracebacks):")
        for failure in failures[:_FAILURES_SHOWN]:
            show(f"  id {failure['id']!r}: {cell(failure['error'].splitlines()[-1], 100)}")
    if status["purging"]:
        show("A purge is running or interrupted. To finish it, run the same `quintain delete --purge` again.")
    for each in status["backfills"]:
        show(
            f"Running or interrupted: {', '.join(each['columns'])}, "
            f"{each['rows_done']:,} of {counted(each['rows'], 'row')} "
            f"checkpointed ({each['rows_done'] / each['rows']:.0%}), "
            f"the last {duration(each['seconds_since_checkpoint'])} ago."
        )


def _made_by(column: dict[str, Any]) -> str:
    if not column["made_by"]:
        return ""
    tokenizer = column["details"].get("tokenizer") or column["details"].get("model")
    return f"{column['made_by']}({', '.join(column['inputs'])})" + (f" with {tokenizer}" if tokenizer else "")


def _state(column: dict[str, Any]) -> str:
    parts = [column["state"] + (f" where {column['where']}" if column.get("where") else "")]
    parts += [
        f"{column[f'{kind}_rows']:,} {kind}" for kind in ("missing", "stale", "failed") if column.get(f"{kind}_rows")
    ]
    return ", ".join(parts)
