"""Builds every command that a message suggests or that a column records, so that each runs as it is printed."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

# Options at these values are left out.
_DEFAULTS = {
    "tokenizer": "gpt2",
    "text_column": "text",
    "prefix": "",
    "vector_column": "embedding",
    "image_tokens": 64,
    "ngram": 13,
    "encoding": "utf-8",
    "skip_lines": 0,
}


def arguments(*words: str, **options: Any) -> tuple[str, ...]:
    """The words, and then a flag for each option that is not at its default. `text_column` is `--text-column`."""
    found = list(words)
    for name, value in options.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            found.append(f"--{flag}" if value else f"--no-{flag}")
        elif isinstance(value, Mapping):
            found += [f"--{flag}", ",".join(f"{key}={each}" for key, each in value.items())]
        elif isinstance(value, list | tuple):
            found += [f"--{flag}", ",".join(value)]
        elif value is not None and value != _DEFAULTS.get(name):
            found += [f"--{flag}", str(value)]
    return tuple(found)


def flags(**options: Any) -> str:
    return shlex.join(arguments(**options))


def shell(command: str, *operands: object, **options: Any) -> str:
    """A command line for a POSIX shell."""
    names, rest = list(map(str, operands)), arguments(**options)
    if any(name.startswith("-") for name in names):  # which would be taken for a flag
        return shlex.join(["quintain", command, *rest, "--", *names])
    return shlex.join(["quintain", command, *names, *rest])


def recorded(command: Sequence[str], table: str, **options: Any) -> str:
    """The command line for a column's `Provenance.command`, with further options."""
    cut = command.index("--") if "--" in command else len(command)
    place = f"./{table}" if table.startswith("-") else table
    return shlex.join(["quintain", command[0], place, *command[1:cut], *arguments(**options), *command[cut:]])


def backfill_call(table: str, udf: str, **options: Any) -> str:
    """A line of Python. `udf` is the expression for the UDF."""
    rest = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
    return f"quintain.backfill({table!r}, {udf}{rest})"


def delete_rows(table: str, where: str) -> str:
    """A line of Python."""
    return f"lance.dataset({table!r}).delete({where!r})"


def in_order(steps: Sequence[str]) -> str:
    """Several commands as one line, which can be pasted if they are all for the shell or all Python."""
    for_shell = {step.startswith("quintain ") for step in steps}
    return (", and then " if len(for_shell) > 1 else " && " if True in for_shell else "; ").join(steps)
