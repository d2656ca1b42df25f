"""Keeps an outside set of texts honest: no text is measured that has a copy among the rows which a run trains on."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import lance
import pyarrow as pa

from quintain.errors import QuintainError
from quintain.table.snapshot import Snapshot
from quintain.training.leaks.search import Documents, Known, Searcher


@contextmanager
def as_known(texts: list[str]) -> Iterator[Known]:
    with tempfile.TemporaryDirectory() as folder:
        lance.write_dataset(pa.table({"text": pa.array(texts, pa.large_string())}), folder)
        yield Known([Documents(Snapshot(folder), None, None, text="text")])


def unseen_texts(name: str, texts: list[str], pools: list[Documents], searcher: Searcher) -> list[str]:
    with as_known(texts) as known:
        unseen = searcher.unseen(known, pools)
    if not len(unseen):
        raise QuintainError(
            f'The runs train on copies of every text in the set "{name}". Leave it out, or give it to a new ablation, '
            "which then keeps those copies out of training."
        )
    return [texts[number] for number in unseen]
