"""`decontaminate`: flags the documents that quote an evaluation example."""

import os
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.columns.chat.text_input import TextInput
from quintain.columns.contamination.earlier_flags import keep_right_flags
from quintain.columns.contamination.eval_sets import RECORD, EvalSets, Reading
from quintain.columns.flagged import Flagged, tally
from quintain.engine.backfill.backfill import backfill
from quintain.engine.executors.executor import Executor
from quintain.engine.udfs.udf import Udf, udf
from quintain.errors import QuintainError, require_at_least
from quintain.files.inputs.options import as_names
from quintain.progress import counted, listed, say
from quintain.table import filters
from quintain.table.provenance import digest
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, absolute

if TYPE_CHECKING:
    from quintain.columns.contamination.index import Index


class Matcher:
    """Searches each text for the examples, and names the one that it shares the most with."""

    def __init__(self, names: pa.Array, indices: "list[Index]", text: TextInput) -> None:
        self._names, self._indices, self._text = names, indices, text

    def __call__(self, *columns: pa.Array) -> tuple[np.ndarray, pa.Array]:
        from quintain.columns.contamination.index import split_words

        words, bounds = split_words(self._text.everything(*columns))
        best, most = np.zeros((2, len(bounds) - 1), np.int64)
        for index in self._indices:
            examples, matches = index.search(words, bounds)
            best, most = np.where(matches > most, examples, best), np.maximum(matches, most)
        return most > 0, self._names.take(pa.array(best, mask=most == 0))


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
    """Write `is_contaminated`, and `contaminated_by`: the example that shares most with the document.

    The sets add to those that the columns were made from, unless `replace` is given.

    Args:
        table: A Lance table's path or URI.
        eval_files: Files, folders and globs, as `ingest` takes them.
        ngram: How many words in a row a document must share with a long example. A short one is matched whole.
        eval_columns: The files' columns to match; by default all that hold text.
        format, encoding, delimiter, quotes, skip_lines, column_names: How to read the files, as for `ingest`.
        text_column: The table's column of text or of conversations.
        prefix: Put before the new columns' names.
        replace: Forget the earlier sets.
        where, workers, address, wait: As in `backfill`.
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
    reading = Reading(ngram, columns, format, encoding, delimiter, quotes, skip_lines, list(names) if names else None)
    flag, by, where = f"{prefix}is_contaminated", f"{prefix}contaminated_by", filters.checked(snapshot, where)
    sets = EvalSets(snapshot, None if replace else snapshot.provenance.get(flag) or snapshot.provenance.get(by))
    sets.add(specs, reading)
    flags = _flags(sets, text, text_column, prefix)
    executor = Executor(workers, address, wait=wait, written=(snapshot.uri,), read=(snapshot.uri,))
    keep_right_flags(snapshot, flags, where, executor)
    snapshot = snapshot.at(
        backfill(
            table, flags, where=where, replace=replace, timeout=0, workers=workers, address=address, wait=wait
        ).version
    )
    name = filters.name(flag)
    batches = snapshot.dataset.to_batches([by, *text.columns], filters.narrowed(where, name), batch_size=256)
    reasons = tally(
        (pc.replace_substring_regex(batch[by], "(?s):.*", ""), pc.utf8_length(text.everything(*batch.columns[1:])))
        for batch in batches
    )
    rows, flagged = snapshot.dataset.count_rows(where), sum(reason.documents for reason in reasons)
    clean = filters.narrowed(where, f"NOT {name}")
    return Flagged(snapshot.version, rows, flagged, reasons, clean, time.monotonic() - began)


def _flags(sets: EvalSets, text: TextInput, text_column: str, prefix: str) -> Udf:
    from quintain.columns.contamination.index import index_examples

    files = sets.files()
    examples = [(file, example) for file in files for example in sets.examples(file)]
    numbered = list(enumerate(examples))
    indices = [
        index_examples([(number, example) for number, (file, example) in numbered if file.ngram == ngram], ngram)
        for ngram in sorted({file.ngram for file in files})
    ]
    findable = [number for index in indices for number in index.findable.tolist()]
    added = {file for eval_set in sets.named for file in eval_set.files.values()}
    if not any(examples[number][0].digest in added for number in findable):
        places = listed([eval_set.place for eval_set in sets.named])
        raise QuintainError(
            f"No example in {places} has enough words to be told from chance, so nothing could match. "
            "Check --eval-column, or lower --ngram."
        )
    short, labels = len(examples) - len(findable), list(dict.fromkeys(file.label for file in files))
    say(f"{counted(len(examples), 'example')}; {short:,} too short to match. Files: {listed(labels)}.")
    *earlier, command = sets.commands(text_column, prefix)
    details: dict[str, Any] = {RECORD: sets.save(), **({"earlier_commands": earlier} if earlier else {})}
    declare = udf(
        {f"{prefix}is_contaminated": pa.bool_(), f"{prefix}contaminated_by": pa.string()},
        name="decontaminate",
        inputs=text.columns,
        version=2,
        identity={"examples": digest([(file.label, file.digest, file.ngram) for file in files])},
        role={f"{prefix}is_contaminated": "flag"},
        details=details,
    )
    names = pa.array([f"{file.label}:{example.name}" for file, example in examples], pa.string())
    flags = declare(Matcher).bind(names=names, indices=indices, text=text)
    return flags.for_command(command).watching([eval_set.place for eval_set in sets.sets])
