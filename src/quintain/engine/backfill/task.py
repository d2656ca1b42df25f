"""What a worker does: read a span once, run every UDF on each batch, write the files, then the marker."""

import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from quintain import commands
from quintain.engine.backfill import checkpoints
from quintain.engine.backfill.checkpoints import Checkpoint, Result
from quintain.engine.backfill.plan import Computation, Work
from quintain.engine.backfill.spans import Span
from quintain.engine.backfill.targets import Target
from quintain.engine.udfs.calls import BatchResult, Caller, RowFailed, nulls
from quintain.engine.udfs.isolation import IsolatedCaller
from quintain.engine.udfs.udf import StartOver, Udf
from quintain.engine.udfs.values import WrongValue
from quintain.errors import QuintainError
from quintain.table import filters
from quintain.table.provenance import ColumnFile
from quintain.table.revision import storage_version
from quintain.table.rows import BATCH_ROWS, read_span, scatter
from quintain.table.snapshot import Snapshot

# A slower task hands in what it has as a part, so that a kill never costs much more than this.
CHECKPOINT_SECONDS = 120.0

Call = Callable[[list[pa.Array]], BatchResult]


def blame(udf: Udf, error: RowFailed | WrongValue, row: str, table: str, where: str | None) -> QuintainError:
    if udf.built_in:  # which the user did not write, and whose command may have no --on-error
        fix = "Correct that row, or delete it."
        if udf.command[0] == "tokenize":
            fix = f"To leave such rows null, run: {commands.recorded(udf.command, table, where=where, on_error='null')}"
        return QuintainError(f"{udf.command[0]} failed on {row}:\n{error.message}\nFinished work is kept. {fix}")
    if isinstance(error, WrongValue):
        return QuintainError(f"On {row}, the UDF {udf.name} {error.message}. Mend the UDF or its declared type.")
    return QuintainError(
        f"The UDF {udf.name} failed on {row}:\n{error.message}\n"
        "Finished work is kept. Mend the UDF, or leave such rows null with --on-error null."
    )


class _Output:
    """The files that one UDF writes in one task."""

    def __init__(self, table: Snapshot, target: Target, key: str) -> None:
        self._store, self._target, self._key, self._nonce = table.store, target, key, secrets.token_hex(8)
        self.files = [ColumnFile(key, self._nonce, place).name for place in range(len(target.udf.outputs))]
        self._schemas = [pa.schema([output]) for output in target.udf.outputs]
        self._writers = []
        for file, schema in zip(self.files, self._schemas, strict=True):
            with self._store.writing(path := f"data/{file}"):
                self._writers.append(
                    table.store.session.open_writer(path, schema=schema, version=storage_version(table))
                )
        self.failures: list[dict[str, Any]] = []

    def write(self, place: int, values: pa.Array) -> None:
        with self._store.writing(f"data/{self.files[place]}"):
            self._writers[place].write_batch(pa.RecordBatch.from_arrays([values], schema=self._schemas[place]))

    def close(self, rows: int) -> Result:
        for file, writer in zip(self.files, self._writers, strict=True):
            with self._store.writing(f"data/{file}"):
                written = writer.close()
            # Lance does not check this at the commit, and a wrong count would break every read.
            if written != rows:
                raise RuntimeError(f"Wrote {written} rows of {self._target.udf.name} in place of {rows}.")
        if self.failures:
            checkpoints.save_failures(self._store, self._nonce, self.failures)
        udf, sizes = self._target.udf, [writer.size_bytes or 0 for writer in self._writers]
        return Result(
            udf.name,
            self._target.provenance.fingerprint,
            udf.columns,
            self._key,
            self._nonce,
            sizes,
            len(self.failures),
        )


