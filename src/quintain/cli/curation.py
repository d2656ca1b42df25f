"""The commands that flag rows."""

from typing import Annotated, Any

from typer import Argument, Option, Typer

import quintain
from quintain.cli import options as o
from quintain.cli.output import show, show_flagged, show_ingested
from quintain.cli.reporting import Report, with_json
from quintain.progress import counted, duration

app = Typer()

_LEFT_OUT = "Readers such as train and export leave flagged rows out."


def dedup_rules(
    threshold: Annotated[float | None, Option(help="The lowest Jaccard similarity to match; 0.75 by default.")] = None,
    keep: Annotated[str | None, Option(help='Which of the best copies survives, such as "score DESC".')] = None,
    by: Annotated[list[str] | None, Option(metavar="COLUMN", help="Match only rows with the same value here.")] = None,
) -> dict[str, Any]:
    return {**locals(), "by": by or ()}


@app.command()
@with_json
@o.including(dedup_rules, o.row_filter, o.text_columns, o.cluster)
def dedup(
    table: o.Table,
    near: Annotated[bool, Option("--near", help="Match similar texts too, by MinHash.")] = False,
    **shared: Any,
) -> Report:
    """Flag duplicates with is_dup, and name the row that survives in dup_of."""
    done = quintain.dedup(table, near=near, **shared)
    yield done
    show_flagged(done, "duplicate", with_filter=False)
    show(_LEFT_OUT)


@app.command()
@with_json
@o.from_text
def quality(table: o.Table, **shared: Any) -> Report:
    """Judge each text by the Gopher, FineWeb and C4 rules, which assume English."""
    done = quintain.quality(table, **shared)
    yield done
    show_flagged(done, "low-quality document")


@app.command()
@with_json
@o.including(o.file_format, o.row_filter, o.text_columns, o.cluster)
def decontaminate(
    table: o.Table,
    eval_files: Annotated[list[str], Argument(metavar="EVAL_FILE...", help="In any format that ingest reads.")],
    ngram: Annotated[int, Option(help="How many words in a row of a long example must be shared.")] = 13,
    eval_column: Annotated[
        list[str] | None, Option(metavar="COLUMN", help="What to match; by default every column of text.")
    ] = None,
    **shared: Any,
) -> Report:
    """Flag the documents that quote an evaluation example. New sets add to the earlier ones."""
    done = quintain.decontaminate(table, *eval_files, ngram=ngram, eval_columns=eval_column or (), **shared)
    yield done
    show_flagged(done, "contaminated document", with_filter=False)
    show(_LEFT_OUT)


@app.command()
@with_json
@o.including(dedup_rules, o.ingested_rows, o.file_format, o.cluster)
def prepare(table: o.Table, sources: o.Inputs, tokenizer: o.ColumnsTokenizer = None, **shared: Any) -> Report:
    """Run ingest, dedup --near, quality and tokenize, with one pass over the text."""
    done = quintain.prepare(table, *sources, tokenizer=tokenizer, **shared)
    yield done
    show_ingested(done.ingested, table)
    show_flagged(done.duplicates, "duplicate", with_filter=False)
    show_flagged(done.quality, "low-quality document", with_filter=False)
    left = f"{counted(done.rows, 'document')} and {counted(done.tokens, 'token')}"
    show(f"Prepared in {duration(done.seconds)}. {_LEFT_OUT}")
    show(f"The quality rules apply only if you filter by them. This filter leaves {left}: {done.quality.filter}")
