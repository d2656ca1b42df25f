"""`delete`: removes rows from a table and its children, and with `purge` their bytes too."""

import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np

from quintain.engine.executors.executor import Executor
from quintain.engine.expand.following import lost_children
from quintain.engine.maintenance.purge import holding_deleted_rows
from quintain.errors import QuintainError
from quintain.files.ingest import takedowns
from quintain.pipelines.deletion import removal
from quintain.pipelines.deletion.choice import NO_ROWS, Choice, copies_of, groupings, ids_at, read_list
from quintain.pipelines.deletion.consequences import consequences
from quintain.progress import counted, listed, say
from quintain.table import filters, roles
from quintain.table.layout import PURGING
from quintain.table.numeric_text import is_text
from quintain.table.retries import with_restarts
from quintain.table.rows import take_rows
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location
from quintain.table.urls import page_of

# Looking for copies holds the texts of the rows that go.
_MOST_COMPARED = 100_000
_IDS_SHOWN, _ROWS_AT_ONCE = 10, 1024


@dataclass(frozen=True)
class Deleted:
    version: int
    # With `dry_run`, these are the numbers that a run would give.
    rows: int
    # The duplicates and near-duplicates of the named rows. With `with_copies` they are among `rows`, and otherwise they
    # remain. None if there were too many rows to compare, or no text.
    copies: int | None
    # The rows that went from each child table.
    children: dict[str, int]
    # The first few of the rows' ids.
    ids: list[Any]
    purged: bool
    seconds: float


