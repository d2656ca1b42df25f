"""`clean`: writes each text without its personal addresses, and if asked to, without boilerplate and repeats."""

import dataclasses
import shlex
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.columns.clean import pii
from quintain.columns.clean.lines import Lines, line_hashes
from quintain.columns.clean.options import Options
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
from quintain.table import filters, wrong_values
from quintain.table.corpus import Corpus
from quintain.table.freshness import Freshness
from quintain.table.provenance import ROW_ADDRESS, digest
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
            values = lines.without_carriage_returns()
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
    c4: bool | None = None,
    repeated_lines: int | None = None,
    repeated_spans: int | None = None,
    emails: bool | None = None,
    ips: bool | None = None,
    crlf: bool | None = None,
    text_column: str | None = None,
    prefix: str = "",
    where: str | None = None,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Cleaned:
    """Write `clean_text`, and columns that count what it lacks. The text itself is left alone.

    An option that is not given stays as the last run had it, unless `replace` is set.

    Args:
        table: A Lance table's path or URI.
        c4: Remove the lines that C4's rules set aside, which suit only prose from the web. Off at first.
        repeated_lines: Remove the lines that at least so many different documents have, such as menus and footers.
        repeated_spans: Cut the passages of at least so many words, such as 50, that occur earlier in the table.
        emails, ips: Replace email addresses and public IP addresses. On at first. This is not full anonymisation.
        crlf: Turn CRLF into LF. On at first.
        text_column: The column to read; "text" at first.
        prefix: Put before the new columns' names.
        where: A SQL filter. Other rows stay null, and are not searched for repeats. Nor are flagged rows.
        replace: Forget the options of the last run. Otherwise as in `backfill`.
        workers: The most tasks to run at once; 0 runs them in this process.
        address: The Ray cluster to use.
        wait: The most seconds to wait for that cluster to have a worker.
    """
    began = time.monotonic()
    require_at_least(2, repeated_lines=repeated_lines, repeated_spans=repeated_spans)
    snapshot = Snapshot(table)
    provenance = snapshot.provenance.get(f"{prefix}clean_text")
    earlier = None if replace else Options.recorded_in(provenance)
    given: dict[str, Any] = {"c4": c4, "emails": emails, "ips": ips, "crlf": crlf, "text_column": text_column}
    given |= {"repeated_lines": repeated_lines, "repeated_spans": repeated_spans, "prefix": prefix}
    options = (earlier or Options()).changed(**given)
    if not options.does_more_than_crlf and not (options.crlf and (crlf or options == earlier)):
        raise QuintainError("Every part of clean is turned off, so there is nothing to do. Turn one on.")
    if where is None and provenance and provenance.where and options.counts_repeats:
        # The filter says which rows are counted, so it stays with the options that count them.
        where = None if repeated_lines or repeated_spans else provenance.where[-1]
    if options != Options().changed(**given):
        say(f"Keeping the options of the last run, unless --replace is given: {shlex.join(options.command[1:])}")
    snapshot.require_text(options.text_column)
    where = filters.checked(snapshot, where)
    udfs = _udfs(snapshot, options, where)
    version = backfill(
        table, udfs, where=where, replace=replace, timeout=0, workers=workers, address=address, wait=wait
    ).version
    return _summary(snapshot.at(version), udfs[-1].columns, where, began)


