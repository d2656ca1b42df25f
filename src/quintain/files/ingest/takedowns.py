"""The hashes of a table's purged documents, and the test that keeps those documents out when they come again.

They belong to no version of the table, so that nothing but deleting these files lets a document back in.
"""

import hashlib
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import pyarrow as pa

from quintain.errors import require_format
from quintain.table.layout import TAKEDOWNS
from quintain.table.provenance import digest
from quintain.table.store import Store, in_threads
from quintain.table.urls import page_of

FORMAT = 1
# The columns that hold a document itself.
CONTENT = ("text", "html", "messages", "conversations", "texts")


def _without_nulls(value: Any) -> Any:
    """A struct has null fields for the keys that only other rows have."""
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _hash_of(value: Any) -> str | None:
    """Hashes a document, less the white space at its ends. An empty one has no hash."""
    if isinstance(value, list | dict) and value:
        value = json.dumps(_without_nulls(value), sort_keys=True, default=repr)
    data = value.encode() if isinstance(value, str) else value
    return hashlib.sha256(data.strip()).hexdigest()[:32] if isinstance(data, bytes) and data.strip() else None


def hash_documents(rows: pa.Table, column: str) -> list[str | None]:
    """Hashes each row's document. A conversation counts with its images, since many differ only in those."""
    values = rows[column].to_pylist()
    if pa.types.is_nested(rows[column].type) and (name := next(iter(images_in(rows.schema)), None)):
        pairs = zip(values, rows[name].to_pylist(), strict=True)
        values = [value and [value, *_checksums(images)] for value, images in pairs]
    return list(map(_hash_of, values))


def images_in(schema: pa.Schema) -> list[str]:
    return [name for name in ("images", "image") if name in schema.names]


def _checksums(images: Any) -> list[str | None]:
    listed = images if isinstance(images, list) else [images]
    return [
        _hash_of(each.get("bytes") or each.get("path") if isinstance(each, dict) else each) for each in listed if each
    ]


def remember(store: Store, documents: Mapping[str, Iterable[str | None]], urls: Mapping[str, Iterable[str]]) -> None:
    """`documents` has hashes, and `urls` has pages as `page_of` spells them. Both are by column."""
    record = {
        "documents": {name.lower(): sorted(set(filter(None, hashes))) for name, hashes in documents.items()},
        "urls": {name.lower(): sorted({digest(page) for page in pages}) for name, pages in urls.items()},
    }
    if any(each for kind in record.values() for each in kind.values()):
        store.write_json(f"{TAKEDOWNS}/{digest(record)}.json", {"format": FORMAT, **record})


@dataclass(frozen=True)
class Takedowns:
    # Names all that is in here.
    name: str
    hashes: frozenset[str]
    # In lower case.
    content_columns: frozenset[str]
    url_columns: frozenset[str]

    @classmethod
    def load(cls, store: Store) -> Self | None:
        if not (paths := [path for path in store.list(TAKEDOWNS) if path.endswith(".json")]):
            return None
        records = in_threads(store.read_json, paths)
        for path, record in zip(paths, records, strict=True):
            require_format(record, FORMAT, path)
        hashes = (each for record in records for kind in ("documents", "urls") for each in record[kind].values())
        content, urls = (
            frozenset(name for record in records for name in record[kind]) for kind in ("documents", "urls")
        )
        return cls(digest(paths), frozenset().union(*hashes), content.union(CONTENT), urls)

    def find(self, rows: pa.Table) -> np.ndarray:
        """Marks the rows that have been taken down."""
        found = np.zeros(len(rows), bool)
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            if name.lower() in self.content_columns:
                found |= [each in self.hashes for each in hash_documents(rows, name)]
            if name.lower() in self.url_columns:
                found |= [isinstance(url, str) and digest(page_of(url)) in self.hashes for url in column.to_pylist()]
        return found
