"""The commands that use a trained model, or look into its run."""

import json
from dataclasses import asdict
from typing import Annotated

from typer import Argument, Option, Typer

from quintain.cli.output import cell, show, show_table
from quintain.errors import QuintainError
from quintain.progress import counted, say

app = Typer()

Model = Annotated[str, Argument(metavar="DIR", help="A run, one of its checkpoints, or a Hugging Face GPT-2.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


@app.command()
def generate(
    run: Model,
    prompt: Annotated[str, Argument(metavar="PROMPT")],
    tokens: Annotated[int, Option(help="The most tokens to add.")] = 64,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int, Option(help="Sample among this many likeliest tokens.")] = 50,
    seed: int = 0,
) -> None:
    """Continue a prompt with a trained model."""
    from quintain.training.saved.generate import generate

    show(generate(run, prompt, tokens=tokens, temperature=temperature, top_k=top_k, seed=seed))


@app.command("eval")
def evaluate(
    run: Model,
    lambada: Annotated[str | None, Option(metavar="FILE", help="OpenAI's LAMBADA test set, local or remote.")] = None,
    as_json: Json = False,
) -> None:
    """Give a model's validation loss, and its score on LAMBADA."""
    from quintain.training.saved import evaluation, models

    passages, model = evaluation.read_passages(lambada) if lambada else None, models.load(run)
    loss = evaluation.validation_loss(model)
    if loss is None and not passages:
        raise QuintainError(f"{run} has no held-out documents, so there is nothing to measure. Pass --lambada FILE.")
    score = evaluation.lambada(model, passages) if passages else None
    step = model.checkpoint["step"]
    if as_json:
        return show(json.dumps({"step": step, "val_loss": loss, "lambada": score and asdict(score)}))
    if loss is not None:
        show(f"Validation loss at step {step:,}: {loss:.4f}")
    if score is None:
        return say("For LAMBADA too, pass --lambada FILE.")
    passed = f"accuracy {score.accuracy:.2%}, perplexity {score.perplexity:.2f}"
    return show(f"LAMBADA, {counted(score.passages, 'passage')}: {passed}")


@app.command()
def export_model(run: Model, out: Annotated[str, Option("-o", "--out", metavar="DIR", help="A new folder.")]) -> None:
    """Write a model and its tokenizer as a folder that transformers loads."""
    from quintain.training.saved.models import export_model

    show(f"Wrote {', '.join(export_model(run, out))} in {out}.")


@app.command()
def trace(
    run: Annotated[str, Argument(metavar="DIR", help="The --out of a training run.")],
    step: Annotated[int, Argument(metavar="STEP", help="As in metrics.jsonl, from 1.")],
    as_json: Json = False,
) -> None:
    """List the documents of one step, to explain a spike in the loss."""
    from quintain.training.runs.trace import trace

    records = trace(run, step)
    if as_json:
        return show(json.dumps(records, default=str))
    columns = ["row", "table", "id", "first_token", "tokens", "text"]
    if len({record["table"] for record in records}) == 1:
        columns.remove("table")
    if all(record["id"] is None for record in records):
        columns[columns.index("id")] = "position"
    rows = ([cell(each[name], 60 if name == "text" else 500) for name in columns] for each in records)
    return show_table(columns, rows)
