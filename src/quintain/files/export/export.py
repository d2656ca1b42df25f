"""`export`: tasks write the shards, and the driver writes the manifest last."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

from quintain.engine.executors.executor import Executor
from quintain.errors import QuintainError, require_at_least, require_choice
from quintain.files.export import sources as resolving
from quintain.files.export.card import dataset_card
from quintain.files.export.columns import framing_of
from quintain.files.export.features import features_of, for_json_lines
from quintain.files.export.folder import WORK, Folder, Shard
from quintain.files.export.public import public_options, public_plan
from quintain.files.export.selection import parse_size, rows_per_shard
from quintain.files.export.sorting import sort_rows
from quintain.files.export.task import ExportStage, ShardRows
from quintain.files.export.writers import hides_types
from quintain.files.recipe import recipe_for_others
from quintain.progress import say
from quintain.table import readers
from quintain.table.outputs import require_no_input
from quintain.table.repeats import Repeat
from quintain.table.retries import Conflict, with_retries
from quintain.table.snapshot import Snapshot
from quintain.table.source import Source, as_sources
from quintain.table.store import Location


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
    keep_flagged: bool = False,
    columns: Sequence[str] | None = None,
    shard_size: int | str = "256MB",
    shuffle: bool = False,
    seed: int = 0,
    repeat: Repeat = None,
    tokens: int | None = None,
    eos_id: int | None = None,
    card: bool = False,
    recipe: bool = False,
    version: int | str | None = None,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Exported:
    """Write the corpus as files for other tools, and then `_manifest.json`. Safe to kill and run again.

    Args:
        table: A Lance table's path or URI. A list of `Source`s is a mixture, which needs `tokens`.
        out: A new or empty folder: a path or a URI.
        format: "parquet", "jsonl" (with gzip) or "megatron" (`.bin` and `.idx`).
        where: A SQL filter for the rows to write.
        keep_flagged: Also write the rows that a flag, such as `is_dup`, marks.
        columns: By default all but `html`, `source_file` and hashes, with the last edit of the text as `text`; for
            Megatron, `input_ids`. A column that is named here is written as it is, and "a AS b" renames it.
        shard_size: A number of rows, or about how much data, before compression, such as "500MB".
        shuffle, seed: Whether to write the rows in a random order, and which. A mixture is always shuffled.
        repeat: A SQL expression for how often to write each row, as in `Stream`.
        tokens: The size of a mixture. It is made of complete documents, so it comes close to this number.
        eos_id: For Megatron, in place of the end-of-text token that the column records.
        card: Name the dataset card README.md, as the Hub needs it. It is otherwise _README.md, since Arrow and Spark
            take every file without an underscore for data.
        recipe: Also write the job that rebuilds the table, as `_recipe.py`. It has the paths of the sources.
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
    for snapshot in tables:
        require_no_input(out, snapshot)
    folder = Folder(out)
    asked: dict[str, Any] = {
        "format": format,
        "where": where,
        "columns": None if columns is None else [columns] if isinstance(columns, str) else list(dict.fromkeys(columns)),
        "shard_size": list(size),
        "seed": seed if shuffle else None,
        "eos_id": eos_id,
    }
    if keep_flagged:
        asked["keep_flagged"] = True
    if repeat is not None:
        asked["repeat"] = [str(repeat), seed]
    if is_mixture:
        described = [[each.where, each.stored_weight, each.column, each.repeat] for each in sources]
        asked |= {"mixture": described, "tokens": tokens, "seed": seed}
    if folder.plan:
        tables = _as_before(tables, folder, asked, versions)
    if folder.plan and folder.format == 1:
        parts = resolving.parts_in_format_1(sources, tables, folder.plan, repeat)
    else:
        parts = resolving.parts_of(sources, tables, asked, repeat, is_mixture)
    read, framing = parts[0].read, None
    if format == "megatron":
        framing = resolving.same("tokens", [framing_of(part.table, part.read, eos_id) for part in parts])
    schema = resolving.schema_of(parts)
    # All shards must be alike, so an export of an earlier format goes on as it began.
    features = features_of([(part.table, part.names) for part in parts]) if folder.format > 1 else {}
    if tokens:
        taken = resolving.mixed(parts, tokens, seed)
    else:
        taken = [resolving.alone(parts[0], shuffle, seed, needs_sizes=is_random or size[1] == "bytes")]
    rows, all_bytes = sum(source.rows for source in taken), sum(source.rows * source.row_bytes for source in taken)
    step = folder.plan["rows_a_shard"] if folder.plan else rows_per_shard(rows, all_bytes, size)
    stored = {"table": "uri", "version": "version", "data": "stored_rows"}
    plan: dict[str, Any] = {
        **{
            key: [getattr(each, it) for each in tables] if tokens else getattr(tables[0], it)
            for key, it in stored.items()
        },
        "asked": asked,
        "columns": schema.names,
        "tokens": asdict(framing) if framing else None,
        "tokenizer": tables[0].details(read[0]).get("tokenizer"),
        "rows_a_shard": step,
    }

    def write_shards() -> list[Shard]:
        executor = Executor(workers, address, wait=wait, written=(folder.uri,), read=tuple(each.uri for each in tables))
        with_retries(folder.uri, lambda: folder.begin(plan))
        for part in parts:
            noted = {"version": part.table.version, "where": part.corpus.where}
            readers.register(
                part.table.store, "export", folder.uri, **noted, sampled=is_mixture or part.repeat is not None
            )
        ordered = sort_rows(tables, taken, schema, folder.uri, executor) if is_random else taken[0].selection
        cuts = [ShardRows(at, start, min(start + step, rows)) for at, start in enumerate(range(0, rows, step))]
        stage = ExportStage(
            tables[0].uri,
            tables[0].version,
            WORK,
            folder.uri,
            format,
            ordered,
            read,
            schema,
            framing,
            len(cuts),
            features,
        )
        if format == "jsonl":
            first_row = with_retries(folder.uri, lambda: next(stage.batches(0, 1)))
            if features or hides_types(first_row):
                with_retries(folder.uri, lambda: folder.write_features(for_json_lines(schema, features)))
        return [Shard(**each.result) for each in stage.run_all(cuts, executor, "export")]

    try:
        shards = folder.shards() or write_shards()
    except Conflict:  # as when the same export has just ended in another process, which removed the shuffle's files
        if not (shards := (folder := Folder(out)).shards() or []):
            raise
    written = sum(shard.tokens or 0 for shard in shards) if framing else None
    with_retries(folder.uri, lambda: folder.end(plan, shards, written, _documents(tables, plan, rows, card, recipe)))
    files = [f"{folder.uri}/{name}" for shard in shards for name in shard.files]
    return Exported(tables[0].version, rows, written, files, time.monotonic() - began)


