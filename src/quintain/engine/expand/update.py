"""Brings a child table up to date: finds the parent's rows that are new, changed or gone, and commits the difference.

Only the fragments that have changed are looked into. Their rows are compared by a hash of what the children follow
from, so rows that a compaction has only moved keep their children.
"""

import hashlib
import secrets
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.compute as pc

from quintain.engine.executors import call_limits
from quintain.engine.executors.executor import Executor
from quintain.engine.expand.stages import ExpandStage, HashStage, ParentRows
from quintain.engine.stages import saved_calls
from quintain.engine.stages.checkpoints import Checkpoint
from quintain.engine.udfs.udf import Udf
from quintain.errors import QuintainError
from quintain.table.family import register_child
from quintain.table.layout import EXPAND_CHECKPOINTS, PARENTS
from quintain.table.parent import METADATA_KEY, Parent
from quintain.table.provenance import digest
from quintain.table.retries import Conflict
from quintain.table.revision import NEW_TABLE_VERSION, Revision, storage_version
from quintain.table.snapshot import Snapshot
from quintain.table.store import FileWriter, Store, in_threads
from quintain.table.takedowns import Takedowns

# The most parent rows in one task; for a UDF that calls a service, for each of its concurrent calls.
_TASK_ROWS, _TASK_ROWS_PER_CALL = 8192, 64