def _udfs(table: Snapshot, options: Options, where: str | None) -> list[Udf]:
    """Returns the UDF that cleans, after the one that hashes the lines if that is needed."""
    cleaner = _cleaner(options, where)
    released = _as_released(table, cleaner, options.crlf)
    if not options.counts_repeats:
        return [released or cleaner]
    # Flagged rows are not counted: a passage would be cut from every row that is read, for the sake of one that is not.
    flags = () if released else _flags_before(table, cleaner.columns[0], where)
    counted = Corpus(table, where, flags).where
    text, hashes = options.text_column, f"{options.prefix}line_hashes"

    def find_repeats(scratch: Scratch, executor: Executor) -> dict[str, Any]:
        found = {}
        if options.repeated_lines:
            found = CommonLines(hashes, counted, options.repeated_lines).run(scratch, executor)
        if options.repeated_spans:
            found["spans"] = RepeatedSpans(text, counted, options.repeated_spans).run(scratch, executor)
        return found

    udfs, all_rows = [], []
    if options.repeated_lines:
        hashing = udf(pa.list_(pa.uint64()), name=hashes, inputs=[text], version=1, role="intermediate")
        udfs.append(hashing(line_hashes).for_command(options.command))
        all_rows.append(hashes)
    if options.repeated_spans:
        all_rows.append(text)
    if flags:
        # A flag that covers only some of these rows cannot be an input: the others would then count as incomplete.
        # Its own fingerprint stands for it.
        stated = []
        for flag in sorted(flags):
            made = table.provenance.get(flag)
            if not made or not made.where or filters.repeats_one_of(where, made.where):
                all_rows.append(flag)
                stated.append(flag)
            else:
                stated.append(digest(flag, made.fingerprint, made.where))
        cleaner = dataclasses.replace(cleaner, identity={**options.identity(where), "flags": str(stated)})
    udfs.append(dataclasses.replace(released or cleaner, whole_table=tuple(all_rows), prepare=find_repeats))
    return [dataclasses.replace(declared, reads_where=counted) for declared in udfs]


def _flags_before(table: Snapshot, cleaned: str, where: str | None) -> tuple[str, ...]:
    """Returns the flags that readers would apply, less those that come after the cleaned text."""
    freshness, earlier = Freshness(table), table.provenance.get(cleaned)
    flags = []
    for flag in Corpus.of(table, where).flags:
        needs_the_text = any(cleaned in table.provenance[column].outputs for column in freshness.lineage([flag]))
        # `refresh` may come to the text before a flag that is not yet one of its inputs.
        is_still_due = earlier and flag not in earlier.reads and freshness.gaps(flag)
        if not (needs_the_text or is_still_due):
            flags.append(flag)
    return tuple(flags)


def _cleaner(options: Options, where: str | None) -> Udf:
    cleaned = f"{options.prefix}clean_text"
    outputs = {cleaned: pa.string()} | {options.prefix + name: pa.int32() for name in _COUNTS}
    inputs = [options.text_column]
    if options.repeated_spans:
        outputs[f"{options.prefix}removed_span_chars"] = pa.int32()
        inputs.append(ROW_ADDRESS)
    declared = udf(
        outputs, name="clean", inputs=inputs, version=2, identity=options.identity(where), role={cleaned: "edited_text"}
    )(_Cleaner)
    bound = declared.bind(c4=options.c4, emails=options.emails, ips=options.ips, crlf=options.crlf)
    return bound.for_command(options.command)


def _as_released(table: Snapshot, cleaner: Udf, crlf: bool) -> Udf | None:
    """Returns the UDF under the fingerprint of version 1, if that began the column with the same options.

    Version 2 tells addresses from code better. That is no reason to compute a column, and its tokens, again.
    """
    column, identity = cleaner.columns[0], dict(cleaner.identity or {})
    provenance = table.provenance.get(column)
    if provenance and wrong_values.may_have_crlf(provenance):
        if not crlf or wrong_values.wrong_fragments(table, column):
            return None
        del identity["crlf"]  # which 0.1 did not know of
    released = dataclasses.replace(cleaner, version="1", identity=identity)
    return released if has_results(table, released) else None


def _summary(table: Snapshot, columns: list[str], where: str | None, began: float) -> Cleaned:
    text, *counts = columns
    totals = np.zeros((len(counts), 2), np.int64)
    for batch in table.dataset.to_batches(counts, where, batch_size=65_536):
        totals += [(np.sum(each), np.count_nonzero(each)) for each in map(np.asarray, batch.columns)]
    shortened = " + ".join(map(filters.quote, [*counts[:2], *counts[4:]]))
    emptied = table.dataset.count_rows(filters.narrowed(where, f"{shortened} > 0", f"{filters.quote(text)} = ''"))
    removed = {name: (total, documents) for name, (total, documents) in zip(counts, totals.tolist(), strict=True)}
    return Cleaned(table.version, table.dataset.count_rows(where), removed, emptied, time.monotonic() - began)
