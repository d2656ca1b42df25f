"""`refresh`: brings every outdated column up to date, from what its provenance records."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from quintain.columns.language import languages
from quintain.columns.quality.quality import verdicts
from quintain.columns.tokens.tokenize import encoding_with
from quintain.columns.tokens.tokenizer import Tokenizer, stored_path
from quintain.duplicates.dedup import plan_dedup
from quintain.duplicates.rules import Rules
from quintain.engine.backfill.backfill import backfill
from quintain.engine.backfill.targets import is_unchanged
from quintain.engine.udfs.loading import load_udfs
from quintain.engine.udfs.udf import Udf
from quintain.errors import QuintainError
from quintain.progress import listed
from quintain.table import filters, remedies
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot
from quintain.table.steps import Call, Step, steps_of
from quintain.table.store import Location


@dataclass(frozen=True)
class Refreshed:
    version: int
    # The columns of each pass over the table, in order; with `dry_run`, of those that a run would make at most.
    passes: list[list[str]]
    seconds: float


class _Cannot(Exception):
    """Says why a step cannot run."""


def refresh(
    table: Location,
    *udfs: Udf | str,
    base_url: str | None = None,
    dry_run: bool = False,
    timeout: float = 600,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Refreshed:
    """Bring every stale or incomplete column up to date, inputs first. Safe to kill and run again.

    If some cannot be, it does the others first, and then raises an error that says what each one needs.

    Args:
        table: A Lance table's path or URI.
        udfs: Your own UDFs, as for `backfill`. Code is never loaded from a place that only the table names.
        base_url: The server for the columns that `ask` made. Without it, no server is called.
        dry_run: List the work, and do none.
        timeout, workers, address, wait: As in `backfill`.
    """
    began, snapshot = time.monotonic(), Snapshot(table)
    freshness = Freshness(snapshot)
    own = {column: udf for udf in (load_udfs(udfs) if udfs else []) for column in udf.columns}
    work: dict[Step, Udf | Call] = {}
    outdated: set[str] = set()
    problems = {
        name: "Another tool added it. Drop it and add it again."
        for name in snapshot.schema.names
        if freshness.unmerged(name)
    }
    for step in steps_of(snapshot):
        reads, first = set(step.provenance.reads), step.columns[0]
        try:
            given = None if step.provenance.built_in else _users_udf(snapshot, step, own)
            has_changed = given and not is_unchanged(snapshot, given, step.where)
            if has_changed or reads & outdated or any(map(freshness.gaps, step.columns)):
                outdated.update(step.columns)
                if lost := freshness.lost_inputs(first) if step.provenance.keeps_without is None else []:
                    raise _Cannot(f'Its input "{lost[0]}" was dropped or renamed. Bring that back, or drop this too.')
                work[step] = given or _work_of(snapshot, step, base_url)
                if waiting := sorted(reads & problems.keys()):
                    del work[step]
                    raise _Cannot(f'It waits for "{waiting[0]}".')
        except _Cannot as reason:
            problems |= dict.fromkeys(step.columns, str(reason))

    passes = []
    for steps in _passes(work):
        before = snapshot.version
        if not dry_run:
            _run(snapshot, {step: work[step] for step in steps}, timeout, workers=workers, address=address, wait=wait)
            snapshot = snapshot.at(None)
        if dry_run or snapshot.version != before:
            passes.append([column for step in steps for column in step.columns])
    if problems:
        reasons = (
            f"{listed([c for c in problems if problems[c] == why])}: {why}" for why in dict.fromkeys(problems.values())
        )
        done = f"{'would be' if dry_run else 'are'} up to date now: {listed([c for each in passes for c in each])}"
        raise QuintainError(
            "\n".join(["Some columns cannot be refreshed.", *reasons, *[f"These {done}."] * bool(passes)])
        )
    return Refreshed(snapshot.version, passes, time.monotonic() - began)


def _users_udf(table: Snapshot, step: Step, own: dict[str, Udf]) -> Udf | None:
    """Finds the step's UDF among those that the user named, and binds the parameters that a program had bound."""
    if (udf := own.get(step.columns[0])) is None or is_unchanged(table, udf, step.where) or step.provenance.command:
        return udf
    if bound := step.bound():
        # The file's command would not give these parameters, so the column goes on recording the call.
        return udf.bind(**{**bound[1], **udf.parameters}).for_command(())
    if udf.parameters:
        return udf
    # With its defaults, it might silently give other values than the column has.
    if any(map(Freshness(table).gaps, step.columns)):
        raise _Cannot(
            f"Its UDF differs, or had parameters that are not recorded. Run: {step.provenance.remedy(table.name)}"
        )
    return None


