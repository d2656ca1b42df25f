"""Notes beside a table on what has been made from it, so that a delete can follow its rows there or name the places."""

from typing import Any, Literal

from quintain.errors import QuintainError, require_format
from quintain.progress import say
from quintain.table.layout import READERS
from quintain.table.provenance import digest
from quintain.table.retries import with_retries
from quintain.table.store import Store, in_threads

FORMAT = 1

Kind = Literal["child", "export", "run"]


def register(table: Store, kind: Kind, uri: str, **details: Any) -> None:
    """A table that can only be read gets no note."""
    path, record = f"{READERS}/{kind}-{digest(uri, details)}.json", {"format": FORMAT, "uri": uri, **details}
    try:
        if not with_retries(table.root, lambda: table.size(path)):
            with_retries(table.root, lambda: table.write_json(path, record))
    except QuintainError:
        say(f"Note: {table.root} cannot be written to, so a `quintain delete` there will not know of this {kind}.")


def _notes(table: Store, kind: Kind) -> dict[str, dict[str, Any]]:
    paths = [path for path in table.list(READERS) if path.startswith(f"{READERS}/{kind}-")]
    notes = dict(zip(paths, in_threads(table.read_json, paths), strict=True))
    for path, note in notes.items():
        require_format(note, FORMAT, path)
    return notes


def load(table: Store, kind: Kind) -> list[dict[str, Any]]:
    return sorted(_notes(table, kind).values(), key=lambda note: note["uri"])


def forget(table: Store, kind: Kind, uri: str) -> None:
    table.delete_all([path for path, note in _notes(table, kind).items() if note["uri"] == uri])
