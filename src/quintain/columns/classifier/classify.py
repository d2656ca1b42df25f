"""`classify`: each text's score or class, from a model."""

import dataclasses
import hashlib
import os
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pyarrow as pa

from quintain import commands
from quintain.columns.classifier.linear import LinearModel
from quintain.columns.classifier.published import FASTTEXT_MAGIC, FastText, Transformer, local_copy
from quintain.engine.backfill.backfill import Backfilled, backfill
from quintain.engine.backfill.targets import require_own_name
from quintain.engine.executors import cluster
from quintain.engine.udfs.udf import udf
from quintain.errors import FatalError, QuintainError, require_choice
from quintain.table.rows import scatter
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, absolute

Model = LinearModel | FastText | Transformer


def _load(name: str, data: bytes | None = None) -> tuple[Model, str, bytes | None]:
    """Returns a model, a hash of its content, and for a linear one, which is small enough to send, its bytes."""
    published: FastText | Transformer
    if not data and "://" not in name and not os.path.isfile(name):
        if os.path.isabs(name) and not os.path.isdir(name):
            raise QuintainError(f"There is no model at {name}. Check the path, which every node must be able to read.")
        return (published := Transformer(name)), published.checksum, None
    with ExitStack() as cleanup:
        if not data:
            with open(path := local_copy(name, cleanup), "rb") as file:
                start = file.read(64)
            if start.startswith(FASTTEXT_MAGIC):
                return (published := FastText(path, name)), published.checksum, None
            if not LinearModel.begins(start):
                raise QuintainError(
                    f"{name} is not from fit-classifier or fastText. For a Hugging Face model, give its folder."
                )
            data = Path(path).read_bytes()
    return LinearModel.from_bytes(data, name), hashlib.sha256(data).hexdigest()[:32], data


class Classifier:
    def __init__(self, model: str, data: bytes | None, checksum: str, probability_of: str | None) -> None:
        (self._model, found, _), self._wanted = _load(model, data), probability_of
        if found != checksum:
            raise FatalError(f"{model} is another model on this worker, or has changed. Run `quintain classify` again.")

    def __call__(self, texts: pa.Array) -> tuple[pa.Array, ...]:
        present, classes = texts.drop_null(), self._model.classes
        scores = self._model(present) if len(present) else np.empty((0, max(len(classes), 1)))
        if classes and self._wanted is None:
            values = [pa.array(classes).take(scores.argmax(axis=1)), pa.array(scores.max(axis=1), pa.float32())]
        else:
            values = [pa.array(scores[:, classes.index(str(self._wanted)) if classes else 0], pa.float32())]
        return tuple(scatter(each, np.flatnonzero(texts.is_valid()), len(texts)) for each in values)


def classify(
    table: Location,
    model: Location,
    *,
    name: str = "score",
    probability_of: str | None = None,
    text_column: str = "text",
    where: str | None = None,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Backfilled:
    """Write a model's verdict on each text: a number, the probability of true, or a class with `NAME_probability`.

    Args:
        table: A Lance table's path or URI.
        model: A file from `fit_classifier` or fastText, or a Hugging Face sequence classifier's name or folder.
            With the last, each task takes a GPU if Ray has any.
        name: The name of the new column.
        probability_of: For a model with classes: write only the probability of this one.
        text_column: The column to read.
        where, replace, workers, address, wait: As in `backfill`.
    """
    snapshot = Snapshot(table)
    snapshot.require_text(text_column)
    require_own_name(snapshot, name, "classify")
    is_path = (
        os.path.exists(os.path.expanduser(model)) or str(model).startswith((".", "~")) or not isinstance(model, str)
    )
    location = absolute(model) if is_path or str(model).endswith((".bin", ".ftz", ".safetensors")) else str(model)
    loaded, checksum, data = _load(location)
    if probability_of is not None:
        if not loaded.classes:
            raise QuintainError("This model gives a number, and has no classes. Leave out --probability-of.")
        require_choice("class", probability_of := probability_of.removeprefix("__label__"), loaded.classes)
    names_class = loaded.classes and probability_of is None
    wants_gpu = isinstance(loaded, Transformer) and workers != 0
    identity = {"model": checksum, "probability_of": probability_of}
    scores = udf(
        {name: pa.string(), f"{name}_probability": pa.float32()} if names_class else {name: pa.float32()},
        name="classify",
        inputs=[text_column],
        version=1,
        identity=identity,
        role=None if names_class else "score",
        details={"model": location, "checksum": checksum},
        batch_size=256 if isinstance(loaded, Transformer) else None,
        num_gpus=int(wants_gpu and cluster.connect(address).cluster_resources().get("GPU", 0) > 0),
    )(Classifier).bind(model=location, data=data, checksum=checksum, probability_of=probability_of)
    options = {"name": name, "probability_of": probability_of, "text_column": text_column}
    scores = dataclasses.replace(
        scores.watching([location]), command=commands.arguments("classify", location, **options), may_hang=data is None
    )
    del loaded
    return backfill(table, scores, where=where, replace=replace, timeout=0, workers=workers, address=address, wait=wait)
