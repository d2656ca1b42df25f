"""`refresh`: brings every outdated column up to date, from what its provenance records."""

import inspect
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Any

from quintain import private
from quintain.columns.language import languages
from quintain.columns.quality.quality import verdicts
from quintain.columns.tokens.tokenize import encoding_with, has_wrong_chat_tokens
from quintain.columns.tokens.tokenizer import Tokenizer, stored_path
from quintain.duplicates.dedup import plan_dedup, should_choose_again
from quintain.duplicates.rules import Rules
from quintain.engine.backfill.backfill import backfill
from quintain.engine.backfill.commit import start_watching
from quintain.engine.backfill.targets import is_unchanged
from quintain.engine.executors.executor import Executor
from quintain.engine.maintenance.returned import purge_returned
from quintain.engine.udfs.loading import load_udfs
from quintain.engine.udfs.udf import Udf
from quintain.errors import QuintainError
from quintain.progress import listed, say
from quintain.table import corpus, filters, indices, remedies, watched
from quintain.table.freshness import Freshness, IncompleteColumnError
from quintain.table.snapshot import Snapshot
from quintain.table.steps import Call, Step, inputs_first, steps_of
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
    cluster = {"workers": workers, "address": address, "wait": wait}
    own = {column: udf for udf in (load_udfs(udfs) if udfs else []) for column in udf.columns}
    passes: list[list[str]] = []
    problems: dict[str, str] = {}
    for step in steps_of(snapshot):
        call = _comparison(snapshot, step)
        if call and dry_run:
            say(f"A run would check whether the files behind {listed(step.columns)} have changed.")
        elif call:
            try:
                snapshot = _compare(snapshot, step, call, cluster)
            except QuintainError as error:
                problems |= dict.fromkeys(step.columns, f"Its files cannot be checked. {error}")
            if snapshot.provenance[step.columns[0]].fingerprint != step.provenance.fingerprint:
                passes.append(step.columns)

    if not dry_run:
        snapshot = purge_returned(snapshot, Executor(workers, address, wait=wait, written=(snapshot.uri,)))
    for is_second_round in (False, True):
        # A flag that the first round has updated may mark the copy that `dedup` kept.
        if is_second_round and (dry_run or not passes or not _has_better_survivors(snapshot, snapshot.provenance)):
            break
        work = _plan(snapshot, own, base_url, problems)
        left = list(_passes(snapshot, work))
        while left:
            steps, before = left.pop(0), snapshot
            if not dry_run:
                _run(snapshot, {step: work[step] for step in steps}, timeout, cluster)
                snapshot = snapshot.at(None)
            if dry_run or snapshot.version != before.version:
                passes.append([column for step in steps for column in step.columns])
            # The pass has met a purged text, and the loss of its row outdates columns such as `is_dup` again.
            if snapshot.dataset.count_rows() < before.dataset.count_rows():
                work = _plan(snapshot, own, base_url, problems)
                left = list(_passes(snapshot, work))
    if not dry_run:
        snapshot = indices.repair(snapshot).at(None)
    if complaints := _complaints(snapshot, problems):
        done = f"{'would be' if dry_run else 'are'} up to date now: {listed([c for each in passes for c in each])}"
        raise QuintainError("\n".join([*complaints, f"These {done}."] if passes else complaints))
    return Refreshed(snapshot.version, passes, time.monotonic() - began)


def _has_better_survivors(table: Snapshot, columns: Iterable[str]) -> bool:
    """Whether `dedup` made one of these columns, and would now keep other copies."""
    return any(should_choose_again(table, column) for column in columns if table.provenance[column].udf == "dedup")


def _needs_work(freshness: Freshness, step: Step) -> bool:
    if any(map(freshness.gaps, step.columns)) or _has_better_survivors(freshness.table, step.columns):
        return True
    return has_wrong_chat_tokens(freshness.table, step.columns[0])


def _complaints(table: Snapshot, problems: dict[str, str]) -> list[str]:
    lines = ["Some columns cannot be refreshed."] if problems else []
    for why in dict.fromkeys(problems.values()):
        lines.append(f"{listed([column for column in problems if problems[column] == why])}: {why}")
    if corpus.parent_state(table) == "behind":
        remedy = private.scrub(corpus.parent_remedy(table))
        lines.append(f"{table.name} is behind its parent table. Refresh it again after you run: {remedy}")
    return lines


def _comparison(table: Snapshot, step: Step) -> Call | None:
    """Returns the command of a step whose files release 0.2 did not record, if they are here to compare with."""
    provenance = step.provenance
    call = Call.parse(provenance.command) if provenance.built_in and not provenance.watched else None
    if not call or not (places := _places(call)) or not all(map(watched.can_watch, places)):
        return None
    if remedies.maker_of(table, step.columns[0]) != provenance or any(map(Freshness(table).gaps, step.columns)):
        return None
    return call if all(watched.contents_of(table, place) for place in places) else None


def _compare(table: Snapshot, step: Step, call: Call, cluster: dict[str, Any]) -> Snapshot:
    """Runs such a command, which computes only if its files have changed. From then on, the files are watched."""
    _run_under(step.provenance.covered, table, {step: call}, 0, cluster)
    table = table.at(None)
    if not table.provenance[step.columns[0]].watched:
        start_watching(table, step.columns, _places(call))
    return table.at(None)


def _places(call: Call) -> list[str]:
    """Lists the files and models that a command reads."""
    if call.function == "embed":
        return [call.options.get("model", "")]
    return call.operands if call.function in ("attach", "blocklist", "classify", "decontaminate") else []


