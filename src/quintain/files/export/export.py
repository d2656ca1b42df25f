"""`export`: tasks write the shards, and the driver writes the manifest last."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import pyarrow as pa

from quintain.engine.executors.executor import Executor
from quintain.errors import QuintainError, require_at_least, require_choice
from quintain.files.export.card import dataset_card
from quintain.files.export.columns import default_columns, framing_of, note_raw_text, renamed, schema_of
from quintain.files.export.folder import WORK, Folder, Shard
from quintain.files.export.orders import Mixed, Repeated, Shuffled
from quintain.files.export.selection import Selection, parse_size, rows_per_shard
from quintain.files.export.sorting import SortedSource, sort_rows
from quintain.files.export.task import ExportStage, ShardRows
from quintain.files.export.writers import features_if_needed
from quintain.files.recipe import recipe
from quintain.progress import say
from quintain.table import filters, readers
from quintain.table.flags import note_flagged
from quintain.table.freshness import Freshness
from quintain.table.repeats import Repeat
from quintain.table.retries import Conflict, with_retries
from quintain.table.snapshot import Snapshot
from quintain.table.source import Source, as_sources, describe_use
from quintain.table.store import Location, absolute


@dataclass(frozen=True)
class Exported:
    # The table's; in a mixture, the first source's.
    version: int
    rows: int
    # For Megatron, with the start and end-of-text tokens.
    tokens: int | None
    files: list[str]
    seconds: float


def export(
    table: Location | Sequence[Source],
    out: Location,
    *,
    format: str = "parquet",
    where: str | None = None,
    columns: Sequence[str] | None = None,
    shard_size: int | str = "256MB",
    shuffle: bool = False,
    seed: int = 0,
    repeat: Repeat = None,
    tokens: int | None = None,
    eos_id: int | None = None,
    card: bool = False,
    version: int | str | None = None,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Exported:
    """Write rows as files for other tools, and then `_manifest.json`. Safe to kill and run again.

    Args:
        table: A Lance table's path or URI. A list of `Source`s is a mixture, which needs `tokens`.
        out: A new or empty folder: a path or a URI.
        format: "parquet", "jsonl" (with gzip) or "megatron" (`.bin` and `.idx`).
        where: A SQL filter for the rows to write.
        columns: By default all but hashes and signatures, so the raw text too; for Megatron, `input_ids`.
            "clean_text AS text" writes a column under another name.
        shard_size: A number of rows, or about how much data, before compression, such as "500MB".
        shuffle, seed: Whether to write the rows in a random order, and which. A mixture is always shuffled.
        repeat: A SQL expression for how often to write each row, as in `Stream`.
        tokens: The size of a mixture. It is made of complete documents, so it comes close to this number.
        eos_id: For Megatron, in place of the end-of-text token that the column records.
        card: Name the dataset card README.md, as the Hub needs it. It is otherwise _README.md, since Arrow and Spark
            take every file without an underscore for data.
        version: A version or a tag to read; the latest by default.
        workers: The most tasks to run at once; 0 runs them in this process.
        address: The Ray cluster to use.
        wait: The most seconds to wait for that cluster to have a worker.
    """
    began, sources, is_mixture = time.monotonic(), as_sources(table), not isinstance(table, str | os.PathLike)
    require_choice("export format", format, ["parquet", "jsonl", "megatron"])
    require_at_least(1, tokens=tokens)
    is_random = shuffle or is_mixture or repeat is not None
    if (eos_id is not None and format != "megatron") or (seed and not is_random):
        raise QuintainError(
            "--eos-id goes with --format megatron, and --seed with --shuffle. Add that, or leave it out."
        )
    if is_mixture != (tokens is not None):
        raise QuintainError("A mixture needs a size in --tokens, and only a mixture takes one.")
    size = parse_size(shard_size)
    versions = [version if each.version is None else each.version for each in sources]
    tables = [Snapshot(each.table, at) for each, at in zip(sources, versions, strict=True)]
    if any(f"{absolute(out)}/".startswith(f"{each.uri}/") for each in tables):
        raise QuintainError(f"{out} is inside the table. Name a new or empty folder elsewhere.")
    folder = Folder(out)
    asked: dict[str, Any] = {
        "format": format,
        "where": where,
        "columns": None if columns is None else [columns] if isinstance(columns, str) else list(dict.fromkeys(columns)),
        "shard_size": list(size),
        "seed": seed if shuffle else None,
        "eos_id": eos_id,
    }
    if repeat is not None:
        asked["repeat"] = [str(repeat), seed]
    if is_mixture:
        described = [[each.where, each.stored_weight, each.column, each.repeat] for each in sources]
        asked |= {"mixture": described, "tokens": tokens, "seed": seed}
    if folder.plan:
        tables = _as_before(tables, folder, asked, versions)
    sources = [_resolve(each, table, where, repeat) for each, table in zip(sources, tables, strict=True)]
    listed = asked["columns"] or ([sources[0].column] if format == "megatron" else default_columns(tables))
    names = renamed(tables[0], listed)
    read = list(names.values())
    framing = _same("tokens", [framing_of(each, read, eos_id) for each in tables]) if format == "megatron" else None
    schema = _schema(tables, sources, names)
    if tokens:
        parts = _mixture(tables, sources, read, tokens, seed)
    else:
        found = Selection(tables[0], sources[0].where, read[0] if framing else None, repeat, seed)
        row_bytes = found.row_bytes(tables[0], [*{*read}]) if is_random or size[1] == "bytes" else 0
        order = Shuffled(seed) if shuffle else Repeated(found.rows)
        parts = [SortedSource(tables[0].uri, tables[0].version, found, order, int(found.copies.sum()), row_bytes)]
    rows, all_bytes = sum(each.rows for each in parts), sum(each.rows * each.row_bytes for each in parts)
    step = folder.plan["rows_a_shard"] if folder.plan else rows_per_shard(rows, all_bytes, size)
    stored = {"table": "uri", "version": "version", "data": "stored_rows"}
    plan: dict[str, Any] = {
        **{
            key: [getattr(each, it) for each in tables] if tokens else getattr(tables[0], it)
            for key, it in stored.items()
        },
        "asked": asked,
        "columns": list(names),
        "tokens": asdict(framing) if framing else None,
        "tokenizer": tables[0].details(read[0]).get("tokenizer"),
        "rows_a_shard": step,
    }

    def write_shards() -> list[Shard]:
        executor = Executor(workers, address, wait=wait, written=(folder.uri,), read=tuple(each.uri for each in tables))
        with_retries(folder.uri, lambda: folder.begin(plan))
        for each, source in zip(tables, sources, strict=True):
            sampled = is_mixture or source.repeat is not None
            readers.register(
                each.store, "export", folder.uri, version=each.version, where=source.where, sampled=sampled
            )
        ordered = sort_rows(tables, parts, read, schema, folder.uri, executor) if is_random else parts[0].selection
        cuts = [ShardRows(at, start, min(start + step, rows)) for at, start in enumerate(range(0, rows, step))]
        stage = ExportStage(
            tables[0].uri, tables[0].version, WORK, folder.uri, format, ordered, read, schema, framing, len(cuts)
        )
        if format == "jsonl":
            first_row = with_retries(folder.uri, lambda: next(stage.batches(0, 1)))
            with_retries(folder.uri, lambda: folder.write_features(features_if_needed(schema, first_row)))
        return [Shard(**each.result) for each in stage.run_all(cuts, executor, "export")]

    try:
        shards = folder.shards() or write_shards()
    except Conflict:  # as when the same export has just ended in another process, which removed the shuffle's files
        if not (shards := (folder := Folder(out)).shards() or []):
            raise
    written = sum(shard.tokens or 0 for shard in shards) if framing else None
    with_retries(folder.uri, lambda: folder.end(plan, shards, written, _documents(tables, plan, rows, card)))
    files = [f"{folder.uri}/{name}" for shard in shards for name in shard.files]
    return Exported(tables[0].version, rows, written, files, time.monotonic() - began)


def _documents(tables: list[Snapshot], plan: dict[str, Any], rows: int, for_hub: bool) -> dict[str, str]:
    recipes = [
        recipe(uri, version=version) for uri, version in dict.fromkeys((each.uri, each.version) for each in tables)
    ]
    named = {f"_recipe{f'_{at + 1}' if at else ''}.py": text for at, text in enumerate(recipes)}
    return {**named, "README.md" if for_hub else "_README.md": dataset_card(plan, rows, recipes)}


def _resolve(source: Source, table: Snapshot, where: str | None, repeat: Repeat) -> Source:
    """Fills in what a source takes from the export's own arguments."""
    wheres = [checked for each in (where, source.where) if (checked := filters.checked(table, each))]
    return replace(
        source,
        where=wheres[0] if len(wheres) == 1 else filters.all_of(wheres),
        column=source.column or "input_ids",
        repeat=repeat if source.repeat is None else source.repeat,
    )


