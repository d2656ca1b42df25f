"""`embed`: each text's vector, from a sentence-transformers model."""

import functools
import hashlib
import os
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain import commands
from quintain.engine.backfill.backfill import Backfilled, backfill
from quintain.engine.executors import cluster
from quintain.engine.udfs.udf import udf
from quintain.errors import QuintainError, cause
from quintain.table.rows import scatter
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
# No token of real text is longer than this, so text beyond the model's limit can be cut off before it is tokenized.
_CHARACTERS_PER_TOKEN = 16


@functools.lru_cache(1)
def _load(name: str) -> tuple[Any, str]:
    """Loads the model, on a GPU if there is one, and returns it with a hash of its weights."""
    try:
        import torch
        from sentence_transformers import SentenceTransformer
        from transformers.utils import logging
    except ImportError:
        raise QuintainError('Embeddings need an extra. Run: pip install "quintain[embed]"') from None
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    try:
        model = SentenceTransformer(name)
    except (OSError, ValueError) as error:
        raise QuintainError(f'Cannot load the model "{name}": {cause(error)[:200]}. Check its name or path.') from None
    state = hashlib.sha256()
    for _, weights in sorted(model.state_dict().items()):
        state.update(weights.cpu().flatten().view(torch.uint8).numpy().data)
    return model, state.hexdigest()[:32]


class Embedder:
    def __init__(self, model: str, weights: str) -> None:
        self._model, found = _load(model)
        if found != weights:
            raise QuintainError(f"{model} has other weights than the column was made with. Run `quintain embed` again.")

    def __call__(self, texts: pa.Array) -> tuple[pa.Array]:
        present = pc.utf8_slice_codeunits(
            texts.drop_null(), 0, _CHARACTERS_PER_TOKEN * (self._model.max_seq_length or 2**20)
        )
        vectors = self._model.encode_document(present.to_pylist() or [""], normalize_embeddings=True)
        column = pa.FixedSizeListArray.from_arrays(vectors[: len(present)].astype(np.float32).ravel(), vectors.shape[1])
        return (scatter(column, np.flatnonzero(texts.is_valid()), len(texts)),)

    def query(self, text: str) -> np.ndarray:
        return self._model.encode_query(text, normalize_embeddings=True)


def embed(
    table: Location,
    model: Location = DEFAULT_MODEL,
    *,
    text_column: str = "text",
    prefix: str = "",
    where: str | None = None,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Backfilled:
    """Write `embedding`: a vector of length 1 for the beginning of each text, as much as the model reads.

    Args:
        table: A Lance table's path or URI.
        model: A sentence-transformers model's name or folder. Each task takes a GPU if Ray has any.
        text_column: The column to read.
        prefix: Put before the new column's name.
        where, replace, workers, address, wait: As in `backfill`.
    """
    Snapshot(table).require_text(text_column)
    name = os.path.abspath(model) if os.path.isdir(model) else str(model)
    loaded, weights = _load(name)
    kind = pa.list_(pa.float32(), len(loaded.encode_query("")))
    gpus = int(workers != 0 and cluster.connect(address).cluster_resources().get("GPU", 0) > 0)
    vectors = udf(
        {f"{prefix}embedding": kind},
        name="embed",
        inputs=[text_column],
        version=1,
        identity={"weights": weights},
        details={"model": name, "weights": weights},
        batch_size=256,
        num_gpus=gpus,
    )(Embedder).bind(model=name, weights=weights)
    command = commands.arguments("embed", model=name, text_column=text_column, prefix=prefix)
    return backfill(
        table,
        vectors.for_command(command).watching([name]),
        where=where,
        replace=replace,
        workers=workers,
        address=address,
        wait=wait,
    )
