"""Measures a saved model's loss on its held-out documents, and its score on LAMBADA."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch.nn import functional as F

from quintain import commands
from quintain.errors import QuintainError
from quintain.files.formats import read_rows
from quintain.files.inputs.listing import find_files
from quintain.files.inputs.options import Options
from quintain.progress import Progress
from quintain.table.store import Location
from quintain.training.gpt.hardware import best_device
from quintain.training.gpt.model import GPT
from quintain.training.gpt.step import Trainer
from quintain.training.runs import data
from quintain.training.saved.models import SavedModel

_PASSAGES_AT_ONCE = 16


@dataclass(frozen=True)
class Lambada:
    passages: int
    accuracy: float
    perplexity: float


def validation_loss(saved: SavedModel) -> float | None:
    """Measures the loss as the run did. Returns None if it held out nothing, or if Quintain did not train it."""
    if not (saved.settings and (held_out := data.held_out(saved.settings))):
        return None
    trainer = Trainer(saved.model(best_device()), replace(saved.settings, optimizer="adamw"), compile=False)
    return data.validation_loss(trainer, held_out)


def read_passages(file: Location) -> list[str]:
    try:
        sources = find_files([os.fspath(file)], None, "")
    except QuintainError as error:
        raise QuintainError(f"{commands.only_flags(str(error), [])} Give a file such as lambada.jsonl.") from None
    texts = [row.get("text") for source in sources for row in read_rows(source, Options(), [])]
    if not texts or not all(isinstance(text, str) and " " in text.strip() for text in texts):
        raise QuintainError(f'Each row of {file} must have a "text" of several words, as OpenAI\'s LAMBADA has.')
    return [str(text) for text in texts]


def lambada(saved: SavedModel, texts: Sequence[str]) -> Lambada:
    """Scores as lm-evaluation-harness does: each token of a passage's last word must be the likeliest."""
    tokenizer, model = saved.require_tokenizer(), saved.model(best_device())
    opening, passages = [] if saved.bos_id is None else [saved.bos_id], []
    for text in texts:
        ids = tokenizer.encode(text)
        answer = len(ids) - len(tokenizer.encode(text.rpartition(" ")[0].rstrip()))
        ids = (opening + ids)[-saved.shape.context - 1 :]
        passages.append((ids, min(max(answer, 1), len(ids) - 1)))
    passages.sort(key=lambda passage: len(passage[0]))
    right, loss = 0, 0.0
    with Progress("LAMBADA", len(passages), "passages") as progress:
        for at in range(0, len(passages), _PASSAGES_AT_ONCE):
            scores = _score(model, some := passages[at : at + _PASSAGES_AT_ONCE])
            right, loss = right + scores[0], loss + scores[1]
            progress.advance(len(some))
    return Lambada(len(passages), right / len(passages), math.exp(min(loss / len(passages), 700)))


@torch.no_grad()
def _score(model: GPT, passages: list[tuple[list[int], int]]) -> tuple[int, float]:
    """Returns the count of correct passages and their summed loss. A passage is its ids and its answer's length."""
    ids = torch.nn.utils.rnn.pad_sequence([torch.tensor(each) for each, _ in passages], batch_first=True)
    ends, answers = torch.tensor([(len(each) - 1, answer) for each, answer in passages]).T[:, :, None]
    columns = torch.arange(ids.shape[1] - 1)
    asked = (columns >= ends - answers) & (columns < ends)
    hidden = model.hidden(ids[:, :-1].to(model.device))[asked.to(model.device)]
    logits, targets = model.logits(hidden).cpu(), ids[:, 1:][asked]
    wrong = asked.nonzero()[logits.argmax(1) != targets, 0].unique()
    return len(passages) - len(wrong), F.cross_entropy(logits, targets, reduction="sum").item()