def _same(what: str, values: list[Any]) -> Any:
    for other in (each for each in values if each != values[0]):
        raise QuintainError(f"The sources differ in their {what}: {values[0]} and {other}. Choose other --columns.")
    return values[0]


def _schema(tables: list[Snapshot], sources: list[Source], names: dict[str, str]) -> pa.Schema:
    schemas = [schema_of(table, names, source.where) for table, source in zip(tables, sources, strict=True)]
    for name, column in names.items():
        _same(f'column "{column}"', [each.field(name).type for each in schemas])
        _same(f'tokenizer for "{column}"', [each.details(column).get("tokenizer_digest") for each in tables])
    for table, source in zip(tables, sources, strict=True):
        note_flagged(table, source.where)
    for table in {each.uri: each for each in tables}.values():
        note_raw_text(table, names)
    return pa.unify_schemas(schemas)


def _mixture(
    tables: list[Snapshot], sources: list[Source], columns: list[str], tokens: int, seed: int
) -> list[SortedSource]:
    parts, weights = [], [each.stored_weight for each in sources]
    for number, (table, source) in enumerate(zip(tables, sources, strict=True)):
        table.require_tokens(column := str(source.column))
        Freshness(table).require_complete([column], source.where)
        found = Selection(table, source.where, column, source.repeat, seed)
        # As in a stream, each document counts with its start and end-of-text tokens.
        added = 1 + (table.details(column).get("bos_id") is not None)
        order = Mixed(table, found, added, weights, number, tokens, seed)
        say(describe_use(table.name, source.where, order.tokens_in_pass, order.tokens / order.tokens_in_pass))
        row_bytes = found.row_bytes(table, [*{*columns}])
        parts.append(SortedSource(table.uri, table.version, found, order, order.rows, row_bytes))
    if not any(each.rows for each in parts):
        raise QuintainError(f"No document fits into {tokens:,} tokens. Ask for more.")
    return parts


