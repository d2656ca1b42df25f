"""`prepare`: from files to a table that is ready to train on, with one pass over the text."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from quintain.columns.flagged import Flagged
from quintain.columns.quality.quality import quality
from quintain.columns.tokens.loading import find_tokenizer
from quintain.columns.tokens.tokenize import encoding_with
from quintain.duplicates.dedup import is_from_first_release, plan_dedup, run_dedup
from quintain.duplicates.rules import Rules
from quintain.engine.backfill.backfill import backfill
from quintain.files.ingest.ingest import Ingested, ingest
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


@dataclass(frozen=True)
class Prepared:
    version: int
    ingested: Ingested
    duplicates: Flagged
    quality: Flagged
    # The SQL filter for the rows that nothing flagged, and how many rows and tokens it leaves.
    filter: str
    rows: int
    tokens: int
    seconds: float


def prepare(
    table: Location,
    *sources: Any,
    tokenizer: Location = "gpt2",
    threshold: float | None = None,
    keep: str | None = None,
    by: Sequence[str] = (),
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
    **ingest_options: Any,
) -> Prepared:
    """Run `ingest`, `dedup(near=True)`, `quality` and `tokenize`, whose arguments these are.

    Among copies, one that passes the quality rules survives, so that the filter does not drop them all.
    """
    began = time.monotonic()
    rules, found = Rules.parse(True, threshold, keep, by, "text", ""), find_tokenizer(str(tokenizer))
    ingested = ingest(table, *sources, workers=workers, address=address, wait=wait, **ingest_options)
    snapshot = Snapshot(table)
    snapshot.require_text("text")
    tokens_udf = encoding_with(snapshot, found, "text", "")
    planned = plan_dedup(snapshot, rules, None, prefer_quality=True, pending=tokens_udf.outputs)
    backfill(table, planned.inputs, tokens_udf, timeout=0, workers=workers, address=address, wait=wait)
    snapshot = snapshot.at(None)
    if is_from_first_release(snapshot, (plain := plan_dedup(snapshot, rules, None)).flags):
        planned = plain
    # These two find their work on the text done.
    duplicates = run_dedup(snapshot, planned, workers, address, wait, time.monotonic())
    judged = quality(table, workers=workers, address=address, wait=wait)
    kept, rows, tokens = f"{duplicates.filter} AND {judged.filter}", 0, 0
    for batch in snapshot.at(judged.version).dataset.to_batches(["n_tokens"], kept, batch_size=65_536):
        rows, tokens = rows + len(batch), tokens + (batch["n_tokens"].sum().as_py() or 0)
    return Prepared(judged.version, ingested, duplicates, judged, kept, rows, tokens, time.monotonic() - began)
