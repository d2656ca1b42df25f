"""Removes the bytes of deleted rows from a table.

A fragment with deleted rows gets new files, in which those rows are blank. It keeps its id and its rows' positions, so
the order of the rows stays, and so does all that is recorded by position. Then everything older is removed.
"""

import copy
import secrets
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
from lance.fragment import FragmentMetadata

from quintain.engine.backfill import results
from quintain.engine.executors.executor import Executor
from quintain.engine.maintenance.proofs import proofs_for
from quintain.engine.maintenance.reclaim import named_by_metadata, relative
from quintain.engine.stages import checkpoints, scratch
from quintain.engine.stages.stage import Output, Stage
from quintain.errors import QuintainError
from quintain.table import layout
from quintain.table.arrow_types import is_blob
from quintain.table.freshness import Freshness, proof, save_proofs
from quintain.table.provenance import ROW_ADDRESS, ColumnFile, digest
from quintain.table.retries import Conflict
from quintain.table.revision import Revision, storage_version
from quintain.table.rows import BATCH_ROWS, read_span
from quintain.table.snapshot import Snapshot, deletions, paths_by_field
from quintain.table.store import FileWriter

_SWEPT = (
    "data",
    "_deletions",
    "_indices",
    "_transactions",
    layout.SCRATCH,
    layout.FAILURES,
    layout.PARENTS,
    layout.PLANS,
)


def require_purgeable(table: Snapshot) -> None:
    storage_version(table)
    shared = any(each.overlays or any(file.base_id is not None for file in each.files) for each in table.fragments)
    external = any(is_blob(field) and isinstance(field.type, pa.BaseExtensionType) for field in table.schema)
    if shared or external or table.dataset.branches.list():
        raise QuintainError(
            f"{table.name} has branches, blobs in files of their own, or files that it shares with another table, and "
            "a purge cannot reach all their bytes. Delete without --purge, and `quintain ingest` it into a new table."
        )


def _blank_mark(fragment: FragmentMetadata) -> str:
    """States that no file of the fragment holds its deleted rows. Files that are added later never do."""
    return proof(f"{fragment.files[0].path}:{deletions(fragment)}", "blank")


def holding_deleted_rows(table: Snapshot) -> list[FragmentMetadata]:
    proofs = Freshness(table).proofs
    return [each for each in table.fragments if each.deletion_file and _blank_mark(each) not in proofs]


def _new_name(old: str) -> str:
    """Keeps what a file's name says: who wrote it, and the nonce under which its failed rows are recorded."""
    if file := ColumnFile.parse(old):
        return replace(file, key=secrets.token_hex(16)).name
    return f"{secrets.token_hex(20 if layout.INGEST_FILE.fullmatch(old) else 25)}.lance"


@dataclass
class _BlankStage(Stage[int]):
    noun = "fragment"

    def _fragment(self, id: int) -> FragmentMetadata:
        return next(each for each in self.table.fragments if each.id == id)

    def name(self, item: int) -> str:
        return str(item)

    def compute(self, item: int, after_loss: bool) -> Output:
        table, fragment, groups = self.table, self._fragment(item), defaultdict(list)
        paths = paths_by_field(fragment)
        for column, ids in table.field_ids.items():
            if path := next((paths[id] for id in ids if id in paths), None):
                groups[path].append(column)
        order = [file.path for file in fragment.files if file.path in groups]
        written = [(name := _new_name(path), self._write(fragment, name, groups[path]), groups[path]) for path in order]
        return {f"data/{name}": size for name, size, _ in written}, {"files": written}

    def _write(self, fragment: FragmentMetadata, name: str, columns: list[str]) -> int:
        schema, reached, rows = pa.schema(map(self.table.field, columns)), 0, fragment.physical_rows
        writer = FileWriter(self.store, f"data/{name}", schema, storage_version(self.table))

        def write(offsets: np.ndarray, values: dict[str, pa.Array], stop: int) -> None:
            for start in range(reached, stop, BATCH_ROWS):
                wanted = np.arange(start, min(start + BATCH_ROWS, stop))
                places = np.searchsorted(offsets, wanted).clip(max=len(offsets) - 1)
                # In a column that allows no null, a deleted row gets the value of a live neighbour.
                blanks = pa.array(places, mask=offsets[places] != wanted)
                arrays = [values[each.name].take(blanks if each.nullable else places) for each in schema]
                writer.write(pa.record_batch(arrays, schema=schema))

        for offsets, values in read_span(self.table, fragment.id, 0, rows, columns, {}):
            write(offsets, values, stop := int(offsets[-1]) + 1)
            reached = stop
        write(offsets, values, rows)
        return writer.close(rows)


