"""The commands for raw crawl text, and the one that hands rows to other tools."""

from typing import Annotated

from typer import Option, Typer

import quintain
from quintain import commands
from quintain.cli import options as o
from quintain.cli.output import show, show_table
from quintain.progress import counted, duration

app = Typer()

_LANGUAGES_SHOWN = 20


@app.command()
def language(
    table: o.Table,
    where: o.Where = None,
    text_column: o.TextColumn = "text",
    prefix: o.Prefix = "",
    workers: o.Workers = None,
    address: o.Address = None,
) -> None:
    """Write each text's language, and how sure that is."""
    done = quintain.language(
        table, where=where, text_column=text_column, prefix=prefix, workers=workers, address=address
    )
    rows, found = sum(done.documents.values()), list(done.documents.items())
    show(f"Found the language of {counted(rows, 'row')} in {duration(done.seconds)}. Now at version {done.version}.")
    if rest := found[_LANGUAGES_SHOWN:]:
        found[_LANGUAGES_SHOWN:] = [(f"{len(rest)} more", sum(count for _, count in rest))]
    show_table(["language", "documents", "of rows"], ([code, f"{n:,}", f"{n / rows:.2%}"] for code, n in found))


@app.command()
def clean(
    table: o.Table,
    c4: Annotated[bool, Option(help="Remove the lines that C4's rules set aside.")] = True,
    repeated_lines: Annotated[
        int | None, Option(metavar="N", help="Remove the lines that N or more different documents have.")
    ] = None,
    emails: Annotated[bool, Option(help="Replace email addresses.")] = True,
    ips: Annotated[bool, Option(help="Replace public IP addresses.")] = True,
    crlf: Annotated[bool | None, Option(help="Turn CRLF into LF; on, unless the column was made without.")] = None,
    where: o.Where = None,
    text_column: o.TextColumn = "text",
    prefix: o.Prefix = "",
    workers: o.Workers = None,
    address: o.Address = None,
) -> None:
    """Write clean_text: the text without boilerplate lines and addresses."""
    done = quintain.clean(
        table,
        c4=c4,
        repeated_lines=repeated_lines,
        emails=emails,
        ips=ips,
        crlf=crlf,
        where=where,
        text_column=text_column,
        prefix=prefix,
        workers=workers,
        address=address,
    )
    show(f"Cleaned {counted(done.rows, 'row')} in {duration(done.seconds)}. Nothing is left of {done.emptied:,}.")
    rows = ([name, f"{count:,}", f"{documents:,}"] for name, (count, documents) in done.removed.items())
    show_table(["column", "sum", "documents"], rows)
    show(f"Later steps read it with: {commands.flags(text_column=f'{prefix}clean_text')}")


@app.command()
def export(
    table: o.Table,
    out: Annotated[str, Option("--out", "-o", metavar="DIR", help="A new or empty folder: a path or s3://...")],
    format: Annotated[str, Option(help="parquet, jsonl or megatron.")] = "parquet",
    where: Annotated[str | None, Option(help="A SQL filter for the rows to write.")] = None,
    columns: Annotated[str | None, Option(help="The columns to write, with commas between.")] = None,
    shard_size: Annotated[str, Option(help="A number of rows, or a size before compression.")] = "256MB",
    shuffle: Annotated[bool, Option("--shuffle", help="Write the rows in a random order.")] = False,
    seed: Annotated[int, Option(help="For --shuffle.")] = 0,
    eos_id: Annotated[int | None, Option(help="For Megatron, if the column records no end-of-text token.")] = None,
    version: o.Version = None,
    workers: o.Workers = None,
    address: o.Address = None,
) -> None:
    """Write rows as Parquet, JSON Lines or Megatron files."""
    done = quintain.export(
        table,
        out,
        format=format,
        where=where,
        columns=o.names(columns),
        shard_size=shard_size,
        shuffle=shuffle,
        seed=seed,
        eos_id=eos_id,
        version=o.version(version),
        workers=workers,
        address=address,
    )
    held = counted(done.rows, "row") + ("" if done.tokens is None else f" and {counted(done.tokens, 'token')}")
    files = counted(len(done.files), "file")
    show(f"{out} holds {held} of version {done.version}, in {files}. It took {duration(done.seconds)}.")