def _plan(
    table: Snapshot, own: dict[str, Udf], base_url: str | None, problems: dict[str, str]
) -> dict[Step, Udf | Call]:
    """Returns the work for each outdated step, inputs first, and adds to `problems` the columns that cannot be done."""
    freshness = Freshness(table)
    for name in filter(freshness.unmerged, table.schema.names):
        problems[name] = "Another tool added it. Drop it and add it again."
    work: dict[Step, Udf | Call] = {}
    outdated: set[str] = set()
    for step in inputs_first([_with_newer_text(freshness, step) for step in steps_of(table)]):
        reads, first = set(step.provenance.reads), step.columns[0]
        try:
            given = None if step.provenance.built_in else _users_udf(table, step, own)
            has_changed = given and not is_unchanged(table, given, step.where)
            if has_changed or reads & outdated or _needs_work(freshness, step):
                outdated.update(step.columns)
                if lost := freshness.lost_inputs(first) if step.provenance.keeps_without is None else []:
                    raise _Cannot(f'Its input "{lost[0]}" was dropped or renamed. Bring that back, or drop this too.')
                found = given or _work_of(table, step, base_url)
                if waiting := sorted(reads & problems.keys()):
                    raise _Cannot(f'It waits for "{waiting[0]}".')
                work[step] = found
        except _Cannot as reason:
            problems |= dict.fromkeys(step.columns, str(reason))
    return work


def _with_newer_text(freshness: Freshness, step: Step) -> Step:
    """Has tokens that are older than the edit of their text wait for that edit, and for what its filter reads."""
    if not (edit := freshness.newer_text(step.columns[0])):
        return step
    reads = [edit, *step.provenance.reads, *freshness.table.provenance[edit].reads]
    return replace(step, provenance=replace(step.provenance, reads=reads))


def _users_udf(table: Snapshot, step: Step, own: dict[str, Udf]) -> Udf | None:
    """Finds the step's UDF among those that the user named, and binds the parameters that a program had bound."""
    if (udf := own.get(step.columns[0])) is None or is_unchanged(table, udf, step.where) or step.provenance.command:
        return udf
    if bound := step.bound(with_paths=True):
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
    if call.function == "quality":
        return verdicts(text, prefix)
    if call.function == "language":
        return languages(table, text, prefix)
    if call.function == "tokenize" and not options.get("chat"):
        stored = Tokenizer.load(table.store, stored_path(provenance.details["tokenizer_digest"]))
        tokenizer = replace(stored, name=provenance.details["tokenizer"])
        if Freshness(table).newer_text(step.columns[0]):
            return encoding_with(table, tokenizer, None, prefix)
        # The tokens stay with their text, also if it has an edit whose filter needs these very tokens.
        return encoding_with(table, tokenizer, provenance.reads[0], prefix).for_command(tuple(provenance.command))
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
        if private.HIDDEN in str(options.get("extra_body")):
            remedy = maker.remedy(table.name)
            raise _Cannot(f"Its --extra-body had a secret, which is not recorded. Fill that in, and run: {remedy}")
    if any(private.HIDDEN in place for place in _places(call)):
        raise _Cannot(
            f"Its source had a secret, which is not recorded. Fill that in, and run: {maker.remedy(table.name)}"
        )
    if any("://" in place and not place.startswith(("s3://", "hf://")) for place in _places(call)):
        raise _Cannot(
            f"It reads from a place that only the table names. Check that, and run: {maker.remedy(table.name)}"
        )
    return replace(
        call, options=options | ({"on_error": "null"} if maker.failed and call.function == "tokenize" else {})
    )


def _passes(table: Snapshot, work: dict[Step, Udf | Call]) -> Iterator[list[Step]]:
    """Puts UDFs with the same filter and needs into one pass, so that they read their inputs once."""
    freshness = Freshness(table)

    def kind(step: Step) -> Any:
        udf, provenance = work[step], step.provenance
        if not isinstance(udf, Udf):
            return step
        return provenance.where, freshness.edit_filters(step.columns[0]), bool(provenance.failed), udf.resources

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


def _run(table: Snapshot, work: dict[Step, Udf | Call], timeout: float, cluster: dict[str, Any]) -> None:
    step, first = next(iter(work.items()))
    freshness = Freshness(table)
    if isinstance(first, Call) and not _needs_work(freshness, step):
        return
    maker = remedies.maker_of(table, step.columns[0]) if isinstance(first, Call) else None
    provenance = maker or step.provenance
    try:
        _run_under(provenance.covered, table, work, timeout, cluster)
    except IncompleteColumnError:
        # The step may follow from the tokens of an edit that covers only some of the step's rows.
        narrowed = remedies.filters_within(provenance.where, freshness.edit_filters(provenance.outputs[0]))
        if narrowed == provenance.where:
            raise
        where = replace(provenance, where=narrowed).covered
        say(f"{listed([c for each in work for c in each.columns])}: like the edited text, only for rows where {where}.")
        _run_under(where, table, work, timeout, cluster | {"replace": True})


def _run_under(
    where: str | None, table: Snapshot, work: dict[Step, Udf | Call], timeout: float, options: dict[str, Any]
) -> None:
    step, first = next(iter(work.items()))
    if isinstance(first, Call):
        # Only the step itself: `refresh` has `dedup` choose again, and then updates what follows from it.
        function = inspect.unwrap(getattr(import_module("quintain"), first.function))
        function(table.name, *first.operands, **first.options | ({"where": where} if where else {}), **options)
        return
    udfs = [each for each in work.values() if isinstance(each, Udf)]
    on_error, limit = "null" if step.provenance.failed else "raise", 0 if all(udf.built_in for udf in udfs) else timeout
    backfill(table.name, udfs, where=where, on_error=on_error, timeout=limit, **options)
