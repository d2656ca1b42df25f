"""The examples of evaluation files, as a sorted index of their word n-grams."""

import hashlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.errors import QuintainError, choices
from quintain.files.formats import read_rows
from quintain.files.inputs.listing import InputFile
from quintain.files.inputs.options import Options
from quintain.progress import counted, say
from quintain.table.provenance import digest

# Copies of a passage may have lost their apostrophes, or all punctuation, with no space put in its place.
_DROPPED = (r"['\x{2019}]", r"[\pP\pS]")
_FLAGS = (
    *("--format", "--encoding", "--delimiter", "--quotes", "--no-quotes", "--skip-lines", "--column-names"),
    "--eval-column",
)


@dataclass(frozen=True)
class Examples:
    # "FILE:ID", or "FILE:ROW" for an example without an id.
    names: pa.Array
    # The hashes of all n-grams, sorted, and the index of the example that each is from.
    grams: np.ndarray
    owners: np.ndarray
    digest: str


def index_examples(files: Sequence[InputFile], columns: Sequence[str], ngram: int, options: Options) -> Examples:
    """Reads the files and hashes their examples' n-grams, each with and without its punctuation."""
    from quintain.columns.hashes.shingles import shingles

    names: list[str] = []
    strings, owners, seen = [], [], dict[str, None]()
    folder = os.path.commonpath([f"/{file.uri.rpartition('/')[0]}" for file in files])
    for file in files:
        relative = os.path.relpath(f"/{file.uri}", folder)
        for number, row in enumerate(read_rows(file, options, _FLAGS)):
            row = {name.strip().lower(): value for name, value in row.items()}
            seen.update(dict.fromkeys(row))
            wanted = [name.lower() for name in columns] or (["text"] if "text" in row else list(row))
            strings += (own := list(_strings([row.get(name) for name in wanted])))
            owners += [len(names)] * len(own)
            names.append(f"{relative}:{number if row.get('id') is None else row['id']}")
    for name in columns:
        if name.lower() not in seen:
            raise QuintainError(f'No evaluation file has the column "{name}". {choices(name, seen)}')

    texts, grams, gram_owners = pa.array(strings, pa.large_string()), [], []
    for spelling in (texts, *(pc.replace_substring_regex(texts, marks, "") for marks in _DROPPED)):
        found = shingles(spelling, ngram)
        counts = np.diff(found.bounds)
        long_enough = np.repeat(found.words >= ngram, counts)
        grams.append(found.hashes[long_enough])
        gram_owners.append(np.repeat(np.array(owners, np.int32), counts)[long_enough])
    short = len(names) - len(np.unique(np.concatenate(gram_owners)))
    if short == len(names):
        raise QuintainError(
            f"None of the {counted(len(names), 'example')} has a text of {ngram} words, so nothing could match. "
            "Check --eval-column, or lower --ngram."
        )
    say(f"{counted(len(names), 'example')}; {short:,} too short to match, with under {ngram} words.")
    unique, places = np.unique(np.concatenate(grams), return_index=True)
    identity = digest(names, owners, [hashlib.sha256(each.encode()).hexdigest() for each in strings])
    return Examples(pa.array(names), unique, np.concatenate(gram_owners)[places], identity)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _strings(each)
