"""Builds every command that a message suggests or that a column records, so that each runs as it is printed."""

import ast
import re
import shlex
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from quintain import private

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
    "temperature": 0,
    "max_tokens": 1024,
    "max_chars": 16_000,
    "concurrency": 32,
    "retries": 6,
    "extractor": "trafilatura",
    "max_bytes": 5_000_000,
    "url_column": "url",
}
_LONGEST_VALUE = 2000
_LITERAL_TYPES = (type(None), bool, int, float, str, bytes, list, tuple, set, dict)
_UNRECORDED = "<as before>"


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
    """Returns a command line for a POSIX shell."""
    names, rest = list(map(str, operands)), arguments(**options)
    if any(name.startswith("-") for name in names):  # which would be taken for a flag
        return shlex.join(["quintain", command, *rest, "--", *names])
    return shlex.join(["quintain", command, *names, *rest])


def recorded(command: Sequence[str], table: str, **options: Any) -> str:
    """Returns the command line for a column's `Provenance.command`, with further options."""
    cut = command.index("--") if "--" in command else len(command)
    place = f"./{table}" if table.startswith("-") else table
    return shlex.join(["quintain", command[0], place, *command[1:cut], *arguments(**options), *command[cut:]])


def bound(udf: str, parameters: Mapping[str, Any]) -> str:
    """Returns the Python expression for a UDF with these parameters.

    A value that is secret, long or no literal is left for the user to fill in. Until then the line is a syntax error,
    so it can never run with another value.
    """
    values = [f"{name}={_literal(name, value) or _UNRECORDED}" for name, value in parameters.items()]
    return f"{udf}.bind({', '.join(values)})" if values else udf


def has_secret(text: str) -> bool:
    return private.HIDDEN in text or private.scrub(text) != text or private.scrub_argument(text) != text


def read_value(expression: ast.expr, with_paths: bool = False) -> Any:
    """Reads back a parameter that `bound` wrote. Raises ValueError for anything but a literal, and runs no code."""
    match expression:
        case ast.Call(ast.Name("Path"), [ast.Constant(str(path))], []) if with_paths:
            return Path(path)
        case ast.List(members):
            return [read_value(member, with_paths) for member in members]
        case ast.Tuple(members):
            return tuple(read_value(member, with_paths) for member in members)
        case ast.Dict(keys, values) if all(isinstance(key, ast.Constant) for key in keys):
            pairs = zip(keys, values, strict=True)
            return {ast.literal_eval(key or ""): read_value(value, with_paths) for key, value in pairs}
    return ast.literal_eval(expression)


def without_secrets(call: str) -> str:
    """Returns a recorded expression for a UDF as `bound` would write it today. Earlier releases hid fewer secrets."""
    try:
        expression = ast.parse(call.replace(_UNRECORDED, "..."), mode="eval").body
        match expression:
            case ast.Call(ast.Attribute(ast.Name(name), "bind"), [], keywords):
                return bound(name, {str(each.arg): read_value(each.value, with_paths=True) for each in keywords})
    except (SyntaxError, ValueError, TypeError):
        pass
    return private.scrub(call)


def _literal(name: str, value: Any) -> str | None:
    if not isinstance(value, Path) and type(value) not in _LITERAL_TYPES:
        return None
    text = repr(value)
    if len(text) > _LONGEST_VALUE or private.is_secret(name, value):
        return None
    text = text.replace("PosixPath('/", "Path('/")  # a relative path would mean another file in another folder
    try:
        return text if read_value(ast.parse(text, mode="eval").body, with_paths=True) == value else None
    except (ValueError, SyntaxError, TypeError):
        return None


def python_call(function: str, table: str, udf: str, **options: Any) -> str:
    """Returns a line of Python that calls `backfill` or `expand`. `udf` is the expression for the UDF."""
    rest = "".join(f", {name}={value!r}" for name, value in options.items() if value is not None)
    return f"quintain.{function}({table!r}, {udf}{rest})"


def delete_rows(table: str, where: str) -> str:
    """Returns a line of Python that deletes rows."""
    return f"lance.dataset({table!r}).delete({where!r})"


def in_order(steps: Sequence[str]) -> str:
    """Several commands as one line, which can be pasted if they are all for the shell or all Python."""
    for_shell = {step.startswith("quintain ") for step in steps}
    return (", and then " if len(for_shell) > 1 else " && " if True in for_shell else "; ").join(steps)


def only_flags(message: str, known: Sequence[str]) -> str:
    """Removes a message's sentences about flags that the running command does not have."""
    sentences = re.split(r"(?<=\.) ", message)
    kept = [each for each in sentences[1:] if set(re.findall(r"(?<!\S)--[a-z-]+", each)) <= set(known)]
    return " ".join([sentences[0], *kept])
