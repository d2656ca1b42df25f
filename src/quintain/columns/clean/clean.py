"""`clean`: counts repeated lines if asked to, and writes each text without its boilerplate and addresses."""

import dataclasses
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain import commands
from quintain.columns.clean import pii
from quintain.columns.clean.lines import Lines, line_hashes
from quintain.columns.clean.repeated_lines import CommonLines, load_common
from quintain.columns.clean.repeated_spans import SPANS, RepeatedSpans, without_spans
from quintain.engine.backfill.backfill import backfill
from quintain.engine.backfill.targets import has_results
from quintain.engine.executors.executor import Executor
from quintain.engine.stages.scratch import Scratch
from quintain.engine.stages.shuffle import Lookup, RowResults
from quintain.engine.stages.spills import Spill
from quintain.engine.udfs.udf import Udf, udf
from quintain.errors import QuintainError, require_at_least
from quintain.progress import say
from quintain.table import filters
from quintain.table.provenance import ROW_ADDRESS
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location

_COUNTS = ("removed_c4_lines", "removed_repeated_lines", "replaced_emails", "replaced_ips")


@dataclass(frozen=True)
class Cleaned:
    version: int
    rows: int
    # By the column that counts them: how many lines or addresses went, and from how many documents.
    removed: dict[str, tuple[int, int]]
    # The documents that had text, and have none left.
    emptied: int
    seconds: float


class _Cleaner:
    def __init__(
        self,
        c4: bool,
        emails: bool,
        ips: bool,
        crlf: bool = True,
        common: tuple[str, list[Spill]] | None = None,
        spans: RowResults | None = None,
    ) -> None:
        self._c4, self._emails, self._ips, self._crlf = c4, emails, ips, crlf
        self._common = load_common(*common) if common else np.empty(0, np.uint64)
        self._spans = spans and Lookup(spans)

    def __call__(self, texts: pa.Array, *addresses: pa.Array) -> tuple[pa.Array, ...]:
        if not self._spans:
            return self._by_line(texts)
        shorter = pc.if_else(texts.is_valid(), without_spans(texts, self._spans.find(*addresses)[SPANS]), None)
        return (*self._by_line(shorter), pc.subtract(pc.utf8_length(texts), pc.utf8_length(shorter)).fill_null(0))

    def _by_line(self, texts: pa.Array) -> tuple[pa.Array, ...]:
        lines = Lines.of(texts)
        aside = repeated = emails = ips = np.zeros(len(lines.values), bool)
        if self._c4:
            aside = lines.set_aside_by_c4()
        if len(self._common):
            hashes = lines.hashes()
            repeated = ~aside & (self._common.take(np.searchsorted(self._common, hashes), mode="clip") == hashes)
        kept, values = ~aside & ~repeated, lines.values
        if self._crlf:
            values = pc.ascii_rtrim(values, "\r")
        if self._emails:
            values, emails = pii.without_emails(values)
        if self._ips:
            values, ips = pii.without_ips(values)
        cleaned = pc.if_else(texts.is_valid(), dataclasses.replace(lines, values=values).join(kept), None)
        counts = aside & ~lines.blank(), repeated, emails * kept, ips * kept
        return (cleaned, *(pa.array(np.diff(lines.running(each))) for each in counts))


