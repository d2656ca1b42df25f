"""A run's streams: the one that it trains on, and those of its held-out documents."""

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

from quintain.errors import QuintainError
from quintain.streaming.batches import Batch
from quintain.streaming.source import Source
from quintain.streaming.stream import Stream
from quintain.streaming.supply import NoDocuments
from quintain.training.settings import Settings
from quintain.training.step import Trainer

_VALIDATION_STEPS = 20
_SHARED = ("seq_len", "batch_size", "seed", "eos_id", "packing", "isolate_documents")

# Each source's weight and batches.
HeldOut = list[tuple[float, list[Batch]]]


def split_filter(where: str | None, validation: float, held_out: bool) -> str | None:
    """The filter for the documents to train on, or for those held out.

    A hash of `id` decides, so a document stays on its side when others are added or filtered out.
    """
    if not validation:
        return "false" if held_out else where
    side = f"(md5(CAST(id AS string)) < '{round(validation * 0xFFFFFFFF):08x}') IS {'' if held_out else 'NOT '}TRUE"
    return f"({where}) AND {side}" if where else side


def _side(settings: Settings, source: dict[str, Any], held_out: bool) -> dict[str, Any]:
    where = split_filter(source["where"], settings.validation, held_out)
    return {**{key: value for key, value in source.items() if key not in ("weight", "asked")}, "where": where}


def open_stream(settings: Settings, steps: int | None, **ranks: int) -> Stream:
    """From its very beginning."""
    arguments: dict[str, Any] = {**{name: getattr(settings, name) for name in _SHARED}, **ranks, "steps": steps}
    if settings.mixture:
        return Stream(
            [Source(**_side(settings, each, False), weight=each["weight"]) for each in settings.mixture], **arguments
        )
    return Stream(**_side(settings, settings.sources[0], False), **arguments)


def stream_after(settings: Settings, done: int, **ranks: int) -> Stream:
    """The rest of the run after step `done`."""
    assert settings.stream_start is not None
    ahead = settings.stream_start["step"] - settings.first_step
    stream = open_stream(settings, settings.steps + ahead, **ranks)
    stream.load_state_dict(settings.stream_start)
    stream.load_state_dict(stream.state_dict(step=done + ahead))
    return stream


def checked(settings: Settings, batch: Batch) -> Batch:
    if (highest := int(batch["input_ids"].max())) >= settings.vocab_size:
        raise QuintainError(
            f"Token id {highest} is beyond the vocabulary of {settings.vocab_size}. Raise --vocab-size."
        )
    return batch


def held_out(settings: Settings, **ranks: int) -> HeldOut:
    found: HeldOut = []
    arguments: dict[str, Any] = {**{name: getattr(settings, name) for name in _SHARED}, **ranks}
    for source in settings.sources if settings.validation else []:
        with suppress(NoDocuments):
            batches: Iterable[Batch] = islice(Stream(**_side(settings, source, True), **arguments), _VALIDATION_STEPS)
            found.append((source["weight"], [checked(settings, batch) for batch in batches]))
    return found


def validation_loss(trainer: Trainer, sources: HeldOut) -> float | None:
    """Sources count by their weights. One without a target has a loss of exactly 0, and does not count."""
    losses = [(weight, loss) for weight, batches in sources if (loss := trainer.evaluate(batches))]
    return sum(weight * loss for weight, loss in losses) / sum(weight for weight, _ in losses) if losses else None
