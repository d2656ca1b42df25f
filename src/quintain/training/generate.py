"""Samples text from a training run's checkpoint."""

import os

import torch

from quintain.columns.tokenizer import Tokenizer
from quintain.errors import QuintainError, require_at_least
from quintain.table.store import Location, absolute
from quintain.training.folder import TOKENIZER, RunFolder
from quintain.training.model import GPT, Architecture


@torch.no_grad()
def generate(
    run: Location, prompt: str, *, tokens: int = 64, temperature: float = 0.8, top_k: int = 50, seed: int = 0
) -> str:
    """The prompt and what the model writes after it, up to `tokens` or the end of the document."""
    require_at_least(1, tokens=tokens, top_k=top_k)
    require_at_least(0, temperature=temperature)
    uri = absolute(run)
    folder = RunFolder(uri) if "://" in uri or os.path.isdir(uri) else None
    if not (folder and (settings := folder.settings()) and (checkpoint := folder.checkpoint())):
        raise QuintainError(f"There is no checkpoint in {run}. Make one with: quintain train TABLE --out {run}")
    if settings.tokenizer is None:
        raise QuintainError(
            f"The run in {run} read tokens that `quintain tokenize` did not make, so it has no tokenizer to "
            "turn them into text."
        )
    tokenizer = Tokenizer.load(folder.store, TOKENIZER)
    model = GPT(Architecture(**checkpoint["architecture"]))
    model.load_state_dict(checkpoint["model"])
    random = torch.Generator().manual_seed(seed)
    # As in training, a document comes after the end of another.
    opening = [settings.eos_id] + ([] if settings.bos_id is None else [settings.bos_id])
    ids = opening + tokenizer.encode(prompt)
    known = len(tokenizer.decode(ids[len(opening) :]))
    for _ in range(tokens):
        logits = model.logits(model.hidden(torch.tensor([ids[-model.shape.context :]]))[0, -1])
        best = logits.topk(min(top_k, len(logits)) if temperature else 1)
        choice = torch.multinomial((best.values / (temperature or 1)).softmax(0), 1, generator=random)
        if (token := int(best.indices[choice])) == settings.eos_id:
            break
        ids.append(token)
    return prompt + tokenizer.decode(ids[len(opening) :])[known:]
