"""The commands that make rows and columns. Each imports what it runs only when it runs, to keep --help quick."""

from typing import Annotated

from typer import Argument, Option, Typer

import quintain
from quintain.cli import options as o
from quintain.cli.output import cell, show_backfilled, show_ingested, show_table

app = Typer()


@app.command()
def ingest(
    table: o.Table,
    sources: o.Sources,
    text_column: o.SourceText = None,
    id_column: o.SourceId = None,
    columns: o.Columns = None,
    limit: o.Limit = None,
    on_error: o.OnBadInput = "raise",
    format: o.Format = None,
    encoding: o.Encoding = "utf-8",
    delimiter: o.Delimiter = None,
    quotes: o.Quotes = None,
    skip_lines: o.SkipLines = 0,
    column_names: o.ColumnNames = None,
    types: o.Types = None,
    workers: o.Workers = None,
    address: o.Address = None,
) -> None:
    """Add files to a table as rows, each with an id and its source_file."""
    done = quintain.ingest(
        table,
        *sources,
        text_column=text_column,
        id_column=id_column,
        columns=o.names(columns),
        limit=limit,
        on_error=on_error,
        format=format,
        encoding=encoding,
        delimiter=delimiter,
        quotes=quotes,
        skip_lines=skip_lines,
        column_names=o.names(column_names),
        types=o.types(types),
        workers=workers,
        address=address,
    )
    show_ingested(done, table)


@app.command()
def backfill(
    table: o.Table,
    udfs: Annotated[
        list[str], Argument(metavar="FILE.py[:NAME]...", help="A file's UDFs, one of them, or MODULE:NAME.")
    ],
    where: o.Where = None,
    on_error: o.OnFailedRow = "raise",
    timeout: Annotated[float, Option(help="Seconds after which one call counts as hung; 0 for never.")] = 600,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would run and why.")] = False,
    sample: Annotated[int | None, Option(help="Show the results for so many rows, and write nothing.")] = None,
    workers: o.Workers = None,
    address: o.Address = None,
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
def tokenize(
    table: o.Table,
    tokenizer: o.Tokenizer = "gpt2",
    text_column: o.TextColumn = "text",
    chat: Annotated[bool, Option("--chat", help="Read conversations, and mark their answers.")] = False,
    chat_template: Annotated[str | None, Option(help="chatml or a Jinja file, in place of the tokenizer's.")] = None,
    image_tokens: Annotated[int, Option(help="The placeholder tokens that stand for one image.")] = 64,
    prefix: o.Prefix = "",
    where: o.Where = None,
    on_error: o.OnFailedRow = "raise",
    workers: o.Workers = None,
    address: o.Address = None,
) -> None:
    """Write each text's token ids as input_ids, and their number as n_tokens."""
    show_backfilled(
        quintain.tokenize(
            table,
            tokenizer,
            text_column=text_column,
            chat=chat,
            chat_template=chat_template,
            image_tokens=image_tokens,
            prefix=prefix,
            where=where,
            on_error=on_error,
            workers=workers,
            address=address,
        )
    )


@app.command()
def embed(
    table: o.Table,
    model: Annotated[str, Option(help="A sentence-transformers model.")] = "sentence-transformers/all-MiniLM-L6-v2",
    text_column: o.TextColumn = "text",
    prefix: o.Prefix = "",
    where: o.Where = None,
    workers: o.Workers = None,
    address: o.Address = None,
) -> None:
    """Write each text's vector as embedding, for searches by meaning."""
    show_backfilled(quintain.embed(**locals()))


@app.command()
def derive(
    table: o.Table,
    name: Annotated[str, Argument(metavar="NAME", help="The new column's.")],
    expression: Annotated[str, Argument(metavar="EXPRESSION", help='SQL, such as "n_chars / n_tokens".')],
    where: o.Where = None,
    workers: o.Workers = None,
    address: o.Address = None,
) -> None:
    """Write a column from a SQL expression over each row's other columns."""
    show_backfilled(quintain.derive(**locals()))
