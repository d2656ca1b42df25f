"""Finds the rows that a `delete` names, and their copies."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from quintain.duplicates.copies import find_copies
from quintain.duplicates.rules import DEFAULT_THRESHOLD
from quintain.engine.executors.executor import Executor
from quintain.engine.stages.scratch import Scratch
from quintain.errors import QuintainError
from quintain.table import filters, roles
from quintain.table.addresses import NO_ROWS, addresses_where, among, ids_at, values_at
from quintain.table.freshness import Freshness
from quintain.table.numeric_text import is_text
from quintain.table.provenance import ROW_ADDRESS
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, Store, absolute
from quintain.table.urls import page_of


def read_list(given: Location | Sequence[Any]) -> list[str]:
    """Takes values, or a file with one in each line."""
    if not isinstance(given, str | os.PathLike):
        return list(map(str, given))
    folder, _, name = absolute(given).rpartition("/")
    if not ("://" in folder or os.path.isfile(absolute(given))) or (data := Store(folder or "/").read(name)) is None:
        raise QuintainError(f"There is no file {given}. Give a text file with one id or URL in each line.")
    try:
        return [line.strip() for line in data.decode("utf-8-sig").split("\n") if line.strip()]
    except UnicodeDecodeError:
        raise QuintainError(
            f"{given} is not UTF-8. Save it in that encoding, with one id or URL in each line."
        ) from None


@dataclass(frozen=True)
class Choice:
    """Exactly one of `where`, `ids` and `pages` is set."""

    where: str | None
    ids: list[str] | None
    # URLs, as `page_of` spells them.
    pages: set[str] | None
    url_column: str

    def check(self, table: Snapshot) -> None:
        if self.where:
            Freshness(table).require_complete([], self.where)
        elif self.ids is not None:
            table.field("id", "Rows are named by it.")
        elif not is_text(table, table.field(self.url_column, "Name the URLs with --url-column.").name):
            raise QuintainError(f'Column "{self.url_column}" does not hold text. Name the URLs with --url-column.')

    def is_only_outdated_by_deletes(self, table: Snapshot) -> bool:
        """Whether all that is wrong with the filter's columns is that some depend on all rows, as `is_dup` does."""
        freshness = Freshness(table)
        return all(
            table.identity(each, name)
            if table.provenance[name].whole_table
            else freshness.follows_from_inputs(each, name)
            for name in freshness.lineage(filters.mentioned(self.where, table.schema.names))
            for each in table.fragments
        )

    def find(self, table: Snapshot) -> np.ndarray:
        if self.where:
            return addresses_where(table, self.where)
        if self.pages is None:
            return among(table, "id", self.ids or [])
        found = [NO_ROWS]
        for batch in table.dataset.to_batches([self.url_column], with_row_address=True, batch_size=65_536):
            matches = [url is not None and page_of(url) in self.pages for url in batch[0].to_pylist()]
            found.append(np.asarray(batch[ROW_ADDRESS])[np.array(matches, bool)])
        return np.sort(np.concatenate(found))

    def unmatched(self, table: Snapshot, addresses: np.ndarray) -> set[str]:
        """Returns the listed ids or URLs that none of these rows has."""
        if self.pages is None:
            return set(self.ids or ()).difference(map(str, ids_at(table, addresses)))
        urls = (url for part in values_at(table, addresses, self.url_column) for url in part.to_pylist())
        return self.pages.difference(map(page_of, urls))


def copies_of(table: Snapshot, found: list[tuple[Snapshot, np.ndarray]], column: str, executor: Executor) -> np.ndarray:
    """Finds the rows whose text is like that of one of these rows, and those that a `dedup` has grouped with one."""
    parts = (part for then, rows in found if is_text(then, column) for part in values_at(then, rows, column))
    texts, copies = [text for part in parts for text in part.to_pylist() if text], [NO_ROWS]
    if texts and is_text(table, column):
        folder = Scratch(table, ROW_ADDRESS, "delete", [column]).open("copies")
        copies.append(find_copies(table, column, texts, DEFAULT_THRESHOLD, (table.uri, folder), executor))
        table.store.delete_all(table.store.list(folder))
    for then, rows in found:
        for dup_of in set(groupings(then)).intersection(groupings(table)):
            named = [id for part in values_at(then, rows, dup_of) for id in part.to_pylist() if id is not None]
            survivors = _unique(table, _unique(then, named))
            copies += [
                among(table, "id", survivors),
                among(table, dup_of, [*survivors, *_unique(then, ids_at(then, rows))]),
            ]
    return np.unique(np.concatenate(copies))


def groupings(table: Snapshot) -> list[str]:
    return [name for name in table.provenance if roles.of(table, name) == "duplicate_of"]


def _unique(table: Snapshot, ids: list[Any]) -> list[Any]:
    """Leaves out the ids that several rows have, since those may be different documents."""
    counts = Counter(ids_at(table, among(table, "id", ids)))
    return [id for id in ids if counts[id] <= 1]
