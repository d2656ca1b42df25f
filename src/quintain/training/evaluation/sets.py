"""Reads what a model is measured on: texts from a table or a file, and multiple-choice questions."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from quintain import commands
from quintain.errors import QuintainError
from quintain.files.formats import read_rows
from quintain.files.inputs.listing import find_files
from quintain.files.inputs.options import Options
from quintain.table import filters
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


@dataclass(frozen=True)
class Question:
    prompt: str
    choices: list[str]
    gold: int


def _rows(file: Location) -> list[dict[str, Any]]:
    try:
        sources = find_files([os.fspath(file)], None, "")
    except QuintainError as error:
        raise QuintainError(f"{commands.only_flags(str(error), [])} Give a file such as test.jsonl.") from None
    return [row for source in sources for row in read_rows(source, Options(), [])]


def read_passages(file: Location) -> list[str]:
    texts = [row.get("text") for row in _rows(file)]
    if not texts or not all(isinstance(text, str) and " " in text.strip() for text in texts):
        raise QuintainError(f'Each row of {file} must have a "text" of several words, as OpenAI\'s LAMBADA has.')
    return [str(text) for text in texts]


def read_texts(file: Location, column: str) -> list[str]:
    texts = [row[column] for row in _rows(file) if row.get(column) not in (None, "")]
    if not texts or not all(isinstance(text, str) for text in texts):
        raise QuintainError(f'{file} has no text in a column "{column}". Check the file, or --text-column.')
    return texts


def table_texts(table: Snapshot, column: str, where: str | None) -> tuple[int, Iterator[str | None]]:
    """Returns the number of rows that match, and their texts, which are read as they are needed."""
    table.require_text(column)
    Freshness(table).require_complete([column], where := filters.checked(table, where))
    filters.require_matches(table, where)
    batches = table.dataset.to_batches([column], where, batch_size=256, fragment_readahead=2)
    return table.dataset.count_rows(where), (text for batch in batches for text in batch[0].to_pylist())


def read_questions(file: Location) -> list[Question]:
    """Reads LLM Foundry's layout. Its queries lack the end that lm-evaluation-harness's prompts have."""
    questions = []
    for number, row in enumerate(_rows(file) or [{}], 1):
        query, choices, gold = (row.get(name) for name in ("query", "choices", "gold"))
        are_texts = isinstance(choices, list) and all(isinstance(each, str) and each for each in [query, *choices])
        if not (are_texts and query and choices and type(gold) is int and 0 <= gold < len(choices)):
            raise QuintainError(
                f'Row {number} of {file} is no multiple-choice question. Each needs a "query", a list of "choices" '
                'that are not empty, and in "gold" the place of the right one, from 0.'
            )
        prompt = query.rstrip() if query.rstrip().endswith("Answer:") else query.removesuffix("\n") + "\nAnswer:"
        questions.append(Question(prompt, choices, gold))
    return questions
