"""Groups and checks the arguments of `train`, whose docstring describes them. None means that one was not given."""

from dataclasses import dataclass

from quintain.errors import QuintainError, require_at_least, require_choice
from quintain.table.store import Location
from quintain.training.gpt.optimizers import OPTIMIZERS


def _require_fraction(**values: float | None) -> None:
    for name, value in values.items():
        if value is not None and not 0 <= value < 1:
            raise QuintainError(f"{name} must be from 0 up to 1, not {value}.")


@dataclass(frozen=True)
class DataOptions:
    where: str | None
    version: int | str | None
    column: str | None
    packing: str | None
    too_long: str | None
    isolate_documents: bool | None
    validation: float | None
    vocab_size: int | None
    eos_id: int | None
    repeat: str | None

    def __post_init__(self) -> None:
        require_at_least(1, vocab_size=self.vocab_size)
        _require_fraction(validation=self.validation)


@dataclass(frozen=True)
class RunOptions:
    model: str | None
    layers: int | None
    heads: int | None
    width: int | None
    steps: int | None
    seq_len: int | None
    batch_size: int | None
    seed: int | None
    from_run: Location | None
    skip_steps: int | None

    def __post_init__(self) -> None:
        require_at_least(2, seq_len=self.seq_len)
        require_at_least(1, steps=self.steps, batch_size=self.batch_size)
        require_at_least(1, layers=self.layers, heads=self.heads, width=self.width)
        require_at_least(0, skip_steps=self.skip_steps)


@dataclass(frozen=True)
class OptimizerOptions:
    optimizer: str | None
    learning_rate: float | None
    muon_learning_rate: float | None
    warmup_steps: int | None
    weight_decay: float | None
    beta1: float | None
    beta2: float | None
    clip: float | None

    def __post_init__(self) -> None:
        require_choice("optimizer", self.optimizer or "adamw", OPTIMIZERS)
        require_at_least(0, learning_rate=self.learning_rate, warmup_steps=self.warmup_steps)
        require_at_least(0, weight_decay=self.weight_decay, clip=self.clip)
        _require_fraction(beta1=self.beta1, beta2=self.beta2)
        if self.muon_learning_rate is not None and not self.muon_learning_rate > 0:
            raise QuintainError(f"muon_learning_rate must be above 0, not {self.muon_learning_rate}.")


@dataclass(frozen=True)
class LoopOptions:
    checkpoint_every: int
    keep_checkpoints: int
    validate_every: int | None
    micro_batch: int | None
    compile: bool | None

    def __post_init__(self) -> None:
        require_at_least(1, checkpoint_every=self.checkpoint_every, keep_checkpoints=self.keep_checkpoints)
        require_at_least(1, validate_every=self.validate_every, micro_batch=self.micro_batch)


@dataclass(frozen=True)
class WorkerOptions:
    device: str
    workers: int | None
    address: str | None
    wait: float

    def __post_init__(self) -> None:
        require_choice("device", self.device, ("auto", "cpu", "gpu"))
        require_at_least(0, workers=self.workers, wait=self.wait)
