"""Finds the connected components of the links between rows. A component is named by its first row's position.

A few million links are joined by one task. More are shuffled in rounds, by the alternating algorithm of Kiveris and
others, "Connected Components in MapReduce and Beyond" (2014), until every row links straight to the first of its
component. A task then holds the links of a share of the rows.
"""

import itertools
from functools import partial

import numpy as np
import pyarrow as pa

from quintain.engine.stages.chunks import POSITION
from quintain.engine.stages.shuffle import Counted, Partitioned, Shuffle, spread
from quintain.engine.stages.spills import Spill, read_partition
from quintain.table.snapshot import Snapshot

COMPONENT = "_rowid"  # which no user's column is called
_LINKS_IN_ONE_TASK, _LINKS_PER_PARTITION = 4_000_000, 1_000_000


def find_components(shuffle: Shuffle, links: list[Spill]) -> list[Spill]:
    """Returns the `POSITION` and `COMPONENT` of each linked row, by chunk. A row may be listed more than once.

    `links` have one partition, and the positions of two rows in the columns `a` and `b`.
    """
    count, chunks = sum(each.bounds[-1] for each in links), shuffle.chunks
    if count <= _LINKS_IN_ONE_TASK:
        return shuffle.run("groups", partial(_all_at_once, links, chunks.size), 1, len(chunks))
    parts = count // _LINKS_PER_PARTITION + 1
    edges = shuffle.run("edges", partial(_from_later_row, links, parts), len(links), parts)
    for number in itertools.count(1):
        both_ways = shuffle.run(f"small-star-{number}", partial(_small_star, edges, parts), parts, parts)
        edges = shuffle.run(f"large-star-{number}", partial(_large_star, both_ways, parts), parts, parts)
        if not any(each.counts.get("moved") for each in (*both_ways, *edges)):
            break
    return shuffle.run("stars", partial(_members, edges, chunks.size), parts, len(chunks))


def _read(table: Snapshot, spills: list[Spill], partition: int = 0) -> tuple[np.ndarray, np.ndarray]:
    rows = read_partition(table.store, spills, partition)
    return rows["a"].to_numpy(), rows["b"].to_numpy()


def _all_at_once(links: list[Spill], chunk_size: int, table: Snapshot, _: int) -> Partitioned:
    from quintain.duplicates.lsh import roots, unite

    ends = _read(table, links)
    positions = np.union1d(*map(np.unique, ends))
    parents = np.arange(len(positions))
    unite(parents, *(np.searchsorted(positions, each) for each in ends))
    components = positions[roots(parents, np.arange(len(positions)))]
    return pa.table({POSITION: positions, COMPONENT: components}), positions // chunk_size


def _distinct(a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the different edges, sorted, and for each the first row that its `a` links to."""
    order = np.lexsort((b, a))
    a, b = a[order], b[order]
    is_new = (np.diff(a, prepend=-1) != 0) | (np.diff(b, prepend=-1) != 0)
    a, b = a[is_new], b[is_new]
    return a, b, b[np.searchsorted(a, a)]


def _by_a(a: np.ndarray, b: np.ndarray, parts: int, moved: int = 0) -> Counted:
    return pa.table({"a": a, "b": b}), spread(a, parts), {"moved": int(moved)}


def _from_later_row(links: list[Spill], parts: int, table: Snapshot, task: int) -> Counted:
    a, b = _read(table, [links[task]])
    return _by_a(*_distinct(np.maximum(a, b), np.minimum(a, b))[:2], parts)


def _small_star(edges: list[Spill], parts: int, table: Snapshot, partition: int) -> Counted:
    """Links each row, and its earlier neighbours, to the first of those. It gives each edge in both directions."""
    rows, earlier, firsts = _distinct(*_read(table, edges, partition))
    others = np.where(earlier == firsts, rows, earlier)
    return _by_a(np.append(others, firsts), np.append(firsts, others), parts, (earlier != firsts).sum())


def _large_star(edges: list[Spill], parts: int, table: Snapshot, partition: int) -> Counted:
    """Links each row's later neighbours to the first among it and all its neighbours."""
    rows, neighbours, firsts = _distinct(*_read(table, edges, partition))
    is_later = neighbours > rows
    return _by_a(neighbours[is_later], np.minimum(rows, firsts)[is_later], parts, (firsts < rows)[is_later].sum())


def _members(stars: list[Spill], chunk_size: int, table: Snapshot, partition: int) -> Partitioned:
    rows, firsts = _read(table, stars, partition)
    positions, components = np.append(rows, centres := np.unique(firsts)), np.append(firsts, centres)
    return pa.table({POSITION: positions, COMPONENT: components}), positions // chunk_size
