"""A backfill's task: reads a span of rows once, runs every UDF on each batch, and writes a file for each column."""

import secrets
import time
import uuid
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from quintain.engine.backfill import results
from quintain.engine.backfill.plan import Computation, Work
from quintain.engine.backfill.results import UdfResult
from quintain.engine.backfill.spans import Span
from quintain.engine.backfill.targets import Target
from quintain.engine.stages.stage import Output, Stage
from quintain.engine.udfs.calls import BatchResult, Call, Caller, describe_failure, nulls
from quintain.engine.udfs.isolation import IsolatedCaller
from quintain.engine.udfs.udf import StartOver, Udf
from quintain.engine.udfs.values import RowFailed
from quintain.table import filters
from quintain.table.provenance import ColumnFile
from quintain.table.revision import storage_version
from quintain.table.rows import BATCH_ROWS, read_span, scatter
from quintain.table.snapshot import Snapshot
from quintain.table.store import FileWriter

# A slower task checkpoints the rows that it has done, so that a kill never costs much more than this.
CHECKPOINT_SECONDS = 120.0


class _UdfFiles:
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

    def write(self, place: int, values: pa.Array) -> None:
        self._writers[place].write(pa.RecordBatch.from_arrays([values], schema=self._schemas[place]))

    def close(self, rows: int) -> UdfResult:
        sizes = [writer.close(rows) for writer in self._writers]
        if self.failures:
            results.save_failures(self._store, self._nonce, self.failures)
        udf, fingerprint = self._target.udf, self._target.provenance.fingerprint
        return UdfResult(udf.name, fingerprint, udf.columns, self._key, self._nonce, sizes, len(self.failures))


@dataclass
class BackfillStage(Stage[Span]):
    targets: list[Target]
    lenient: bool
    timeout: float | None
    seconds: float = field(default_factory=lambda: CHECKPOINT_SECONDS)
    # Each UDF is set up once on each worker.
    _callers: dict[int, Caller] = field(default_factory=dict, init=False)

    unit = "rows"

    def name(self, item: Span) -> str:
        """Gives a random name. A rerun may cut its spans elsewhere, so the planner finds results by their keys."""
        return uuid.uuid4().hex

    def size(self, item: Span, result: dict[str, Any] | None = None) -> int:
        return 0 if item.parts else (result["stop"] if result else item.stop) - item.start

    def cost(self, item: Span) -> float:
        return self.size(item) * (1 + item.work.bytes / item.work.rows)

    def compute(self, item: Span, after_loss: bool) -> Output:
        work = item.work
        outputs, stop = (self._join(item), item.stop) if item.parts else self._compute(item, after_loss)
        closed = [output.close(stop - item.start) for output in outputs]
        files = {f"data/{file}": size for each in closed for file, size in zip(each.files, each.sizes, strict=True)}
        return files, {
            "work": work.name,
            "start": item.start,
            "stop": stop,
            "whole": stop - item.start == work.rows,
            "fragment": work.fragment,
            "deletions": work.deletions,
            "results": list(map(asdict, closed)),
            "written": time.time(),
        }

    def _open(self, work: Work) -> list[_UdfFiles]:
        identities, outputs = dict(work.identities), []
        for computation, other_rows in zip(work.computations, work.other_rows, strict=True):
            target = self.targets[computation.target]
            key = target.provenance.key(
                work.rows, [identities[column] for column in target.provenance.reads], other_rows
            )
            outputs.append(_UdfFiles(self.table, target, key))
            identities.update(zip(target.udf.columns, outputs[-1].names, strict=True))
        return outputs

    def _join(self, span: Span) -> list[_UdfFiles]:
        outputs = self._open(span.work)
        for computation, output in zip(span.work.computations, outputs, strict=True):
            fingerprint = self.targets[computation.target].provenance.fingerprint
            for part in span.parts:
                result = next(each for each in part.results if each.fingerprint == fingerprint)
                if result.failed:
                    output.failures += results.load_failures(self.store, result.nonce)
                for place, file in enumerate(result.files):
                    reader = self.store.session.open_reader(f"data/{file}")
                    rows = max(1, min(BATCH_ROWS, 4_000_000 * (part.stop - part.start) // result.sizes[place]))
                    for batch in reader.read_all(batch_size=rows, batch_readahead=2).to_batches():
                        output.write(place, batch.column(0))
        return outputs

    def _compute(self, span: Span, isolated: bool) -> tuple[list[_UdfFiles], int]:
        changed: dict[int, Udf] = {}
        while True:
            with ExitStack() as children:
                calls = [self._call(each, isolated, changed, children) for each in span.work.computations]
                one_pass = _Pass(self.table, span, self.targets, calls, self._open(span.work))
                try:
                    return one_pass.outputs, one_pass.run(self.seconds)
                except StartOver as request:
                    if one_pass.running in changed:
                        raise
                    changed[one_pass.running] = self.targets[one_pass.running].udf.bind(**request.parameters)

    def _call(self, computation: Computation, isolated: bool, changed: dict[int, Udf], children: ExitStack) -> Call:
        udf = changed.get(computation.target, self.targets[computation.target].udf)
        if isolated:  # a worker died on these rows, perhaps by the UDF's fault
            caller = IsolatedCaller(udf, self.lenient, self.timeout)
            children.callback(caller.close)
            return caller
        if computation.target in changed:
            return Caller(udf, self.lenient, self.timeout)
        if computation.target not in self._callers:
            self._callers[computation.target] = Caller(udf, self.lenient, self.timeout)
        return self._callers[computation.target]


class _Pass:
    """Reads a span once, and writes the UDFs' values for it."""

    def __init__(
        self, table: Snapshot, span: Span, targets: list[Target], calls: list[Call], outputs: list[_UdfFiles]
    ) -> None:
        self._table, self._span, self._work = table, span, span.work
        self._calls, self.outputs = calls, outputs
        self._targets = [targets[computation.target] for computation in span.work.computations]
        self.running = 0
        self._wanted = [self._matching(target.provenance.where) for target in self._targets]
        self._known = [self._settled(computation) for computation in span.work.computations]

    def _matching(self, where: list[str]) -> np.ndarray:
        """Marks the fragment's physical rows that match any of these filters."""
        mask = np.full(self._work.rows, not where)
        if where:
            with filters.translate_errors(self._table, where[-1]):
                mask[self._table.offsets(self._work.fragment, filters.any_of(where))] = True
        return mask

    def _settled(self, computation: Computation) -> np.ndarray:
        """Marks the physical rows that already have a value from an earlier run."""
        if computation.prior is None:
            return np.zeros(self._work.rows, bool)
        mask = self._matching(computation.prior.where)
        if computation.prior.failed:
            mask[[each["offset"] for each in results.load_failures(self._table.store, computation.prior.nonce)]] = False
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
                result = self._calls[place](inputs) if len(rows) else BatchResult(nulls(udf, 0))
            except RowFailed as error:
                name, where = self._name(offsets[rows], error.row), next(reversed(target.provenance.where), None)
                raise describe_failure(udf, error, name, self._table.uri, where) from error.__cause__
            failed = offsets[rows[sorted(result.errors)]]
            self.outputs[place].failures += [
                {"offset": int(offset), "id": id, "error": result.errors[row]}
                for offset, id, row in zip(failed, self._ids(failed), sorted(result.errors), strict=True)
            ]
            for column, array in zip(udf.columns, result.arrays, strict=True):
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
