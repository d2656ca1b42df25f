"""Reads a table's provenance as a list of steps: the calls that made its columns, inputs first.

Whoever can write to a table can write its provenance. So what is read here is only ever data, and never code.
"""

import ast
import graphlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from quintain import commands
from quintain.errors import QuintainError
from quintain.table.provenance import Provenance
from quintain.table.snapshot import Snapshot

COMMANDS = (
    *(
        "ask",
        "attach",
        "blocklist",
        "chunk",
        "classify",
        "clean",
        "decontaminate",
        "dedup",
        "derive",
        "embed",
        "expand",
    ),
    *("extract", "language", "quality", "search", "tokenize"),
)
_SWITCHES = ("any", "c4", "chat", "crlf", "cut", "emails", "hybrid", "ips", "keep_flagged", "near", "quotes", "vector")
_REPEATED = ("by", "eval_columns")
_ARGUMENTS = {"any": "any_word", "eval_column": "eval_columns"}
_INTEGERS = (
    *("concurrency", "image_tokens", "limit", "max_bytes", "max_chars", "max_tokens", "ngram", "overlap"),
    *("repeated_lines", "repeated_spans", "retries", "skip_lines", "tokens"),
)
_PARSERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(_INTEGERS, int),
    **dict.fromkeys(("distance", "min_match", "rate_limit", "temperature", "threshold"), float),
    **dict.fromkeys(("choices", "column_names", "columns", "on"), lambda text: text.split(",")),
    **dict.fromkeys(("extra_body", "schema"), json.loads),
    # Arrow prints float32 as "float", which in --types would mean float64.
    "types": lambda text: dict(re.sub("=float$", "=float32", pair).rsplit("=", 1) for pair in text.split(",")),
}


@dataclass(frozen=True)
class Call:
    """A call of one of Quintain's functions, less its first argument, the table."""

    function: str
    operands: list[Any]
    options: dict[str, Any]

    @classmethod
    def parse(cls, command: Sequence[str]) -> "Call | None":
        """Inverts `commands.arguments`. Returns None for what no release has written."""
        words, operands = iter(command[1:]), list[str]()
        options: dict[str, Any] = {}
        try:
            for word in words:
                flag, equals, value = word.removeprefix("--").partition("=")
                name = flag.removeprefix("no-").replace("-", "_")
                argument = _ARGUMENTS.get(name, name)
                if word == "--":
                    operands += words
                elif not word.startswith("--"):
                    operands.append(word)
                elif not argument.isidentifier() or argument in ("address", "api_key", "wait", "workers"):
                    return None
                elif name in _SWITCHES or flag.startswith("no-"):
                    options[argument] = not flag.startswith("no-")
                else:
                    parsed = _PARSERS.get(argument, str)(value if equals else next(words))
                    options[argument] = [*options.get(argument, ()), parsed] if argument in _REPEATED else parsed
        except (ValueError, StopIteration):
            return None
        return cls(command[0], operands, options) if command[0] in COMMANDS else None


@dataclass(frozen=True, eq=False)
class Step:
    provenance: Provenance
    # Those of its outputs that the table still has from it.
    columns: list[str]

    @property
    def where(self) -> str | None:
        """The latest of its filters. A run with that one keeps the others."""
        return self.provenance.where[-1] if self.provenance.where else None

    def bound(self, with_paths: bool = False) -> tuple[str, dict[str, Any]] | None:
        """Returns the name of a user's UDF and its bound parameters, if all of those were recorded."""
        try:
            match ast.parse(self.provenance.call or "", mode="eval").body:
                case ast.Name(name):
                    return name, {}
                case ast.Call(ast.Attribute(ast.Name(name), "bind"), [], keywords):
                    return name, {str(each.arg): commands.read_value(each.value, with_paths) for each in keywords}
        except (SyntaxError, ValueError):
            pass
        return None


def steps_of(table: Snapshot) -> list[Step]:
    by_maker: dict[tuple[str, ...], Step] = {}
    for column, provenance in table.provenance.items():
        key = provenance.fingerprint, *provenance.outputs
        by_maker.setdefault(key, Step(provenance, [])).columns.append(column)
    return inputs_first(list(by_maker.values()))


def inputs_first(steps: list[Step]) -> list[Step]:
    makers = {column: step for step in steps for column in step.columns}
    sorter = graphlib.TopologicalSorter(
        {step: [makers[read] for read in step.provenance.reads if read in makers] for step in steps}
    )
    try:
        return list(sorter.static_order())
    except graphlib.CycleError as error:
        names = " -> ".join(each.columns[0] for each in error.args[1])
        raise QuintainError(f"These columns are recorded as made from each other: {names}. Drop one of them.") from None
