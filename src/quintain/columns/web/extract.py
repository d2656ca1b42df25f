"""`extract`: each page's main text, from trafilatura or Resiliparse."""

import dataclasses
import importlib.util
import time
from dataclasses import dataclass
from functools import partial

import pyarrow as pa

from quintain import commands
from quintain.columns.flagged import tally
from quintain.columns.web.extractors import EXTRACTORS, MainText
from quintain.engine.backfill.backfill import backfill
from quintain.engine.calls.helper_process import Crashed, HelperProcess, TimedOut
from quintain.engine.calls.values import ExplainedFailure
from quintain.engine.udfs.udf import udf
from quintain.errors import QuintainError, require_at_least, require_choice
from quintain.table import filters
from quintain.table.arrow_types import BYTES, TEXT
from quintain.table.layout import INGEST_FILE
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


@dataclass(frozen=True)
class Extracted:
    version: int
    # The pages that have a text, and for each reason, those that have none.
    documents: int
    without_text: dict[str, int]
    seconds: float


class _Extractor:
    def __init__(self, extractor: str, max_bytes: int, timeout: float) -> None:
        self._max_bytes, self._timeout = max_bytes, timeout
        self._main_text = HelperProcess(partial(MainText, extractor), timeout)

    def __call__(self, html: bytes | str, charset: str | None = None) -> tuple[str | None, str | None]:
        if len(html) > self._max_bytes:
            return None, "too large"
        # Either may be the machine's fault, so the page counts as failed, and the next run tries it again.
        try:
            return self._main_text(html, charset)
        except TimedOut:
            raise ExplainedFailure(f"No text after {self._timeout:g} s.", (None, "timed out")) from None
        except Crashed:
            raise ExplainedFailure("The page crashed the extractor.", (None, "crashed")) from None


def extract(
    table: Location,
    *,
    extractor: str = "trafilatura",
    max_bytes: int = 5_000_000,
    timeout: float = 30,
    prefix: str = "",
    where: str | None = None,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Extracted:
    """Write `text` from `html`, and `extract_error` for a page that gives none. Rows without `html` keep their text.

    Args:
        table: A Lance table's path or URI.
        extractor: "trafilatura", or "resiliparse", which is about eight times as fast and a little less exact.
        max_bytes: A larger page gets no text.
        timeout: Nor does one that takes more seconds than this; 0 for no limit. The next run tries it again.
        prefix: Put before the new columns' names.
        where, replace, workers, address, wait: As in `backfill`.
    """
    began, snapshot, name = time.monotonic(), Snapshot(table), f"{prefix}text"
    require_choice("extractor", extractor, EXTRACTORS)
    require_at_least(0, max_bytes=max_bytes, timeout=timeout)
    if not all(map(importlib.util.find_spec, (extractor, "resiliparse", "webencodings"))):
        raise QuintainError(f'This extractor needs an extra, on every node. Run: pip install "quintain[{extractor}]"')
    if (
        kind := snapshot.field("html", "`quintain ingest` makes it from WARC and HTML files.").type
    ) not in TEXT + BYTES:
        raise QuintainError(f'Column "html" holds {kind}. It must hold each page as bytes or text.')
    outputs = {name: _type_of_text(snapshot, name), f"{prefix}extract_error": pa.string()}
    has_charset = "charset" in snapshot.schema.names and snapshot.field("charset").type in TEXT
    identity = {"extractor": extractor, "max_bytes": max_bytes}
    declared = udf(
        outputs,
        name="extract",
        inputs=["html", *["charset"] * has_charset],
        version=1,
        identity=identity,
        details={"extractor": extractor, "checks_charset": True},
    )
    command = commands.arguments("extract", extractor=extractor, max_bytes=max_bytes, prefix=prefix)
    texts = dataclasses.replace(
        declared(_Extractor).bind(**identity, timeout=timeout),
        command=command,
        keeps_without="html",
        may_hang=True,
        explains_failures=True,
    )
    done = backfill(
        table,
        texts,
        where=where,
        replace=replace,
        on_error="null",
        timeout=0,  # the helper process keeps the time
        workers=workers,
        address=address,
        wait=wait,
    )
    dataset, where = snapshot.at(done.version).dataset, filters.checked(snapshot, where)
    errors = dataset.to_batches([f"{prefix}extract_error"], where, batch_size=65_536)
    reasons = {each.name: each.documents for each in tally((batch[0], pa.repeat(0, len(batch))) for batch in errors)}
    has_neither = f"{filters.quote(name)} IS NULL AND {filters.quote(f'{prefix}extract_error')} IS NULL"
    if done.failed and (lost := dataset.count_rows(filters.narrowed(where, has_neither, "html IS NOT NULL"))):
        reasons["lost their worker (see `quintain status`)"] = lost
    documents = dataset.count_rows(filters.narrowed(where, f"{filters.quote(name)} IS NOT NULL"))
    return Extracted(done.version, documents, reasons, time.monotonic() - began)


def _type_of_text(table: Snapshot, name: str) -> pa.DataType:
    """Returns the type of the column to write, or refuses if writing it would replace a text that was given."""
    if name not in table.schema.names or pa.types.is_null(kind := table.field(name).type):
        return pa.string()
    provenance, fix = table.provenance.get(name), "Pass --prefix to write the extracted text beside it."
    if kind not in TEXT or (provenance and not provenance.keeps_without):
        raise QuintainError(f'{table.name} already has a column "{name}" of another kind. {fix}')
    for fragment in table.dataset.get_fragments():
        stored = table.identity(fragment.metadata, name)
        is_given = (
            stored and table.identity(fragment.metadata, "html") and (not provenance or INGEST_FILE.match(stored))
        )
        if is_given and fragment.count_rows(f"html IS NOT NULL AND {filters.quote(name)} IS NOT NULL"):
            raise QuintainError(f'Some rows of {table.name} have both "html" and a "{name}" that was given. {fix}')
    return kind
