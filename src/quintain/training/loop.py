"""What each rank runs: read its own stream, take steps, and on rank 0 write metrics and checkpoints."""

import math
import time
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch

from quintain import commands
from quintain.errors import QuintainError
from quintain.training import data
from quintain.training.folder import RunFolder
from quintain.training.hardware import peak_flops
from quintain.training.model import GPT
from quintain.training.optimizers import rate_share
from quintain.training.recorder import Recorder
from quintain.training.settings import Settings
from quintain.training.step import Outcome, Trainer


@dataclass(frozen=True)
class Job:
    """A run, and how to carry it out this time."""

    folder: str
    settings: Settings
    checkpoint_every: int
    keep_checkpoints: int
    validate_every: int
    micro_batch: int | None
    compile: bool | None


class _Meter:
    """Turns a step's outcome into its line of metrics."""

    def __init__(self, job: Job, world_size: int, device: torch.device) -> None:
        self._job, self._clock = job, time.monotonic()
        self._peak = (peak := peak_flops(device)) and peak * world_size

    def line(self, step: int, outcome: Outcome, share: float, seq_len: int, waited: float) -> dict[str, Any]:
        (loss, norm), settings = outcome.wait(), self._job.settings
        self.require_finite(step, loss=loss, gradient=norm)
        seconds, self._clock = time.monotonic() - self._clock, time.monotonic()
        rate = settings.batch_size * seq_len / seconds
        line = {"step": step, "loss": loss, "learning_rate": share * settings.learning_rate, "grad_norm": norm}
        line |= {"seconds": seconds, "tokens_per_second": rate, "data_wait": min(waited / seconds, 1)}
        return line | ({"mfu": rate * settings.shape.flops_a_token(seq_len) / self._peak} if self._peak else {})

    def restart(self) -> None:
        self._clock = time.monotonic()

    def require_finite(self, step: int, **values: float) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                raise QuintainError(
                    f"The {name.replace('_', ' ')} is {value} at step {step}, so the run stops. Any earlier "
                    "checkpoint is kept: start a new run --from it, with --skip-steps or a lower --learning-rate. "
                    f"To see that step's data, run: {commands.shell('trace', self._job.folder, step)}"
                )


def _restore(job: Job, folder: RunFolder, device: torch.device) -> tuple[Trainer, int]:
    torch.manual_seed(job.settings.seed % 2**64)
    trainer = Trainer(GPT(job.settings.shape).to(device), job.settings, job.micro_batch, job.compile)
    if not (steps := folder.checkpoints()):
        return trainer, 0
    checkpoint = folder.checkpoint(steps[-1])
    trainer.model.load_state_dict(checkpoint["model"])
    if checkpoint["optimizers"]:
        trainer.optimizers.load_state_dict(checkpoint["optimizers"])
    return trainer, steps[-1]


def run_rank(job: Job, rank: int, world_size: int, device: torch.device) -> None:
    try:
        with ExitStack() as stack:
            _run(job, rank, world_size, device, stack)
    except torch.OutOfMemoryError:
        raise QuintainError("The GPU is out of memory. Run the same command with a lower --micro-batch.") from None


def _run(job: Job, rank: int, world_size: int, device: torch.device, stack: ExitStack) -> None:
    settings, folder = job.settings, RunFolder(job.folder)
    trainer, done = _restore(job, folder, device)
    stream = data.stream_after(settings, done, rank=rank, world_size=world_size)
    held_out = data.held_out(settings, rank=rank, world_size=world_size)
    recorder = None if rank else stack.enter_context(closing(Recorder(folder, done)))
    record = recorder.add if recorder else lambda line: None
    batches, meter = iter(stream), _Meter(job, world_size, device)
    # A GPU is given the next step before the last one's loss is read, so that it never idles.
    unread: list[tuple[int, Outcome, float, int, float]] = []

    for step in range(done + 1, settings.steps + 1):
        began, batch = time.monotonic(), data.checked(settings, next(batches))
        waited, share = time.monotonic() - began, rate_share(step - 1, settings.steps, settings.warmup_steps)
        unread.append((step, trainer.step(batch, share), share, batch["input_ids"].shape[1], waited))
        saving = step % job.checkpoint_every == 0 or step == settings.steps
        validating = held_out and (step % job.validate_every == 0 or step == settings.steps)
        while len(unread) > (1 if saving or validating else int(device.type == "cuda")):
            record(meter.line(*unread.pop(0)))
        if not (saving or validating):
            continue
        line = meter.line(*unread.pop())
        if validating and (loss := data.validation_loss(trainer, held_out)) is not None:
            line["val_loss"] = loss
        weights = torch.nn.utils.get_total_norm(each.detach() for each in trainer.model.parameters()).item()
        meter.require_finite(step, validation_loss=line.get("val_loss", 0), size_of_the_weights=weights)
        record(line)
        if saving and recorder:
            states = {"model": trainer.model.state_dict(), "optimizers": trainer.optimizers.state_dict()}
            recorder.save({"step": step, **states, "stream": stream.state_dict()}, job.keep_checkpoints)
        meter.restart()
