"""The commands that take the corpus out of a table: to files with `export`, or to a child table."""

from typing import Annotated, Any

from typer import Argument, Option, Typer

import quintain
from quintain.cli import options as o
from quintain.cli.output import show, show_expanded
from quintain.cli.reporting import Report, with_json
from quintain.progress import counted, duration

app = Typer()


@app.command()
@with_json
@o.including(o.cluster)
def export(
    table: o.Table,
    out: Annotated[str, Option("--out", "-o", metavar="DIR", help="A new or empty folder: a path or s3://...")],
    format: Annotated[str, Option(help="parquet, jsonl or megatron.")] = "parquet",
    where: o.Where = None,
    keep_flagged: o.KeepFlagged = False,
    columns: Annotated[
        str | None, Option(help='The columns to write as they are, such as "id,clean_text AS text".')
    ] = None,
    shard_size: Annotated[str, Option(help="A number of rows, or a size before compression.")] = "256MB",
    shuffle: Annotated[bool, Option("--shuffle", help="Write the rows in a random order.")] = False,
    seed: Annotated[int, Option(help="For --shuffle, --repeat and --mix.")] = 0,
    repeat: o.Repeat = None,
    mix: o.Mix = None,
    tokens: Annotated[float | None, Option(help="The size of a mixture, such as 2e9.")] = None,
    eos_id: Annotated[int | None, Option(help="For Megatron, if the column records no end-of-text token.")] = None,
    card: Annotated[bool, Option("--card", help="Name the dataset card README.md, for the Hub.")] = False,
    recipe: Annotated[bool, Option("--recipe", help="Add the job that rebuilds the table, with its paths.")] = False,
    version: o.Version = None,
    **shared: Any,
) -> Report:
    """Write the corpus as Parquet, JSON Lines or Megatron files."""
    given = {
        **locals(),
        "columns": o.names(columns),
        "version": o.version(version),
        "tokens": tokens and o.token_count(tokens),
    }
    del given["mix"], given["shared"]
    done = quintain.export(**{**given, "table": o.sources(table, mix) if mix else table}, **shared)
    yield done
    held = counted(done.rows, "row") + ("" if done.tokens is None else f" and {counted(done.tokens, 'token')}")
    files = counted(len(done.files), "file")
    show(f"{out} holds {held} of version {done.version}, in {files}. It took {duration(done.seconds)}.")


def child_table(
    out: Annotated[
        str, Option("--out", "-o", metavar="CHILD", help="The child table, which is made if need be.")
    ] = ...,  # type: ignore[assignment]
    columns: Annotated[str, Option(help="The parent's columns to copy, with commas between.", show_default=False)] = "",
    where: Annotated[str | None, Option(help="A SQL filter. Only these rows have children.")] = None,
    keep_flagged: o.KeepFlagged = False,
    text_column: Annotated[str | None, Option(help="The column to read, if not the text or its last edit.")] = None,
    replace: o.Replace = False,
) -> dict[str, Any]:
    return {**locals(), "columns": o.names(columns)}


@app.command()
@with_json
@o.including(child_table, o.cluster)
def expand(
    table: o.Table,
    udf: Annotated[str, Argument(metavar="FILE.py[:NAME]", help="A UDF that yields a value for each child.")],
    timeout: o.Timeout = 600,
    **shared: Any,
) -> Report:
    """Write the rows that your UDF yields to a child table, and keep that up to date."""
    done = quintain.expand(table, udf, timeout=timeout, **shared)
    yield done
    show_expanded(done, shared["out"])


@app.command()
@with_json
@o.including(child_table, o.cluster)
def chunk(
    table: o.Table,
    tokens: Annotated[int, Option(help="The most tokens in a chunk.")] = 512,
    overlap: Annotated[int, Option(help="About how many tokens of a chunk's end begin the next one too.")] = 0,
    tokenizer: o.Tokenizer = "gpt2",
    **shared: Any,
) -> Report:
    """Cut each text into chunks at paragraph or sentence ends, in a child table."""
    done = quintain.chunk(table, tokens=tokens, overlap=overlap, tokenizer=tokenizer, **shared)
    yield done
    show_expanded(done, shared["out"])
