"""`evaluate`: measures a saved model."""

import os
from dataclasses import dataclass, replace

from quintain.errors import QuintainError
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location
from quintain.training.evaluation import sets
from quintain.training.evaluation.measures import ChoiceScore, Evaluator, Lambada, TextScore
from quintain.training.gpt.hardware import best_device
from quintain.training.gpt.step import Trainer
from quintain.training.runs import data
from quintain.training.saved import models


@dataclass(frozen=True)
class Evaluated:
    step: int
    # On the run's own validation set. It is measured only if no text and no choices are given.
    val_loss: float | None
    lambada: Lambada | None
    text: TextScore | None
    choices: ChoiceScore | None


def evaluate(
    run: Location,
    *,
    table: Location | None = None,
    where: str | None = None,
    version: int | str | None = None,
    text: Location | None = None,
    text_column: str = "text",
    choices: Location | None = None,
    lambada: Location | None = None,
) -> Evaluated:
    """Measure a model as lm-evaluation-harness does, on this machine, and on its GPU if it has one.

    Args:
        run: A run, one of its checkpoints, or a Hugging Face GPT-2.
        table, where, version: The rows of a Lance table to give the loss and the bits per byte for.
        text: A file of texts, in any format that `ingest` reads, in place of a table.
        text_column: The column to read in either.
        choices: A file of multiple-choice questions, each with a `query`, `choices` and `gold`.
        lambada: OpenAI's LAMBADA test set.
    """
    if table and not text and os.path.isfile(table):
        table, text = None, table
    if (table and text) or (not table and (where or version is not None)):
        raise QuintainError("Give either --text, or --table with any --where and --version.")
    passages = sets.read_passages(lambada) if lambada else None
    questions = sets.read_questions(choices) if choices else None
    count, texts = sets.table_texts(Snapshot(table, version), text_column, where) if table else (0, None)
    if text:
        count, texts = len(listed := sets.read_texts(text, text_column)), iter(listed)
    evaluator = Evaluator(saved := models.load(run), best_device())
    loss = None if texts or questions else _validation_loss(saved)
    if loss is None and not (passages or texts or questions):
        raise QuintainError(
            f"{os.fspath(run)} has no held-out documents, so there is nothing to measure. Pass --table, --text, "
            "--choices or --lambada FILE."
        )
    return Evaluated(
        saved.checkpoint["step"],
        loss,
        evaluator.lambada(passages) if passages else None,
        evaluator.texts(texts, count) if texts else None,
        evaluator.choices(questions) if questions else None,
    )


def _validation_loss(saved: models.SavedModel) -> float | None:
    """Measures the loss as the run did. Returns None if it held out nothing, or if Quintain did not train it."""
    if not (saved.settings and (held_out := data.held_out(saved.settings))):
        return None
    trainer = Trainer(saved.model(best_device()), replace(saved.settings, optimizer="adamw"), compile=False)
    return data.validation_loss(trainer, held_out)
