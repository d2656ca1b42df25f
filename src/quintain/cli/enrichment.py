"""The commands that bring in values from outside: `attach` and `ask`."""

from typing import Annotated, Any

from typer import Option, Typer

import quintain
from quintain.cli import options as o
from quintain.cli.output import closing, show, show_backfilled, show_sample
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
    replace: o.Replace = False,
    min_match: Annotated[float, Option(help="The least share of the keys, or of the rows, that must match.")] = 0.05,
    **shared: Any,
) -> Report:
    """Join columns from other files or tables to the rows with the same key."""
    shared |= {"on": o.names(on), "columns": o.names(columns), "types": o.column_types(types), "prefix": prefix}
    done = quintain.attach(table, *sources, replace=replace, min_match=min_match, **shared)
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
    max_tokens: Annotated[int, Option(help="The most tokens in an answer and its reasoning. More gives null.")] = 1024,
    extra_body: Annotated[
        str | None, Option(metavar="JSON", help='Further fields of each request, such as {"reasoning_effort": "low"}.')
    ] = None,
    max_chars: Annotated[
        int | None, Option(help="Cut each value after this many characters. By default a row with over 16,000 is null.")
    ] = None,
    cut: Annotated[bool | None, Option(help="Whether to ask about the start of a value that is too long.")] = None,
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