def clean(
    table: Location,
    *,
    c4: bool = True,
    repeated_lines: int | None = None,
    repeated_spans: int | None = None,
    emails: bool = True,
    ips: bool = True,
    crlf: bool | None = None,
    text_column: str = "text",
    prefix: str = "",
    where: str | None = None,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Cleaned:
    """Write `clean_text`, and columns that count what it lacks. The text itself is left alone.

    Args:
        table: A Lance table's path or URI.
        c4: Remove the lines that C4's rules set aside.
        repeated_lines: Remove the lines that at least so many different documents have, such as menus and footers.
        repeated_spans: Cut the passages of at least so many words, such as 50, that occur earlier in the table.
        emails, ips: Replace email addresses and public IP addresses. This is not full anonymisation.
        crlf: Turn CRLF into LF. It is on by default, except to carry on a column that was made without it.
        text_column: The column to read.
        prefix: Put before the new columns' names.
        where: A SQL filter. Other rows stay null, and their lines are not counted.
        replace: As in `backfill`.
        workers: The most tasks to run at once; 0 runs them in this process.
        address: The Ray cluster to use.
        wait: The most seconds to wait for that cluster to have a worker.
    """
    began = time.monotonic()
    require_at_least(2, repeated_lines=repeated_lines, repeated_spans=repeated_spans)
    parts = {"c4": bool(c4), "emails": bool(emails), "ips": bool(ips)}
    if not any(parts.values()) and not (repeated_lines or repeated_spans or crlf):
        raise QuintainError("Every part of clean is turned off, so there is nothing to do. Turn one on.")
    snapshot = Snapshot(table)
    snapshot.require_text(text_column)
    where = filters.checked(snapshot, where)
    outputs = {f"{prefix}clean_text": pa.string()} | {prefix + name: pa.int32() for name in _COUNTS}
    outputs |= {f"{prefix}removed_span_chars": pa.int32()} if repeated_spans else {}
    inputs = [text_column, *[ROW_ADDRESS] * bool(repeated_spans)]
    off = [f"--no-{name}" for name, on in parts.items() if not on]
    identity = {name: str(on) for name, on in parts.items()}
    # Other rows would give other counts, so here a new filter cannot just add to the old.
    identity |= {"repeated_lines": str(repeated_lines), "where": str(where)} if repeated_lines else {}
    identity |= {"repeated_spans": str(repeated_spans), "where": str(where)} if repeated_spans else {}

    def declared(lf_only: bool) -> Udf:
        options = {
            "repeated_lines": repeated_lines,
            "repeated_spans": repeated_spans,
            "text_column": text_column,
            "prefix": prefix,
        }
        stated = {**identity, "crlf": "True"} if lf_only else identity
        role = {f"{prefix}clean_text": "edited_text"}
        cleaner = udf(outputs, name="clean", inputs=inputs, version=1, identity=stated, role=role)(_Cleaner)
        command = commands.arguments("clean", *off, crlf=None if lf_only else False, **options)
        return cleaner.bind(**parts, crlf=lf_only).for_command(command)

    if crlf is None and has_results(snapshot, declared(False)) and not has_results(snapshot, declared(True)):
        crlf = False
        redo = commands.recorded(declared(True).command, snapshot.name, crlf=True, where=where)
        say(f"Note: {prefix}clean_text was made with CRLF left in, and stays so. To redo it without, run: {redo}")
    cleaner, hashes, udfs = declared(crlf is None or crlf), f"{prefix}line_hashes", []
    if repeated_lines:
        hashing = udf(pa.list_(pa.uint64()), name=hashes, inputs=[text_column], version=1, role="intermediate")
        udfs.append(hashing(line_hashes).for_command(cleaner.command))

    def find_repeats(scratch: Scratch, executor: Executor) -> dict[str, Any]:
        found = CommonLines(hashes, where, repeated_lines).run(scratch, executor) if repeated_lines else {}
        if repeated_spans:
            found["spans"] = RepeatedSpans(text_column, where, repeated_spans).run(scratch, executor)
        return found

    if all_rows := (*[hashes] * bool(repeated_lines), *[text_column] * bool(repeated_spans)):
        cleaner = dataclasses.replace(cleaner, whole_table=all_rows, prepare=find_repeats)
    udfs.append(cleaner)
    version = backfill(
        table, udfs, where=where, replace=replace, timeout=0, workers=workers, address=address, wait=wait
    ).version
    return _summary(snapshot.at(version), cleaner.columns, where, began)


def _summary(table: Snapshot, columns: list[str], where: str | None, began: float) -> Cleaned:
    text, *counts = columns
    totals = np.zeros((len(counts), 2), np.int64)
    for batch in table.dataset.to_batches(counts, where, batch_size=65_536):
        totals += [(np.sum(each), np.count_nonzero(each)) for each in map(np.asarray, batch.columns)]
    shortened = " + ".join(map(filters.quote, [*counts[:2], *counts[4:]]))
    emptied = table.dataset.count_rows(filters.narrowed(where, f"{shortened} > 0", f"{filters.quote(text)} = ''"))
    removed = {name: (total, documents) for name, (total, documents) in zip(counts, totals.tolist(), strict=True)}
    return Cleaned(table.version, table.dataset.count_rows(where), removed, emptied, time.monotonic() - began)
