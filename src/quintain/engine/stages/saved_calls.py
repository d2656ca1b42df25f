"""Checkpoints within a task: the results of a slow UDF's calls, saved every few seconds and when the task fails.

A result is saved with its row's offset and a hash of its inputs. So it is reused only for the same row with the same
inputs, whatever has happened to the filter or to other columns since.
"""

import secrets
import threading
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from quintain.engine.calls.caller import Call, concatenate
from quintain.engine.calls.values import BatchResult, RowFailed
from quintain.engine.stages import checkpoints
from quintain.engine.stages.checkpoints import Checkpoint
from quintain.engine.udfs.udf import Udf
from quintain.table.layout import SAVED_CALLS
from quintain.table.provenance import digest
from quintain.table.rows import hash_rows
from quintain.table.store import FileWriter, Store

if TYPE_CHECKING:
    from quintain.engine.calls.service import Rows, ServiceCaller

SECONDS_BETWEEN_SAVES = 3.0
# A UDF that gets through this much between two saves is quicker to run again than to save.
_MOST_BYTES_HELD = 32_000_000


def folder_of(column: str) -> str:
    return f"{SAVED_CALLS}/{digest(column)[:16]}"


def load(store: Store) -> list[dict[str, Any]]:
    """Describes all saved results: their `udf`, `fingerprint`, `columns`, `fragment`, `rows` and when `written`."""
    return [each.result for each in checkpoints.load_all(store, store.list(SAVED_CALLS))]


def fingerprints(store: Store, column: str) -> set[str]:
    """Returns the fingerprints of the UDFs that have saved results under this column."""
    return {path.split("/")[-3] for path in store.list(folder_of(column)) if path.endswith(".json")}


def _row_keys(offsets: np.ndarray, inputs: list[pa.Array]) -> list[bytes]:
    return hash_rows([pa.array(offsets), *inputs])