@dataclass
class Task:
    """Sent to each worker once, so the open table and the UDFs' set-up last from span to span."""

    uri: str
    targets: list[Target]
    lenient: bool
    timeout: float | None
    seconds: float = field(default_factory=lambda: CHECKPOINT_SECONDS)
    _table: Snapshot | None = None
    _callers: dict[int, Caller] = field(default_factory=dict, init=False)

    def __call__(self, span: Span) -> Checkpoint:
        work = span.work
        if self._table is None or self._table.version != work.version:
            self._table = Snapshot(self.uri, work.version, metadata_cache_size_bytes=64_000_000)
        table = self._table
        outputs, stop = (self._join(table, span), span.stop) if span.parts else self._compute(table, span)
        results = [output.close(stop - span.start) for output in outputs]
        whole = stop - span.start == work.rows
        checkpoint = Checkpoint(
            work.name, span.start, stop, whole, work.version, work.fragment, work.deletions, results
        )
        checkpoint.save(table.store)
        return checkpoint

    def _open(self, table: Snapshot, work: Work) -> list[_Output]:
        identities, outputs = dict(work.identities), []
        for computation, basis in zip(work.computations, work.bases, strict=True):
            target = self.targets[computation.target]
            key = target.provenance.key(work.rows, [identities[column] for column in target.provenance.reads], basis)
            outputs.append(_Output(table, target, key))
            identities.update(zip(target.udf.columns, outputs[-1].files, strict=True))
        return outputs

    def _join(self, table: Snapshot, span: Span) -> list[_Output]:
        outputs = self._open(table, span.work)
        for computation, output in zip(span.work.computations, outputs, strict=True):
            fingerprint = self.targets[computation.target].provenance.fingerprint
            for part in span.parts:
                result = next(each for each in part.results if each.fingerprint == fingerprint)
                if result.failed:
                    output.failures += checkpoints.load_failures(table.store, result.nonce)
                for place, file in enumerate(result.files):
                    reader = table.store.session.open_reader(f"data/{file}")
                    rows = max(1, min(BATCH_ROWS, 4_000_000 * (part.stop - part.start) // result.sizes[place]))
                    for batch in reader.read_all(batch_size=rows, batch_readahead=2).to_batches():
                        output.write(place, batch.column(0))
        return outputs

    def _compute(self, table: Snapshot, span: Span) -> tuple[list[_Output], int]:
        changed: dict[int, Udf] = {}
        while True:
            with ExitStack() as children:
                calls = [self._call(computation, span, changed, children) for computation in span.work.computations]
                one_pass = _Pass(table, span, self.targets, calls, self._open(table, span.work))
                try:
                    return one_pass.outputs, one_pass.run(self.seconds)
                except StartOver as request:
                    if one_pass.running in changed:
                        raise
                    changed[one_pass.running] = self.targets[one_pass.running].udf.bind(**request.parameters)

    def _call(self, computation: Computation, span: Span, changed: dict[int, Udf], children: ExitStack) -> Call:
        udf = changed.get(computation.target, self.targets[computation.target].udf)
        if span.isolated:
            caller = IsolatedCaller(udf, self.lenient, self.timeout)
            children.callback(caller.close)
            return caller
        if computation.target in changed:
            return Caller(udf, self.lenient, self.timeout)
        if computation.target not in self._callers:
            self._callers[computation.target] = Caller(udf, self.lenient, self.timeout)
        return self._callers[computation.target]


class _Pass:
    """One reading of a span."""

    def __init__(
        self, table: Snapshot, span: Span, targets: list[Target], calls: list[Call], outputs: list[_Output]
    ) -> None:
        self._table, self._span, self._work, self._calls, self.outputs = (
            table,
            span,
            span.work,
            calls,
            outputs,
        )
        self._targets = [targets[computation.target] for computation in span.work.computations]
        self.running = 0
        self._wanted = [self._matching(target.provenance.where) for target in self._targets]
        self._known = [self._settled(computation) for computation in span.work.computations]

    def _matching(self, where: list[str]) -> np.ndarray:
        """Which of the fragment's physical rows match any of these filters."""
        mask = np.full(self._work.rows, not where)
        if where:
            with filters.translate_errors(self._table, where[-1]):
                mask[self._table.offsets(self._work.fragment, filters.any_of(where))] = True
        return mask

    def _settled(self, computation: Computation) -> np.ndarray:
        """Which physical rows have a value in the step's prior."""
        if computation.prior is None:
            return np.zeros(self._work.rows, bool)
        mask = self._matching(computation.prior.where)
        if computation.prior.failed:
            mask[[each["offset"] for each in checkpoints.load_failures(self._table.store, computation.prior.nonce)]] = (
                False
            )
        return mask

    def run(self, seconds: float) -> int:
        """Write the span's rows, or those done within `seconds`. Returns the row that it stopped at."""
        computed = {column for target in self._targets for column in target.udf.columns}
        columns = {column for target in self._targets for column in target.udf.inputs} - computed
        for computation, target in zip(self._work.computations, self._targets, strict=True):
            columns.update(target.udf.columns if computation.prior else ())
        span, reached, deadline = self._span, self._span.start, time.monotonic() + seconds
        batches = read_span(
            self._table, self._work.fragment, span.start, span.stop, sorted(columns), self._work.checkpointed
        )
        for offsets, values in batches:
            self._apply(offsets, values)
            self._write_nulls(int(offsets[0]) - reached)
            reached = int(offsets[-1]) + 1
            for target, output in zip(self._targets, self.outputs, strict=True):
                for place, column in enumerate(target.udf.columns):
                    output.write(place, scatter(values[column], offsets - offsets[0], reached - offsets[0]))
            if time.monotonic() > deadline:
                return reached
        self._write_nulls(span.stop - reached)
        return span.stop

    def _write_nulls(self, deleted: int) -> None:
        for start in range(0, deleted, BATCH_ROWS):
            for target, output in zip(self._targets, self.outputs, strict=True):
                for place, array in enumerate(nulls(target.udf, min(BATCH_ROWS, deleted - start))):
                    output.write(place, array)

    def _apply(self, offsets: np.ndarray, values: dict[str, pa.Array]) -> None:
        """Run each UDF on the rows of a batch that need it, and put its columns into `values`."""
        computed: dict[str, np.ndarray] = {}
        for place, (computation, target) in enumerate(zip(self._work.computations, self._targets, strict=True)):
            udf, self.running = target.udf, computation.target
            needed = ~self._known[place][offsets]
            for column in computed.keys() & udf.inputs:
                needed |= computed[column]
            needed &= self._wanted[place][offsets]
            rows = np.flatnonzero(needed)
            inputs = [values[column] if needed.all() else values[column].take(rows) for column in udf.inputs]
            try:
                outcome = self._calls[place](inputs) if len(rows) else BatchResult(nulls(udf, 0))
            except (RowFailed, WrongValue) as error:
                name, where = self._name(offsets[rows], error.row), next(reversed(target.provenance.where), None)
                raise blame(udf, error, name, self._table.uri, where) from error.__cause__
            failed = offsets[rows[sorted(outcome.errors)]]
            self.outputs[place].failures += [
                {"offset": int(offset), "id": id, "error": outcome.errors[row]}
                for offset, id, row in zip(failed, self._ids(failed), sorted(outcome.errors), strict=True)
            ]
            for column, array in zip(udf.columns, outcome.arrays, strict=True):
                values[column] = scatter(array, rows, len(offsets), values[column] if computation.prior else None)
                computed[column] = needed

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
