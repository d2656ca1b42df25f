"""The commands that make rows and columns. Each imports what it runs only when it runs, to keep --help quick."""

from typing import Annotated

from typer import Argument, Option, Typer

import quintain
from quintain.cli.options import Address, Prefix, Table, TextColumn, Where, Workers
from quintain.cli.output import cell, show, show_backfilled, show_table
from quintain.progress import counted, duration

app = Typer()


@app.command()
def ingest(
    table: Table,
    sources: Annotated[
        list[str],
        Argument(metavar="SOURCE...", help="Files, folders and globs: local, s3:// or hf://datasets/..."),
    ],
    text_column: Annotated[str | None, Option(help="The column to store as `text`.")] = None,
    id_column: Annotated[str | None, Option(help="The column to store as `id`.")] = None,
    columns: Annotated[str | None, Option(help="The other columns to keep, with commas between.")] = None,
    limit: Annotated[int | None, Option(help="Take only the first so many rows of these sources.")] = None,
    on_error: Annotated[str, Option(help="raise, or skip broken lines and files and list them.")] = "raise",
    format: Annotated[
        str | None, Option(help="parquet, arrow, json, csv, tsv or text, if the names don't say.")
    ] = None,
    encoding: Annotated[str, Option(help="Of JSON, CSV and text files.")] = "utf-8",
    delimiter: Annotated[str | None, Option(help="What parts the cells of CSV. Found from the header.")] = None,
    quotes: Annotated[bool, Option(help="Whether double quotes enclose the cells of CSV and TSV.")] = True,
    skip_lines: Annotated[int, Option(help="The lines above the header of CSV and TSV.")] = 0,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Add files to a table as rows, each with an id and its source_file."""
    done = quintain.ingest(
        table,
        *sources,
        text_column=text_column,
        id_column=id_column,
        columns=None if columns is None else [name.strip() for name in columns.split(",") if name.strip()],
        limit=limit,
        on_error=on_error,
        format=format,
        encoding=encoding,
        delimiter=delimiter and delimiter.replace("\\t", "\t"),
        quotes=quotes,
        skip_lines=skip_lines,
        workers=workers,
        address=address,
    )
    if done.rows:
        added = f"{counted(done.rows, 'row')} from {counted(done.files, 'file')}"
        show(f"Added {added} in {duration(done.seconds)}. Now at version {done.version}.")
    else:
        show(f"Nothing new to add: {table} stays at version {done.version}.")


@app.command()
def backfill(
    table: Table,
    udfs: Annotated[
        list[str], Argument(metavar="FILE.py[:NAME]...", help="A file's UDFs, one of them, or MODULE:NAME.")
    ],
    where: Where = None,
    on_error: Annotated[str, Option(help="raise, or null to record failed rows and go on.")] = "raise",
    timeout: Annotated[float, Option(help="Seconds after which one call counts as hung; 0 for never.")] = 600,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would run and why.")] = False,
    sample: Annotated[int | None, Option(help="Show the results for so many rows, and write nothing.")] = None,
    workers: Workers = None,
    address: Address = None,
    wait: Annotated[float, Option(help="Seconds to wait for a node with the UDFs' resources.")] = 600,
) -> None:
    """Compute your own UDFs' columns, wherever they are missing or stale."""
    done = quintain.backfill(
        table,
        *udfs,
        where=where,
        on_error=on_error,
        timeout=timeout,
        dry_run=dry_run,
        sample=sample,
        workers=workers,
        address=address,
        wait=wait,
    )
    if done.sample is not None:
        show_table(
            done.sample.column_names,
            ([cell(value) for value in row.values()] for row in done.sample.to_pylist()),
        )
    elif not dry_run:
        show_backfilled(done)


@app.command()
def dedup(
    table: Table,
    text_column: TextColumn = "text",
    prefix: Prefix = "",
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Flag exact duplicates with is_dup and dup_of. The first row of each text survives."""
    done = quintain.dedup(table, text_column=text_column, prefix=prefix, workers=workers, address=address)
    show(
        f"Flagged {counted(done.duplicates, 'duplicate')} among {counted(done.rows, 'row')} in "
        f"{duration(done.seconds)}. To leave them out, filter with: NOT {prefix}is_dup"
    )


@app.command()
def tokenize(
    table: Table,
    tokenizer: Annotated[
        str, Option(help="gpt2, a tiktoken encoding, a Hugging Face name or a tokenizer.json.")
    ] = "gpt2",
    text_column: TextColumn = "text",
    prefix: Prefix = "",
    where: Where = None,
    workers: Workers = None,
    address: Address = None,
) -> None:
    """Write each text's token ids as input_ids, and their number as n_tokens."""
    show_backfilled(
        quintain.tokenize(
            table,
            tokenizer,
            text_column=text_column,
            prefix=prefix,
            where=where,
            workers=workers,
            address=address,
        )
    )
