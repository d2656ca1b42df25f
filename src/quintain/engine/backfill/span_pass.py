"""Reads a span of a fragment once, runs every UDF on each batch, and writes a file for each column."""

import math
import secrets
import threading
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.engine.backfill import results, reuse
from quintain.engine.backfill.plan import Computation
from quintain.engine.backfill.results import UdfResult
from quintain.engine.backfill.screening import screen
from quintain.engine.backfill.spans import Span
from quintain.engine.backfill.targets import Target
from quintain.engine.calls.caller import called_rows, describe_failure, for_all_rows, nulls
from quintain.engine.calls.values import BatchResult, RowFailed
from quintain.engine.stages.saved_calls import SavedCalls
from quintain.engine.udfs.udf import Udf
from quintain.table import filters
from quintain.table.provenance import ColumnFile
from quintain.table.revision import storage_version
from quintain.table.rows import BATCH_ROWS, read_span, scatter
from quintain.table.snapshot import Snapshot
from quintain.table.store import FileWriter
from quintain.table.takedowns import Takedowns, note_returned


class UdfFiles:
    """The files that one UDF writes in one task, one for each of its columns."""

    def __init__(self, table: Snapshot, target: Target, key: str) -> None:
        self._store, self._target, self._key, self._nonce = table.store, target, key, secrets.token_hex(8)
        self.names = [ColumnFile(key, self._nonce, place).name for place in range(len(target.udf.outputs))]
        self._schemas = [pa.schema([output]) for output in target.udf.outputs]
        self._writers = [
            FileWriter(table.store, f"data/{name}", schema, storage_version(table))
            for name, schema in zip(self.names, self._schemas, strict=True)
        ]
        self.failures: list[dict[str, Any]] = []
        self.succeeded = 0

    def write(self, place: int, values: pa.Array) -> None:
        self._writers[place].write(pa.RecordBatch.from_arrays([values], schema=self._schemas[place]))

    def close(self, rows: int) -> UdfResult:
        sizes = [writer.close(rows) for writer in self._writers]
        if self.failures:
            results.save_failures(self._store, self._nonce, self.failures)
        udf, fingerprint = self._target.udf, self._target.provenance.fingerprint
        failed = len(self.failures)
        return UdfResult(udf.name, fingerprint, udf.columns, self._key, self._nonce, sizes, failed, self.succeeded)


