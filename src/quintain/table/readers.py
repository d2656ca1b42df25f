"""Notes beside a table on what has been made from it, so that a delete can follow its rows there or name the places."""

from contextlib import suppress
from typing import Any, Literal

from quintain.errors import QuintainError, require_format
from quintain.table.layout import READERS
from quintain.table.provenance import digest
from quintain.table.store import Store, in_threads

FORMAT = 1

Kind = Literal["child", "export", "run"]


def register(table: Store, kind: Kind, uri: str, **details: Any) -> None:
    """A table that can only be read gets no note."""
    with suppress(OSError, QuintainError):
        if not table.size(path := f"{READERS}/{kind}-{digest(uri, details)}.json"):
            table.write_json(path, {"format": FORMAT, "uri": uri, **details})


def load(table: Store, kind: Kind) -> list[dict[str, Any]]:
    paths = [path for path in table.list(READERS) if path.startswith(f"{READERS}/{kind}-")]
    records = in_threads(table.read_json, paths)
    for path, record in zip(paths, records, strict=True):
        require_format(record, FORMAT, path)
    return sorted(records, key=lambda each: each["uri"])