@dataclass
class Update:
    table: Snapshot
    udf: Udf
    # The child's location, and its columns.
    uri: str
    schema: pa.Schema
    # The record that the child will have, less its fragments.
    record: Parent
    executor: Executor
    timeout: float | None
    # What was done: the parent rows that the UDF ran on, and the children that were added and removed.
    expanded: int = 0
    added: int = 0
    removed: int = 0

    def run(self, child: Snapshot | None, before: Parent | None) -> int:
        """Returns the child's version that is up to date."""
        table, store, had = self.table, Store(self.uri), before.fragments if before else {}
        fragments = {self.record.key(table, each): each for each in table.fragments}
        if child and before == replace(self.record, fragments=had) and had.keys() == fragments.keys():
            register_child(table, self.uri, before)
            return child.version
        self._require_unique_ids()
        register_child(table, self.uri, before)
        reads = list(dict.fromkeys(["id", *self.udf.inputs, *self.schema.names[2 + len(self.udf.outputs) :]]))
        shared = table.uri, table.version, EXPAND_CHECKPOINTS, self.uri, digest(self.record.ingredients), reads
        changed = [ParentRows(key, each.id, None, each.num_rows) for key, each in fragments.items() if key not in had]
        hashed = HashStage(*shared, self.record.where).run_all(changed, self.executor, "expand, hashes", announce=False)
        files = {item.key: each.result["path"] for item, each in zip(changed, hashed, strict=True)}
        new, old = (
            read_hashes(store, files.values()),
            read_hashes(store, (had[key] for key in had.keys() - fragments.keys())),
        )

        tasks = list(self._tasks(changed, new, _hashes(old)))
        version = storage_version(child) if child else NEW_TABLE_VERSION
        resources = {"resources": self.udf.resources, "users_udfs": self.udf.needs_own_process}
        executor = call_limits.limited_for(self.udf, replace(self.executor, **resources)) if tasks else self.executor  # type: ignore[arg-type]
        udf, executor = call_limits.divide(self.udf, executor, len(tasks))
        stage = ExpandStage(*shared, udf, self.schema, version, self.timeout, Takedowns.of(table, store))
        done = stage.run_all(tasks, executor, udf.name)
        self.expanded = sum(each.count for each in tasks)

        kept = {key: path for key, path in had.items() if key in fragments}
        if child and before and old:
            child = self._remove_outdated(child, replace(before, fragments=kept), pa.concat_tables(old), _hashes(new))
        revision = Revision(self.uri, child, version)
        self._add(revision, child, before, done)
        revision.set_metadata(METADATA_KEY, replace(self.record, fragments=kept | files).save(store))
        committed = self._commit(revision)
        store.delete_all([*store.list(EXPAND_CHECKPOINTS), *store.list(saved_calls.folder_of(udf.columns[0]))])
        return committed

    def _require_unique_ids(self) -> None:
        ids = self.table.dataset.to_table(["id"], self.record.where)["id"]
        fix = "Give each row an id of its own, or leave such rows out with --where."
        if ids.null_count:
            raise QuintainError(f"A row of {self.table.name} has a null id, so its children could not name it. {fix}")
        if len(counts := pc.value_counts(ids)) < len(ids):
            first = counts.field("values").filter(pc.greater(counts.field("counts"), 1))[0].as_py()
            raise QuintainError(f"Rows of {self.table.name} share the id {first!r}, and so would their children. {fix}")

    def _tasks(self, changed: list[ParentRows], hashed: list[pa.Table], known: pa.Array) -> Iterator[ParentRows]:
        size = _TASK_ROWS_PER_CALL * (self.udf.concurrency or 1) if self.udf.calls_service else _TASK_ROWS
        is_new = pc.invert(pc.is_in(_hashes(hashed), known))
        for item, rows in zip(changed, hashed, strict=True):
            rows, is_new = rows.filter(is_new[: len(rows)]), is_new[len(rows) :]
            for some in (rows.slice(start, size) for start in range(0, len(rows), size)):
                name = hashlib.sha256(b"".join(some["hash"].to_pylist())).hexdigest()[:32]
                yield ParentRows(name, item.fragment, some["offset"].to_numpy(), len(some))

    def _remove_outdated(self, child: Snapshot, record: Parent, old: pa.Table, current: pa.Array) -> Snapshot:
        """Deletes the children of the `old` rows whose hashes are not `current`.

        Lance cannot delete rows and change the metadata in one commit. So a first commit records that those rows'
        children cannot be trusted, by a null hash under a key that no fragment has.
        """
        is_current = pc.is_in(old["hash"], current)
        if not len(outdated := old["id"].filter(pc.invert(is_current))):
            return child
        old = old.set_column(2, "hash", pc.if_else(is_current, old["hash"], pa.scalar(None, old["hash"].type)))
        (
            writer := FileWriter(child.store, path := f"{PARENTS}/{secrets.token_hex(16)}.lance", old.schema, "2.2")
        ).write(old)
        writer.close(len(old))
        marked = replace(record, fragments={**record.fragments, "updating": path}).save(child.store)
        (revision := Revision(self.uri, child, storage_version(child))).set_metadata(METADATA_KEY, marked)
        dataset = child.at(self._commit(revision)).dataset
        deleting = dataset.merge_insert("parent_id").when_matched_delete().conflict_retries(0)
        self.removed += deleting.execute(pa.table({"parent_id": outdated.unique()}))["num_deleted_rows"]
        if (child := child.at(None)).dataset.schema_metadata[METADATA_KEY] != marked:
            raise self._conflict()
        return child

    def _add(self, revision: Revision, child: Snapshot | None, before: Parent | None, done: list[Checkpoint]) -> None:
        have = {field.name: field.type for field in child.schema} if child else {}
        for column in set(before.writes if before else ()).intersection(have).difference(self.schema.names):
            revision.drop_column(column)
        for field in self.schema:
            if have.get(field.name) != field.type:
                revision.new_column(field)
        files = [file for each in done for file in each.result["fragments"]]
        for name, size, rows in files:
            revision.attach(revision.add_fragment(rows), name, size, self.schema.names)
        self.added = sum(rows for _, _, rows in files)

    def _commit(self, revision: Revision) -> int:
        if (version := revision.commit("quintain: expand")) is None:
            raise self._conflict()
        return version

    def _conflict(self) -> Conflict:
        return Conflict(f"Other writers kept changing {self.uri}. Finished work is kept: run the same command again.")


def read_hashes(store: Store, paths: Iterable[str]) -> list[pa.Table]:
    def read(path: str) -> pa.Table:
        reader = store.session.open_reader(path)
        return reader.read_all().to_table() if reader.num_rows() else reader.metadata().schema.empty_table()

    return in_threads(read, paths)


def _hashes(tables: list[pa.Table]) -> pa.Array:
    return pa.chunked_array([chunk for each in tables for chunk in each["hash"].chunks], pa.binary(16)).combine_chunks()
