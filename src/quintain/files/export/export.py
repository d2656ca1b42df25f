"""`export`: tasks write the shards, and the driver writes the manifest last."""

import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from quintain.engine.executors.executor import Executor
from quintain.errors import QuintainError, require_choice
from quintain.files.export import selection
from quintain.files.export.folder import WORK, Folder, Shard
from quintain.files.export.task import ExportStage, ShardRows
from quintain.progress import say
from quintain.table import filters
from quintain.table.freshness import Freshness, IncompleteColumnError
from quintain.table.retries import Conflict, with_retries
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, absolute


@dataclass(frozen=True)
class Exported:
    # The table's.
    version: int
    rows: int
    # For Megatron, with the start and end-of-text tokens.
    tokens: int | None
    files: list[str]
    seconds: float


def export(
    table: Location,
    out: Location,
    *,
    format: str = "parquet",
    where: str | None = None,
    columns: Sequence[str] | None = None,
    shard_size: int | str = "256MB",
    shuffle: bool = False,
    seed: int = 0,
    eos_id: int | None = None,
    version: int | str | None = None,
    workers: int | None = None,
    address: str | None = None,
) -> Exported:
    """Write rows as files for other tools, and then `_manifest.json`. Safe to kill and run again.

    Args:
        table: A Lance table's path or URI.
        out: A new or empty folder: a path or a URI.
        format: "parquet", "jsonl" (with gzip) or "megatron" (`.bin` and `.idx`).
        where: A SQL filter for the rows to write.
        columns: By default all but hashes and signatures; for Megatron, `input_ids`.
        shard_size: A number of rows, or about how much data, before compression, such as "500MB".
        shuffle, seed: Whether to write the rows in a random order, and which.
        eos_id: For Megatron, in place of the end-of-text token that the column records.
        version: A version or a tag to read; the latest by default.
        workers: The most tasks to run at once; 0 runs them in this process.
        address: The Ray cluster to use.
    """
    began = time.monotonic()
    require_choice("export format", format, ["parquet", "jsonl", "megatron"])
    if (eos_id is not None and format != "megatron") or (seed and not shuffle):
        raise QuintainError(
            "--eos-id goes with --format megatron, and --seed with --shuffle. Add that, or leave it out."
        )
    size, snapshot = selection.parse_size(shard_size), Snapshot(table, version)
    if f"{absolute(out)}/".startswith(f"{snapshot.uri}/"):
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
    if folder.plan:
        snapshot = _as_before(snapshot, folder, asked, pinned=version is not None)
    where = filters.checked(snapshot, where)
    names = asked["columns"] or (["input_ids"] if format == "megatron" else selection.default_columns(snapshot))
    framing = selection.framing_of(snapshot, names, eos_id) if format == "megatron" else None
    schema = _schema(snapshot, names, where, shuffle)
    rows = selection.addresses(snapshot, where, names[0] if framing else None, asked["seed"])
    step = folder.plan["rows_a_shard"] if folder.plan else selection.rows_per_shard(snapshot, names, rows, size)
    plan: dict[str, Any] = {
        "table": snapshot.uri,
        "version": snapshot.version,
        "asked": asked,
        "columns": names,
        "tokens": asdict(framing) if framing else None,
        "tokenizer": snapshot.details(names[0]).get("tokenizer"),
        "rows_a_shard": step,
        "data": snapshot.stored_rows,
    }
    if (shards := folder.shards()) is None:
        cuts = [ShardRows(number, rows[start : start + step]) for number, start in enumerate(range(0, len(rows), step))]
        stage = ExportStage(
            snapshot.uri, snapshot.version, WORK, folder.uri, format, schema, framing, shuffle, len(cuts)
        )
        executor = Executor(workers, address, written=(folder.uri,), read=(snapshot.uri,))
        with_retries(folder.uri, lambda: folder.begin(plan))
        shards = [Shard(**each.result) for each in stage.run_all(cuts, executor, "export")]
    tokens = sum(shard.tokens or 0 for shard in shards) if framing else None
    with_retries(folder.uri, lambda: folder.end(plan, shards, tokens))
    files = [f"{folder.uri}/{name}" for shard in shards for name in shard.files]
    return Exported(snapshot.version, len(rows), tokens, files, time.monotonic() - began)


def _as_before(table: Snapshot, folder: Folder, asked: dict[str, Any], pinned: bool) -> Snapshot:
    """Checks that the folder holds the same export, and returns the table version that it began from."""
    assert folder.plan is not None
    before, fix = folder.plan["asked"], "Name a new or empty folder"
    if changed := [f"{name}={before[name]!r}, not {value!r}" for name, value in asked.items() if value != before[name]]:
        raise QuintainError(f"{folder.name} holds an export with {'; '.join(changed)}. {fix}, or ask as before.")
    version = folder.plan["version"]
    if version != table.version and not pinned and not folder.is_complete and table.uri == folder.plan["table"]:
        say(f"Carrying on from version {version}, where this export began. The table is now at {table.version}.")
        try:
            table = table.at(version)
        except Conflict:
            raise QuintainError(f"A clean-up has removed version {version} of {table.name}. {fix}.") from None
    if table.stored_rows != folder.plan["data"]:
        raise QuintainError(
            f"{folder.name} holds an export of other data: version {version} of {folder.plan['table']}, as it was "
            f"then. {fix}."
        )
    return table


def _schema(table: Snapshot, columns: list[str], where: str | None, shuffle: bool) -> pa.Schema:
    """Checks the columns, and returns their schema without the provenance, which holds only in the table."""
    fields = [table.field(name) for name in columns]
    Freshness(table).require_complete([], where)
    try:
        Freshness(table).require_complete(columns, where)
    except IncompleteColumnError as error:
        raise IncompleteColumnError(f"Fix this column, or leave it out with --columns. {error}") from None
    for field in fields:
        if b"lance-encoding:blob" in (field.metadata or {}) and shuffle:
            raise QuintainError(
                f'Column "{field.name}" holds blobs, which cannot be shuffled. Leave out one of the two.'
            )
    return pa.schema(field.remove_metadata() for field in fields)
