"""Gives each command that reports figures a `--json`, which prints its result in place of the summary for people."""

import dataclasses
import functools
import inspect
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, redirect_stdout
from typing import Annotated, Any

from typer import Option

# What such a command is: a generator that does the work, yields the result, and then prints the summary.
Report = Iterator[Any]
_Json = Annotated[bool, Option("--json", help="Print the result as JSON.")]


def with_json(command: Callable[..., Report], indent: int | None = None) -> Callable[..., None]:
    """Without `indent` the result is one line, so that scripts can append it to a JSON Lines file."""

    @functools.wraps(command)
    def run(as_json: bool, **given: Any) -> None:
        report = command(**given)
        with redirect_stdout(sys.stderr) if as_json else nullcontext():  # a user's UDF may print
            result = next(report)
        if as_json:
            print(json.dumps(result, indent=indent, default=_plain))
        else:
            next(report, None)

    flag = inspect.Parameter("as_json", inspect.Parameter.KEYWORD_ONLY, default=False, annotation=_Json)
    run.__signature__ = inspect.Signature([*inspect.signature(command).parameters.values(), flag])  # type: ignore[attr-defined]
    return run


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    convert = getattr(value, "to_pylist", None) or getattr(value, "tolist", None)  # from Arrow, or NumPy
    return convert() if convert else str(value)