class SpanPass:
    """Reads a span once, and writes the UDFs' values for it."""

    def __init__(
        self,
        table: Snapshot,
        span: Span,
        targets: list[Target],
        calls: list[Any],
        saved: list[SavedCalls | None],
        outputs: list[UdfFiles],
        takedowns: Takedowns | None,
    ) -> None:
        """The lists have one item for each of the span's computations."""
        self._table, self._span, self._work, self._targets = table, span, span.work, targets
        self._calls, self._saved, self.outputs = calls, saved, outputs
        self._takedowns = takedowns
        # The index of the UDF that is running.
        self.running = 0
        self._wanted = [self._matching(target.provenance.where) for target in self._targets]
        self._known = [self._settled(computation) for computation in span.work.computations]

    def _matching(self, where: list[str]) -> np.ndarray:
        """Marks the fragment's physical rows that match any of these filters."""
        mask = np.full(self._work.rows, not where)
        if where:
            with filters.translate_errors(self._table, where[-1]):
                mask[self._table.offsets(self._work.fragment, filters.recorded(self._table, where))] = True
        return mask

    def _settled(self, computation: Computation) -> np.ndarray:
        """Marks the physical rows that already have a value from an earlier run."""
        if computation.prior is None:
            return np.zeros(self._work.rows, bool)
        if earlier := computation.prior.earlier:
            then, fragment, span = self._table.at(earlier.version), self._work.fragment, self._span
            mask = reuse.matching(then, fragment, self._work.rows, computation.prior.where)
            mask[reuse.changed_rows(self._table, then, fragment, range(span.start, span.stop), earlier.changed)] = False
        else:
            mask = self._matching(computation.prior.where)
        if computation.prior.failed:
            mask[[each["offset"] for each in results.load_failures(self._table.store, computation.prior.nonce)]] = False
        return mask

    def run(self, seconds: float, cancelled: threading.Event) -> int:
        """Writes the span's rows, or those done within `seconds`. Returns the row that it stopped at."""
        stop, deadline = self._span.stop, time.monotonic() + seconds
        if self._targets[0].udf.calls_service:
            stop, deadline = self._call_ahead(deadline, cancelled), math.inf
        computed = {column for target in self._targets for column in target.udf.columns}
        columns = {column for target in self._targets for column in target.udf.inputs} - computed
        for computation, target in zip(self._work.computations, self._targets, strict=True):
            columns.update(target.udf.columns if computation.prior else self._kept_columns(target))
        reached = self._span.start
        for offsets, values in self._read(stop, sorted(columns)):
            self._apply(offsets, values)
            self._write_nulls(int(offsets[0]) - reached)
            reached = int(offsets[-1]) + 1
            for target, output in zip(self._targets, self.outputs, strict=True):
                for place, column in enumerate(target.udf.columns):
                    output.write(place, scatter(values[column], offsets - offsets[0], reached - offsets[0]))
            if time.monotonic() > deadline:
                return reached
        self._write_nulls(stop - reached)
        return stop

    def _kept_columns(self, target: Target) -> list[str]:
        """Lists the UDF's columns in which some rows keep the values that the table has."""
        stored = {each.name: each.type for each in self._table.schema} if target.udf.keeps_without else {}
        return [each.name for each in target.udf.outputs if stored.get(each.name) == each.type]

    def _read(self, stop: int, columns: list[str]) -> Iterator[tuple[np.ndarray, dict[str, pa.Array]]]:
        return read_span(self._table, self._work.fragment, self._span.start, stop, columns, self._work.checkpointed)

    def _call_ahead(self, deadline: float, cancelled: threading.Event) -> int:
        """Makes a service's calls for the span, or for as many rows as there is time for. Returns where those end."""
        (target,), (saved,), stop = self._targets, self._saved, self._span.stop
        needed, size = (
            self._wanted[0] & ~self._known[0],
            target.udf.batch_size or (BATCH_ROWS if target.udf.batched else 16),
        )

        def rows() -> Iterator[tuple[np.ndarray, list[pa.Array]]]:
            nonlocal stop
            for offsets, values in self._read(stop, sorted(set(target.udf.inputs))):
                wanted = np.flatnonzero(needed[offsets])
                for some in (wanted[start : start + size] for start in range(0, len(wanted), size)):
                    yield offsets[some], [values[column].take(some) for column in target.udf.inputs]
                    if time.monotonic() > deadline:
                        stop = int(offsets[some[-1]]) + 1
                        return

        assert saved
        try:
            saved.call_ahead(self._calls[0], rows(), cancelled)
        except RowFailed as error:
            raise self._failure(target, error, self._name(np.array([error.row]), 0)) from error.__cause__
        return stop

    def _failure(self, target: Target, error: RowFailed, row: str) -> Exception:
        return describe_failure(target.udf, error, row, self._table.uri, next(reversed(target.provenance.where), None))

    def _write_nulls(self, deleted: int) -> None:
        for start in range(0, deleted, BATCH_ROWS):
            for target, output in zip(self._targets, self.outputs, strict=True):
                for place, array in enumerate(nulls(target.udf, min(BATCH_ROWS, deleted - start))):
                    output.write(place, array)

    def _apply(self, offsets: np.ndarray, values: dict[str, pa.Array]) -> None:
        """Run each UDF on the rows of a batch that need it, and put its columns into `values`."""
        computed: dict[str, np.ndarray] = {}
        for place, (computation, target) in enumerate(zip(self._work.computations, self._targets, strict=True)):
            udf, self.running = target.udf, place
            needed = ~self._known[place][offsets]
            for column in computed.keys() & udf.inputs:
                needed |= computed[column]
            needed &= self._wanted[place][offsets]
            # These may have had a value under the filter's earlier verdicts.
            cleared = ~self._wanted[place][offsets] & bool(computation.prior and computation.prior.earlier)
            if udf.keeps_without:
                has_input = values[udf.keeps_without].is_valid().to_numpy(zero_copy_only=False)
                needed, cleared = needed & has_input, cleared & has_input
            rows = np.flatnonzero(needed)
            inputs = [values[column] if needed.all() else values[column].take(rows) for column in udf.inputs]
            try:
                result = self._results(place, offsets[rows], inputs) if len(rows) else BatchResult(nulls(udf, 0))
            except RowFailed as error:
                raise self._failure(target, error, self._name(offsets[rows], error.row)) from error.__cause__
            succeeded = called_rows(udf, inputs)
            succeeded[list(result.errors)] = False
            self.outputs[place].succeeded += int(succeeded.sum())
            failed = offsets[rows[sorted(result.errors)]]
            self.outputs[place].failures += [
                {"offset": int(offset), "id": id, "error": result.errors[row]}
                for offset, id, row in zip(failed, self._ids(failed), sorted(result.errors), strict=True)
            ]
            for column, array in zip(udf.columns, self._screened(udf, result, offsets[rows]), strict=True):
                rest = values[column] if computation.prior else None
                if rest is None and column in self._kept_columns(target):
                    rest = pc.if_else(values[udf.keeps_without or ""].is_null(), values[column], None)
                changed = needed
                if rest is not None and cleared.any():
                    changed = needed | (cleared & np.asarray(rest.is_valid()))
                    rest = rest.take(pa.array(np.arange(len(rest)), mask=cleared))
                values[column], computed[column] = scatter(array, rows, len(offsets), rest), changed

    def _screened(self, udf: Udf, result: BatchResult, offsets: np.ndarray) -> list[pa.Array]:
        """Returns the values without any purged text, and notes the rows in which a purged document has come back."""
        if self._takedowns is None:
            return result.arrays
        arrays, returned = screen(self._takedowns, udf, result.arrays)
        if returned.any():
            rows = offsets[returned]
            note_returned(self._table.store, self._work.fragment, rows.tolist(), self._ids(rows))
        return arrays

    def _results(self, place: int, offsets: np.ndarray, inputs: list[pa.Array]) -> BatchResult:
        call, saved = self._calls[place], self._saved[place]
        return saved.results(call, offsets, inputs) if saved else for_all_rows(call, inputs)

    def _ids(self, offsets: np.ndarray) -> list[Any]:
        if not len(offsets) or "id" not in self._table.schema.names:
            return [None] * len(offsets)
        fragment = self._table.dataset.get_fragment(self._work.fragment)
        assert fragment is not None
        live = np.searchsorted(self._table.offsets(self._work.fragment), offsets)
        ids = fragment.take(live.tolist(), columns=["id"])["id"].to_pylist()
        return [id if isinstance(id, str | int | None) else str(id) for id in ids]

    def _name(self, offsets: np.ndarray, row: int | None) -> str:
        offset = offsets[row or 0]
        id = self._ids(np.array([offset]))[0]
        name = f"row {offset:,} of fragment {self._work.fragment}" if id is None else f"the row with id {id!r}"
        return name if row is not None else f"the batch of {len(offsets):,} rows that starts at {name}"
