"""The commands that flag rows."""

from typing import Annotated

from typer import Argument, Option, Typer

import quintain
from quintain.cli import options as o
from quintain.cli.output import show, show_flagged, show_ingested
from quintain.progress import counted, duration

app = Typer()

Threshold = Annotated[float | None, Option(help="The least Jaccard similarity of near duplicates; 0.75 by default.")]
Keep = Annotated[str | None, Option(help='Which row survives, such as "score DESC". By default, the first.')]
By = Annotated[list[str] | None, Option(metavar="COLUMN", help="Match only rows with the same value here.")]


@app.command()
def dedup(
    table: o.Table,
    near: Annotated[bool, Option("--near", help="Match similar texts too, by MinHash.")] = False,
    threshold: Threshold = None,
    keep: Keep = None,
    by: By = None,
    where: o.Where = None,
    text_column: o.TextColumn = "text",
    prefix: o.Prefix = "",
    workers: o.Workers = None,
    address: o.Address = None,
) -> None:
    """Flag duplicates with is_dup, and name the row that survives in dup_of."""
    done = quintain.dedup(
        table,
        near=near,
        threshold=threshold,
        keep=keep,
        by=by or (),
        where=where,
        text_column=text_column,
        prefix=prefix,
        workers=workers,
        address=address,
    )
    show_flagged(done, "duplicate")


@app.command()
def quality(
    table: o.Table,
    where: o.Where = None,
    text_column: o.TextColumn = "text",
    prefix: o.Prefix = "",
    workers: o.Workers = None,
    address: o.Address = None,
) -> None:
    """Judge each text by the Gopher, FineWeb and C4 rules, which assume English."""
    done = quintain.quality(
        table, where=where, text_column=text_column, prefix=prefix, workers=workers, address=address
    )
    show_flagged(done, "low-quality document")


@app.command()
def decontaminate(
    table: o.Table,
    eval_files: Annotated[list[str], Argument(metavar="EVAL_FILE...", help="In any format that ingest reads.")],
    ngram: Annotated[int, Option(help="How many words in a row must be shared.")] = 13,
    eval_column: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="What to match; by default `text`, or else all text.")
    ] = None,
    format: o.Format = None,
    encoding: o.Encoding = "utf-8",
    delimiter: o.Delimiter = None,
    quotes: o.Quotes = None,
    skip_lines: o.SkipLines = 0,
    column_names: o.ColumnNames = None,
    where: o.Where = None,
    text_column: o.TextColumn = "text",
    prefix: o.Prefix = "",
    workers: o.Workers = None,
    address: o.Address = None,
) -> None:
    """Flag the documents that share a run of words with an evaluation example."""
    done = quintain.decontaminate(
        table,
        *eval_files,
        ngram=ngram,
        eval_columns=eval_column or (),
        format=format,
        encoding=encoding,
        delimiter=delimiter,
        quotes=quotes,
        skip_lines=skip_lines,
        column_names=o.names(column_names),
        where=where,
        text_column=text_column,
        prefix=prefix,
        workers=workers,
        address=address,
    )
    show_flagged(done, "contaminated document")


@app.command()
def prepare(
    table: o.Table,
    sources: o.Sources,
    tokenizer: o.Tokenizer = "gpt2",
    threshold: Threshold = None,
    keep: Keep = None,
    by: By = None,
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
    """Run ingest, dedup --near, quality and tokenize, with one pass over the text."""
    done = quintain.prepare(
        table,
        *sources,
        tokenizer=tokenizer,
        threshold=threshold,
        keep=keep,
        by=by or (),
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
    show_ingested(done.ingested, table)
    show_flagged(done.duplicates, "duplicate", with_filter=False)
    show_flagged(done.quality, "low-quality document", with_filter=False)
    left = f"{counted(done.rows, 'document')} and {counted(done.tokens, 'token')}"
    show(f"Prepared in {duration(done.seconds)}. This filter leaves {left}: {done.filter}")
