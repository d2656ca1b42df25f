"""The stage of a backfill. A task computes a span of a fragment's rows, or joins the files of several spans."""

import time
import uuid
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from quintain.engine.backfill import results
from quintain.engine.backfill.plan import Work
from quintain.engine.backfill.span_pass import SpanPass, UdfFiles
from quintain.engine.backfill.spans import Span
from quintain.engine.backfill.targets import Target
from quintain.engine.calls.choosing import Callers
from quintain.engine.stages.saved_calls import SavedCalls
from quintain.engine.stages.stage import Output, Stage
from quintain.engine.udfs.udf import StartOver
from quintain.table.provenance import ROW_ADDRESS
from quintain.table.rows import BATCH_ROWS
from quintain.table.takedowns import Takedowns

# A slower task ends after the rows that it has done, so that progress shows and other workers can share the rest.
CHECKPOINT_SECONDS = 120.0


@dataclass
class BackfillStage(Stage[Span]):
    targets: list[Target]
    lenient: bool
    timeout: float | None
    takedowns: Takedowns | None = None
    seconds: float = field(default_factory=lambda: CHECKPOINT_SECONDS)

    unit = "rows"

    @cached_property
    def _callers(self) -> Callers:
        return Callers(self.lenient, self.timeout)

    def name(self, item: Span) -> str:
        """Gives a random name. A rerun may cut its spans elsewhere, so the planner finds results by their keys."""
        return uuid.uuid4().hex

    def size(self, item: Span, result: dict[str, Any] | None = None) -> int:
        return 0 if item.parts else (result["stop"] if result else item.stop) - item.start

    def cost(self, item: Span) -> float:
        if self.targets[0].udf.calls_service:  # Ray would make no call quicker
            return 0
        return self.size(item) * (1 + item.work.bytes / item.work.rows)

    def compute(self, item: Span, after_loss: bool) -> Output:
        work, self.superseded = item.work, []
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
            "reads_other_rows": any(work.other_rows),
        }

    def _open(self, work: Work) -> list[UdfFiles]:
        identities, outputs = dict(work.identities), []
        for computation, other_rows in zip(work.computations, work.other_rows, strict=True):
            target = self.targets[computation.target]
            key = target.provenance.key(
                work.rows, [identities[column] for column in target.provenance.reads], other_rows
            )
            outputs.append(UdfFiles(self.table, target, key))
            identities.update(zip(target.udf.columns, outputs[-1].names, strict=True))
        return outputs

    def _join(self, span: Span) -> list[UdfFiles]:
        outputs = self._open(span.work)
        for computation, output in zip(span.work.computations, outputs, strict=True):
            fingerprint = self.targets[computation.target].provenance.fingerprint
            for part in span.parts:
                result = next(each for each in part.results if each.fingerprint == fingerprint)
                output.succeeded += 1 if result.succeeded is None else result.succeeded
                if result.failed:
                    output.failures += results.load_failures(self.store, result.nonce)
                for place, file in enumerate(result.files):
                    reader = self.store.session.open_reader(f"data/{file}")
                    rows = max(1, min(BATCH_ROWS, 4_000_000 * (part.stop - part.start) // result.sizes[place]))
                    for batch in reader.read_all(batch_size=rows, batch_readahead=2).to_batches():
                        output.write(place, batch.column(0))
        return outputs

    def _compute(self, span: Span, after_loss: bool) -> tuple[list[UdfFiles], int]:
        targets, restarted = [self.targets[each.target] for each in span.work.computations], False
        while True:
            with ExitStack() as task:
                calls = [self._callers.get(target.udf, after_loss, task) for target in targets]
                saved = [None if restarted else self._saved_calls(span, target) for target in targets]
                one_pass = SpanPass(self.table, span, targets, calls, saved, self._open(span.work), self.takedowns)
                try:
                    stop = one_pass.run(self.seconds, self.cancelled)
                except StartOver as request:
                    if restarted:
                        raise
                    target, restarted = targets[one_pass.running], True
                    targets[one_pass.running] = replace(target, udf=target.udf.bind(**request.parameters))
                    continue
                except BaseException:
                    for each in filter(None, saved):
                        each.save_after_failure()
                    raise
            self.superseded = [path for each in saved if each for path in each.paths_before(stop)]
            return one_pass.outputs, stop

    def _saved_calls(self, span: Span, target: Target) -> SavedCalls | None:
        if ROW_ADDRESS in target.udf.inputs or target.provenance.whole_table:  # its values depend on other rows
            return None
        rows, fingerprint = range(span.start, span.stop), target.provenance.fingerprint
        return SavedCalls(self.store, target.udf, fingerprint, span.work.fragment, rows, self.lenient)
