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
_CHARACTERS_COUNTED = 128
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


def _is_mostly_capitals(sample: str) -> bool:
    spread = sample[:: 1 + len(sample) // _CHARACTERS_COUNTED]
    return 2 * sum(map(str.isupper, spread)) > sum(map(str.isalpha, spread))


def identify(text: str | None) -> tuple[str, float]:
    sample = _sample(text or "")
    if _is_mostly_capitals(sample):  # the model knows few words in capitals
        sample = sample.lower()
    letters = "".join(found[0] for found in islice(_LETTER.finditer(sample), _MIN_LETTER_BYTES))
    if len(letters.encode()) < _MIN_LETTER_BYTES:
        return UNDETERMINED, 0.0
    code, score = _identifier().classify(sample)
    # "zxx" is the model's class for numbers, markup and the like.
    return (UNDETERMINED, 0.0) if code == "zxx" or score < _MIN_SCORE else (code, min(float(score), 1.0))


def _history_of_capitals(table: Snapshot, text_column: str, column: str) -> str:
    """Returns "corrected" if the column once gave a text in capitals another language, and otherwise "read".

    Only the former needs a fingerprint of its own, so an older column without such a text stays current.
    """
    provenance = table.provenance.get(column)
    if not provenance or provenance.udf != "language" or provenance.reads[0] != text_column:
        return "read"
    if "capitals" in provenance.details:
        return provenance.details["capitals"]
    for batch in table.scan([text_column, column], f"{filters.quote(column)} IS NOT NULL"):
        for text, code in zip(batch[text_column].to_pylist(), batch[column].to_pylist(), strict=True):
            if _is_mostly_capitals(_sample(text or "")) and identify(text)[0] != code:
                return "corrected"
    return "read"


def languages(table: Snapshot, text_column: str, prefix: str) -> Udf:
    if not importlib.util.find_spec("py3langid"):
        raise QuintainError(_NO_EXTRA)
    outputs = {f"{prefix}language": pa.string(), f"{prefix}language_score": pa.float32()}
    command = commands.arguments("language", text_column=text_column, prefix=prefix)
    details = {"capitals": _history_of_capitals(table, text_column, f"{prefix}language")}
    identity = details if details["capitals"] == "corrected" else {}
    declare = udf(outputs, name="language", inputs=[text_column], version=1, identity=identity, details=details)
    return declare(identify).for_command(command)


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
    codes = languages(snapshot, text_column, prefix)
    version = backfill(
        table, codes, where=where, replace=replace, timeout=0, workers=workers, address=address, wait=wait
    ).version
    batches = snapshot.at(version).dataset.to_batches(
        codes.columns[:1], filters.checked(snapshot, where), batch_size=65_536
    )
    found = tally((batch[0], pa.repeat(0, len(batch))) for batch in batches)
    return Languages(version, {each.name: each.documents for each in found}, time.monotonic() - began)
