"""`dedup`: hashes the texts, matches them, and writes the verdicts as `is_dup` and `dup_of`."""

import dataclasses
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from quintain.columns.chat.text_input import TextInput
from quintain.columns.flagged import Flagged, tally
from quintain.columns.hashes.exact import text_hash
from quintain.columns.hashes.signatures import signature
from quintain.columns.quality.quality import RULES, verdicts
from quintain.duplicates.ids import require_usable_ids
from quintain.duplicates.matching import SURVIVOR, Bands, Matching
from quintain.duplicates.preferences import has_better_survivor, preferences
from quintain.duplicates.reruns import discard_other_choices, mark_stale
from quintain.duplicates.rules import Order, Rules
from quintain.engine.backfill.backfill import backfill
from quintain.engine.backfill.targets import has_results, require_free_names
from quintain.engine.executors.executor import Executor
from quintain.engine.stages.chunks import Chunks
from quintain.engine.stages.scratch import Scratch
from quintain.engine.stages.shuffle import Lookup, Shuffle
from quintain.engine.udfs.fingerprint import ingredients
from quintain.engine.udfs.udf import Udf, udf
from quintain.progress import say
from quintain.table import filters, numeric_text, roles
from quintain.table.freshness import Freshness
from quintain.table.provenance import ROW_ADDRESS, digest
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location

# In the details of near-duplicate flags. The first release's lack it, and may flag a very short text by chance.
_SHORT_TEXTS_CHECKED = {"short_texts": "checked"}
# In the details too: the flags and verdicts that had a say in the choice of survivors, without being inputs.
PREFERRED = "preferred_by"


@dataclass(frozen=True)
class Dedup:
    """The plan for one `dedup` of one table."""

    rules: Rules
    where: str | None
    text: TextInput
    # The UDFs whose columns it reads, and its own.
    inputs: list[Udf]
    flags: Udf
    by: list[str]
    # The user's order, and the verdicts that are computed along with the flags.
    keep: list[Order]
    verdicts: list[str]

    def order(self, table: Snapshot) -> list[Order]:
        """Returns the order in which copies compete: by flags, then by verdicts, and then as the user asks."""
        return [*preferences(table, [key.column for key in self.keep], self.verdicts), *self.keep]

    def preferred(self, table: Snapshot) -> list[str]:
        """Names the columns of that order that are no inputs of the flags."""
        return [key.column for key in self.order(table) if key.column not in self.flags.whole_table]


