"""The commands that fit a classifier, and score a table with one."""

from typing import Annotated, Any

from typer import Argument, Option, Typer

import quintain
from quintain import commands
from quintain.cli import options as o
from quintain.cli.output import cell, show, show_backfilled, show_table
from quintain.cli.reporting import Report, with_json
from quintain.progress import counted, duration

app = Typer()

_FIGURES = {
    "number": "Spearman {spearman:.3f}, mean absolute error {mean_absolute_error:.3g} (the median's: {baseline:.3g})",
    "boolean": "AUC {auc:.3f}, accuracy {accuracy:.1%} (the commoner label's: {baseline:.1%})",
    "class": "accuracy {accuracy:.1%} (the commonest label's: {baseline:.1%})",
}


@app.command()
@with_json
def fit_classifier(
    table: o.Table,
    label: Annotated[str, Option(metavar="SQL", help="What to predict, such as score or \"source = 'wiki'\".")],
    out: Annotated[str, Option("--out", "-o", metavar="MODEL", help="The file to write: a path or s3://...")],
    text_column: o.TextColumn = "text",
    where: o.Where = None,
    max_rows: Annotated[int, Option(help="Of more labelled rows than this, use a sample.")] = 100_000,
    seed: Annotated[int, Option(help="For that sample, and the rows to hold out.")] = 0,
) -> Report:
    """Learn to predict a number, a boolean or a class from the text."""
    done = quintain.fit_classifier(**locals())
    yield done
    show(f"On {counted(done.held_out, 'held-out row')}: {_FIGURES[done.kind].format(**done.figures)}")
    if done.classes:
        rows = [
            [cell(name, 40), f"{count:,}", "-" if right is None else f"{right:.1%}", ", ".join(done.words[name])]
            for name, (count, right) in done.classes.items()
        ]
        show_table(["label", "held out", "accuracy", "words that weigh most"], rows)
    else:
        show("\n".join(f"Words for a {name} value: {', '.join(words)}" for name, words in done.words.items()))
    fitted = f"Fitted on all {counted(done.rows, 'row')} in {duration(done.seconds)}"
    show(f"{fitted}. Use it with: {commands.shell('classify', table, out, name='NAME', text_column=text_column)}")


@app.command()
@with_json
@o.including(o.row_filter, o.cluster)
def classify(
    table: o.Table,
    model: Annotated[
        str, Argument(metavar="MODEL", help="A file from fit-classifier or fastText, or a Hugging Face classifier.")
    ],
    name: Annotated[str, Option(help="The name of the new column.")] = "score",
    probability_of: Annotated[str | None, Option(metavar="CLASS", help="Write only this class's probability.")] = None,
    text_column: o.TextColumn = "text",
    **shared: Any,
) -> Report:
    """Write each text's score or class, by a model."""
    options = {"name": name, "probability_of": probability_of, "text_column": text_column}
    done = quintain.classify(table, model, **options, **shared)  # type: ignore[arg-type]
    yield done
    show_backfilled(done)
