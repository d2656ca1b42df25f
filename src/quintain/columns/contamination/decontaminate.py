"""`decontaminate`: flags the documents that share a run of words with an evaluation example."""

import os
import time
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain import commands
from quintain.columns.chat.text_input import TextInput
from quintain.columns.contamination.examples import Examples, index_examples
from quintain.columns.flagged import Flagged, tally
from quintain.engine.backfill.backfill import backfill
from quintain.engine.udfs.udf import udf
from quintain.errors import QuintainError, require_at_least
from quintain.files.inputs.listing import find_files
from quintain.files.inputs.options import Options, as_names
from quintain.table import filters
from quintain.table.rows import scatter
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, absolute


class Matcher:
    """Looks up each text's n-grams among the examples', and names the example that shares the most."""

    def __init__(self, examples: Examples, ngram: int, text: TextInput) -> None:
        self._examples, self._ngram, self._text = examples, ngram, text
        # Most n-grams are ruled out by their first bits, which is much quicker than a search.
        bits = min(len(examples.grams).bit_length() + 4, 27)
        self._shift, self._possible = np.uint64(64 - bits), np.zeros(1 << bits, bool)
        self._possible[examples.grams >> self._shift] = True

    def __call__(self, *columns: pa.Array) -> tuple[np.ndarray, pa.Array]:
        from quintain.columns.hashes.shingles import shingles

        texts = self._text.everything(*columns)
        found, examples = shingles(texts, self._ngram), self._examples
        hits = np.flatnonzero(self._possible[(found.hashes >> self._shift).view(np.int64)])
        places = np.searchsorted(examples.grams, found.hashes[hits])
        real = examples.grams.take(places, mode="clip") == found.hashes[hits]
        pairs = np.stack([np.searchsorted(found.bounds, hits[real], "right") - 1, examples.owners[places[real]]])
        pairs, shared = np.unique(pairs, axis=1, return_counts=True)
        rows, owners = pairs[:, np.argsort(-shared, kind="stable")]
        rows, best = np.unique(rows, return_index=True)
        return np.isin(np.arange(len(texts)), rows), scatter(examples.names.take(owners[best]), rows, len(texts))


def decontaminate(
    table: Location,
    *eval_files: Location | Sequence[Location],
    ngram: int = 13,
    eval_columns: Sequence[str] = (),
    format: str | None = None,
    encoding: str = "utf-8",
    delimiter: str | None = None,
    quotes: bool | None = None,
    skip_lines: int = 0,
    column_names: Sequence[str] | None = None,
    text_column: str = "text",
    prefix: str = "",
    where: str | None = None,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Flagged:
    """Write `is_contaminated`, and `contaminated_by`: the example that shares most n-grams with the document.

    Args:
        table: A Lance table's path or URI.
        eval_files: Files, folders and globs, as `ingest` takes them.
        ngram: How many words in a row a document must share with an example.
        eval_columns: The files' columns to match; by default `text`, or without that all that hold text.
        format, encoding, delimiter, quotes, skip_lines, column_names: How to read the files, as for `ingest`.
        text_column: The table's column of text or of conversations.
        prefix: Put before the new columns' names.
        where, replace, workers, address, wait: As in `backfill`.
    """
    began = time.monotonic()
    require_at_least(1, ngram=ngram)
    snapshot = Snapshot(table)
    (text := TextInput.of(snapshot, text_column)).note_unread(snapshot)
    specs = [
        absolute(each) for file in eval_files for each in ([file] if isinstance(file, str | os.PathLike) else file)
    ]
    if not specs:
        raise QuintainError("Name at least one evaluation file.")
    columns = [eval_columns] if isinstance(eval_columns, str) else list(eval_columns)
    names = as_names(column_names)
    options = Options(
        next(iter(columns), None), None, None, encoding, delimiter, quotes, skip_lines, column_names=names
    )
    examples = index_examples(find_files(specs, format, snapshot.uri), columns, ngram, options)

    flag, by = f"{prefix}is_contaminated", f"{prefix}contaminated_by"
    command = commands.arguments(
        "decontaminate",
        *specs,
        *(f"--eval-column={column}" for column in columns),
        quotes=quotes,
        column_names=names,
        ngram=ngram,
        format=format,
        encoding=encoding,
        delimiter=delimiter,
        skip_lines=skip_lines,
        text_column=text_column,
        prefix=prefix,
    )
    flags = udf(
        {flag: pa.bool_(), by: pa.string()},
        name="decontaminate",
        inputs=text.columns,
        version=1,
        identity={"examples": examples.digest, "ngram": str(ngram)},
        role={flag: "flag"},
    )(Matcher)
    flags = flags.bind(examples=examples, ngram=ngram, text=text).for_command(command)
    snapshot = snapshot.at(
        backfill(
            table, flags, where=where, replace=replace, timeout=0, workers=workers, address=address, wait=wait
        ).version
    )
    where, name = filters.checked(snapshot, where), filters.name(flag)
    batches = snapshot.dataset.to_batches([by, *text.columns], filters.narrowed(where, name), batch_size=256)
    reasons = tally(
        (pc.replace_substring_regex(batch[by], "(?s):.*", ""), pc.utf8_length(text.everything(*batch.columns[1:])))
        for batch in batches
    )
    rows, flagged = snapshot.dataset.count_rows(where), sum(reason.documents for reason in reasons)
    clean = filters.narrowed(where, f"NOT {name}")
    return Flagged(snapshot.version, rows, flagged, reasons, clean, time.monotonic() - began)
