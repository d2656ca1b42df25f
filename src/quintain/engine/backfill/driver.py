"""The driver's side of one pass: plan, run what is missing, and commit, again if the table changed meanwhile."""

from collections import deque
from dataclasses import dataclass, field, replace
from itertools import compress

from quintain.engine.backfill import preview, results, reuse
from quintain.engine.backfill.commit import commit
from quintain.engine.backfill.failed_runs import require_some_success
from quintain.engine.backfill.groups import Groups
from quintain.engine.backfill.plan import Plan, Work, make_plan
from quintain.engine.backfill.results import SpanResult
from quintain.engine.backfill.screening import takedowns_for
from quintain.engine.backfill.spans import Span, chain, cut, large_first, task_rows
from quintain.engine.backfill.targets import Target, columns_of
from quintain.engine.backfill.task import BackfillStage
from quintain.engine.executors import call_limits
from quintain.engine.executors.executor import Executor
from quintain.engine.executors.resources import Resources
from quintain.engine.stages import saved_calls, scratch
from quintain.errors import QuintainError
from quintain.progress import counted, listed, say
from quintain.table import indices
from quintain.table.fragment_size import scale_of
from quintain.table.freshness import Freshness
from quintain.table.layout import BACKFILL_CHECKPOINTS
from quintain.table.retries import RESTARTS, Conflict, commit_attempts
from quintain.table.revision import storage_version
from quintain.table.rows import BATCH_ROWS
from quintain.table.snapshot import Snapshot
from quintain.table.store import in_threads


def first_plan(table: Snapshot, targets: list[Target]) -> tuple[Plan, list[SpanResult]]:
    """Returns the plan, and the checkpointed results for these columns."""
    storage_version(table)
    known = [each for each in results.load(table.store) if each.columns.intersection(columns_of(targets))]
    return make_plan(table, targets, known, retry=True), known


