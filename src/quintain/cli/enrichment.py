"""The commands that bring in values from outside, `attach` and `ask`, and those that make a child table."""

from typing import Annotated, Any

from typer import Argument, Option, Typer

import quintain
from quintain.cli import options as o
from quintain.cli.output import closing, show, show_backfilled, show_expanded, show_sample
from quintain.cli.reporting import Report, with_json
from quintain.progress import counted, listed

app = Typer()


@app.command()
@with_json
@o.including(o.file_format, o.cluster)
def attach(
    table: o.Table,
    sources: o.Inputs,
    on: Annotated[str, Option(help="The key: a column that both sides have, or several with commas between.")] = "id",
    columns: Annotated[str | None, Option(help="The columns to attach; by default all that the table lacks.")] = None,
    types: o.Types = None,
    prefix: o.Prefix = "",
    **shared: Any,
) -> Report:
    """Join columns from other files or tables to the rows with the same key."""
    shared |= {"on": o.names(on), "columns": o.names(columns), "types": o.column_types(types), "prefix": prefix}
    done = quintain.attach(table, *sources, **shared)
    yield done
    if done.matched is None:
        show(f"Nothing to attach: {listed(done.columns)} up to date at version {done.version}.")
        return
    show(f"Attached {listed(done.columns)} {closing(done)}")
    unknown = f"{counted(done.unknown or 0, 'key')} of the sources unknown to the table"
    show(f"{counted(done.matched, 'row')} matched, {done.unmatched:,} left null, and {unknown}.")


@app.command()
@with_json
@o.including(o.row_filter, o.cluster)
def ask(
    table: o.Table,
    name: o.NewColumn,
    prompt: Annotated[str, Option(help='Names columns in braces, as in "Rate this: {text}".')],
    model: Annotated[str, Option(help="The model's name on the server.")],
    base_url: Annotated[str, Option(help="An OpenAI-compatible server. A key comes from OPENAI_API_KEY.")],
    choices: Annotated[str | None, Option(help="The answers to choose from, with commas between.")] = None,
    schema: Annotated[str | None, Option(metavar="FILE", help="A JSON Schema for the answer.")] = None,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    temperature: float = 0,
    max_tokens: Annotated[int, Option(help="The most tokens in an answer. A longer one is null.")] = 1024,
    max_chars: Annotated[int, Option(help="Each column's value is cut after this many characters.")] = 16_000,
    concurrency: Annotated[int, Option(help="The most requests at once, over all workers.")] = 32,
    rate_limit: Annotated[float | None, Option(help="The most requests a second, over all workers.")] = None,
    retries: Annotated[int, Option(help="How often to repeat a request that fails.")] = 6,
    timeout: o.Timeout = 600,
    sample: Annotated[int | None, Option(help="Show so many answers, estimate the cost, and write nothing.")] = None,
    **shared: Any,
) -> Report:
    """Write a column of a language model's answers to a prompt."""
    done = quintain.ask(**{key: value for key, value in locals().items() if key != "shared"}, **shared)
    yield done
    show_backfilled(done) if done.sample is None else show_sample(done.sample)


def child_table(
    out: Annotated[
        str, Option("--out", "-o", metavar="CHILD", help="The child table, which is made if need be.")
    ] = ...,  # type: ignore[assignment]
    columns: Annotated[str, Option(help="The parent's columns to copy, with commas between.", show_default=False)] = "",
    where: Annotated[str | None, Option(help="A SQL filter. Only these rows have children.")] = None,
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
    text_column: o.TextColumn = "text",
    **shared: Any,
) -> Report:
    """Cut each text into chunks at paragraph or sentence ends, in a child table."""
    done = quintain.chunk(table, tokens=tokens, overlap=overlap, tokenizer=tokenizer, text_column=text_column, **shared)
    yield done
    show_expanded(done, shared["out"])
