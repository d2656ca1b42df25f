"""`demo`: runs the pipeline from ingest to a trained model, on a small corpus and a CPU."""

import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import ByteLevelBPETokenizer

from quintain import commands
from quintain.columns.tokens.tokenize import tokenize
from quintain.duplicates.dedup import dedup
from quintain.engine.executors import cluster
from quintain.errors import QuintainError
from quintain.files.ingest.ingest import ingest
from quintain.pipelines.python_docs import documents
from quintain.progress import counted, duration, scaled
from quintain.table.snapshot import Snapshot
from quintain.table.store import Store
from quintain.training.runs.folder import RunFolder
from quintain.training.saved.generate import generate
from quintain.training.train import train

_PROMPT = "The function returns"
# With GPT-2's 50,257 tokens, so small a model would spend nearly all of its time in the output layer.
_VOCAB_SIZE = 2048
_SMALL: dict[str, Any] = {
    "architecture": "modern",
    "layers": 2,
    "heads": 4,
    "width": 128,
    "seq_len": 64,
    "batch_size": 32,
}
_STEPS = 600
_LOSSES_SHOWN = 10


@dataclass(frozen=True)
class _Meter:
    """Times a stage, and measures the bytes that it adds to the table."""

    table: Path
    text_bytes: int

    def _stored(self) -> int:
        store = Store(str(self.table))
        return sum(store.size(path) or 0 for path in store.list("data"))

    def line(self, name: str, stage: Callable[[], str]) -> str:
        before, began = self._stored(), time.monotonic()
        summary = stage()
        seconds, added = time.monotonic() - began, self._stored() - before
        rate = f"{scaled(self.text_bytes / seconds, 'B')}/s" if added else "done before"
        return _stage_line(name, seconds, rate, added, summary)


def _stage_line(name: str, seconds: float, rate: str, added: int, summary: str) -> str:
    return f"{name:<9}{duration(seconds):>8}  {rate:>16}  {'+' + scaled(added, 'B'):>9}  {summary}"


def demo(folder: Path, steps: int | None, workers: int | None, address: str | None, wait: float = 600) -> Iterator[str]:
    """Runs each stage, and yields the lines that report on it."""
    source, table, run = folder / "python.jsonl", folder / "corpus.lance", folder / "run"
    tokenizer = folder / "tokenizer.json"  # which a demo of Quintain 0.1 lacks
    if folder.exists() and (not folder.is_dir() or (any(folder.iterdir()) and not source.exists())):
        raise QuintainError(f"{folder} holds something else. Give the demo a new or empty folder.")
    rows = list(documents())
    ray: dict[str, Any] = {"workers": workers, "address": address, "wait": wait}
    if not table.exists():
        folder.mkdir(parents=True, exist_ok=True)
        source.write_text("".join(json.dumps(row) + "\n" for row in rows))
        _learn_tokenizer([row["text"] for row in rows], tokenizer)
    meter = _Meter(table, sum(len(row["text"].encode()) for row in rows))
    yield f"Python's documentation and library: {counted(len(rows), 'document')}, {scaled(meter.text_bytes, 'B')}"
    if workers != 0:
        began = time.monotonic()
        cluster.connect(address)
        yield f"{'start Ray':<9}{duration(time.monotonic() - began):>8}"

    def count_tokens() -> str:
        tokenize(table, tokenizer if tokenizer.exists() else "gpt2", **ray)
        return counted(int(Snapshot(table).dataset.to_table(["n_tokens"])[0].to_numpy().sum()), "token")

    yield meter.line("ingest", lambda: counted(ingest(table, source, **ray).rows, "row"))
    yield meter.line("dedup", lambda: counted(dedup(table, **ray).flagged, "duplicate"))
    yield meter.line("tokenize", count_tokens)

    if (existing := RunFolder.existing(str(run.absolute()))) and steps not in (None, existing[1].steps):
        raise QuintainError(f"{folder} holds a demo of {existing[1].steps} steps. Give the demo a new or empty folder.")
    options = {} if existing else {**_SMALL, "steps": steps or _STEPS, "validation_where": "true"}
    trained = train(table, run, **ray, **options)
    saved = RunFolder(trained.out)
    metrics, settings = saved.metrics(), saved.settings()
    assert settings is not None
    rate = settings.batch_size * settings.seq_len * len(metrics) / sum(each["seconds"] for each in metrics)
    size = sum(saved.store.size(path) or 0 for path in saved.store.list())
    yield _stage_line("train", trained.seconds, f"{scaled(rate, 'tokens')}/s", size, counted(trained.steps, "step"))
    yield from _loss_chart([each["loss"] for each in metrics])
    if trained.val_loss is not None:
        yield f"On held-out documents: {trained.val_loss:.2f}"
    yield f"\nA sample from this very small model:\n{generate(run, _PROMPT, tokens=80)}"
    yield f"\nLook around with: {commands.shell('status', table)}"


def _learn_tokenizer(texts: list[str], file: Path) -> None:
    tokenizer = ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(texts[::4], _VOCAB_SIZE, show_progress=False, special_tokens=["<|endoftext|>"])
    tokenizer.save(str(file))


def _loss_chart(losses: list[float]) -> Iterator[str]:
    yield "\nLoss"
    size = -(-len(losses) // _LOSSES_SHOWN)
    spans = [(0, 1), *((start, min(start + size, len(losses))) for start in range(1, len(losses), size))]
    for start, stop in spans:
        mean = sum(losses[start:stop]) / (stop - start)
        yield f"  to step {stop:>4}  {mean:5.2f}  {'#' * round(4 * mean)}"
