"""Reads the examples of an evaluation file, and tells their questions from their answers."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from quintain.files.formats import read_rows
from quintain.files.inputs.listing import InputFile
from quintain.files.inputs.options import Options

_FLAGS = (
    *("--format", "--encoding", "--delimiter", "--quotes", "--no-quotes", "--skip-lines", "--column-names"),
    "--eval-column",
)
# What the names of columns and of nested fields say about their values.
_NO_TEXT = re.compile(r"(^|[._])(id|uuid|role)$|\.from$")
_ANSWER = re.compile(r"answer|choice|option|ending|candidate|distractor|target|completion|(^|[._])(sol(ution)?|label)")
_QUESTION = re.compile(
    r"(^|[._])(q|question|query|prompt|text|goal|stem|problem|input|instruction|sentence|premise|hypothesis|claim"
    r"|ctx|content)s?\d?$"
)
_ANSWER_VALUE = re.compile(r"answer|target|solution")
_URL = re.compile(r"\s*\w+://\S+\s*")
# A copy may have other labels than "Question:", "Answer:" and "(A)", or none.
_LABELS = re.compile(r"^\s*(question|q|goal|problem|answer)\s*:|^\s*\(?[A-H][.)]\s|\b(answer|a)\s*:\s*$", re.IGNORECASE)
# A text of this many words that most examples of a file have is an instruction or a licence.
_BOILERPLATE_WORDS, _BOILERPLATE_EXAMPLES = 8, 10

# The path of a column or nested field, such as "choices[].text", and a text in it.
Field = tuple[str, str]


@dataclass(frozen=True)
class Example:
    # Its id, or else its row's number.
    name: str
    questions: list[str]
    # Its answers and choices, and whatever other text it has.
    others: list[str]

    @property
    def texts(self) -> list[str]:
        return [*self.questions, *self.others]


def read_examples(file: InputFile, columns: Sequence[str], options: Options) -> tuple[list[Example], list[str]]:
    """Returns the examples with the text in these columns, or else in all, and the names of the file's columns."""
    rows: list[tuple[str, list[Field]]] = []
    seen: dict[str, None] = {}
    for number, row in enumerate(read_rows(file, options, _FLAGS)):
        row = {name.strip().lower(): value for name, value in row.items()}
        seen.update(dict.fromkeys(row))
        wanted = [name.lower() for name in columns] or [name for name in row if not _NO_TEXT.search(name)]
        fields = [field for name in wanted for field in _fields(name, row.get(name))]
        rows.append((str(number if row.get("id") is None else row["id"]), fields))
    uses = Counter(text for _, fields in rows for text in {text for _, text in fields})
    least = max(_BOILERPLATE_EXAMPLES, len(rows) // 2 + 1)
    boilerplate = {text for text, count in uses.items() if count >= least and len(text.split()) >= _BOILERPLATE_WORDS}
    examples = [
        _example(name, [field for field in fields if field[1] not in boilerplate] or fields) for name, fields in rows
    ]
    return examples, list(seen)


def _fields(path: str, value: Any) -> Iterator[Field]:
    if isinstance(value, str):
        if value.strip() and not _URL.fullmatch(value):
            yield path, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            if not _NO_TEXT.search(inner_path := f"{path}.{str(key).lower()}"):
                yield from _fields(inner_path, inner)
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _fields(f"{path}[]", item)
    elif isinstance(value, bool) and _ANSWER_VALUE.search(path):
        yield from ((path, spelling) for spelling in (("true", "yes") if value else ("false", "no")))
    elif isinstance(value, int | float) and (_ANSWER_VALUE.search(path) or path.endswith("[]")):
        yield path, str(value)


def _example(name: str, fields: list[Field]) -> Example:
    """The questions are the fields whose names say so, or else the longest that is not named as an answer."""
    candidates = [field for field in fields if not _ANSWER.search(field[0])]
    outside_lists = [field for field in candidates if not field[0].endswith("[]")] or candidates
    questions = [field for field in candidates if _QUESTION.search(field[0].replace("[]", ""))]
    questions = questions or sorted(outside_lists, key=lambda field: -len(field[1]))[:1]

    def texts(chosen: list[Field]) -> list[str]:
        return list(dict.fromkeys(_LABELS.sub("", text) for _, text in chosen))

    return Example(name, texts(questions), texts([field for field in fields if field not in questions]))
