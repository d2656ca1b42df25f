"""The hashes of a table's purged documents, and the test that keeps those documents out when they come again.

They belong to no version of the table, so that nothing but deleting these files lets a document back in.
"""

import hashlib
import json
import secrets
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from quintain.errors import require_format
from quintain.table import roles
from quintain.table.addresses import ROWS_AT_ONCE
from quintain.table.arrow_types import image_columns, without_nulls
from quintain.table.family import ancestors
from quintain.table.layout import RETURNED, TAKEDOWNS
from quintain.table.provenance import digest
from quintain.table.rows import take_rows
from quintain.table.snapshot import Snapshot
from quintain.table.store import Store, in_threads
from quintain.table.urls import page_of

FORMAT = 1
RETURNED_FORMAT = 1
# The columns that hold a document itself.
CONTENT = ("text", "html", "messages", "conversations", "texts")
# In any other column, a shorter text is not taken for a document: it may be a label that equals one by chance.
_FEWEST_BYTES = 40
# A shorter text in a row with an image is its caption, which other images may share.
_CAPTION_BYTES = 200


def document_columns(table: Snapshot, *named: str) -> list[str]:
    """Lists the columns by which a document may come back. An export's text may be a cleaned one."""
    known = {*CONTENT, *(name.lower() for name in named)}
    return [name for name in table.schema.names if name.lower() in known or _is_made_text(table, name)]


def _is_made_text(table: Snapshot, column: str) -> bool:
    """Whether the column is an edit of the text, or the text that `extract` has made under any prefix."""
    provenance = table.provenance.get(column)
    is_extracted = provenance is not None and provenance.keeps_without and provenance.outputs[0] == column
    return bool(is_extracted) or roles.of(table, column) == "edited_text"


def _hash_of(value: Any) -> str | None:
    """Hashes a document, less the white space at its ends. An empty one has no hash."""
    if isinstance(value, list | dict) and value:
        value = json.dumps(without_nulls(value), sort_keys=True, default=repr)
    data = value.encode() if isinstance(value, str) else value
    return hashlib.sha256(data.strip()).hexdigest()[:32] if isinstance(data, bytes) and data.strip() else None


def hash_documents(rows: pa.Table, column: str) -> list[str | None]:
    """Hashes each row's document. A conversation or a caption counts with its images, in which many differ."""
    values = rows[column].to_pylist()
    if name := next(iter(images_in(rows.schema)), None):
        is_conversation = pa.types.is_nested(rows[column].type)
        for row, images in enumerate(rows[name].to_pylist()):
            value = values[row]
            is_caption = isinstance(value, str) and 0 < len(value.strip().encode()) < _CAPTION_BYTES
            if value and is_conversation:
                values[row] = [value, *_checksums(images)]
            elif is_caption and any(checksums := _checksums(images)):
                values[row] = [value.strip(), *checksums]
    return list(map(_hash_of, values))


def hashes_at(table: Snapshot, addresses: np.ndarray, columns: list[str]) -> dict[str, list[str | None]]:
    """Hashes the documents that these rows have in each of these columns."""
    hashes: dict[str, list[str | None]] = {column: [] for column in columns}
    for start in range(0, len(addresses) if columns else 0, ROWS_AT_ONCE):
        for column in columns:
            read = list(dict.fromkeys([column, *images_in(table.schema)]))
            hashes[column] += hash_documents(take_rows(table, addresses[start : start + ROWS_AT_ONCE], read), column)
    return hashes


def images_in(schema: pa.Schema) -> list[str]:
    """Names the columns of images. Stored hashes go by the first, which is `images` or `image` if there is one."""
    return [name for name in ("images", "image") if name in schema.names] or image_columns(schema)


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


def note_returned(store: Store, fragment: int, offsets: list[int], ids: list[Any]) -> None:
    """Records that a purged document was computed from these rows of a fragment, so that they are purged too."""
    note = {"format": RETURNED_FORMAT, "fragment": fragment, "offsets": offsets, "ids": ids}
    store.write_json(f"{RETURNED}/{secrets.token_hex(16)}.json", note)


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

    @classmethod
    def of(cls, table: Snapshot, *others: Store) -> Self | None:
        """Loads the takedowns of a table and of the tables above it, which hold for all that is made from those."""
        stores = [table.store, *(parent.store for parent in ancestors(table)), *others]
        if not (found := list(filter(None, map(cls.load, stores)))):
            return None
        return cls(
            digest([some.name for some in found]),
            frozenset().union(*(some.hashes for some in found)),
            frozenset().union(*(some.content_columns for some in found)),
            frozenset().union(*(some.url_columns for some in found)),
        )

    @classmethod
    def of_hashes(cls, documents: Mapping[str, Iterable[str | None]]) -> Self:
        hashes = frozenset(filter(None, (hash for some in documents.values() for hash in some)))
        return cls(digest(sorted(hashes)), hashes, frozenset(CONTENT), frozenset()).also_in(documents)

    def also_in(self, columns: Iterable[str]) -> Self:
        """Has these columns count as documents too."""
        return replace(self, content_columns=self.content_columns.union(name.lower() for name in columns))

    def find(self, rows: pa.Table) -> np.ndarray:
        """Marks the rows that have been taken down."""
        found = np.zeros(len(rows), bool)
        for name, column in zip(rows.column_names, rows.columns, strict=True):
            if name.lower() in self.url_columns:
                urls = column.to_pylist()
                found |= np.array([isinstance(url, str) and digest(page_of(url)) in self.hashes for url in urls], bool)
            found |= self.find_texts(rows, name)
        return found

    def find_texts(self, rows: pa.Table, column: str) -> np.ndarray:
        """Marks the rows that have a purged document in this column."""
        found, values = np.zeros(len(rows), bool), rows[column]
        if column.lower() in self.content_columns:
            found[:] = [hash in self.hashes for hash in hash_documents(rows.select([column]), column)]
            if images_in(rows.schema):
                found |= np.array([hash in self.hashes for hash in hash_documents(rows, column)], bool)
        elif values.type in (pa.string(), pa.large_string()):
            long = np.flatnonzero(pc.binary_length(values).fill_null(0).to_numpy() >= _FEWEST_BYTES)
            found[long] = [_hash_of(text) in self.hashes for text in values.take(long).to_pylist()]
        return found
