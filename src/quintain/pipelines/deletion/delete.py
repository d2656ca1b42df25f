"""`delete`: removes rows from a table and its children, and with `purge` their bytes too."""

import os
import shlex
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from quintain.engine.executors.executor import Executor
from quintain.engine.maintenance import removal
from quintain.engine.maintenance.exact_copies import exact_copies
from quintain.engine.maintenance.family_purge import has_remains, purge_family
from quintain.engine.maintenance.purge import holding_deleted_rows, require_purgeable
from quintain.errors import QuintainError
from quintain.pipelines.deletion.choice import Choice, copies_of, groupings, read_list
from quintain.pipelines.deletion.consequences import consequences
from quintain.pipelines.deletion.earlier import Earlier, find_earlier
from quintain.progress import counted, listed, say
from quintain.table import filters, readers, roles, takedowns
from quintain.table.addresses import NO_ROWS, addresses_where, among, fragments_of, ids_at, values_at
from quintain.table.family import descendants, same_place
from quintain.table.layout import PURGING
from quintain.table.numeric_text import is_text
from quintain.table.retries import with_restarts
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, absolute
from quintain.table.takedowns import Takedowns, document_columns, hashes_at
from quintain.table.urls import page_of

# Looking for copies holds the texts of the rows that go.
_MOST_COMPARED = 100_000
_IDS_SHOWN = 10

# Some rows, each in a version of the table that has them.
Found = list[tuple[Snapshot, np.ndarray]]


@dataclass(frozen=True)
class Deleted:
    version: int
    # With `dry_run`, these are the numbers that a run would give.
    rows: int
    # The duplicates and near-duplicates of the named rows. With `with_copies` they are among `rows`, and otherwise they
    # remain. A purge always takes the exact ones, and then counts only the others. None if
    # there were too many rows to compare, or no text.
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
    forget_child: Sequence[Location] = (),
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
        purge: Remove the bytes of all deleted rows, with the rows' exact copies and all older versions, and keep these
            documents out from now on. It cannot be undone. After a kill, run it again. If a child table cannot be
            reached, it purges all else and then raises an error.
        yes: Purge without asking.
        forget_child: Child tables that have been deleted for good, and that a purge need not look for any more.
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
    forgotten = [forget_child] if isinstance(forget_child, str | os.PathLike) else forget_child
    for member, children in descendants(first) if purge or forgotten else ():
        if purge:
            require_purgeable(member)
        for uri in children.lost if not dry_run else ():
            if any(same_place(uri, absolute(place)) for place in forgotten):
                readers.forget(member.store, "child", uri)
    executor = Executor(workers, address, wait=wait, written=(first.uri,))
    deletion = _Deletion(choice, text_column, with_copies, purge, dry_run, executor, yes)
    done = with_restarts(first.uri, lambda: deletion.run(first.at(None)))
    if not dry_run:
        _report_lost_children(first.at(None), purge)
    return replace(done, seconds=time.monotonic() - began)