@dataclass
class Driver:
    executor: Executor
    where: str | None
    # Whether a row on which a UDF fails becomes null.
    lenient: bool
    timeout: float | None
    # The rows that the passes so far went through, and those that are null by a failure, for each UDF's first column.
    rows: int = 0
    failed: dict[str, int] = field(default_factory=dict)

    def executor_for(self, targets: list[Target]) -> Executor:
        asked = [target.udf.resources for target in targets]
        resources = Resources(max(r.cpus for r in asked), max(r.gpus for r in asked), sum(r.memory for r in asked))
        return replace(
            self.executor, resources=resources, users_udfs=any(each.udf.needs_own_process for each in targets)
        )

    def run(self, table: Snapshot, targets: list[Target]) -> Snapshot:
        """Brings the targets' columns up to date, starting from this version, and returns the version that has them."""
        for target in targets:
            reuse.keep_unchanged(table, target, self.executor)
        plan, known = first_plan(table, targets)
        for line in preview.reasons(plan, targets):
            say(line)
        rounds = 0
        for _ in commit_attempts(table.name):
            if plan.work and rounds < RESTARTS:
                rounds += 1
                self._compute(plan, [self._prepared(plan.table, target) for target in targets], known)
                # A long run gives Lance's clean-up, or anyone else, time to remove uncommitted files.
                known = list(compress(known, in_threads(lambda each: each.checkpoint.is_intact(table.store), known)))
            else:
                require_some_success(plan, targets, known)
                if (version := commit(plan, targets)) is not None:
                    break
            latest = plan.table.latest()
            _require_same_inputs(table, latest, targets)
            plan = make_plan(latest, targets, known, retry=False)
        assert version is not None
        after = plan.table if version == plan.table.version else table.at(version)
        spent = [each.checkpoint.path for each in _spent(table, targets, known)]
        for udf in (target.udf for target in targets):
            spent += table.store.list(saved_calls.folder_of(udf.columns[0]))
            spent += scratch.spent_files(after, udf.columns[0])
        table.store.delete_all(spent)
        if plan.work:
            left = counted(sum(work.rows for work in plan.work), "row")
            say(f"Others kept writing to {table.name}, and {left} are still to do. Run the same command again.")
        for target, done in zip(targets, plan.done, strict=True):
            self.failed[target.udf.columns[0]] = sum(prior.failed for prior in done.values())
        return indices.repair(after, columns_of(targets))

    def _prepared(self, table: Snapshot, target: Target) -> Target:
        """Runs the stages that a UDF needs before it can compute any row, and binds their results to it."""
        udf, provenance = target.udf, target.provenance
        udf = (
            Groups(udf, self.where, self.lenient, self.timeout if self.executor.limit != 0 else None).as_lookup()
            if udf.by
            else udf
        )
        if udf.prepare is None:
            return target
        area = scratch.Scratch(table, udf.columns[0], provenance.fingerprint, provenance.reads)
        parameters = udf.prepare(area, self.executor_for([replace(target, udf=udf)]))
        return replace(target, udf=replace(udf, prepare=None).bind(**parameters))

    def _compute(self, plan: Plan, targets: list[Target], known: list[SpanResult]) -> None:
        """Runs the plan's work, and adds each result to `known`."""
        table, executor = plan.table, call_limits.limited_for(targets[0].udf, self.executor_for(targets))
        left = {work.name: chain(work, plan.parts[work.name]) for work in plan.work}
        total = sum(stop - start for _, gaps in left.values() for start, stop in gaps)
        # For Quintain's own kernels, a second thread's set-up would cost more than a single batch.
        share = max(total // executor.count(), BATCH_ROWS if executor.threads() else 0)
        queue: deque[Span] = deque()
        scale = scale_of(table)
        for work in large_first(plan.work):
            parts, gaps = left[work.name]
            queue += [span for start, stop in gaps for span in cut(work, start, stop, task_rows(work, share, scale))]
            queue += [] if gaps else [Span(work, 0, work.rows, parts)]
        first, executor = call_limits.divide(targets[0].udf, executor, len(queue))
        targets = [replace(targets[0], udf=first), *targets[1:]]
        # In this process, only an `async` call can be given up on.
        timeout = self.timeout if executor.limit != 0 or first.is_async else None
        takedowns = takedowns_for(table, [target.udf for target in targets])
        stage = BackfillStage(table.uri, table.version, BACKFILL_CHECKPOINTS, targets, self.lenient, timeout, takedowns)
        for span, checkpoint in stage.run(queue, executor, listed(columns_of(targets))):
            work, parts, result = span.work, left[span.work.name][0], SpanResult.of(checkpoint)
            if result.whole and _changes_nothing(work, result, targets):
                table.store.delete(checkpoint.path)
                continue
            known.append(result)
            if result.whole:
                continue
            parts.append(result)
            if result.stop < span.stop:  # out of time: the rest goes in pieces of the size that it managed
                queue += cut(work, result.stop, span.stop, result.stop - result.start)
            elif sum(part.stop - part.start for part in parts) == work.rows:
                queue.appendleft(Span(work, 0, work.rows, chain(work, parts)[0]))
        self.rows += total


def _spent(before: Snapshot, targets: list[Target], known: list[SpanResult]) -> list[SpanResult]:
    """Returns the results of these UDFs, and those of earlier versions of the UDFs that have just been replaced."""
    fingerprints = {target.provenance.fingerprint for target in targets}
    replaced = {column for target in targets for column in target.udf.columns if not target.previous(before, column)}
    return [
        each
        for each in known
        if all(result.fingerprint in fingerprints or replaced.issuperset(result.columns) for result in each.results)
    ]


def _require_same_inputs(first: Snapshot, latest: Snapshot, targets: list[Target]) -> None:
    for target in targets:
        reads = target.provenance.reads
        for column in set(reads) - {*columns_of(targets), *latest.schema.names}:
            raise QuintainError(
                f'Column "{column}" was dropped or renamed while the UDF {target.udf.name} was reading it. '
                "Bring it back and run the same command again."
            )
        if target.provenance.whole_table and Freshness(first).rows(reads) != Freshness(latest).rows(reads):
            raise Conflict(
                f"The rows of {first.name} changed during each of {RESTARTS} tries to compute {target.udf.columns[0]}, "
                "which depends on all of them. Run the same command again once the other writers have finished."
            )


def _changes_nothing(work: Work, result: SpanResult, targets: list[Target]) -> bool:
    """Whether a task only retried failed rows, in vain. Committing that would outdate other columns."""
    return all(
        computation.prior
        and not computation.prior.earlier
        and (computation.prior.where, computation.prior.failed)
        == (targets[computation.target].provenance.where, each.failed)
        for computation, each in zip(work.computations, result.results, strict=True)
    )
