"""The one policy for errors of storage and for races with other writers.

- A full disk, a refused write or wrong credentials end the run at once, since no retry would help.
- A file that is gone, or a commit that comes too late, is a `Conflict`: the driver plans again.
- After any other failure of storage, the same call is made again, with longer and longer pauses.
"""

import random
import re
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from quintain.errors import FatalError, QuintainError, cause
from quintain.progress import say
from quintain.table.store import translate_storage_errors

Result = TypeVar("Result")

# Seconds between tries. An outage of object storage may last minutes, while a local disk gets only the first three.
_PAUSES = (0.5, 2, 6.5, 15, 30, 60, 60, 60, 60)
_LOCAL_PAUSES = 3
# How often a task may lose its worker, a commit may come too late, and a run may have to start over.
WORKER_LOSSES, COMMITS, RESTARTS = 8, 40, 4

_DISK_FULL = re.compile("No space left|quota exceeded")
_LASTING = re.compile("Permission denied|File too large|Read-only file system|Operation not permitted")
_MISSING = re.compile(r"Not found: |No such file|NoSuchKey|Object at location \S+ not found")
_LATE_COMMIT = re.compile("commit conflict|Incompatible transaction|concurrent writers", re.IGNORECASE)
# Lance reports some failures of storage as ValueError. It appends a place in its own source to all of them.
_FROM_LANCE = re.compile(r"\.rs:\d+")


class StorageError(FatalError):
    """Storage failed."""


class Conflict(StorageError):
    """Another process changed or removed something that this run depends on."""


def with_retries(uri: str, function: Callable[[], Result], what: object = None) -> Result:
    """Calls a function that reads or writes `uri`, again if storage fails. `what` names the work in messages."""
    pauses = _PAUSES if "://" in uri else _PAUSES[:_LOCAL_PAUSES]
    remaining, what = iter(pauses), what or uri
    while True:
        try:
            with translate_storage_errors(uri):
                return function()
        except (OSError, ValueError) as error:
            _require_passing(uri, error)
            if (pause := next(remaining, None)) is None:
                raise StorageError(
                    f"Storage failed {len(pauses) + 1} times on {what}: {cause(error)}. Finished work is kept: run "
                    "the same command again once storage is back."
                ) from error
            say(f"Storage failed on {what}: {cause(error)[-200:]}. Trying again.")
            time.sleep(pause)


def _require_passing(uri: str, error: Exception) -> None:
    """Raises unless the error may go away by itself."""
    text, again = str(error), "run the same command again"
    if isinstance(error, ValueError) and (not _FROM_LANCE.search(text) or "Invalid user input" in text):
        raise error
    if _DISK_FULL.search(text):
        raise StorageError(
            f"The disk is full: {cause(error)}. Finished work is kept: free some space and {again}."
        ) from error
    if _LASTING.search(text):
        raise StorageError(f"{cause(error)}. Finished work is kept: fix that and {again}.") from error
    if _LATE_COMMIT.search(text):
        raise Conflict(
            f"Other writers kept changing {uri}. Finished work is kept: {again} when they are done."
        ) from error
    if _MISSING.search(text):
        raise Conflict(
            f"A file was removed while it was in use: {cause(error)}. If `quintain reclaim` removed this version of "
            f"{uri}, start again from the latest. To keep a version, give it a tag."
        ) from error


def commit_attempts(table: str) -> Iterator[None]:
    """Paces the tries of a commit that others may get ahead of, and ends them with an error."""
    for attempt in range(COMMITS):
        yield
        time.sleep(random.uniform(0, min(0.02 * attempt, 1)))
    raise QuintainError(
        f"Other writers changed {table} before each of {COMMITS} tries to commit. Finished work is kept: "
        "run the same command again when the table is quieter."
    )


def with_restarts(uri: str, run: Callable[[], Result]) -> Result:
    """Calls a function that plans, runs and commits, again after a conflict. Its checkpoints make that cheap."""
    for _ in range(RESTARTS - 1):
        try:
            return with_retries(uri, run)
        except Conflict:
            say(f"Another process changed {uri} meanwhile. Planning again.")
    return with_retries(uri, run)
