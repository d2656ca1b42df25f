"""`train`: starts a run or resumes one."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from typing import Any

from quintain.errors import QuintainError, cause
from quintain.progress import say
from quintain.table import filters
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot
from quintain.table.source import Source, Weight, as_sources
from quintain.table.store import Location, absolute
from quintain.training.execution.launch import launch
from quintain.training.execution.loop import Job, run_rank
from quintain.training.execution.placement import local_device
from quintain.training.execution.progress import show_progress
from quintain.training.planning import describe_mixture, plan
from quintain.training.runs.folder import RunFolder
from quintain.training.runs.options import DataOptions, LoopOptions, OptimizerOptions, RunOptions, WorkerOptions
from quintain.training.runs.settings import Settings
from quintain.training.saved import models


@dataclass(frozen=True)
class Trained:
    out: str
    steps: int
    # The loss of the last step that had a target, and that on the held-out documents, if there are any.
    loss: float
    val_loss: float | None
    seconds: float


def train(
    table: Location | Sequence[Source],
    out: Location,
    *,
    where: str | None = None,
    version: int | str | None = None,
    column: str | None = None,
    packing: str | None = None,
    too_long: str | None = None,
    isolate_documents: bool | None = None,
    validation: float | None = None,
    vocab_size: int | None = None,
    eos_id: int | None = None,
    repeat: str | float | None = None,
    model: str | None = None,
    layers: int | None = None,
    heads: int | None = None,
    width: int | None = None,
    steps: int | None = None,
    seq_len: int | None = None,
    batch_size: int | None = None,
    optimizer: str | None = None,
    learning_rate: float | None = None,
    muon_learning_rate: float | None = None,
    warmup_steps: int | None = None,
    weight_decay: float | None = None,
    beta1: float | None = None,
    beta2: float | None = None,
    clip: float | None = None,
    seed: int | None = None,
    from_run: Location | None = None,
    skip_steps: int | None = None,
    checkpoint_every: int = 500,
    keep_checkpoints: int = 3,
    validate_every: int | None = None,
    micro_batch: int | None = None,
    compile: bool | None = None,
    device: str = "auto",
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Trained:
    """Train a GPT-2 on the table's tokens. Called again with the same `out`, it carries on from the checkpoint.

    The arguments up to `skip_steps` decide the result, and are recorded. The others may differ each time.

    Args:
        table: A Lance table's path or URI, or a list of `Source`s to mix.
        out: The folder for run.json, metrics.jsonl and the checkpoints.
        where: A SQL filter. By default, rows with `is_dup` or `is_contaminated` are left out.
        version, column, packing, too_long, isolate_documents, repeat: As in `Stream`.
        validation: The share of documents to hold out, by a hash of `id`; 0.005 by default.
        vocab_size, eos_id: For a token column that does not record its tokenizer.
        model: "tiny" (the default), "gpt2", "gpt2-medium", "gpt2-large" or "gpt2-xl". Each has its own defaults.
        layers, heads, width: The model's size.
        steps, seq_len, batch_size: The run's length. `batch_size` counts the rows of all workers.
        optimizer: "adamw" (the default), or "muon" for the layers' matrices, at `muon_learning_rate`.
        learning_rate, warmup_steps, weight_decay, beta1, beta2: AdamW's. The rate falls to zero along a cosine.
        clip: The largest norm of a gradient; 0 for no limit.
        seed: Chooses the first weights and the order of the data.
        from_run: A run, one of its checkpoints, or a Hugging Face GPT-2, to take weights, optimizer and step from.
        skip_steps: Skip this many steps' data first.
        checkpoint_every, keep_checkpoints: The steps between checkpoints, and how many of the latest to keep.
        validate_every: The steps between validation losses; by default, those between checkpoints.
        micro_batch: The most rows in one forward pass; by default, what fits the device.
        compile: Whether to use `torch.compile`; by default, on GPUs.
        device: "auto", "cpu" or "gpu".
        workers: How many ranks to train on; by default all GPUs, or one CPU worker. 0 trains in this process.
        address: The Ray cluster to use.
        wait: The most seconds to wait for the cluster to have the workers.
    """
    began, sources, folder = time.monotonic(), as_sources(table), RunFolder(absolute(out))
    data = DataOptions(
        where,
        version,
        column,
        packing,
        too_long,
        isolate_documents,
        validation,
        vocab_size,
        eos_id,
        None if repeat is None else str(repeat),
    )
    run = RunOptions(model, layers, heads, width, steps, seq_len, batch_size, seed, from_run, skip_steps)
    rates = OptimizerOptions(
        optimizer, learning_rate, muon_learning_rate, warmup_steps, weight_decay, beta1, beta2, clip
    )
    loop = LoopOptions(checkpoint_every, keep_checkpoints, validate_every, micro_batch, compile)
    placement = WorkerOptions(device, workers, address, wait)
    asked = _asked_settings(sources[0].table, data, run, rates)
    if not isinstance(table, str | os.PathLike):
        asked["mixture"] = describe_mixture(sources)

    parent = tokenizer = None
    if settings := (recorded := folder.settings()):
        _require_same(settings, asked, os.fspath(out))
    else:
        parent = None if from_run is None else models.load(from_run)
        settings, tokenizer = plan(sources, asked, parent)
    if workers and settings.batch_size % workers:
        raise QuintainError(
            f"The batch of {settings.batch_size} rows cannot be shared evenly among {workers} workers. "
            "Change --workers or --batch-size."
        )
    if not recorded:
        folder.begin(settings, tokenizer)
    if settings.from_run and not folder.checkpoints():
        _copy_checkpoint(folder, settings, parent or models.load(settings.from_run))
    for source in settings.sources:
        weight = f", weight {_spell_weight(source['weight'])}" if settings.mixture else ""
        say(f"Filter: {source['where'] or 'none, all rows'} (version {source['version']} of {source['table']}{weight})")

    if done := max(folder.checkpoints(), default=0):
        say(f"{os.fspath(out)} has a checkpoint at step {done:,} of {settings.steps:,}.")
    if done < settings.steps:
        _pin_versions(settings, folder)
        with show_progress(folder, settings, done):
            if workers == 0:
                run_rank(Job(folder.uri, settings, loop), 0, 1, local_device(device))
            else:
                launch(Job(folder.uri, settings, loop), placement)
    (last,) = folder.metrics(last=1)
    # A step without a target has a loss of exactly 0.
    if not (loss := last["loss"] or next((each["loss"] for each in reversed(folder.metrics()) if each["loss"]), 0)):
        raise QuintainError(
            f"No step of {os.fspath(out)} had a target, so its model has learnt nothing. Check the tokens, and any "
            "conversations' roles, and choose another --out."
        )
    return Trained(folder.uri, last["step"], loss, last.get("val_loss"), time.monotonic() - began)


def _spell_weight(weight: Weight) -> str:
    return (
        ", then ".join(f"{each:g} from {at:,} tokens" for at, each in weight)
        if isinstance(weight, list)
        else f"{weight:g}"
    )


def _asked_settings(table: Location, data: DataOptions, run: RunOptions, rates: OptimizerOptions) -> dict[str, Any]:
    """Returns the settings that the user gave, in the form in which `run.json` records them."""
    snapshot = Snapshot(table, data.version)
    given = {"table": snapshot.uri, **vars(data), **vars(run), **vars(rates)}
    normalized = given | {
        "version": snapshot.version,
        "where": filters.checked(snapshot, data.where),
        "from_run": run.from_run and models.canonical_name(run.from_run),
    }
    return {each.name: normalized[each.name] for each in fields(Settings) if given.get(each.name) is not None}


def _require_same(recorded: Settings, asked: dict[str, Any], out: str) -> None:
    have = asdict(recorded)
    have["mixture"] = recorded.mixture and [
        {key: each[key] for key in ("table", "weight", "asked")} for each in recorded.mixture
    ]
    if changes := [f"{name} is {have[name]!r}, not {value!r}" for name, value in asked.items() if value != have[name]]:
        raise QuintainError(
            f"{out} holds a run with other settings: its {'; its '.join(changes)}. Use those settings to carry on, "
            f"or choose another --out, with --from {out} to start from its weights."
        )


def _copy_checkpoint(folder: RunFolder, settings: Settings, parent: models.SavedModel) -> None:
    """Copies the parent's checkpoint into the new run, which from then on does not depend on the parent."""
    if parent.checkpoint["step"] != settings.first_step:
        raise QuintainError(f"{parent.name} has moved on since {folder.uri} was begun. Choose another --out.")
    checkpoint = {**parent.checkpoint, "stream": settings.stream_start}
    if parent.settings and parent.settings.optimizer != settings.optimizer:
        say(f"{parent.name} used {parent.settings.optimizer}, so {settings.optimizer} starts afresh.")
        checkpoint["optimizers"] = None
    folder.save_checkpoint(checkpoint, keep=1)


def _pin_versions(settings: Settings, folder: RunFolder) -> None:
    """Tags the table versions that the run reads, so that no clean-up removes them, not even Lance's own."""
    for source in settings.sources:
        tags, version = Snapshot(source["table"], source["version"]).dataset.tags, source["version"]
        try:
            if (tag := f"quintain-run-{digest(folder.uri)[:8]}-{version}") not in tags.list():
                tags.create(tag, version)
        except (OSError, ValueError) as error:
            say(f"Could not pin version {version} ({cause(error)}), so a clean-up may remove it.")