def delete(
    table: Location,
    *,
    where: str | None = None,
    ids: Location | Sequence[Any] | None = None,
    urls: Location | Sequence[str] | None = None,
    with_copies: bool = False,
    purge: bool = False,
    yes: bool = False,
    dry_run: bool = False,
    text_column: str = "text",
    url_column: str = "url",
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Deleted:
    """Delete rows, and their children in child tables. Older versions keep them, unless they are purged.

    Args:
        table: A Lance table's path or URI.
        where: A SQL filter for the rows to delete.
        ids, urls: In its place: a list, or a file with one in each line. A URL matches whatever its scheme and "www.".
        with_copies: Delete the rows' duplicates and near-duplicates too.
        purge: Remove the bytes of all deleted rows, with all older versions, and keep these documents out of later
            ingests. It cannot be undone. After a kill, run it again.
        yes: Purge without asking.
        dry_run: Say what would go, and change nothing.
        text_column, url_column: The columns to compare texts and URLs in.
        workers: The most tasks to run at once; 0 runs them in this process.
        address: The Ray cluster to use.
        wait: The most seconds to wait for that cluster to have a worker.
    """
    began, first = time.monotonic(), Snapshot(table)
    where = filters.checked(first, where)
    if sum(each is not None for each in (where, ids, urls)) != 1:
        raise QuintainError("Name the rows to delete with one of --where, --ids and --urls.")
    pages = None if urls is None else set(map(page_of, read_list(urls))) - {""}
    choice = Choice(where, None if ids is None else read_list(ids), pages, url_column)
    if text_column != "text":
        first.field(text_column)
    if purge:
        removal.require_purgeable(first)
    executor = Executor(workers, address, wait=wait, written=(first.uri,))
    deletion = _Deletion(choice, text_column, with_copies, purge, dry_run, executor, yes)
    return replace(with_restarts(first.uri, lambda: deletion.run(first.at(None))), seconds=time.monotonic() - began)


@dataclass
class _Deletion:
    choice: Choice
    text_column: str
    with_copies: bool
    purge: bool
    dry_run: bool
    executor: Executor
    confirmed: bool

    def run(self, table: Snapshot) -> Deleted:
        is_resumed = self.purge and table.store.size(PURGING) is not None
        # A delete makes columns such as `is_dup` stale, which must not stand in the way of purging the same rows.
        earlier = list(self.choice.deleted_earlier(table)) if self.purge else []
        named = self.choice.find(table) if self.choice.where else NO_ROWS
        if len(named) or not (
            self.choice.where and (earlier or is_resumed) and self.choice.is_only_outdated_by_deletes(table)
        ):
            self.choice.check(table)
            named = named if self.choice.where else self.choice.find(table)
        found = [(table, named), *earlier]
        if unmatched := sorted(set.intersection(*(self.choice.unmatched(*each) for each in found))):
            say(f"Note: {len(unmatched):,} of the listed ids or URLs match no row, such as {unmatched[0]!r}.")
        copies = self._copies(table, found)
        going = np.union1d(named, copies) if self.with_copies and copies is not None else named
        found[0] = table, going
        if self.with_copies:  # the copies that were deleted along with earlier rows
            found += self._earlier_copies(earlier)
        ids = list(dict.fromkeys(id for each in found for id in ids_at(*each)))
        children, count = removal.count_children(table, ids), None if copies is None else len(copies)
        purging = self.purge and bool(len(going) or earlier or is_resumed or holding_deleted_rows(table))
        done = Deleted(table.version, len(going), count, children, ids[:_IDS_SHOWN], purging, 0)
        if copies is not None and len(copies) and not self.with_copies:
            shown = listed(list(map(str, ids_at(table, copies[:_IDS_SHOWN]))))
            say(f"Note: copies of these rows would remain, such as {shown}. --with-copies takes them too.")
        if purging:
            if not (self._documents(table) or self.choice.pages):
                raise QuintainError("To keep these documents out later, a purge needs their text. Pass --text-column.")
            self._confirm(table, done, ids)
        if self.dry_run:
            return done
        if self.purge:
            self._remember(table, found)
        if purging:
            table.store.write_json(PURGING, {"format": 1})
        for uri in lost_children(table):
            say(f"Note: the child table {uri} has been moved or removed, so its rows cannot follow.")
        table = removal.delete_rows(table, going, ids)
        if purging:
            table = removal.purge_all(table, self.executor)
            table.store.delete(PURGING)
        return replace(done, version=table.version)

    def _copies(self, table: Snapshot, found: list[tuple[Snapshot, np.ndarray]]) -> np.ndarray | None:
        if sum(len(rows) for _, rows in found) > _MOST_COMPARED:
            problem = f"it takes up to {_MOST_COMPARED:,} rows at a time. Name fewer"
        elif not (is_text(table, self.text_column) or groupings(table)):
            problem = "it needs a column of text. Name one with --text-column, or run `quintain dedup` first"
        else:
            return np.setdiff1d(copies_of(table, found, self.text_column, self.executor), found[0][1])
        if self.with_copies:
            raise QuintainError(f"Cannot look for copies: {problem}.")
        return None

    def _earlier_copies(self, earlier: list[tuple[Snapshot, np.ndarray]]) -> list[tuple[Snapshot, np.ndarray]]:
        found = [(then, self._copies(then, [(then, rows)])) for then, rows in earlier]
        return [(then, rows) for then, rows in found if rows is not None]

    def _confirm(self, table: Snapshot, done: Deleted, ids: list[Any]) -> None:
        before = counted(sum(each.num_deletions for each in holding_deleted_rows(table)), "deleted row")
        say(f"This purges {counted(done.rows, 'row')} of {table.name}, and the {before} that its files still hold.")
        for line in consequences(table, ids):
            say(line)
        say("Exports and runs that Quintain 0.1 made, or that could not write to the table, are not listed.")
        if not (self.confirmed or self.dry_run):
            if not sys.stdin.isatty():
                raise QuintainError("A purge cannot be undone, and there is no terminal to ask. To go on, pass --yes.")
            print("A purge cannot be undone. Type yes to go on: ", end="", file=sys.stderr, flush=True)
            if sys.stdin.readline().strip().lower() not in ("y", "yes"):
                raise QuintainError("Nothing was deleted.")
            self.confirmed = True

    def _documents(self, table: Snapshot) -> list[str]:
        """Lists the columns by which a document may come back. An export's text may be a cleaned one."""
        known = *takedowns.CONTENT, self.text_column
        return [name for name in table.schema.names if name in known or roles.of(table, name) == "edited_text"]

    def _remember(self, table: Snapshot, found: list[tuple[Snapshot, np.ndarray]]) -> None:
        hashes: dict[str, list[str | None]] = defaultdict(list)
        for then, rows in found:
            for start, column in product(range(0, len(rows), _ROWS_AT_ONCE), self._documents(then)):
                some = take_rows(then, rows[start : start + _ROWS_AT_ONCE], [column, *takedowns.images_in(then.schema)])
                hashes[column] += takedowns.hash_documents(some, column)
        takedowns.remember(
            table.store, hashes, {self.choice.url_column: self.choice.pages} if self.choice.pages else {}
        )
