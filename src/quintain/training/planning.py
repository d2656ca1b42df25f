"""Works out a new run's settings from the user's options, the table, the model's defaults and any parent run."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from itertools import islice
from typing import Any

from quintain.columns.tokens.tokenizer import Tokenizer, stored_path
from quintain.errors import QuintainError, require_choice
from quintain.progress import counted, say
from quintain.streaming.planning.packed_source import NoDocumentsError
from quintain.streaming.reading.batches import NO_TARGET
from quintain.streaming.stream import Use, passes_over
from quintain.streaming.token_column import TokenColumn, find_token_column, require_one_vocabulary
from quintain.table import filters
from quintain.table.flags import note_flagged
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot
from quintain.table.source import Source
from quintain.table.store import Store, absolute
from quintain.training.runs.data import open_stream, split_filter, stream_after
from quintain.training.runs.settings import MODERN, PRESETS, Settings
from quintain.training.saved.models import SavedModel

_EXCLUDED_BY_DEFAULT = ("is_dup", "is_contaminated")
_SIZES = ("layers", "heads", "width")
# A run continues its parent's stream if the two agree on these settings.
_ORDER = ("sources", "seq_len", "seed", "packing", "validation", "bos_id", "eos_id", "excluded")
# A run on conversations must have a target within this many steps.
_STEPS_CHECKED = 1000
# Two tokenizers count as the same if they agree on this text.
_PROBE = "A tokenizer's 12,345 ids:\n\tnaïve 文字 code()"


def describe_mixture(sources: Sequence[Source]) -> list[dict[str, Any]]:
    """Returns a mixture as the user gave it. `run.json` records this beside each source's resolved values."""
    return [
        {
            "table": absolute(each.table),
            "weight": each.stored_weight,
            "asked": [each.where, each.version, each.column, each.too_long, *[each.repeat] * (each.repeat is not None)],
        }
        for each in sources
    ]


def _resolve_source(source: Source, asked: dict[str, Any], values: dict[str, Any]) -> dict[str, Any]:
    table = Snapshot(source.table, asked.get("version") if source.version is None else source.version)
    column = source.column or values.get("column", "input_ids")
    default = " AND ".join(f"NOT {name}" for name in _EXCLUDED_BY_DEFAULT if name in table.schema.names)
    where = find_token_column(table, column, filters.checked(table, asked.get("where", default)), source.where).where
    resolved = {"version": table.version, "where": where, "column": column}
    repeat = values.get("repeat") if source.repeat is None else str(source.repeat)
    resolved |= {"repeat": repeat} if repeat else {}
    return {**describe_mixture([source])[0], **resolved, "too_long": source.too_long or values.get("too_long")}


def _trainable_column(table: Snapshot, name: str, where: str | None, validation: float) -> TokenColumn:
    """Finds a token column, and refuses one that GPT-2 could not train on under this filter."""
    column = find_token_column(table, name)
    if validation:
        table.field("id", "Validation documents are chosen by it; --validation 0 holds out none.")
    Freshness(table).require_complete([name], where)
    filters.require_matches(table, where)
    mask = column.assistant_mask
    if mask and not any(each[0].flatten().cast("bool").true_count for each in table.dataset.to_batches([mask], where)):
        provenance = table.provenance.get(mask)
        raise QuintainError(
            f'No conversation has an answer to learn from: column "{mask}" marks no token. An '
            "answer is a message with a role such as assistant or gpt and a weight other than 0."
            + (f" If there are some, run: {provenance.remedy(table.name)}" if provenance else "")
        )
    has_images = column.n_images and f"{filters.name(column.n_images)} > 0"
    if has_images and table.dataset.count_rows(filters.narrowed(where, has_images)):
        raise QuintainError(
            f'GPT-2 cannot read images. Leave those rows out with --where "NOT {has_images}", or give a Stream to a '
            "model that can, as jobs/train_vlm.py does."
        )
    return column


def _inherited(asked: dict[str, Any], parent: SavedModel | None) -> dict[str, Any]:
    """Returns the defaults for the settings: the parent's if there is one, and otherwise the model's."""
    if parent is None:
        require_choice("model", model := asked.get("model", "tiny"), PRESETS)
        return {"model": model, **PRESETS[model], **(MODERN if asked.get("architecture") == "modern" else {})}
    sizes = {name: getattr(parent.shape, name) for name in _SIZES}
    if parent.settings:
        values = {**asdict(parent.settings), "skip_steps": 0, "excluded": None}
    else:
        model = next((name for name, preset in PRESETS.items() if sizes.items() <= preset.items()), "gpt2")
        values = {"model": model, **PRESETS[model], **sizes, "seq_len": parent.shape.context}
        values |= MODERN if parent.shape.name == "modern" else {}
    values["architecture"] = parent.shape.name
    for name in ("model", "architecture", *_SIZES):
        if asked.get(name, values[name]) != values[name]:
            raise QuintainError(f"{parent.name} has {name} {values[name]}, not {asked[name]}. Leave out --{name}.")
    return {**values, "context": parent.shape.context, "first_step": parent.checkpoint["step"]}


