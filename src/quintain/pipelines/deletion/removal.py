"""Commits a delete, and has child tables follow it."""

import secrets
from dataclasses import replace
from typing import Any

import lance
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.engine.executors.executor import Executor
from quintain.engine.expand import following
from quintain.engine.maintenance import purge
from quintain.pipelines.deletion.choice import NO_ROWS, among, ids_at
from quintain.table.layout import DELETES
from quintain.table.snapshot import Snapshot, offsets_of
from quintain.table.store import in_threads

FORMAT = 1
# The table's recipe lists the deleted ids, up to this many for one delete.
_MOST_IDS_RECORDED = 100_000


def count_children(table: Snapshot, ids: list[Any]) -> dict[str, int]:
    """Counts the rows that would go from each child table, and from the children of those."""
    counts: dict[str, int] = {}
    for child in following.children_of(table):
        addresses = among(child, "parent_id", ids)
        counts |= {child.uri: len(addresses), **count_children(child, ids_at(child, addresses))}
    return counts


def require_purgeable(table: Snapshot) -> None:
    purge.require_purgeable(table)
    for child in following.children_of(table):
        require_purgeable(child)


def delete_rows(table: Snapshot, addresses: np.ndarray, ids: list[Any]) -> Snapshot:
    """Deletes these rows, and first the children of these ids, so that a kill leaves no child without a parent."""
    children = list(following.children_of(table))
    parents = pa.array(ids, table.field("id").type) if children else None
    for place, child in enumerate(children):
        child = following.distrust(child, parents)
        own = among(child, "parent_id", ids)
        children[place] = delete_rows(child, own, ids_at(child, own))
    after = _commit(table, addresses, ids) if len(addresses) else table
    if after.version <= table.version + 1:  # otherwise another writer has changed the table too
        for child in children:
            following.follow(child, table, after, parents)
    return after


def _commit(table: Snapshot, addresses: np.ndarray, ids: list[Any]) -> Snapshot:
    if 0 < len(ids) <= _MOST_IDS_RECORDED:
        record = {"format": FORMAT, "ids": list(map(str, ids))}
        table.store.write_json(f"{DELETES}/{secrets.token_hex(16)}.json", record)
    fragments, starts = np.unique(addresses >> np.uint64(32), return_index=True)
    offsets = dict(zip(fragments.tolist(), np.split(offsets_of(addresses), starts[1:]), strict=True))
    dataset: Any = table.dataset
    left = in_threads(lambda id: dataset.get_fragment(id).delete_rows(offsets[id].tolist()), offsets)
    emptied = [id for id, each in zip(offsets, left, strict=True) if each is None]
    # Lance would store a predicate, which may quote the very text that is to go.
    operation = lance.LanceOperation.Delete(list(filter(None, left)), emptied, "false")
    committed = lance.LanceDataset.commit(table.uri, operation, table.version, commit_message="quintain: delete")
    return table.at(committed.version)


def _orphans(table: Snapshot) -> list[Any]:
    """Returns the ids of the rows that are gone and still have children, as after a delete by Lance or a restore."""
    found: list[Any] = []
    for child in following.children_of(table):
        parents = child.dataset.to_table(["parent_id"])[0].unique()
        for batch in table.dataset.to_batches(["id"], batch_size=1 << 20):
            parents = parents.filter(pc.invert(pc.is_in(parents, batch[0].cast(parents.type))))
        found += parents.drop_null().to_pylist()
    return found


def purge_all(table: Snapshot, executor: Executor) -> Snapshot:
    """Purges the children before the table's own history goes, since a rerun finds the rows to purge in that."""
    if orphans := _orphans(table):
        delete_rows(table, NO_ROWS, orphans)
    after = purge.blank_deleted_rows(table, replace(executor, written=(table.uri,)))
    for child in following.children_of(table):
        purge_all(following.follow(child, table, after, None), executor)
    purge.remove_history(after)
    return after.at(None)