def _report_lost_children(table: Snapshot, purge: bool) -> None:
    lost = [uri for _, children in descendants(table) for uri in children.lost]
    if lost and purge:
        forgetting = " ".join(f"--forget-child {shlex.quote(uri)}" for uri in lost)
        raise QuintainError(
            f"The purge is incomplete: it cannot reach the child table at {', '.join(lost)}, which may still hold the "
            "rows. All else is purged. If the child was moved, put it back or run its `expand` or `chunk` with the new "
            f"path, and then run this command again. If it was deleted for good, run this command with: {forgetting}"
        )
    for uri in lost:
        say(f"Note: the child table {uri} has been moved or removed, so its rows cannot follow.")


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
        earlier = list(find_earlier(table, self.choice, self.text_column)) if self.purge else []
        named = self.choice.find(table) if self.choice.where else NO_ROWS
        if len(named) or not (
            self.choice.where and (earlier or is_resumed) and self.choice.is_only_outdated_by_deletes(table)
        ):
            self.choice.check(table)
            named = named if self.choice.where else self.choice.find(table)
        found = [(table, named), *((gone.table, gone.rows) for gone in earlier)]
        recorded = removal.recorded_hashes(table, self.choice.ids or []) if self.purge else {}
        unmatched = set.intersection(*(self.choice.unmatched(*rows) for rows in found)).difference(recorded)
        if unmatched:
            say(f"Note: {len(unmatched):,} of the listed ids or URLs match no row, such as {min(unmatched)!r}.")
        copies, going = self._copies(table, found), named
        if self.with_copies and copies is not None:
            going = np.union1d(named, copies)
            found = [(table, going), *found[1:], *self._earlier_copies(found[1:])]
        hashes = self._hashes(found, recorded) if self.purge else {}
        taken_down, updated = Takedowns.of_hashes(hashes), _updated_rows(table, earlier)
        exact = np.setdiff1d(self._exact_copies(table, taken_down, updated), going)
        if len(exact):
            self._require_no_survivors(table, named, exact)
            going = np.union1d(going, exact)
            found[0] = table, going
            hashes = self._hashes(found, recorded)
            copies = None if copies is None else np.setdiff1d(copies, exact)
            such = f", such as {listed(list(map(str, shown)))}" if (shown := ids_at(table, exact[:3])) else ""
            say(f"A purge also takes the {counted(len(exact), 'other row')} with the very same text{such}.")
        ids = list(dict.fromkeys(id for rows in found for id in ids_at(*rows)))
        children = {
            child.uri: len(rows) for child, rows in removal.children_going(table, np.union1d(going, updated), ids)
        }
        purging = self.purge and bool(
            len(going) or earlier or is_resumed or _is_new(table, taken_down) or has_remains(table)
        )
        count = None if copies is None else len(copies)
        done = Deleted(table.version, len(going), count, children, ids[:_IDS_SHOWN], purging, 0)
        if copies is not None and len(copies) and not self.with_copies:
            shown = ids_at(table, copies[:_IDS_SHOWN])
            such = listed(list(map(str, shown)))
            say(f"Note: copies of these rows would remain, such as {such}. --with-copies takes them too.")
        if purging:
            if not (document_columns(table, self.text_column) or self.choice.pages):
                raise QuintainError("To keep these documents out later, a purge needs their text. Pass --text-column.")
            self._confirm(table, done, ids)
        if self.dry_run:
            return done
        if purging:
            table.store.write_json(PURGING, {"format": 1})
        if self.purge:
            pages = {self.choice.url_column: self.choice.pages} if self.choice.pages else {}
            takedowns.remember(table.store, hashes, pages)
        table = removal.delete_rows(table, going, ids, {} if self.purge else self._hashes_by_id(table, going), updated)
        if purging:
            table = purge_family(table, taken_down, self.executor, fragments_of(np.setdiff1d(updated, going)))
            table.store.delete(PURGING)
        return replace(done, version=table.version)

    def _exact_copies(self, table: Snapshot, taken_down: Takedowns, updated: np.ndarray) -> np.ndarray:
        copies = exact_copies(table, taken_down, self.executor)
        if len(np.intersect1d(copies, updated)):  # such a row may match only by an edit of the text that it had
            copies = np.union1d(np.setdiff1d(copies, updated), exact_copies(table, taken_down, self.executor, False))
        return copies

    def _require_no_survivors(self, table: Snapshot, named: np.ndarray, exact: np.ndarray) -> None:
        """Refuses `--where is_dup --purge`, which is meant to free space, and would take every duplicated text."""
        for column in filters.mentioned(self.choice.where, table.provenance):
            flag = roles.sibling(table, column, "flag") if table.provenance[column].udf == "dedup" else None
            if flag and len(named) and all(all(part.to_pylist()) for part in values_at(table, named, flag)):
                raise QuintainError(
                    f"A purge takes a row's exact copies too, so this would also remove {counted(len(exact), 'row')} "
                    "that dedup kept. To free the duplicates' space, delete them without --purge, and run `quintain "
                    "compact` and `quintain reclaim`. For a takedown, name the rows with --ids."
                )

    def _copies(self, table: Snapshot, found: Found) -> np.ndarray | None:
        if sum(len(rows) for _, rows in found) > _MOST_COMPARED:
            problem = f"it takes up to {_MOST_COMPARED:,} rows at a time. Name fewer"
        elif not (is_text(table, self.text_column) or groupings(table)):
            problem = "it needs a column of text. Name one with --text-column, or run `quintain dedup` first"
        else:
            return np.setdiff1d(copies_of(table, found, self.text_column, self.executor), found[0][1])
        if self.with_copies:
            raise QuintainError(f"Cannot look for copies: {problem}.")
        return None

    def _earlier_copies(self, earlier: Found) -> Found:
        """Finds the copies that were deleted along with earlier rows."""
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

    def _hashes(self, found: Found, recorded: removal.HashesById) -> dict[str, list[str | None]]:
        hashes: dict[str, list[str | None]] = defaultdict(list)
        for then, rows in found:
            for column, some in hashes_at(then, rows, document_columns(then, self.text_column)).items():
                hashes[column] += some
        for documents in recorded.values():
            for column, known in documents.items():
                hashes[column] += known
        return hashes

    def _hashes_by_id(self, table: Snapshot, rows: np.ndarray) -> removal.HashesById:
        if "id" not in table.schema.names or len(rows) > removal.MOST_IDS_RECORDED:
            return {}
        ids = [str(id) for part in values_at(table, rows, "id") for id in part.to_pylist()]
        found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
        for column, hashes in hashes_at(table, rows, document_columns(table, self.text_column)).items():
            for id, hash in zip(ids, hashes, strict=True):
                found[id][column] += [hash] if hash else []
        return found


def _updated_rows(table: Snapshot, earlier: list[Earlier]) -> np.ndarray:
    """Returns the live rows in which Lance has overwritten a text that is now purged."""
    overwritten = [gone for gone in earlier if gone.is_updated]
    if "id" not in table.schema.names:  # any row may be one
        return addresses_where(table, None) if overwritten else NO_ROWS
    return among(table, "id", [id for gone in overwritten for id in ids_at(gone.table, gone.rows)])


def _is_new(table: Snapshot, taken_down: Takedowns) -> bool:
    """Whether it has documents that no earlier purge has taken down."""
    known = Takedowns.load(table.store)
    return bool(taken_down.hashes - (known.hashes if known else frozenset()))
