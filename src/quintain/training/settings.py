"""What decides a training run's result, and each model's recipe."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Preset:
    layers: int
    heads: int
    width: int
    seq_len: int
    batch_size: int
    learning_rate: float
    warmup_steps: int
    # None is one epoch.
    steps: int | None


PRESETS = {
    "tiny": Preset(2, 2, 32, seq_len=64, batch_size=8, learning_rate=1e-2, warmup_steps=20, steps=200),
    "gpt2": Preset(12, 12, 768, seq_len=1024, batch_size=512, learning_rate=6e-4, warmup_steps=200, steps=None),
}


@dataclass(frozen=True)
class Settings:
    table: str
    version: int
    where: str | None
    column: str
    tokenizer: str | None
    vocab_size: int
    bos_id: int | None
    eos_id: int
    model: str
    seq_len: int
    batch_size: int
    steps: int
    learning_rate: float
    warmup_steps: int
    seed: int
    validation: float
    packing: str | None = None
    too_long: str | None = None
    isolate_documents: bool = False

    def stream_arguments(self) -> dict[str, Any]:
        names = ("table", "version", "column", "eos_id", "seq_len", "batch_size", "seed")
        return {name: getattr(self, name) for name in (*names, "packing", "too_long", "isolate_documents")}


def split_filter(where: str | None, validation: float, held_out: bool) -> str | None:
    """The filter for the documents to train on, or for those held out.

    A hash of `id` decides, so a document stays on its side when others are added or filtered out.
    """
    if not validation:
        return "false" if held_out else where
    side = f"(md5(CAST(id AS string)) < '{round(validation * 0xFFFFFFFF):08x}') IS {'' if held_out else 'NOT '}TRUE"
    return f"({where}) AND {side}" if where else side
