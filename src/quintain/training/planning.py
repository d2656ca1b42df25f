"""Settles a new run's settings from what was asked for, the table, the model's recipe and the run that it is from."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from quintain.columns.tokens.tokenizer import Tokenizer, stored_path
from quintain.errors import QuintainError, require_choice
from quintain.progress import counted, say
from quintain.streaming.batches import NO_TARGET
from quintain.streaming.source import Source, find_origin
from quintain.streaming.supply import NoDocuments
from quintain.table import filters
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot
from quintain.table.store import absolute
from quintain.training.data import open_stream, stream_after
from quintain.training.saved import Saved
from quintain.training.settings import PRESETS, Settings

_EXCLUDED_BY_DEFAULT = ("is_dup", "is_contaminated")
_SIZES = ("layers", "heads", "width")
# A run from another reads on from where that was, if these are the same.
_ORDER = ("sources", "seq_len", "seed", "packing", "validation", "bos_id", "eos_id")
# A run on conversations must meet a target within so many steps.
_STEPS_LOOKED_AT = 1000
_PROBE = "A tokenizer's 12,345 ids:\n\tnaïve 文字 code()"


def describe(sources: Sequence[Source]) -> list[dict[str, Any]]:
    """What the user said of a mixture, as `run.json` holds it beside each source's settled values."""
    return [
        {
            "table": absolute(each.table),
            "weight": float(each.weight),
            "asked": [each.where, each.version, each.column, each.too_long],
        }
        for each in sources
    ]


def _filter(table: Snapshot, asked: dict[str, Any]) -> str | None:
    default = " AND ".join(f"NOT {name}" for name in _EXCLUDED_BY_DEFAULT if name in table.schema.names)
    return filters.checked(table, asked.get("where", default))


