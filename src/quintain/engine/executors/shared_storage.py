"""Makes sure that a cluster's workers see the driver's own files, and not a disk of theirs under the same path."""

import os
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from quintain.engine.executors import cluster
from quintain.errors import QuintainError

# By the place that the user named, a path that must exist.
Signs = dict[str, str]


@contextmanager
def signs(written: Sequence[str], read: Sequence[str] = ()) -> Iterator[Signs]:
    """A folder that tasks write to gets a new empty file, for as long as they run."""
    if cluster.is_private():
        yield {}
        return
    marks = {
        place: os.path.join(place, "_quintain", f"seen-{uuid.uuid4().hex}") for place in written if "://" not in place
    }
    try:
        for mark in map(Path, marks.values()):
            mark.parent.mkdir(parents=True, exist_ok=True)
            mark.touch()
        yield {**{place: place for place in read if "://" not in place}, **marks}
    finally:
        for path in marks.values():
            with suppress(OSError):
                os.unlink(path)


def require_seen(signs: Signs) -> None:
    """On a worker, before its first task."""
    for place, path in signs.items():
        if not os.path.exists(path):
            raise QuintainError(
                f"{place} is a local path that another node of the cluster cannot see. Put it on s3://, or on a disk "
                "that every node mounts at that path."
            )