def blank_deleted_rows(table: Snapshot, executor: Executor) -> Snapshot:
    """Returns a version whose files hold no deleted row. Columns that were current still are."""
    if not (old := holding_deleted_rows(table)):
        return table
    folder = scratch.Scratch(table, ROW_ADDRESS, "purge", table.schema.names).open(digest(table.stored_rows))
    done = _BlankStage(table.uri, table.version, folder).run_all([each.id for each in old], executor, "purge")
    revision = Revision(table.uri, table, storage_version(table))
    for each, checkpoint in zip(old, done, strict=True):
        (fragment := revision.fragment(each.id)).files = []
        for name, size, columns in checkpoint.result["files"]:
            revision.attach(fragment, name, size, columns)
    new = [copy.copy(revision.fragment(each.id)) for each in old]
    rewrites = [([a], [b]) for a, b in zip(old, new, strict=True)]
    save_proofs(table.store, [*proofs_for(Freshness(table), rewrites), *map(_blank_mark, new)])
    if (version := revision.commit("quintain: purge")) is None:
        raise Conflict(f"Other writers kept changing {table.name}. Stop them, and run the same command again.")
    return table.at(version)


def remove_history(table: Snapshot) -> None:
    """Keeps the latest version, less its indices, and the checkpoints of fragments that have no deleted row."""
    dataset: Any = table.at(None).dataset
    for index in dataset.describe_indices():
        dataset.drop_index(index.name)
    for tag in dataset.tags.list():
        if dataset.tags.get_version(tag) != dataset.version:
            dataset.tags.delete(tag)
    table, store = table.at(dataset.version), table.store
    if holding_deleted_rows(table):
        raise Conflict(f"Other writers kept deleting rows of {table.name}. Stop them, and run the same command again.")
    _blank_failures(table)
    if old := [each["version"] for each in dataset.versions() if each["version"] < table.version]:
        explained = dataset.explain_cleanup_old_versions(versions=old, include_files=True, max_files=2**31)
        paths = (relative(file.path) for file in explained.candidate_files)
        store.delete_all(path for path in paths if path.startswith("_versions/"))
    # Files before versions: one that is committed in between is then seen to be in use.
    present = [path for folder in (*layout.CHECKPOINTS, *_SWEPT) for path in store.list(folder)]
    clean = {each.id for each in table.fragments if not each.deletion_file}
    saved = checkpoints.load_all(store, [*store.list(layout.BACKFILL_CHECKPOINTS), *store.list(layout.SAVED_CALLS)])
    # The saved calls of an `expand` are filed by the parent's fragments, and are for columns that it writes.
    is_child = "quintain:parent" in table.dataset.schema_metadata
    kept = (each for each in saved if each.result["fragment"] in clean and not (is_child and "udf" in each.result))
    used = {path for each in kept for path in (each.path, *each.files)}
    used.update(path for batch in table.at(None).dataset.tracked_files() for path in batch["path"].to_pylist())
    nonces = {file.nonce for path in used if (file := ColumnFile.parse(path.removeprefix("data/")))}
    used.update(named_by_metadata(table), (f"{layout.FAILURES}/{nonce}.json" for nonce in nonces))
    store.delete_all(path for path in present if path not in used)


def _blank_failures(table: Snapshot) -> None:
    """An error's message may quote its row."""
    for fragment in (each for each in table.fragments if each.deletion_file):
        files = ((ColumnFile.parse(table.identity(fragment, name)), each) for name, each in table.provenance.items())
        for nonce in {file.nonce for file, provenance in files if file and file.nonce in provenance.failed}:
            live, failures = set(table.offsets(fragment.id).tolist()), results.load_failures(table.store, nonce)
            blank = {"id": None, "error": "purged"}
            results.save_failures(table.store, nonce, [f if f["offset"] in live else f | blank for f in failures])
