"""What each rank runs: read its own stream, take steps, and on rank 0 write metrics and checkpoints."""

import math
import time
from dataclasses import asdict, dataclass
from itertools import islice

import torch
from torch.nn.parallel import DistributedDataParallel

from quintain.errors import QuintainError
from quintain.streaming.stream import Stream
from quintain.streaming.supply import NoDocuments
from quintain.training.folder import MetricsLog, RunFolder
from quintain.training.model import GPT, Architecture
from quintain.training.settings import PRESETS, Settings, split_filter
from quintain.training.step import evaluate, learning_rate, make_optimizer, train_step

_VALIDATION_STEPS = 20
# Tokens in one forward pass. Their logits take most of the memory.
_MICRO_BATCH_TOKENS = {"cpu": 128, "cuda": 16_384}


@dataclass(frozen=True)
class Job:
    folder: str
    settings: Settings
    checkpoint_every: int


def open_stream(
    settings: Settings, held_out: bool, steps: int | None = None, rank: int = 0, world_size: int = 1
) -> Stream:
    where = split_filter(settings.where, settings.validation, held_out)
    return Stream(**settings.stream_arguments(), where=where, steps=steps, rank=rank, world_size=world_size)


def run_rank(job: Job, rank: int, world_size: int, device: torch.device) -> None:
    settings, folder, preset = job.settings, RunFolder(job.folder), PRESETS[job.settings.model]
    torch.manual_seed(settings.seed)
    shape = Architecture(preset.layers, preset.heads, preset.width, settings.seq_len, settings.vocab_size)
    model = GPT(shape).to(device)
    optimizer = make_optimizer(model)
    stream = open_stream(settings, False, settings.steps, rank, world_size)
    try:
        validation = list(islice(open_stream(settings, True, None, rank, world_size), _VALIDATION_STEPS))
    except NoDocuments:
        validation = []
    done = 0
    if checkpoint := folder.checkpoint():
        model.load_state_dict(checkpoint["model"])
        optimizer.load_state_dict(checkpoint["optimizer"])
        stream.load_state_dict(checkpoint["stream"])
        done = checkpoint["step"]
    parallel = DistributedDataParallel(model) if world_size > 1 else model
    micro_batch = max(1, _MICRO_BATCH_TOKENS[device.type] // settings.seq_len)
    log, clock = MetricsLog(folder), time.monotonic()

    for step, batch in enumerate(stream, done + 1):
        if (highest := int(batch["input_ids"].max())) >= settings.vocab_size:
            raise QuintainError(
                f"Token id {highest} is beyond the vocabulary of {settings.vocab_size}. Raise --vocab-size."
            )
        rate = learning_rate(step - 1, settings.steps, settings.learning_rate, settings.warmup_steps)
        loss = train_step(parallel, optimizer, batch, rate, micro_batch).item()
        if not math.isfinite(loss):
            raise QuintainError(
                f"The loss is {loss} at step {step}. The last checkpoint is kept; start a new run with a "
                "lower --learning-rate."
            )
        record = {"step": step, "loss": loss, "learning_rate": rate, "seconds": time.monotonic() - clock}
        saving = step % job.checkpoint_every == 0 or step == settings.steps
        if saving and validation:
            record["val_loss"] = evaluate(model, validation, micro_batch)
        if rank == 0:
            log.add(record)
        if rank == 0 and saving:
            log.flush()
            parts = {
                "model": model.state_dict(),
                "optimizer": optimizer.state_dict(),
                "stream": stream.state_dict(),
            }
            folder.save_checkpoint({"step": step, "architecture": asdict(shape), **parts})
        clock = time.monotonic()