def _documents(
    tables: list[Snapshot], plan: dict[str, Any], rows: int, for_hub: bool, with_recipe: bool
) -> dict[str, str]:
    different = {(table.uri, table.version): table for table in tables}.values()
    recipes = [recipe_for_others(table) for table in different] if with_recipe else []
    named = {f"_recipe{f'_{at + 1}' if at else ''}.py": text for at, text in enumerate(recipes)}
    return {**named, "README.md" if for_hub else "_README.md": dataset_card(public_plan(plan), rows, recipes)}


def _as_before(tables: list[Snapshot], folder: Folder, asked: dict[str, Any], pinned: list[Any]) -> list[Snapshot]:
    """Checks that the folder holds the same export, and returns the table versions that it began from."""
    assert folder.plan is not None
    before, asked = public_options(folder.plan["asked"]), public_options(asked)
    changed = [name for name in {**asked, **before} if asked.get(name) != before.get(name)]
    fix, found = "Name a new or empty folder", []
    if differences := "; ".join(f"{name}={before.get(name)!r}, not {asked.get(name)!r}" for name in changed):
        raise QuintainError(f"{folder.name} holds an export with {differences}. {fix}, or ask as before.")

    def recorded(key: str) -> list[Any]:
        value = folder.plan and folder.plan.get(key)
        return value if isinstance(value, list) else [value] * len(tables)

    stored = map(recorded, ("table", "version", "data"))
    for table, pin, uri, version, data in zip(tables, pinned, *stored, strict=True):
        if version != table.version and pin is None and not folder.is_complete and table.uri == uri:
            say(f"Carrying on from version {version}, where this export began. The table is now at {table.version}.")
            try:
                table = table.at(version)
            except Conflict:
                raise QuintainError(f"A clean-up has removed version {version} of {table.name}. {fix}.") from None
        if table.stored_rows != data:
            raise QuintainError(
                f"{folder.name} holds an export of other data: version {version} of {uri or 'a table'}, as it was "
                f"then. {fix}."
            )
        found.append(table)
    return found