def plan(
    sources: list[Source], asked: dict[str, Any], parent: SavedModel | None
) -> tuple[Settings, Tokenizer | None, list[Use]]:
    """`asked` has only the settings that the user gave, with `table` and any `mixture` from `describe_mixture`."""
    inherited = _inherited(asked, parent)
    values = {**inherited, **asked}
    if inherited.get("table") != asked["table"] or asked.keys() & {"where", "version", "mixture", "column"}:
        resolved = [_resolve_source(each, asked, values) for each in sources]
        values |= {"version": resolved[0]["version"], "mixture": resolved if "mixture" in asked else None}
        values["where"] = asked.get("where") if "mixture" in asked else resolved[0]["where"]
    elif "repeat" in asked and values.get("mixture"):  # inherited from the parent
        values["mixture"] = [{**each, "repeat": asked["repeat"]} for each in values["mixture"]]
    columns, validation = [], values.get("validation", Settings.validation)
    for source in values["mixture"] or [values]:
        table = Snapshot(source["table"], source["version"])
        table.name = next((str(each.table) for each in sources if absolute(each.table) == table.uri), table.name)
        columns.append(_trainable_column(table, source.get("column", "input_ids"), source["where"], validation))
        note_flagged(table, source["where"])

    # In a mixture, conversations may have added tokens, so the largest vocabulary is the model's.
    largest = max(columns, key=lambda each: each.details.get("vocab_size", 0))
    details = largest.details
    tokenizer = Tokenizer.load(Store(largest.uri), stored_path(details["tokenizer_digest"])) if details else None
    values |= {name: asked.get(name, details[name]) for name in ("vocab_size", "bos_id", "eos_id") if details}
    if parent and not details:
        tokenizer, values = parent.tokenizer, {"vocab_size": parent.shape.vocab_size, "eos_id": parent.eos_id, **values}
    if values.get("vocab_size") is None or values.get("eos_id") is None:
        raise QuintainError(
            f'Column "{columns[0].name}" does not record its vocabulary and its end-of-text token. Pass '
            "--vocab-size and --eos-id, which are 50257 and 50256 for GPT-2."
        )
    values["vocab_size"] = max(values["vocab_size"], parent.shape.vocab_size if parent else 0)
    values["tokenizer"] = tokenizer and tokenizer.name
    settings = Settings(**{"steps": 0, "context": values["seq_len"], **values})
    width, heads = settings.width, settings.heads
    if width % heads:
        raise QuintainError(f"width must be a multiple of heads: {width} is not a multiple of {heads}.")
    if settings.architecture == "modern" and width // heads % 2:
        raise QuintainError(f"Rotary positions need an even width for each head, not {width // heads}. Change --heads.")
    if settings.validation_where:
        _require_validation_set(settings, columns)
    if parent:
        _require_compatible(settings, tokenizer, parent)
    settings, uses = _with_steps(settings, asked, parent)
    if any(column.assistant_mask for column in columns):
        _require_targets(settings)
    return settings, tokenizer, uses


def _require_validation_set(settings: Settings, columns: list[TokenColumn]) -> None:
    table = Snapshot(settings.table, settings.version)
    own = _trainable_column(table, settings.column, settings.validation_where, settings.validation)
    require_one_vocabulary([own, *columns])
    if not table.dataset.count_rows(split_filter(settings.validation_where, settings.validation, True)):
        raise QuintainError(
            f'No held-out document matches "{settings.validation_where}". Loosen that, or raise --validation.'
        )


def _require_targets(settings: Settings) -> None:
    steps = min(settings.steps - settings.first_step, _STEPS_CHECKED)
    batches = islice(stream_after(settings, settings.first_step), steps)
    if not any((batch["labels"][:, 1:] != NO_TARGET).any() for batch in batches):
        raise QuintainError(
            f"The first {counted(steps, 'step')} would have no target: the answers are cut off, left out or held out. "
            "Raise --seq-len, or try --validation 0."
        )


def _require_compatible(settings: Settings, tokenizer: Tokenizer | None, parent: SavedModel) -> None:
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


def _with_steps(settings: Settings, asked: dict[str, Any], parent: SavedModel | None) -> tuple[Settings, list[Use]]:
    if settings.mixture and not settings.steps:
        raise QuintainError("A mixture has no epoch, so it needs a length. Pass --steps.")
    try:
        stream = open_stream(settings, 2**62 if settings.steps else None)
        steps = settings.steps or len(stream) - settings.skip_steps
    except NoDocumentsError as error:
        raise QuintainError(f"No document is left to train on, so try --validation 0. {error}") from None
    if steps < 1:
        raise QuintainError(f"An epoch has only {len(stream):,} steps. Lower --skip-steps, or pass --steps.")
    if parent and parent.settings:
        if same_order := all(getattr(settings, name) == getattr(parent.settings, name) for name in _ORDER):
            stream.load_state_dict(parent.checkpoint["stream"])
        say(f"The data {'goes on from where it was' if same_order else 'differs, so it is read from its beginning'}.")
    start = stream.state_dict(step=stream.state_dict()["step"] + settings.skip_steps)
    warmup = settings.warmup_steps if "warmup_steps" in asked else min(settings.warmup_steps, steps // 10)
    return replace(settings, steps=steps, warmup_steps=warmup, stream_start=start), passes_over(
        stream, steps + settings.skip_steps
    )
