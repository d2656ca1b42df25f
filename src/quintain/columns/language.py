"""`language`: each text's language, from py3langid and the model that ships with it."""

import functools
import importlib.util
import re
import time
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pyarrow as pa

from quintain import commands
from quintain.columns.flagged import tally
from quintain.engine.backfill.backfill import backfill
from quintain.engine.udfs.udf import Udf, udf
from quintain.errors import QuintainError
from quintain.table import filters
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location

UNDETERMINED = "undetermined"
_NO_EXTRA = 'Finding languages needs an extra, on every node. Run: pip install "quintain[language]"'
# Counted in UTF-8, since a character of Chinese says more than one of English.
_MIN_LETTER_BYTES = 20
_MIN_SCORE = 0.2
# A long text is judged by evenly spread excerpts, so that a menu at its top does not decide its language.
_EXCERPTS, _EXCERPT_LENGTH = 4, 256
_LETTER = re.compile(r"[^\W\d_]")


@dataclass(frozen=True)
class Languages:
    version: int
    # The number of documents in each language, the commonest first.
    documents: dict[str, int]
    seconds: float


@functools.cache
def _identifier() -> Any:
    try:
        from py3langid.langid import MODEL_FILE, LanguageIdentifier
    except ImportError:
        raise QuintainError(_NO_EXTRA) from None
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def _sample(text: str) -> str:
    if len(text) <= _EXCERPTS * _EXCERPT_LENGTH:
        return text
    starts = ((2 * at + 1) * len(text) // (2 * _EXCERPTS) - _EXCERPT_LENGTH // 2 for at in range(_EXCERPTS))
    return " ".join(text[start : start + _EXCERPT_LENGTH] for start in starts)


def identify(text: str | None) -> tuple[str, float]:
    sample = _sample(text or "")
    letters = "".join(found[0] for found in islice(_LETTER.finditer(sample), _MIN_LETTER_BYTES))
    if len(letters.encode()) < _MIN_LETTER_BYTES:
        return UNDETERMINED, 0.0
    code, score = _identifier().classify(sample)
    # "zxx" is the model's class for numbers, markup and the like.
    return (UNDETERMINED, 0.0) if code == "zxx" or score < _MIN_SCORE else (code, min(float(score), 1.0))


def languages(text_column: str, prefix: str) -> Udf:
    if not importlib.util.find_spec("py3langid"):
        raise QuintainError(_NO_EXTRA)
    outputs = {f"{prefix}language": pa.string(), f"{prefix}language_score": pa.float32()}
    command = commands.arguments("language", text_column=text_column, prefix=prefix)
    return udf(outputs, name="language", inputs=[text_column], version=1)(identify).for_command(command)


def language(
    table: Location,
    *,
    text_column: str = "text",
    prefix: str = "",
    where: str | None = None,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Languages:
    """Write `language`, an ISO 639 code such as "en" or else "undetermined", and `language_score`, from 0 to 1.

    Args:
        table: A Lance table's path or URI.
        text_column: The column to read.
        prefix: Put before the new columns' names.
        where, replace, workers, address, wait: As in `backfill`.
    """
    began = time.monotonic()
    snapshot = Snapshot(table)
    snapshot.require_text(text_column)
    codes = languages(text_column, prefix)
    version = backfill(
        table, codes, where=where, replace=replace, timeout=0, workers=workers, address=address, wait=wait
    ).version
    batches = snapshot.at(version).dataset.to_batches(
        codes.columns[:1], filters.checked(snapshot, where), batch_size=65_536
    )
    found = tally((batch[0], pa.repeat(0, len(batch))) for batch in batches)
    return Languages(version, {each.name: each.documents for each in found}, time.monotonic() - began)