def _work_of(table: Snapshot, step: Step, base_url: str | None) -> Udf | Call:
    """Returns a UDF for a step that can share a pass with others, and otherwise its command."""
    provenance = step.provenance
    if not provenance.built_in:
        place = provenance.file or (provenance.command[1].rpartition(":")[0] if provenance.command[1:] else None)
        raise _Cannot(f"Name the file of your UDF {provenance.udf}{f', which was {place}' if place else ''}.")
    if not (maker := remedies.maker_of(table, step.columns[0])) or not (call := Call.parse(maker.command)):
        raise _Cannot(f"No command makes it any more. Run: {remedies.update(table, step.columns[0])}")
    options = call.options
    text, prefix = options.get("text_column", "text"), options.get("prefix", "")
    if call.function in ("quality", "language"):
        return (verdicts if call.function == "quality" else languages)(text, prefix)
    if call.function == "tokenize" and not options.get("chat"):
        stored = Tokenizer.load(table.store, stored_path(provenance.details["tokenizer_digest"]))
        return encoding_with(table, replace(stored, name=provenance.details["tokenizer"]), text, prefix)
    if call.function == "dedup" and not provenance.whole_table:
        rules = Rules.parse(
            options.get("near", False),
            options.get("threshold"),
            options.get("keep"),
            options.get("by", ()),
            text,
            prefix,
        )
        if found := [each for each in plan_dedup(table, rules, None).inputs if step.columns[0] in each.columns]:
            return found[0]
    if call.function == "attach" and call.operands == ["SOURCE"]:
        raise _Cannot("It was attached from data in memory. Call `attach` again.")
    if call.function == "ask":
        if not base_url:
            raise _Cannot(
                f"It calls a server. To allow that, name one with --base-url. It was {options.get('base_url')}."
            )
        options = {**options, "base_url": base_url}
    places = call.operands if call.function in ("attach", "blocklist", "classify", "decontaminate") else []
    if any("://" in each and not each.startswith(("s3://", "hf://")) for each in [*places, options.get("model", "")]):
        raise _Cannot(
            f"It reads from a place that only the table names. Check that, and run: {maker.remedy(table.name)}"
        )
    return replace(
        call, options=options | ({"on_error": "null"} if maker.failed and call.function == "tokenize" else {})
    )


def _passes(work: dict[Step, Udf | Call]) -> Iterator[list[Step]]:
    """Puts UDFs with the same filter and needs into one pass, so that they read their inputs once."""

    def kind(step: Step) -> Any:
        each = work[step]
        return (step.provenance.where, bool(step.provenance.failed), each.resources) if isinstance(each, Udf) else step

    left = list(work)
    while left:
        pending = {column for step in left for column in step.columns}
        ready = [step for step in left if pending.isdisjoint(step.provenance.reads)]
        # Commands first: they may make further UDFs ready, which then share a pass with those that already are.
        first, steps = min(ready, key=lambda step: isinstance(work[step], Udf)), list[Step]()
        for step in left:
            made = {column for each in steps for column in each.columns}
            in_filter = filters.mentioned(filters.any_of(step.provenance.where), made)
            if kind(step) == kind(first) and pending.intersection(step.provenance.reads) <= made and not in_filter:
                steps.append(step)
        left = [step for step in left if step not in steps]
        yield steps


def _run(table: Snapshot, work: dict[Step, Udf | Call], timeout: float, **cluster: Any) -> None:
    step, first = next(iter(work.items()))
    udfs = [each for each in work.values() if isinstance(each, Udf)]
    on_error, limit = "null" if step.provenance.failed else "raise", 0 if all(udf.built_in for udf in udfs) else timeout
    if isinstance(first, Call) and not any(Freshness(table).gaps(column) for column in step.columns):
        return
    # One run would cover all of the filters, unless the UDF has changed.
    maker = remedies.maker_of(table, step.columns[0]) if isinstance(first, Call) else None
    for options in [{"where": each} for each in (maker or step.provenance).where] or [{}]:
        if isinstance(first, Call):
            function = getattr(import_module("quintain"), first.function)
            function(table.name, *first.operands, **first.options | options, **cluster)
        else:
            backfill(table.name, udfs, where=options.get("where"), on_error=on_error, timeout=limit, **cluster)
