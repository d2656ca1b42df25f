"""The commands that add rows and columns. Each imports its implementation only when it runs, to keep --help quick."""

from typing import Annotated, Any

from typer import Argument, Option, Typer

import quintain
from quintain.cli import options as o
from quintain.cli.output import show_backfilled, show_ingested, show_sample
from quintain.cli.reporting import Report, with_json

app = Typer()


@app.command()
@with_json
@o.including(o.ingested_rows, o.file_format, o.cluster)
def ingest(table: o.Table, sources: o.Inputs, **shared: Any) -> Report:
    """Add files to a table as rows, each with an id and its source_file."""
    done = quintain.ingest(table, *sources, **shared)
    yield done
    show_ingested(done, table)


@app.command()
@with_json
@o.including(o.row_filter, o.cluster)
def backfill(
    table: o.Table,
    udfs: Annotated[
        list[str], Argument(metavar="FILE.py[:NAME]...", help="A file's UDFs, one of them, or MODULE:NAME.")
    ],
    on_error: o.OnFailedRow = "raise",
    timeout: o.Timeout = 600,
    dry_run: o.DryRun = False,
    sample: Annotated[int | None, Option(help="Show the results for so many rows, and write nothing.")] = None,
    **shared: Any,
) -> Report:
    """Compute your own UDFs' columns, wherever they are missing or stale."""
    done = quintain.backfill(table, *udfs, on_error=on_error, timeout=timeout, dry_run=dry_run, sample=sample, **shared)
    yield done
    if done.sample is not None:
        show_sample(done.sample)
    elif not dry_run:
        show_backfilled(done)


@app.command()
@with_json
@o.including(o.row_filter, o.cluster)
def tokenize(
    table: o.Table,
    tokenizer: o.ColumnsTokenizer = None,
    text_column: Annotated[str | None, Option(help="The column to read, if not the text or its last edit.")] = None,
    prefix: o.Prefix = "",
    chat: Annotated[bool, Option("--chat", help="Read conversations, and mark their answers.")] = False,
    chat_template: Annotated[str | None, Option(help="chatml or a Jinja file, in place of the tokenizer's.")] = None,
    image_tokens: Annotated[int, Option(help="The placeholder tokens that stand for one image.")] = 64,
    on_error: o.OnFailedRow = "raise",
    **shared: Any,
) -> Report:
    """Write each text's token ids as input_ids, and their number as n_tokens."""
    done = quintain.tokenize(
        table,
        tokenizer,
        text_column=text_column,
        prefix=prefix,
        chat=chat,
        chat_template=chat_template,
        image_tokens=image_tokens,
        on_error=on_error,
        **shared,
    )
    yield done
    show_backfilled(done)


@app.command()
@with_json
@o.from_text
def embed(
    table: o.Table,
    model: Annotated[str, Option(help="A sentence-transformers model.")] = "sentence-transformers/all-MiniLM-L6-v2",
    **shared: Any,
) -> Report:
    """Write each text's vector as embedding, for searches by meaning."""
    done = quintain.embed(table, model, **shared)
    yield done
    show_backfilled(done)


@app.command()
@with_json
@o.including(o.row_filter, o.cluster)
def derive(
    table: o.Table,
    name: o.NewColumn,
    expression: Annotated[str, Argument(metavar="EXPRESSION", help='SQL, such as "n_chars / n_tokens".')],
    **shared: Any,
) -> Report:
    """Write a column from a SQL expression over other columns, windows included."""
    done = quintain.derive(table, name, expression, **shared)
    yield done
    show_backfilled(done)
