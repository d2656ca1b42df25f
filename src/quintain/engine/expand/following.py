"""Keeps a child table in step when its parent's rows are deleted or purged."""

import secrets
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.engine.expand.update import read_hashes
from quintain.table.addresses import among, ids_at
from quintain.table.layout import PARENTS
from quintain.table.parent import METADATA_KEY, Parent
from quintain.table.provenance import digest
from quintain.table.retries import Conflict
from quintain.table.revision import Revision, storage_version
from quintain.table.rows import hash_rows, read_addresses
from quintain.table.snapshot import Snapshot
from quintain.table.store import FileWriter


def parents_of_going(child: Snapshot, table: Snapshot, going: np.ndarray, ids: list[Any]) -> list[Any]:
    """Returns those of the ids whose children go. An id keeps them if they came from a row that shares it and stays."""
    record = _record_of(child)
    if not set(record.reads) <= set(table.schema.names):
        return ids
    if not len(sharing := np.setdiff1d(among(table, "id", ids), going)):
        return ids
    eligible = among(table, "id", ids_at(table, sharing), record.where)
    listings = read_hashes(child.store, record.fragments.values())
    hashes = {hash for rows in listings for hash in rows.filter(_has_id(rows, ids))["hash"].to_pylist()}

    def made_children(addresses: np.ndarray) -> set[Any]:
        found: set[Any] = set()
        for values in read_addresses(table, np.intersect1d(addresses, eligible), record.reads):
            columns = [pa.repeat(digest(record.ingredients), len(values["id"]))]
            for name in record.reads:  # the hash covers the first few of these: the rest are only in the filter
                columns.append(values[name])
                pairs = zip(values["id"].to_pylist(), hash_rows(columns), strict=True)
                found.update(id for id, hash in pairs if hash in hashes)
        return found

    staying = made_children(sharing) - made_children(going)
    return [id for id in ids if id not in staying]


def _has_id(rows: pa.Table, ids: list[Any]) -> pa.ChunkedArray:
    return pc.is_in(rows["id"], pa.array(ids, rows["id"].type))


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


def distrust(child: Snapshot, ids: list[Any]) -> Snapshot:
    """Records that these parents' children are about to go, by a null hash under a key that no fragment has."""
    record, fragments = _record_of(child), {}
    for (key, path), rows in zip(
        record.fragments.items(), read_hashes(child.store, record.fragments.values()), strict=True
    ):
        if pc.any(going := _has_id(rows, ids)).as_py():
            hashes = pc.if_else(going, pa.scalar(None, rows["hash"].type), rows["hash"])
            key, path = f"deleting {key.removeprefix('deleting ')}", _write(child, rows.set_column(2, "hash", hashes))
        fragments[key] = path
    return _commit(child, record, fragments)


def follow(child: Snapshot, before: Snapshot, after: Snapshot) -> Snapshot:
    """Records that the child is as up to date with `after` as it was with `before`.

    The two may differ only in lacking some rows whose children are gone, or in the names of their files.
    """
    record, now, fragments = _record_of(child), {each.id: each for each in after.fragments}, {}
    successors = {record.key(before, each): now.get(each.id) for each in before.fragments}
    for key, path in record.fragments.items():
        if key.startswith("deleting ") and key.removeprefix("deleting ") in successors:
            (rows,), key = read_hashes(child.store, [path]), key.removeprefix("deleting ")
            live = after.offsets(successor.id) if (successor := successors[key]) else np.empty(0, np.int64)
            rows = rows.filter(np.isin(rows["offset"].to_numpy(), live))
            key, path = f"deleting {key}" if rows["hash"].null_count else key, _write(child, rows)
        if key not in successors:
            fragments[key] = path
        elif successor := successors[key]:
            fragments[record.key(after, successor)] = path
    return _commit(child, record, fragments)
