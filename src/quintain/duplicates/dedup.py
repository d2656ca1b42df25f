"""`dedup`: hashes the texts, matches them, and writes the verdicts as `is_dup` and `dup_of`."""

import dataclasses
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import pyarrow as pa

from quintain import commands
from quintain.columns.chat.text_input import TextInput
from quintain.columns.flagged import Flagged, tally
from quintain.columns.hashes.exact import text_hash
from quintain.columns.hashes.signatures import signature
from quintain.columns.quality.quality import RULES, verdicts
from quintain.duplicates.ids import require_usable_ids
from quintain.duplicates.matching import SURVIVOR, Bands, Matching
from quintain.duplicates.rules import Order, Rules
from quintain.engine.backfill.backfill import backfill
from quintain.engine.backfill.targets import has_results, require_free_names
from quintain.engine.executors.executor import Executor
from quintain.engine.stages.chunks import Chunks
from quintain.engine.stages.scratch import Scratch
from quintain.engine.stages.shuffle import Lookup, Shuffle
from quintain.engine.udfs.udf import Udf, udf
from quintain.progress import say
from quintain.table import filters, numeric_text, roles
from quintain.table.freshness import Freshness
from quintain.table.provenance import ROW_ADDRESS, digest
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location

# In the details of near-duplicate flags. The first release's lack it, and may flag a very short text by chance.
_SHORT_TEXTS_CHECKED = {"short_texts": "checked"}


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
    keep: list[Order]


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

    Args:
        table: A Lance table's path or URI.
        near: Match texts that are similar, and not only those that are equal.
        threshold: With `near`, the least Jaccard similarity of two texts' word 5-grams; 0.75 by default.
        keep: Which row survives, such as "score DESC". Ties, and by default all, go to the first row. Numbers that
            are stored as text are sorted as numbers.
        by: A column, or several. Rows match only if they have the same values there.
        where: A SQL filter. Only these rows compete, and the others stay null.
        text_column: The column of text or of conversations.
        prefix: Put before the new columns' names.
        replace: As in `backfill`.
        workers: The most tasks to run at once; 0 runs them in this process.
        address: The Ray cluster to use.
        wait: The most seconds to wait for that cluster to have a worker.
    """
    began = time.monotonic()
    rules = Rules.parse(near, threshold, keep, by, text_column, prefix)
    snapshot = Snapshot(table)
    where = filters.checked(snapshot, where)
    planned = plan_dedup(snapshot, rules, where)
    planned.text.note_unread(snapshot)
    provenance = snapshot.provenance.get(planned.flags.columns[0])
    if near and provenance and any(roles.of(snapshot, column) == "verdict" for column in provenance.reads):
        # Flags that `prepare` made go on preferring the copies that pass the quality rules.
        as_prepared = plan_dedup(snapshot, rules, where, prefer_quality=True)
        if has_results(snapshot, as_prepared.flags) and has_results(snapshot, as_prepared.inputs[-1]):
            planned = as_prepared
    return run_dedup(snapshot, planned, workers, address, wait, began, replace)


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
        return table.at(
            backfill(
                table.name, udfs, where=where, replace=replace, timeout=0, workers=workers, address=address, wait=wait
            ).version
        )

    if is_from_first_release(table, flags) and is_from_first_release(after := compute(*planned.inputs), flags):
        say(
            f"Note: Quintain 0.1 made {flags.columns[0]}, which stays as it is. It could flag a very short "
            "text by chance, and keep a copy that the quality rules drop. To match again, repeat this command "
            "after: " + commands.shell("drop", table.name, *flags.columns)
        )
    else:
        after = compute(*planned.inputs, dataclasses.replace(flags, prepare=partial(_match, planned)))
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
    table: Snapshot, rules: Rules, where: str | None, prefer_quality: bool = False, pending: Sequence[pa.Field] = ()
) -> Dedup:
    """Plans a dedup. With `prefer_quality`, a copy that passes the quality rules always beats one that fails them.

    `pending` are columns that the table will have by the time that this runs.
    """
    text, prefix, near = TextInput.of(table, rules.text_column), rules.prefix, rules.threshold is not None
    hashes = [text_hash(text, prefix), *([signature(text, prefix)] if near else [])]
    media = [text.media_hash(prefix)] if text.has_media else []
    inputs = [dataclasses.replace(each, command=rules.command) for each in (*hashes, *media)]
    inputs += [verdicts(rules.text_column, "")] if prefer_quality else []
    id_type = table.field("id", "`dup_of` needs one to name rows by, and `quintain ingest` adds it.").type
    outputs = {f"{prefix}is_dup": pa.bool_(), f"{prefix}dup_of": id_type}
    columns = (*table.schema, *pending, *(output for each in inputs for output in each.outputs))
    rules.check({each.name: each.type for each in columns if each.name not in outputs})
    numbers = [column for column, _ in rules.keep if numeric_text.sorts_wrongly(table, [column], blanks=True)]
    keep = [Order(column, "descending", "ok") for column in RULES if prefer_quality]
    keep += [Order(column, direction, "number" if column in numbers else "value") for column, direction in rules.keep]
    by = [*rules.by, *(each.columns[0] for each in media)]
    # Other rows competing would give other verdicts, so here a new filter cannot just add to the old.
    identity = {"threshold": str(rules.threshold), "keep": str(rules.keep), "by": str(rules.by), "where": str(where)}
    if special := [(each.column, each.by) for each in keep if each.by != "value"]:
        identity["keep"] += str(special)
    role = {f"{prefix}is_dup": "flag", f"{prefix}dup_of": "duplicate_of"}
    flags = dataclasses.replace(
        udf(outputs, name="dedup", inputs=[ROW_ADDRESS], version=1, role=role)(_Flags),
        whole_table=(hashes[-1].columns[0], hashes[0].columns[0], "id", *(each.column for each in keep), *by),
        identity=identity,
        command=rules.command,
        details=_SHORT_TEXTS_CHECKED if near else {},
    )
    require_free_names(table, [flags])
    return Dedup(rules, where, text, inputs, flags, by, keep)


def is_from_first_release(table: Snapshot, flags: Udf) -> bool:
    """Whether these near-duplicate flags are current, as the first release made them."""
    provenance = table.provenance.get(flags.columns[0])
    older = provenance is not None and provenance.details != flags.details and has_results(table, flags)
    return older and not Freshness(table).gaps(flags.columns[0])


def _match(planned: Dedup, scratch: Scratch, executor: Executor) -> dict[str, Any]:
    for each in planned.keep:
        if each.by == "number":
            say(f'Note: column "{each.column}" holds numbers as text. They are sorted as numbers, and the rest last.')
    table, threshold, (compared, hash_column) = scratch.table, planned.rules.threshold, planned.flags.whole_table[:2]
    bands, chunks = None if threshold is None else Bands.at(threshold), Chunks.of(table)
    folder = scratch.open(digest(scratch.fingerprint, scratch.rows, str(bands), chunks.size))
    matching = Matching(chunks, compared, bands, planned.where, planned.by, planned.keep, planned.text)
    duplicates = matching.run(shuffle := Shuffle(table, chunks, folder, executor, "dedup"))
    require_usable_ids(shuffle, duplicates, hash_column, planned.where)
    return {"results": duplicates}
