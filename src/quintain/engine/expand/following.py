"""Keeps a child table in step when its parent's rows are deleted or purged."""

import secrets
from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from quintain.engine.expand.update import read_hashes
from quintain.table import readers
from quintain.table.layout import PARENTS
from quintain.table.parent import METADATA_KEY, Parent
from quintain.table.retries import Conflict
from quintain.table.revision import Revision, storage_version
from quintain.table.snapshot import Snapshot, open_if_there
from quintain.table.store import FileWriter


def children_of(table: Snapshot) -> Iterator[Snapshot]:
    for each in readers.load(table.store, "child"):
        # A copy of a table has the notes on the original's children.
        if (child := open_if_there(each["uri"])) and (record := Parent.of(child)) and record.uri == table.uri:
            yield child


def lost_children(table: Snapshot) -> list[str]:
    found = {child.uri for child in children_of(table)}
    return [each["uri"] for each in readers.load(table.store, "child") if each["uri"] not in found]


def _record_of(child: Snapshot) -> Parent:
    record = Parent.of(child)
    assert record is not None
    return record


def _commit(child: Snapshot, record: Parent, fragments: dict[str, str]) -> Snapshot:
    if fragments == record.fragments:
        return child
    revision = Revision(child.uri, child, storage_version(child))
    revision.set_metadata(METADATA_KEY, replace(record, fragments=fragments).save(child.store))
    if (version := revision.commit("quintain: follow the parent")) is None:
        raise Conflict(f"Other writers kept changing {child.name}. Stop them, and run the same command again.")
    return child.at(version)


def _write(child: Snapshot, rows: pa.Table) -> str:
    writer = FileWriter(child.store, path := f"{PARENTS}/{secrets.token_hex(16)}.lance", rows.schema, "2.2")
    writer.write(rows)
    writer.close(len(rows))
    return path


def distrust(child: Snapshot, ids: pa.Array) -> Snapshot:
    """Records that these parents' children are about to go, by a null hash under a key that no fragment has."""
    record, fragments = _record_of(child), {}
    for (key, path), rows in zip(
        record.fragments.items(), read_hashes(child.store, record.fragments.values()), strict=True
    ):
        if pc.any(going := pc.is_in(rows["id"], ids.cast(rows["id"].type))).as_py():
            hashes = pc.if_else(going, pa.scalar(None, rows["hash"].type), rows["hash"])
            key, path = f"deleting {key.removeprefix('deleting ')}", _write(child, rows.set_column(2, "hash", hashes))
        fragments[key] = path
    return _commit(child, record, fragments)


def follow(child: Snapshot, before: Snapshot, after: Snapshot, ids: pa.Array | None) -> Snapshot:
    """Records that the child is as up to date with `after` as it was with `before`.

    The two may differ only in lacking the rows with these ids, whose children are gone, or in the names of their files.
    """
    record, now, fragments = _record_of(child), {each.id: each for each in after.fragments}, {}
    successors = {record.key(before, each): now.get(each.id) for each in before.fragments}
    for key, path in record.fragments.items():
        if ids is not None and key.startswith("deleting ") and key.removeprefix("deleting ") in successors:
            (rows,), key = read_hashes(child.store, [path]), key.removeprefix("deleting ")
            rows = rows.filter(pc.invert(pc.is_in(rows["id"], ids.cast(rows["id"].type))))
            key, path = f"deleting {key}" if rows["hash"].null_count else key, _write(child, rows)
        if key not in successors:
            fragments[key] = path
        elif successor := successors[key]:
            fragments[record.key(after, successor)] = path
    return _commit(child, record, fragments)
