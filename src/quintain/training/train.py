"""`train`: settles a run's settings, records them, and follows the run as it goes."""

import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

import torch

from quintain.columns.tokenizer import Tokenizer, stored_path
from quintain.errors import QuintainError, cause, require_at_least, require_choice
from quintain.progress import Progress, say
from quintain.streaming.source import find_origin
from quintain.streaming.supply import NoDocuments
from quintain.table import filters
from quintain.table.freshness import Freshness
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, absolute
from quintain.training.folder import TOKENIZER, RunFolder
from quintain.training.launch import launch
from quintain.training.loop import Job, open_stream, run_rank
from quintain.training.settings import PRESETS, Settings

_EXCLUDED_BY_DEFAULT = ("is_dup", "is_contaminated")


@dataclass(frozen=True)
class Trained:
    out: str
    steps: int
    # The last step's loss, and that on the held-out documents, if there are any.
    loss: float
    val_loss: float | None
    seconds: float


def train(
    table: Location,
    out: Location,
    *,
    model: str | None = None,
    where: str | None = None,
    steps: int | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    seed: int | None = None,
    validation: float | None = None,
    packing: str | None = None,
    too_long: str | None = None,
    isolate_documents: bool | None = None,
    column: str | None = None,
    vocab_size: int | None = None,
    eos_id: int | None = None,
    checkpoint_every: int = 500,
    workers: int | None = None,
    address: str | None = None,
) -> Trained:
    """Train a GPT-2 on the table's tokens. Called again with the same `out`, it carries on from the checkpoint.

    Args:
        table: A Lance table's path or URI.
        out: The folder for run.json, metrics.jsonl and the checkpoint.
        model: "tiny" (the default) or "gpt2". Each brings its own values for the next settings.
        where: A SQL filter. By default, rows with `is_dup` or `is_contaminated` are left out.
        steps, seq_len, batch_size, learning_rate: The recipe. `batch_size` counts the rows of all workers.
        seed: Chooses the first weights and the order of the data; 0 by default.
        validation: The share of documents to hold out, by a hash of `id`; 0.005 by default.
        packing, too_long, isolate_documents: As in `Stream`.
        column: The column of token ids; `input_ids` by default.
        vocab_size, eos_id: For a token column that does not record its tokenizer.
        checkpoint_every: The steps between checkpoints, each with a validation loss.
        workers: How many ranks to train on; by default all GPUs, or one CPU worker. 0 trains in this process.
        address: The Ray cluster to use.
    """
    began = time.monotonic()
    require_at_least(1, steps=steps, batch_size=batch_size, checkpoint_every=checkpoint_every, vocab_size=vocab_size)
    require_at_least(2, seq_len=seq_len)
    require_at_least(0, workers=workers, learning_rate=learning_rate)
    if validation is not None and not 0 <= validation < 1:
        raise QuintainError(f"validation is a share of the documents, from 0 up to 1, not {validation}.")
    snapshot = Snapshot(table)
    given = {
        "model": model,
        "where": where if where is None else filters.checked(snapshot, where),
        "steps": steps,
        "seq_len": seq_len,
        "batch_size": batch_size,
        "learning_rate": learning_rate,
        "seed": seed,
        "validation": validation,
        "packing": packing,
        "too_long": too_long,
        "isolate_documents": isolate_documents,
        "column": column,
        "vocab_size": vocab_size,
        "eos_id": eos_id,
    }
    asked = {
        name: value for name, value in given.items() if value is not None or (name == "where" and where is not None)
    }
    folder = RunFolder(absolute(out))
    recorded = folder.settings()
    settings = _same_as(recorded, {**asked, "table": snapshot.uri}, str(out)) if recorded else _new(snapshot, asked)
    if workers and settings.batch_size % workers:
        raise QuintainError(
            f"The batch of {settings.batch_size} rows cannot be shared evenly among {workers} workers. "
            "Change --workers or --batch-size."
        )
    if not recorded:
        _record(snapshot, settings, folder)
    say(f"Filter: {settings.where or 'none, all rows'} (version {settings.version} of {snapshot.name})")

    done = (folder.checkpoint() or {}).get("step", 0)
    if done:
        say(f"{out} has a checkpoint at step {done:,} of {settings.steps:,}.")
    if done < settings.steps:
        folder.rewind_metrics(done)
        job = Job(folder.uri, settings, checkpoint_every)
        with _following(folder, settings, done):
            if workers == 0:
                run_rank(job, 0, 1, torch.device("cuda" if torch.cuda.is_available() else "cpu"))
            else:
                launch(job, workers, address)
    last = folder.metrics()[-1]
    return Trained(folder.uri, last["step"], last["loss"], last.get("val_loss"), time.monotonic() - began)


