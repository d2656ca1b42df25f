"""Finds the `Path` parameters of a user's UDF, which count by the contents of their files."""

import dataclasses
import os
from collections.abc import Container, Iterator, Mapping
from pathlib import Path
from typing import Any

from quintain.engine.udfs.udf import Udf


def place_of(path: Path) -> str:
    return os.path.abspath(os.path.expanduser(path))


def places_by_parameter(udf: Udf) -> dict[str, list[str]]:
    """Returns the absolute paths within each parameter that has any, the ignored parameters too."""
    values = udf.arguments() if udf.identity is None else udf.identity
    found = {name: [place_of(path) for path in _paths_in(value, ())] for name, value in values.items()}
    return {name: places for name, places in found.items() if places}


def _paths_in(value: Any, within: tuple[int, ...]) -> Iterator[Path]:
    members: Any = ()
    if isinstance(value, Path):
        yield value
    elif isinstance(value, Mapping):
        members = [*value.keys(), *value.values()]
    elif isinstance(value, list | tuple | set | frozenset):
        members = value
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        members = [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if id(value) not in within:
        for member in members:
            if not isinstance(member, str | int | float):
                yield from _paths_in(member, (*within, id(value)))


def with_absolute_paths(value: Any, places: Container[str]) -> Any:
    """Returns a parameter's value with the paths to these places made absolute, to mean the same in any folder."""
    if isinstance(value, Path):
        return Path(place_of(value)) if place_of(value) in places else value
    if type(value) in (list, tuple):
        return type(value)(with_absolute_paths(member, places) for member in value)
    if type(value) is dict:
        return {key: with_absolute_paths(member, places) for key, member in value.items()}
    return value