def _source(source: Source, asked: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    table = Snapshot(source.table, asked.get("version") if source.version is None else source.version)
    column = source.column or values.get("column", "input_ids")
    where = find_origin(table, column, _filter(table, asked), source.where).where
    settled = {"version": table.version, "where": where, "column": column}
    return {**describe([source])[0], **settled, "too_long": source.too_long or values.get("too_long")}


def _check(table: Snapshot, source: dict[str, Any], validation: float) -> None:
    origin, where = find_origin(table, source["column"]), source["where"]
    if validation:
        table.field("id", "Validation documents are chosen by it; --validation 0 holds out none.")
    Freshness(table).require_complete([origin.column], where)
    with filters.translate_errors(table, where):
        if where and not table.dataset.count_rows(where):
            raise QuintainError(f'The filter "{where}" matches no row of {table.name}. Loosen it.')
    if origin.assistant_mask and not any(
        batch[0].flatten().cast("bool").true_count for batch in table.dataset.to_batches([origin.assistant_mask], where)
    ):
        made = table.provenance.get(origin.assistant_mask)
        raise QuintainError(
            f'No conversation has an answer to learn from: column "{origin.assistant_mask}" marks no token. An '
            "answer is a message with a role such as assistant or gpt and a weight other than 0."
            + (f" If there are some, run: {made.remedy(table.name)}" if made else "")
        )
    if origin.n_images and table.dataset.count_rows(
        filters.narrowed(where, some := f"{filters.name(origin.n_images)} > 0")
    ):
        raise QuintainError(
            f'GPT-2 cannot read images. Leave those rows out with --where "NOT {some}", or give a Stream to a model '
            "that can, as jobs/train_vlm.py does."
        )


def _inherited(asked: dict[str, Any], parent: Saved | None) -> dict[str, Any]:
    """The values of the settings that were not asked for, as far as the data does not decide them."""
    if parent is None:
        require_choice("model", model := asked.get("model", "tiny"), PRESETS)
        return {"model": model, **PRESETS[model]}
    sizes = {name: getattr(parent.shape, name) for name in _SIZES}
    if parent.settings:
        values = {**asdict(parent.settings), "skip_steps": 0}
    else:
        model = next((name for name, preset in PRESETS.items() if sizes.items() <= preset.items()), "gpt2")
        values = {"model": model, **PRESETS[model], **sizes, "seq_len": parent.shape.context}
    for name in ("model", *_SIZES):
        if asked.get(name, values[name]) != values[name]:
            raise QuintainError(f"{parent.name} has {name} {values[name]}, not {asked[name]}. Leave out --{name}.")
    return {**values, "context": parent.shape.context, "first_step": parent.checkpoint["step"]}


def plan(sources: list[Source], asked: dict[str, Any], parent: Saved | None) -> tuple[Settings, Tokenizer | None]:
    """`asked` has only the settings that the user gave, with `table` and any `mixture` as `describe` has them."""
    inherited = _inherited(asked, parent)
    values = {**inherited, **asked}
    same_rows = inherited.get("table") == asked["table"] and not asked.keys() & {
        "where",
        "version",
        "mixture",
        "column",
    }
    if not same_rows:
        settled = [_source(each, asked, values) for each in sources]
        values |= {"version": settled[0]["version"], "mixture": settled if "mixture" in asked else None}
        values["where"] = asked.get("where") if "mixture" in asked else settled[0]["where"]
    opened = values["mixture"] or [{**values, "column": values.get("column", "input_ids")}]
    tables = [Snapshot(each["table"], each["version"]) for each in opened]
    for table, source in zip(tables, opened, strict=True):
        table.name = next((str(each.table) for each in sources if absolute(each.table) == table.uri), table.name)
        _check(table, source, values.get("validation", Settings.validation))

    # In a mixture, conversations may have added tokens.
    known = [(find_origin(table, each["column"]).details, table) for table, each in zip(tables, opened, strict=True)]
    details, table = max(known, key=lambda each: each[0].get("vocab_size", 0))
    tokenizer = Tokenizer.load(table.store, stored_path(details["tokenizer_digest"])) if details else None
    values |= {name: asked.get(name, details[name]) for name in ("vocab_size", "bos_id", "eos_id") if details}
    if parent and not details:
        tokenizer, values = parent.tokenizer, {"vocab_size": parent.shape.vocab_size, "eos_id": parent.eos_id, **values}
    if values.get("vocab_size") is None or values.get("eos_id") is None:
        raise QuintainError(
            f'Column "{opened[0]["column"]}" does not record its vocabulary and its end-of-text token. Pass '
            "--vocab-size and --eos-id, which are 50257 and 50256 for GPT-2."
        )
    values["vocab_size"] = max(values["vocab_size"], parent.shape.vocab_size if parent else 0)
    settings = Settings(
        **{"steps": 0, "context": values["seq_len"], **values, "tokenizer": tokenizer and tokenizer.name}
    )
    if settings.width % settings.heads:
        raise QuintainError(
            f"width must be a multiple of heads: {settings.width} is not a multiple of {settings.heads}."
        )
    if parent:
        _require_fit(settings, tokenizer, parent)
    settings = _with_steps(settings, asked, parent)
    if any(find_origin(table, each["column"]).assistant_mask for table, each in zip(tables, opened, strict=True)):
        _require_targets(settings)
    return settings, tokenizer


def _require_targets(settings: Settings) -> None:
    steps = min(settings.steps - settings.first_step, _STEPS_LOOKED_AT)
    batches = islice(stream_after(settings, settings.first_step), steps)
    if not any((batch["labels"][:, 1:] != NO_TARGET).any() for batch in batches):
        raise QuintainError(
            f"The first {counted(steps, 'step')} would have no target: the answers are cut off, left out or held out. "
            "Raise --seq-len, or try --validation 0."
        )


def _require_fit(settings: Settings, tokenizer: Tokenizer | None, parent: Saved) -> None:
    other = tokenizer and parent.tokenizer and tokenizer.encode(_PROBE) != parent.tokenizer.encode(_PROBE)
    if other or settings.shape.padded_vocab_size != parent.shape.padded_vocab_size:
        raise QuintainError(
            f"{parent.name} has another vocabulary than these tokens. Tokenize the table with its tokenizer"
            f"{f', {parent.tokenizer.name}' if parent.tokenizer else ''}."
        )
    if settings.seq_len > settings.context:
        raise QuintainError(f"{parent.name} knows {settings.context} positions. Lower --seq-len to that.")
    if 0 < settings.steps <= settings.first_step:
        raise QuintainError(
            f"{parent.name} is at step {settings.first_step:,}, and steps count on from there. Pass --steps with a "
            "higher number."
        )


def _with_steps(settings: Settings, asked: dict[str, Any], parent: Saved | None) -> Settings:
    if settings.mixture and not settings.steps:
        raise QuintainError("A mixture has no epoch, so it needs a length. Pass --steps.")
    try:
        stream = open_stream(settings, 2**62 if settings.steps else None)
        steps = settings.steps or len(stream) - settings.skip_steps
    except NoDocuments as error:
        raise QuintainError(f"No document is left to train on, so try --validation 0. {error}") from None
    if steps < 1:
        raise QuintainError(f"An epoch has only {len(stream):,} steps. Lower --skip-steps, or pass --steps.")
    if parent and parent.settings:
        if reads_on := all(getattr(settings, name) == getattr(parent.settings, name) for name in _ORDER):
            stream.load_state_dict(parent.checkpoint["stream"])
        say(f"The data {'goes on from where it was' if reads_on else 'differs, so it is read from its beginning'}.")
    start = stream.state_dict(step=stream.state_dict()["step"] + settings.skip_steps)
    warmup = settings.warmup_steps if "warmup_steps" in asked else min(settings.warmup_steps, steps // 10)
    return replace(settings, steps=steps, warmup_steps=warmup, stream_start=start)