def _as_before(tables: list[Snapshot], folder: Folder, asked: dict[str, Any], pinned: list[Any]) -> list[Snapshot]:
    """Checks that the folder holds the same export, and returns the table versions that it began from."""
    assert folder.plan is not None
    before, fix, found = folder.plan["asked"], "Name a new or empty folder", []
    changed = [name for name in {**asked, **before} if asked.get(name) != before.get(name)]
    if differences := "; ".join(f"{name}={before.get(name)!r}, not {asked.get(name)!r}" for name in changed):
        raise QuintainError(f"{folder.name} holds an export with {differences}. {fix}, or ask as before.")
    stored = (folder.plan[key] if "mixture" in asked else [folder.plan[key]] for key in ("table", "version", "data"))
    for table, pin, uri, version, data in zip(tables, pinned, *stored, strict=True):
        if version != table.version and pin is None and not folder.is_complete and table.uri == uri:
            say(f"Carrying on from version {version}, where this export began. The table is now at {table.version}.")
            try:
                table = table.at(version)
            except Conflict:
                raise QuintainError(f"A clean-up has removed version {version} of {table.name}. {fix}.") from None
        if table.stored_rows != data:
            raise QuintainError(
                f"{folder.name} holds an export of other data: version {version} of {uri}, as it was then. {fix}."
            )
        found.append(table)
    return found
