"""Prints the answers of queries and searches, and single documents."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

from rich.console import Console
from rich.table import Table
from rich.text import Text

from quintain.cli.output import cell, show, show_table
from quintain.errors import QuintainError, require_choice
from quintain.progress import counted, inert, say

_ROWS_SHOWN, _CHARACTERS_SHOWN, _CONTEXT = 200, 2000, 120


def answer_format(format: str | None, out: Path | None) -> str:
    format = format or (out.suffix.lower().lstrip(".") if out else "table")
    require_choice("--format", format, ["table", "csv", "jsonl", "parquet"][bool(out) :])
    if format == "parquet" and not out:
        raise QuintainError("Parquet needs a file. Pass -o FILE.parquet.")
    return format


def write_answer(reader: Any, format: str, file: BinaryIO) -> int:
    import pyarrow.parquet as pq

    from quintain.files.export.writers import csv_lines, json_lines

    rows = 0

    def batches() -> Iterator[Any]:
        nonlocal rows
        for batch in reader:
            rows += len(batch)
            yield batch

    if format == "parquet":
        with pq.ParquetWriter(file, reader.schema, compression="zstd") as writer:
            for batch in batches():
                writer.write_batch(batch)
    elif format == "csv":
        file.write(csv_lines([reader.schema.names]))
        file.writelines(
            csv_lines(zip(*(each.to_pylist() for each in batch.columns), strict=True)) for batch in batches()
        )
    else:
        file.writelines(map(json_lines, batches()))
    return rows


def show_answer(reader: Any) -> None:
    rows: list[Any] = []
    for batch in reader:
        rows += zip(*(each.to_pylist() for each in batch[: _ROWS_SHOWN + 1].columns), strict=True)
        if len(rows) > _ROWS_SHOWN:
            break
    show_table(reader.schema.names, ([cell(value, 100) for value in row] for row in rows[:_ROWS_SHOWN]))
    if len(rows) > _ROWS_SHOWN:
        say(f"These are the first {_ROWS_SHOWN} rows. For all, pass --format csv or jsonl, or -o FILE.")


def _console() -> Console:
    return Console(width=None if sys.stdout.isatty() else 120, highlight=False)


def show_matches(rows: list[dict[str, Any]], words: re.Pattern[str] | None) -> None:
    """Without a terminal to colour them, matches stand between double asterisks."""
    if not rows:
        show("No document matches.")
    for row in rows:
        _console().print(Text(inert(f"{row['id']}  ({row['score']:.3f})"), "bold"), soft_wrap=True)
        line = Text(
            "  "
            + inert(row["snippet"] if sys.stdout.isatty() or not words else words.sub(r"**\g<0>**", row["snippet"]))
        )
        if words:
            line.highlight_regex(words, "bold reverse")
        _console().print(line, soft_wrap=True)


def show_document(document: Any, full: bool) -> None:
    def shortened(value: Any) -> str:
        return f"{value:.4g}" if isinstance(value, float) else cell(value, 100)

    _console().rule()
    measurements = [name for name in document.values if re.search(r"(^|_)q_", name) and not full]
    for name, value in document.values.items():
        if name not in measurements:
            show(f"{name}: {shortened(value)}{' (stale or incomplete)' * (name in document.doubted)}")
    for name, tokens in document.tokens.items():
        show(f"{name} begins: {'|'.join(repr(token)[1:-1] for token in tokens)}")
    if (text := document.text) is not None:
        hidden = 0 if full else max(len(text) - _CHARACTERS_SHOWN, 0)
        show(
            f"\n{text[: len(text) - hidden]}"
            + f"\n... and {counted(hidden, 'character')} more, which --full shows." * bool(hidden)
        )
    for title, stretches in document.differences.items():
        if all(a == b for a, b in stretches):
            show(f"\nThe text is the same as {title}.")
            continue
        table = Table(expand=True)
        for header in ("this row", title):
            table.add_column(Text(inert(header)), ratio=1, overflow="fold")
        table.add_row(_side(stretches, 0, "[-{}-]", "red", full), _side(stretches, 1, "{{+{}+}}", "green", full))
        _console().print(table)


def _side(stretches: list[tuple[str, str]], side: int, marks: str, style: str, full: bool) -> Text:
    text = Text()
    for pair in stretches:
        own = pair[side]
        if not full and len(own) > 3 * _CONTEXT:
            own = f"{own[:_CONTEXT]} [...] {own[-_CONTEXT:]}"
        if own:
            text.append(*([inert(own)] if pair[0] == pair[1] else [inert(marks.format(own)), style]))
    return text