def _same_as(recorded: Settings, asked: dict[str, Any], out: str) -> Settings:
    have = asdict(recorded)
    if changes := [f"{name} is {have[name]!r}, not {value!r}" for name, value in asked.items() if value != have[name]]:
        raise QuintainError(
            f"{out} holds a run with other settings: its {'; its '.join(changes)}. Choose another --out, or "
            "use those settings to carry on."
        )
    return recorded


def _new(table: Snapshot, asked: dict[str, Any]) -> Settings:
    require_choice("model", model := asked.get("model", "tiny"), PRESETS)
    origin = find_origin(table, column := asked.get("column", "input_ids"))
    preset, details = PRESETS[model], origin.details
    values = {
        "where": " AND ".join(f"NOT {name}" for name in _EXCLUDED_BY_DEFAULT if name in table.schema.names) or None,
        **{name: details.get(name) for name in ("tokenizer", "vocab_size", "bos_id", "eos_id")},
        **{name: getattr(preset, name) for name in ("seq_len", "batch_size", "learning_rate", "warmup_steps", "steps")},
        "model": model,
        "column": column,
        "seed": 0,
        "validation": 0.005,
        **asked,
    }
    if values["vocab_size"] is None or values["eos_id"] is None:
        raise QuintainError(
            f'Column "{column}" does not record its vocabulary and its end-of-text token. Pass --vocab-size '
            "and --eos-id, which are 50257 and 50256 for GPT-2."
        )
    settings = Settings(table=table.uri, version=table.version, **values)
    if settings.validation:
        table.field("id", "Validation documents are chosen by it; --validation 0 holds out none.")
    Freshness(table).require_whole([column], settings.where)
    with filters.blaming(table, settings.where):
        if settings.where and not table.dataset.count_rows(settings.where):
            raise QuintainError(f'The filter "{settings.where}" matches no row of {table.name}. Loosen it.')
    if origin.n_images and table.dataset.count_rows(
        filters.narrowed(settings.where, has_images := f"{filters.name(origin.n_images)} > 0")
    ):
        raise QuintainError(
            f'GPT-2 cannot read images. Leave those rows out with --where "NOT {has_images}", or give a Stream to a '
            "model that can, as jobs/train_vlm.py does."
        )
    try:
        epoch = len(open_stream(settings, held_out=False))
    except NoDocuments:
        raise QuintainError(
            "No document with tokens is left to train on. Loosen the filter, or pass --validation 0."
        ) from None
    steps = settings.steps or epoch
    return replace(settings, steps=steps, warmup_steps=min(settings.warmup_steps, steps // 10))


def _record(table: Snapshot, settings: Settings, folder: RunFolder) -> None:
    made = table.provenance.get(settings.column)
    if made and "tokenizer_digest" in made.details:
        tokenizer = Tokenizer.load(table.store, stored_path(made.details["tokenizer_digest"]))
        tokenizer.save(folder.store, TOKENIZER)
    # A tag keeps clean-ups, Lance's own too, from removing the version that the run reads.
    tag = f"quintain-run-{digest(folder.uri)[:8]}-{settings.version}"
    try:
        if tag not in table.dataset.tags.list():
            table.dataset.tags.create(tag, settings.version)
    except (OSError, ValueError) as error:
        say(f"Could not pin version {settings.version} ({cause(error)}), so a clean-up may remove it.")
    folder.save_settings(settings)


@contextmanager
def _following(folder: RunFolder, settings: Settings, done: int) -> Iterator[None]:
    """Show the progress that rank 0 writes down, from its first step on."""
    stop, tokens = threading.Event(), settings.batch_size * settings.seq_len

    def follow() -> None:
        shown, progress = done, None
        with ExitStack() as stack:
            while not stop.wait(5 if "://" in folder.uri else 0.5):
                if (lines := folder.metrics())[shown:]:
                    if progress is None:
                        shown = len(lines)
                        progress = stack.enter_context(Progress("train", (settings.steps - shown) * tokens, "tokens"))
                    progress.advance(
                        (len(lines) - shown) * tokens, f", step {len(lines):,}, loss {lines[-1]['loss']:.3f}"
                    )
                    shown = len(lines)

    thread = threading.Thread(target=follow, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