def dedup(
    table: Location,
    *,
    near: bool = False,
    threshold: float | None = None,
    keep: str | None = None,
    by: Sequence[str] = (),
    where: str | None = None,
    replace: bool = False,
    text_column: str = "text",
    prefix: str = "",
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Flagged:
    """Flag repeated texts with `is_dup`, and name the row that survives in their place, by its `id`, in `dup_of`.

    Also writes `text_hash` and `n_chars`, and with `near`, `minhash`. Nothing is deleted. A null is no duplicate.
    Among copies, one that no flag marks survives, and among those one that passes the table's verdicts. A rerun keeps
    `near` and the threshold, and keeps `keep` and `by` unless it is given either.

    Args:
        table: A Lance table's path or URI.
        near: Match texts that are similar, and not only those that are equal.
        threshold: With `near`, the least Jaccard similarity of two texts' word 5-grams; 0.75 by default.
        keep: Which of the best copies survives, such as "score DESC". Ties go to the first row. Numbers that
            are stored as text are sorted as numbers.
        by: A column, or several. Rows match only if they have the same values there.
        where: A SQL filter. Only these rows compete, and the others stay null.
        text_column: The column of text or of conversations.
        prefix: Put before the new columns' names.
        replace: Forget the options of the earlier run, and otherwise as in `backfill`.
        workers: The most tasks to run at once; 0 runs them in this process.
        address: The Ray cluster to use.
        wait: The most seconds to wait for that cluster to have a worker.
    """
    began = time.monotonic()
    snapshot = Snapshot(table)
    earlier = None if replace else Rules.recorded(snapshot, f"{prefix}is_dup")
    was_near = earlier is not None and earlier.threshold is not None
    asked = Rules.parse(near or (was_near and threshold is not None), threshold, keep, by, text_column, prefix)
    rules = with_earlier_options(asked, earlier, threshold is not None)
    where = filters.checked(snapshot, where)
    planned = plan_dedup(snapshot, rules, where)
    planned.text.note_unread(snapshot)
    provenance = snapshot.provenance.get(planned.flags.columns[0])
    if rules.threshold and provenance and any(roles.of(snapshot, column) == "verdict" for column in provenance.reads):
        # Flags that `prepare` made go on having the quality verdicts computed for new rows.
        as_prepared = plan_dedup(snapshot, rules, where, with_quality=True)
        if has_results(snapshot, as_prepared.flags) and has_results(snapshot, as_prepared.inputs[-1]):
            planned = as_prepared
    return run_dedup(snapshot, planned, workers, address, wait, began, replace)


def with_earlier_options(asked: Rules, earlier: Rules | None, has_threshold: bool) -> Rules:
    rules = asked.added_to(earlier, has_threshold)
    if rules != asked:
        options = shlex.join(rules.command[1:])
        say(f"Keeping the options that {rules.prefix}is_dup has: {options}. `quintain dedup --replace` drops them.")
    return rules


def should_choose_again(table: Snapshot, flag: str) -> bool:
    """Whether `dedup` made this column, and would now keep other rows though the column is current."""
    if (rules := Rules.recorded(table, flag)) is None or flag != f"{rules.prefix}is_dup":
        return False
    if Freshness(table).gaps(flag) or f"{rules.prefix}dup_of" not in table.provenance:
        return False
    return _is_outdone(table, plan_dedup(table, rules, None))


def _is_outdone(table: Snapshot, planned: Dedup) -> bool:
    """Whether the stored flags ignore the rows' images, or mark a row that now beats its survivor."""
    flag, survivor = planned.flags.columns
    provenance, order = table.provenance[flag], planned.order(table)
    if not set(planned.by) <= set(provenance.reads):
        return True
    was_chosen_by_inputs = PREFERRED not in provenance.details and {key.column for key in order} <= {*provenance.reads}
    return not was_chosen_by_inputs and has_better_survivor(table, flag, survivor, order)


def _has_same_inputs(table: Snapshot, planned: Dedup) -> bool:
    """Whether the table has flags that were made by these rules, from the rows and columns that it has now."""
    flag, freshness = planned.flags.columns[0], Freshness(table)
    if Rules.recorded(table, flag) != planned.rules or planned.flags.columns[1] not in table.provenance:
        return False
    provenance = table.provenance[flag]
    if provenance.where != ([planned.where] if planned.where else []):
        return False
    # The first release sorted numbers that are stored as text as text, so its order was another.
    if provenance.ingredients.get("parameter keep") != ingredients(planned.flags)["parameter keep"] and any(
        key.by == "number" for key in planned.keep
    ):
        return False
    return all(freshness.follows_from_inputs(fragment, flag) for fragment in table.fragments)


def run_dedup(
    table: Snapshot,
    planned: Dedup,
    workers: int | None,
    address: str | None,
    wait: float,
    began: float,
    replace: bool = False,
) -> Flagged:
    where, flags, near = planned.where, planned.flags, planned.rules.threshold is not None

    def compute(*udfs: Udf) -> Snapshot:
        backfill(table.name, udfs, where=where, replace=replace, timeout=0, workers=workers, address=address, wait=wait)
        return table.latest()

    after, is_settled = table, False
    if _has_same_inputs(table, planned) and _has_same_inputs(after := compute(*planned.inputs), planned):
        freshness = Freshness(after)
        freshness.require_complete(after.provenance[flags.columns[0]].reads, where)
        is_settled = not any(map(freshness.gaps, flags.columns)) and not _is_outdone(after, planned)
        if not is_settled:
            after = mark_stale(after, flags.columns)
    if not is_settled:
        preferred = planned.preferred(after)
        discard_other_choices(after, flags.columns[0], Freshness(after).rows(preferred) if preferred else None)
        details = {**flags.details, **({PREFERRED: preferred} if preferred else {})}
        after = compute(*planned.inputs, dataclasses.replace(flags, details=details, prepare=partial(_match, planned)))
    flag, chars = filters.name(flags.columns[0]), planned.inputs[0].columns[1]
    batches = after.dataset.to_batches([chars], filters.narrowed(where, flag), batch_size=65_536)
    reasons = tally((pa.repeat("near duplicate" if near else "duplicate", len(each)), each[chars]) for each in batches)
    rows, flagged = after.dataset.count_rows(where), sum(reason.documents for reason in reasons)
    kept = filters.narrowed(where, f"NOT {flag}")
    return Flagged(after.version, rows, flagged, reasons, kept, time.monotonic() - began)


class _Flags(Lookup):
    def __call__(self, addresses: pa.Array) -> tuple[pa.Array, pa.Array]:
        survivors = self.find(addresses)[SURVIVOR]
        return survivors.is_valid(), survivors


def plan_dedup(
    table: Snapshot, rules: Rules, where: str | None, with_quality: bool = False, pending: Sequence[pa.Field] = ()
) -> Dedup:
    """Plans a dedup. With `with_quality`, the quality verdicts are computed first, as inputs of the flags.

    `pending` are columns that the table will have by the time that this runs.
    """
    text, prefix, near = TextInput.of(table, rules.text_column), rules.prefix, rules.threshold is not None
    hashes = [text_hash(text, prefix), *([signature(text, prefix)] if near else [])]
    media = [text.media_hash(prefix)] if text.has_media else []
    inputs = [dataclasses.replace(each, command=rules.command) for each in (*hashes, *media)]
    inputs += [verdicts(rules.text_column, "")] if with_quality else []
    id_type = table.field("id", "`dup_of` needs one to name rows by, and `quintain ingest` adds it.").type
    outputs = {f"{prefix}is_dup": pa.bool_(), f"{prefix}dup_of": id_type}
    columns = (*table.schema, *pending, *(output for each in inputs for output in each.outputs))
    rules.check({each.name: each.type for each in columns if each.name not in outputs})
    numbers = [column for column, _ in rules.keep if numeric_text.sorts_wrongly(table, [column], blanks=True)]
    judged = list(RULES) if with_quality else []
    keep = [Order(column, direction, "number" if column in numbers else "value") for column, direction in rules.keep]
    by = [*rules.by, *(each.columns[0] for each in media)]
    # Other rows competing would give other verdicts, so here a new filter cannot just add to the old.
    identity = {"threshold": str(rules.threshold), "keep": str(rules.keep), "by": str(rules.by), "where": str(where)}
    special = [*((column, "ok") for column in judged), *((key.column, key.by) for key in keep if key.by != "value")]
    if special:
        identity["keep"] += str(special)
    role = {f"{prefix}is_dup": "flag", f"{prefix}dup_of": "duplicate_of"}
    flags = dataclasses.replace(
        udf(outputs, name="dedup", inputs=[ROW_ADDRESS], version=1, role=role)(_Flags),
        whole_table=(hashes[-1].columns[0], hashes[0].columns[0], "id", *judged, *(key.column for key in keep), *by),
        identity=identity,
        command=rules.command,
        details=_SHORT_TEXTS_CHECKED if near else {},
    )
    require_free_names(table, [flags])
    return Dedup(
        rules, where, text, inputs, flags, by, keep, [column for column in judged if column not in dict(rules.keep)]
    )


def _match(planned: Dedup, scratch: Scratch, executor: Executor) -> dict[str, Any]:
    for each in planned.keep:
        if each.by == "number":
            say(f'Note: column "{each.column}" holds numbers as text. They are sorted as numbers, and the rest last.')
    table, threshold, (compared, hash_column) = scratch.table, planned.rules.threshold, planned.flags.whole_table[:2]
    bands, chunks = None if threshold is None else Bands.at(threshold), Chunks.of(table)
    preferred = [Freshness(table).rows([column]) for column in planned.preferred(table)]
    folder = scratch.open(digest(scratch.fingerprint, scratch.rows, str(bands), chunks.size, *preferred))
    matching = Matching(chunks, compared, bands, planned.where, planned.by, planned.order(table), planned.text)
    duplicates = matching.run(shuffle := Shuffle(table, chunks, folder, executor, "dedup"))
    require_usable_ids(shuffle, duplicates, hash_column, planned.where)
    return {"results": duplicates}
