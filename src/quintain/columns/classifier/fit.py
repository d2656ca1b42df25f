"""`fit_classifier`: learns a model from labelled rows, measures it on held-out ones, and saves it."""

import os
import re
import time
from collections import Counter
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from scipy.stats import spearmanr
from sklearn.metrics import roc_auc_score

from quintain.columns.classifier import features, learning
from quintain.columns.classifier.examples import Examples, hold_out, read_examples
from quintain.columns.classifier.linear import LinearModel
from quintain.errors import QuintainError, require_at_least
from quintain.table import filters
from quintain.table.outputs import require_no_input
from quintain.table.rows import take_rows
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, Store, absolute

_HELD_OUT = 0.2
_WORDS_SHOWN, _TEXTS_SEARCHED, _CHARACTERS_SEARCHED = 10, 1000, 10_000


@dataclass(frozen=True)
class Fitted:
    out: str
    # "number", "boolean" or "class".
    kind: str
    rows: int
    held_out: int
    # Of a model that did not see the held-out rows: "spearman" and "mean_absolute_error"; or "auc" and "accuracy"; or
    # "accuracy". "baseline" is the last of these for always answering the median or the commonest label.
    figures: dict[str, float]
    # For each class: its held-out rows, and the share of them that the model got right.
    classes: dict[str, tuple[int, float | None]]
    # The words that speak most for each class, or for "high" and "low", or for "true" and "false".
    words: dict[str, list[str]]
    seconds: float


def fit_classifier(
    table: Location,
    out: Location,
    *,
    label: str,
    text_column: str = "text",
    where: str | None = None,
    max_rows: int = 100_000,
    seed: int = 0,
) -> Fitted:
    """Learn to predict a label from the text, on this machine, and save the model for `classify`.

    The figures come from a fifth of the rows, which are held out with their near-duplicates. The saved model then
    learns from all rows.

    Args:
        table: A Lance table's path or URI.
        out: The model's file: a path or a URI.
        label: A SQL expression that gives a number, a boolean or a class. Rows where it is null are left out.
        text_column: The column to read.
        where: A SQL filter for the rows to learn from.
        max_rows: Of more labelled rows than this, a sample is used.
        seed: Chooses that sample, and the rows to hold out.
    """
    began, snapshot = time.monotonic(), Snapshot(table)
    require_at_least(0, max_rows=max_rows, seed=seed)
    snapshot.require_text(text_column)
    store, file = _place(out, snapshot)
    examples = read_examples(snapshot, label, text_column, filters.checked(snapshot, where), max_rows, seed)
    held = hold_out(examples, _HELD_OUT, seed)
    if any(len(np.unique(examples.labels[side])) < 2 for side in (held, ~held)):
        raise QuintainError(
            "With near-duplicates kept together, too few different labels are left to learn from or to hold out. "
            "Label more rows of the rarer kind."
        )
    scores = learning.scores_of(learning.fit(examples, np.flatnonzero(~held)), examples, np.flatnonzero(held))
    model = learning.calibrate(learning.fit(examples, np.arange(len(held))), scores, examples.labels[held])
    store.write(file, model.to_bytes())
    sample = examples.addresses[:: -(-len(held) // _TEXTS_SEARCHED)]
    words = _weightiest_words(model, take_rows(snapshot, sample, [text_column])[0].to_pylist())
    measured = _measure(examples, scores, examples.labels[held])
    return Fitted(absolute(out), model.kind, len(held), int(held.sum()), *measured, words, time.monotonic() - began)


def _place(out: Location, table: Snapshot) -> tuple[Store, str]:
    folder, _, file = absolute(out).rpartition("/")
    if os.path.isdir(absolute(out)):
        raise QuintainError(f"{out} is a folder. Name a file for the model, such as quality.safetensors.")
    size = (store := Store(folder or "/")).size(file)
    if size and not LinearModel.begins(store.session.read_range(file, 0, min(size, 64))):
        raise QuintainError(f"{out} exists, and is no model from fit-classifier. Name another file.")
    if not size:  # an earlier model may be fitted again, also after `classify` has used it
        require_no_input(out, table)
    return store, file


def _measure(
    examples: Examples, scores: np.ndarray, labels: np.ndarray
) -> tuple[dict[str, float], dict[str, tuple[int, float | None]]]:
    if examples.kind == "number":
        error, baseline = (float(np.abs(each - labels).mean()) for each in (scores[:, 0], np.median(labels)))
        ranks = float(spearmanr(scores[:, 0], labels).statistic) if np.ptp(scores) else 0.0
        return {"spearman": ranks, "mean_absolute_error": error, "baseline": baseline}, {}
    figures = {"auc": float(roc_auc_score(labels, scores[:, 0]))} if examples.kind == "boolean" else {}
    right = labels == (scores[:, 0] > 0 if figures else scores.argmax(axis=1))
    counts = np.bincount(labels.astype(int), minlength=len(names := examples.classes or ["false", "true"]))
    classes = {
        name: (int(counts[at]), float(right[labels == at].mean()) if counts[at] else None)
        for at, name in enumerate(names)
    }
    return figures | {"accuracy": float(right.mean()), "baseline": float(counts.max() / len(labels))}, classes


def _weightiest_words(model: LinearModel, texts: list[str]) -> dict[str, list[str]]:
    """A bucket does not know its word, so this takes the commonest one in the texts that falls into it."""
    found = Counter(word for text in texts for word in re.findall(r"\w+", text[:_CHARACTERS_SEARCHED].lower()))
    # In a script without spaces, each character is a word.
    characters = {each for word in found for each in word if not each.isascii()}
    words = [*(word for word, _ in found.most_common()), *sorted(characters), ""]
    _, buckets, bounds = features.count(pa.array(words))
    single = np.flatnonzero(np.diff(bounds) == 1)
    _, firsts, places = np.intersect1d(buckets[bounds[single]], model.buckets, return_indices=True)
    names = model.classes or (["high", "low"] if model.kind == "number" else ["true", "false"])
    weights = model.weights[places] * (1 if model.classes else [1, -1])
    return {
        name: [words[single[firsts[at]]] for at in np.argsort(-column)[:_WORDS_SHOWN] if column[at] > 0]
        for name, column in zip(names, weights.T, strict=True)
    }
