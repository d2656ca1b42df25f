"""`quality`: four published sets of rules as columns, with the measurements behind them."""

import time
from operator import gt, lt
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain import commands
from quintain.columns.flagged import Flagged, tally
from quintain.engine.backfill.backfill import backfill
from quintain.engine.udfs.udf import Udf, udf
from quintain.table import filters
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location

# In the order that the kernel gives them. Their columns start with "q_".
MEASUREMENTS = (
    *("chars", "words", "mean_word_length", "hashes", "ellipses", "bullet_lines", "ellipsis_lines", "letter_words"),
    *("stop_words", "repeated_paragraphs", "repeated_paragraph_chars", "repeated_lines", "repeated_line_chars"),
    *(f"top_{n}gram" for n in range(2, 5)),
    *(f"repeated_{n}grams" for n in range(5, 11)),
    *("punctuated_lines", "short_lines", "newlines", "lorem_ipsum", "curly_bracket", "sentences"),
)
_TYPES = dict.fromkeys(MEASUREMENTS, pa.float32())
_TYPES |= dict.fromkeys(["chars", "words", "stop_words", "sentences"], pa.int32())
_TYPES |= dict.fromkeys(["lorem_ipsum", "curly_bracket"], pa.bool_())

# A document fails the first rule whose measurement is less (lt) or greater (gt) than its limit.
RULES: dict[str, list[tuple[str, str, Any, float]]] = {
    "gopher_quality": [
        ("too_few_words", "words", lt, 50),
        ("too_many_words", "words", gt, 100_000),
        ("short_words", "mean_word_length", lt, 3),
        ("long_words", "mean_word_length", gt, 10),
        ("hashes", "hashes", gt, 0.1),
        ("ellipses", "ellipses", gt, 0.1),
        ("bullet_lines", "bullet_lines", gt, 0.9),
        ("ellipsis_lines", "ellipsis_lines", gt, 0.3),
        ("too_few_letter_words", "letter_words", lt, 0.8),
        ("too_few_stop_words", "stop_words", lt, 2),
    ],
    "gopher_repetition": [
        (name, name, gt, limit)
        for name, limit in zip(
            MEASUREMENTS[9:22], (0.3, 0.2, 0.3, 0.2, 0.2, 0.18, 0.16, 0.15, 0.14, 0.13, 0.12, 0.11, 0.1), strict=True
        )
    ],
    "fineweb": [
        ("too_few_punctuated_lines", "punctuated_lines", lt, 0.12),
        ("short_lines", "short_lines", gt, 0.67),
        ("repeated_line_chars", "repeated_line_chars", gt, 0.01),
        ("newlines", "newlines", gt, 0.3),
    ],
    "c4": [
        ("lorem_ipsum", "lorem_ipsum", gt, 0),
        ("curly_bracket", "curly_bracket", gt, 0),
        ("too_few_sentences", "sentences", lt, 5),
    ],
}


def judge(texts: pa.Array) -> tuple[pa.Array, ...]:
    """Returns the verdict of each set of rules, followed by every measurement."""
    from quintain.columns.quality.measures import measure

    measured = dict(zip(MEASUREMENTS, measure(texts), strict=True))
    verdicts = []
    for rules in RULES.values():
        failed = [measured["mean_word_length"] == 0, *(test(measured[what], limit) for _, what, test, limit in rules)]
        names = pa.array(["empty", *(name for name, *_ in rules), "ok"])
        verdicts.append(names.take(np.argmax([*failed, np.ones(len(texts), bool)], axis=0)))
    return (*verdicts, *(pa.array(values.astype(_TYPES[name].to_pandas_dtype())) for name, values in measured.items()))


def verdicts(text_column: str, prefix: str) -> Udf:
    outputs = {prefix + name: pa.string() for name in RULES} | {f"{prefix}q_{name}": _TYPES[name] for name in _TYPES}
    roles = dict.fromkeys(outputs, "measurement") | {prefix + name: "verdict" for name in RULES}
    declared = udf(outputs, name="quality", inputs=[text_column], version=1, role=roles)(judge)
    return declared.for_command(commands.arguments("quality", text_column=text_column, prefix=prefix))


def quality(
    table: Location,
    *,
    text_column: str = "text",
    prefix: str = "",
    where: str | None = None,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Flagged:
    """Write `gopher_quality`, `gopher_repetition`, `fineweb` and `c4`: "ok", or the first rule that fails.

    The measurements behind them become columns whose names start with `q_`. Nothing is deleted.

    Args:
        table: A Lance table's path or URI.
        text_column: The column to read.
        prefix: Put before the new columns' names.
        where, replace, workers, address, wait: As in `backfill`.
    """
    began = time.monotonic()
    snapshot = Snapshot(table)
    snapshot.require_text(text_column)
    done = backfill(
        table,
        verdicts(text_column, prefix),
        where=where,
        replace=replace,
        timeout=0,
        workers=workers,
        address=address,
        wait=wait,
    )
    snapshot, where = snapshot.at(done.version), filters.checked(snapshot, where)
    columns, chars = [prefix + name for name in RULES], f"{prefix}q_chars"
    reasons = tally(
        (pc.binary_join_element_wise(column, failed[column], ": "), failed[chars])
        for batch in snapshot.dataset.to_batches([*columns, chars], where, batch_size=65_536)
        for column in columns
        for failed in [batch.filter(pc.not_equal(batch[column], "ok"))]
    )
    passing = filters.narrowed(where, *(f"{filters.name(column)} = 'ok'" for column in columns))
    rows = snapshot.dataset.count_rows(where)
    flagged = rows - snapshot.dataset.count_rows(passing)
    return Flagged(done.version, rows, flagged, reasons, passing, time.monotonic() - began)
