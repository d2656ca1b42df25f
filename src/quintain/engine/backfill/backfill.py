"""`backfill`: plan, run what is missing, and commit, again if the table changed meanwhile."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import compress

import pyarrow as pa

from quintain.engine.backfill import checkpoints, preview
from quintain.engine.backfill.checkpoints import Checkpoint
from quintain.engine.backfill.commit import commit
from quintain.engine.backfill.plan import Plan, Work, make_plan
from quintain.engine.backfill.spans import Span, chain, cut, large_first, task_rows
from quintain.engine.backfill.targets import Target, targets_for
from quintain.engine.backfill.task import Task
from quintain.engine.executors.resources import Resources
from quintain.engine.executors.workers import Workers
from quintain.engine.udfs.loading import load_udfs
from quintain.engine.udfs.udf import Udf
from quintain.errors import QuintainError, require_at_least, require_choice
from quintain.progress import Progress, counted, listed, say
from quintain.table import filters
from quintain.table.freshness import Freshness
from quintain.table.revision import attempts, storage_version
from quintain.table.rows import BATCH_ROWS
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, in_threads

# How often to catch up with other writers before committing what there is.
_ROUNDS = 4


class TableChanged(Exception):
    """The rows that a whole-table UDF was built from are no longer the table's."""


@dataclass(frozen=True)
class Backfilled:
    columns: list[str]
    # The table version that has them.
    version: int
    # Rows that this run went through; with `dry_run` or `sample`, those that it would.
    rows: int
    # Rows that are null because a UDF failed on them.
    failed: int
    seconds: float
    sample: pa.Table | None = None


