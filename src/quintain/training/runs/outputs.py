"""Refuses an `--out` that would write into one of the command's own inputs."""

import os
from collections.abc import Iterable

from quintain.errors import QuintainError
from quintain.table.store import Location, absolute
from quintain.training.runs.folder import CHECKPOINT


def _resolved(location: Location) -> str:
    uri = absolute(location).removeprefix("file://")
    return uri if "://" in uri else os.path.realpath(uri)


def require_outside_tables(out: Location, tables: Iterable[Location]) -> None:
    for table in tables:
        if f"{_resolved(out)}/".startswith(f"{_resolved(table)}/"):
            raise QuintainError(
                f"{os.fspath(out)} would write into the table {os.fspath(table)}. Give --out a folder outside it."
            )


def require_other_than_model(out: Location, model: Location) -> None:
    """`model` is a run, one of its checkpoints or a Hugging Face folder. A new folder within it does no harm."""
    folder = CHECKPOINT.sub("", _resolved(model)).rstrip("/")
    if _resolved(out) in (folder, f"{folder}/checkpoints"):
        raise QuintainError(
            f"{os.fspath(out)} holds the model that this command reads, and must not be overwritten. "
            "Give --out a new folder."
        )