class SavedCalls:
    """One UDF's results for the `span` of a fragment's physical rows that one task computes."""

    def __init__(self, store: Store, udf: Udf, fingerprint: str, fragment: int, span: range, lenient: bool) -> None:
        self._store, self._udf, self._span, self._lenient = store, udf, span, lenient
        self._folder = f"{folder_of(udf.columns[0])}/{fingerprint}/{fragment}"
        self._record = {"udf": udf.name, "fingerprint": fingerprint, "columns": udf.columns, "fragment": fragment}
        # The results that can be looked up, and each one's place among them by its row's key.
        self._known: list[BatchResult] = []
        self._places: dict[bytes, int] = {}
        self._count = 0
        # The results since the last save, and the time and the bytes that they took.
        self._held: list[tuple[np.ndarray, list[pa.Array], BatchResult]] = []
        self._seconds, self._bytes = 0.0, 0
        self._saved: list[Checkpoint] = []
        self._tables: list[pa.Table] = []
        for each in checkpoints.load_all(store, store.list(self._folder)):
            if each.result["first"] < span.stop and span.start <= each.result["last"]:
                self._remember(each, store.session.open_reader(next(iter(each.files))).read_all().to_table())

    def _remember(self, checkpoint: Checkpoint, rows: pa.Table | None) -> None:
        self._saved.append(checkpoint)
        if rows is not None:
            keys, errors, *arrays = (column.combine_chunks() for column in rows.columns)
            failed = {place: error for place, error in enumerate(errors.to_pylist()) if error}
            usable = (
                (key, place) for place, key in enumerate(keys.to_pylist()) if self._lenient or place not in failed
            )
            self._places.update((key, self._count + place) for key, place in usable)
            self._known.append(BatchResult(arrays, failed))
            self._tables.append(rows)
            self._count += len(rows)

    def _find(self, offsets: np.ndarray, inputs: list[pa.Array]) -> np.ndarray:
        """Returns each row's place among the known results, or -1."""
        if not self._places:
            return np.full(len(offsets), -1)
        return np.array([self._places.get(key, -1) for key in _row_keys(offsets, inputs)], np.int64)

    def results(self, call: Call, offsets: np.ndarray, inputs: list[pa.Array]) -> BatchResult:
        """Returns the results for these rows, and calls the UDF for those that have none saved."""
        places, parts = self._find(offsets, inputs), []
        todo, found = np.flatnonzero(places < 0), np.flatnonzero(places >= 0)
        if len(found):
            self._known = [concatenate(self._known)]
            parts, inputs = [self._known[0].take(places[found])], [column.take(todo) for column in inputs]
        done = 0
        while done < len(todo):  # a slow UDF returns after its first rows
            began, rest = time.monotonic(), [column.slice(done) for column in inputs]
            try:
                parts.append(call(rest))
            except RowFailed as error:
                self._hold(offsets[todo[done:]], rest, error.before or BatchResult([]), 0)
                error.row = None if error.row is None else int(todo[done + error.row])
                raise
            self._hold(offsets[todo[done:]], rest, parts[-1], time.monotonic() - began)
            done += len(parts[-1])
        return concatenate(parts).take(np.argsort(np.append(found, todo))) if len(found) else concatenate(parts)

    def call_ahead(self, caller: "ServiceCaller", batches: Iterable["Rows"], cancelled: threading.Event) -> None:
        """Makes and saves the calls for all these rows, with no pause between one batch and the next."""

        def unknown(offsets: np.ndarray, inputs: list[pa.Array]) -> "Rows":
            todo = np.flatnonzero(self._find(offsets, inputs) < 0)
            return offsets[todo], [column.take(todo) for column in inputs]

        last = time.monotonic()
        for (offsets, inputs), result in caller.run((unknown(*rows) for rows in batches), cancelled):
            self._hold(offsets, inputs, result, (now := time.monotonic()) - last)
            last = now
        self._save()
        if len(self._saved) > 1:  # a service's results are kept until the commit, so they become one file
            first, last = (f(each.result[key] for each in self._saved) for f, key in ((min, "first"), (max, "last")))
            small, rows = self._paths_within(self._span.stop), pa.concat_tables(self._tables)
            self._write(rows.take(np.sort(np.fromiter(self._places.values(), np.int64))), int(first), int(last))
            self._store.delete_all(small)

    def _hold(self, offsets: np.ndarray, inputs: list[pa.Array], result: BatchResult, seconds: float) -> None:
        if rows := len(result):
            self._held.append((offsets[:rows], inputs := [column.slice(0, rows) for column in inputs], result))
            self._bytes += sum(column.nbytes for column in (*inputs, *result.arrays))
        self._seconds += seconds
        if self._seconds >= SECONDS_BETWEEN_SAVES or (self._bytes > _MOST_BYTES_HELD and self._udf.calls_service):
            self._save()
        elif self._bytes > _MOST_BYTES_HELD:
            self._held, self._seconds, self._bytes = [], 0, 0

    def _save(self) -> None:
        if self._held:
            offsets, result = np.concatenate([each[0] for each in self._held]), concatenate([e[2] for e in self._held])
            keys = pa.array([key for each in self._held for key in _row_keys(*each[:2])], pa.binary(16))
            errors = pa.array(map(result.errors.get, range(len(result))), pa.large_string())
            rows = pa.table([keys, errors, *result.arrays], ["key", "error", *map(str, range(len(result.arrays)))])
            checkpoint = self._write(rows, int(offsets.min()), int(offsets.max()))
            self._remember(checkpoint, rows if self._udf.calls_service else None)
        self._held, self._seconds, self._bytes = [], 0, 0

    def _write(self, rows: pa.Table, first: int, last: int) -> Checkpoint:
        name = f"{self._folder}/{secrets.token_hex(8)}"
        (writer := FileWriter(self._store, f"{name}.lance", rows.schema, "2.2")).write(rows)
        result = self._record | {"first": first, "last": last, "rows": len(rows), "written": time.time()}
        (checkpoint := Checkpoint(f"{name}.json", {f"{name}.lance": writer.close(len(rows))}, None, result)).save(
            self._store
        )
        return checkpoint

    def _paths_within(self, stop: int) -> list[str]:
        within = (
            each for each in self._saved if self._span.start <= each.result["first"] <= each.result["last"] < stop
        )
        return [path for each in within for path in (each.path, *each.files)]

    def paths_before(self, stop: int) -> list[str]:
        """Lists the files that are no longer needed once the span's rows up to `stop` have a checkpoint.

        A service's stay, since that checkpoint would be of no use to a rerun with another filter.
        """
        return [] if self._udf.calls_service else self._paths_within(stop)

    def save_after_failure(self) -> None:
        with suppress(OSError, ValueError):  # the first error is the one to report
            self._save()