def backfill(
    table: Location,
    *udfs: Udf | str | Iterable[Udf | str],
    where: str | None = None,
    on_error: str = "raise",
    timeout: float = 600,
    dry_run: bool = False,
    sample: int | None = None,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Backfilled:
    """Compute the UDFs' columns wherever they are missing or stale. Safe to kill and run again.

    Args:
        table: A Lance table's path or URI.
        udfs: UDFs, or where to find them: "FILE.py", "FILE.py:NAME" or "MODULE:NAME".
        where: A SQL filter. Other rows stay null, and the column remembers that.
        on_error: "raise" stops at a row on which a UDF fails; "null" records the row and goes on.
        timeout: The seconds after which one call of a UDF counts as hung; 0 for no limit.
        dry_run: Say what would run and why, and write nothing.
        sample: Run on this many rows, estimate the time for all, and write nothing.
        workers: The most tasks to run at once; 0 runs them in this process.
        address: The Ray cluster to use.
        wait: The seconds to wait for a node that has the resources that the UDFs ask for.
    """
    began = time.monotonic()
    require_choice("on_error policy", on_error, ["raise", "null"])
    require_at_least(0, timeout=timeout)
    require_at_least(1, sample=sample)
    snapshot = Snapshot(table)
    targets = targets_for(snapshot, load_udfs(udfs), where)
    where = filters.checked(snapshot, where)
    with filters.translate_errors(snapshot, where):
        if where and not snapshot.dataset.to_table([], where, limit=1, with_row_address=True).num_rows:
            raise QuintainError(f'The filter "{where}" matches no row of {snapshot.name}. Loosen it.')
    asked = [target.udf.resources for target in targets]
    resources = Resources(max(r.cpus for r in asked), max(r.gpus for r in asked), sum(r.memory for r in asked))
    pool = Workers(workers, address, resources, wait, written=() if sample else (snapshot.uri,), read=(snapshot.uri,))
    pool = replace(pool, users_udfs=not all(target.udf.built_in for target in targets))
    task = Task(snapshot.uri, targets, on_error == "null", None if workers == 0 else timeout)
    if not dry_run and not sample:
        return run(snapshot, task, pool, began)
    plan, _ = _first_plan(snapshot, targets)
    rows = preview.describe(plan, targets)
    tried = preview.try_sample(plan, task, pool, sample, where, rows) if sample else None
    return Backfilled(_columns(targets), snapshot.version, rows, 0, time.monotonic() - began, tried)


def _columns(targets: list[Target]) -> list[str]:
    return [column for target in targets for column in target.udf.columns]


def _first_plan(table: Snapshot, targets: list[Target]) -> tuple[Plan, list[Checkpoint]]:
    storage_version(table)
    known = [each for each in checkpoints.load(table.store) if each.columns.intersection(_columns(targets))]
    return make_plan(table, targets, known, retry=True), known


def run(table: Snapshot, task: Task, pool: Workers, began: float) -> Backfilled:
    """Bring the columns of `task.recipes` up to date, starting from this version of the table."""
    targets = task.targets
    plan, known = _first_plan(table, targets)
    for line in preview.reasons(plan, targets):
        say(line)
    rows, rounds, version = 0, 0, None
    for _ in attempts(table.name):
        if plan.work and rounds < _ROUNDS:
            rounds += 1
            rows += _compute(plan, task, pool, known)
            # A long run gives Lance's clean-up, or anyone else, time to remove uncommitted files.
            known = list(compress(known, in_threads(lambda each: each.is_intact(table.store), known)))
        elif (version := commit(plan, targets)) is not None:
            break
        latest = plan.table.latest()
        _require_same_inputs(table, latest, targets)
        plan = make_plan(latest, targets, known, retry=False)
    assert version is not None
    checkpoints.discard(table.store, _spent(table, targets, known))
    if plan.work:
        left = counted(sum(work.rows for work in plan.work), "row")
        say(f"Others kept writing to {table.name}, and {left} are still to do. Run the same command again.")
    failed = sum(prior.failed for done in plan.done for prior in done.values())
    return Backfilled(_columns(targets), version, rows, failed, time.monotonic() - began)


def _spent(before: Snapshot, targets: list[Target], known: list[Checkpoint]) -> list[Checkpoint]:
    """The checkpoints of these UDFs, and those that earlier drafts left of the columns that they have made anew."""
    fingerprints = {target.provenance.fingerprint for target in targets}
    anew = {column for target in targets for column in target.udf.columns if not target.previous(before, column)}
    return [
        each
        for each in known
        if all(result.fingerprint in fingerprints or anew.issuperset(result.columns) for result in each.results)
    ]


def _require_same_inputs(first: Snapshot, latest: Snapshot, targets: list[Target]) -> None:
    for target in targets:
        for column in set(target.provenance.reads) - {*_columns(targets), *latest.schema.names}:
            raise QuintainError(
                f'Column "{column}" was dropped or renamed while the UDF {target.udf.name} was reading it. '
                "Bring it back and run the same command again."
            )
        if target.provenance.whole_table and Freshness(first).rows(target.provenance) != Freshness(latest).rows(
            target.provenance
        ):
            raise TableChanged


def _compute(plan: Plan, task: Task, pool: Workers, known: list[Checkpoint]) -> int:
    """Run the plan's work, adding each checkpoint to `known`. Returns how many rows that went through."""
    left = {work.name: chain(work, plan.parts[work.name]) for work in plan.work}
    total = sum(stop - start for _, gaps in left.values() for start, stop in gaps)
    # For Quintain's own kernels, a second thread's set-up would cost more than a single batch.
    share = max(total // pool.count(), BATCH_ROWS if pool.threads() else 0)
    queue: deque[Span] = deque()
    for work in large_first(plan.work):
        parts, gaps = left[work.name]
        queue += [span for start, stop in gaps for span in cut(work, start, stop, task_rows(work, share))]
        queue += [] if gaps else [Span(work, 0, work.rows, parts)]
    with Progress(listed(_columns(task.targets)), total, "rows") as progress:
        for span, checkpoint in pool.run(task, queue, lambda span: replace(span, isolated=True)):
            work, parts = span.work, left[span.work.name][0]
            progress.advance(0 if span.parts else checkpoint.stop - checkpoint.start)
            if checkpoint.whole and _changes_nothing(work, checkpoint, task.targets):
                checkpoints.discard(plan.table.store, [checkpoint])
                continue
            known.append(checkpoint)
            if checkpoint.whole:
                continue
            parts.append(checkpoint)
            if checkpoint.stop < span.stop:  # out of time: the rest goes in pieces of the size that it managed
                queue += cut(work, checkpoint.stop, span.stop, checkpoint.stop - checkpoint.start)
            elif sum(part.stop - part.start for part in parts) == work.rows:
                queue.appendleft(Span(work, 0, work.rows, chain(work, parts)[0]))
    return total


def _changes_nothing(work: Work, checkpoint: Checkpoint, targets: list[Target]) -> bool:
    """Whether it only retried failed rows, in vain. Committing that would outdate other columns."""
    return all(
        computation.prior
        and (computation.prior.where, computation.prior.failed)
        == (targets[computation.target].provenance.where, result.failed)
        for computation, result in zip(work.computations, checkpoint.results, strict=True)
    )
