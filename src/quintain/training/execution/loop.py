"""The training loop. Each rank reads its own stream and takes steps, and rank 0 writes metrics and checkpoints."""

import math
import time
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any

import torch

from quintain import commands
from quintain.errors import QuintainError
from quintain.training.execution.recorder import Recorder
from quintain.training.gpt.hardware import peak_flops
from quintain.training.gpt.modern import build_model
from quintain.training.gpt.optimizers import learning_rate_factor
from quintain.training.gpt.step import StepResult, Trainer
from quintain.training.runs import data
from quintain.training.runs.folder import RunFolder
from quintain.training.runs.options import LoopOptions
from quintain.training.runs.settings import Settings


@dataclass(frozen=True)
class Job:
    folder: str
    settings: Settings
    options: LoopOptions


class _Meter:
    """Turns a step's result into its line of metrics. A step's time counts from `clock`."""

    def __init__(self, job: Job, world_size: int, device: torch.device) -> None:
        self._job, self.clock = job, time.monotonic()
        self._peak = (peak := peak_flops(device)) and peak * world_size

    def line(self, step: int, result: StepResult, factor: float, seq_len: int, waited: float) -> dict[str, Any]:
        (loss, norm), settings = result.wait(), self._job.settings
        self.require_finite(step, loss=loss, gradient=norm)
        seconds, self.clock = time.monotonic() - self.clock, time.monotonic()
        rate = settings.batch_size * seq_len / seconds
        line = {"step": step, "loss": loss, "learning_rate": factor * settings.learning_rate, "grad_norm": norm}
        line |= {"seconds": seconds, "tokens_per_second": rate, "data_wait": min(waited / seconds, 1)}
        return line | ({"mfu": rate * settings.shape.flops_per_token(seq_len) / self._peak} if self._peak else {})

    def require_finite(self, step: int, **values: float) -> None:
        for name, value in values.items():
            if not math.isfinite(value):
                raise QuintainError(
                    f"The {name.replace('_', ' ')} is {value} at step {step}, so the run stops. Any earlier "
                    "checkpoint is kept: start a new run --from it, with --skip-steps or a lower --learning-rate. "
                    f"To see that step's data, run: {commands.shell('trace', self._job.folder, step)}"
                )


def run_rank(job: Job, rank: int, world_size: int, device: torch.device) -> None:
    """Trains from the folder's latest checkpoint, or from fresh weights, to the run's last step."""
    folder = RunFolder(job.folder)
    try:
        torch.manual_seed(job.settings.seed % 2**64)
        model = build_model(job.settings.shape).to(device)
        trainer = Trainer(model, job.settings, job.options.micro_batch, job.options.compile)
        done = trainer.restore(folder.checkpoint(steps[-1])) if (steps := folder.checkpoints()) else 0
        with nullcontext() if rank else closing(Recorder(folder, done)) as recorder:
            _train(job, trainer, recorder, done, rank=rank, world_size=world_size)
    except torch.OutOfMemoryError:
        raise QuintainError("The GPU is out of memory. Run the same command with a lower --micro-batch.") from None


def _train(job: Job, trainer: Trainer, recorder: Recorder | None, done: int, **ranks: int) -> None:
    settings, options = job.settings, job.options
    stream, held_out = data.stream_after(settings, done, **ranks), data.held_out(settings, **ranks)
    record = recorder.add if recorder else lambda line: None
    batches, meter = iter(stream), _Meter(job, ranks["world_size"], trainer.model.device)
    # A GPU is given the next step before the last one's loss is read, so that it never idles.
    pending: list[tuple[int, StepResult, float, int, float]] = []

    for step in range(done + 1, settings.steps + 1):
        began, batch = time.monotonic(), data.within_vocabulary(settings, next(batches))
        waited = time.monotonic() - began
        factor = learning_rate_factor(step - 1, settings.steps, settings.warmup_steps, settings.architecture)
        pending.append((step, trainer.step(batch, factor), factor, batch["input_ids"].shape[1], waited))
        last = step == settings.steps
        saving = last or step % options.checkpoint_every == 0
        validating = held_out and (last or step % (options.validate_every or options.checkpoint_every) == 0)
        while len(pending) > (1 if saving or validating or trainer.model.device.type == "cuda" else 0):
            record(meter.line(*pending.pop(0)))
        if not (saving or validating):
            continue
        line = meter.line(*pending.pop())
        if validating and (loss := data.validation_loss(trainer, held_out)) is not None:
            line["val_loss"] = loss
        weights = torch.nn.utils.get_total_norm(each.detach() for each in trainer.model.parameters()).item()
        meter.require_finite(step, validation_loss=line.get("val_loss", 0), size_of_the_weights=weights)
        record(line)
        if saving and recorder:
            states = {"model": trainer.model.state_dict(), "optimizers": trainer.optimizers.state_dict()}
            recorder.save({"step": step, **states, "stream": stream.state_dict()}, options.keep_checkpoints)
        meter.clock = time.monotonic()
