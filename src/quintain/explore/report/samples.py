"""The documents that the report quotes: of duplicate clusters, of rejects, and those with images."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from quintain.columns.chat.conversations import Conversations, find_conversations, place_images
from quintain.columns.clean import pii
from quintain.errors import QuintainError
from quintain.streaming.reading.decoding import bytes_of, upright
from quintain.table import filters, queries, roles
from quintain.table.snapshot import Snapshot

_EXCERPT, _CLUSTERS, _REASONS, _ILLUSTRATED, _IMAGES, _TURNS, _THUMBNAIL = 400, 10, 12, 6, 4, 6, 320
_RANGES = 6


@dataclass(frozen=True)
class Quoted:
    title: str
    documents: int
    # Ids and excerpts.
    samples: list[tuple[Any, str]]


@dataclass(frozen=True)
class Illustrated:
    id: Any
    # Each is a data URI, or None if it cannot be read.
    images: list[str | None]
    turns: list[tuple[str, str]]


def _excerpt(text: Any) -> str:
    text = "" if text is None else str(text)
    return text[:_EXCERPT].strip() + "..." * (len(text) > _EXCERPT)


def _quote(table: Snapshot, text: str, where: str, count: int) -> list[tuple[Any, str]]:
    """Returns the ids and excerpts of a few rows, spread evenly over those that match."""
    if not len(positions := table.positions(where)):
        return []
    chosen = np.unique(positions[(2 * np.arange(count) + 1) * len(positions) // (2 * count)])
    columns = [name for name in ["id", text, *roles.edits_of(table, text)] if name in table.schema.names]
    rows = table.dataset.take(chosen.tolist(), list(dict.fromkeys(columns))).to_pylist()
    return [(row.get("id"), _excerpt(_as_edited(table, text, row))) for row in rows]


def _as_edited(table: Snapshot, text: str, row: dict[str, Any]) -> Any:
    """Returns the last edit of a row's text. A row that the edit has not reached is quoted without its addresses."""
    edits = roles.edits_of(table, text)
    edited = [row[edit] for edit in edits if row[edit] is not None]
    if edited or not edits or row[text] is None:
        return edited[-1] if edited else row[text]
    without_emails, _ = pii.without_emails(pa.array([row[text]], pa.large_string()))
    return pii.without_ips(without_emails)[0][0].as_py()


def commonest(table: Snapshot, column: str, where: str, count: int) -> list[tuple[Any, int]]:
    query = (
        f"SELECT {filters.quote(column)} AS v, count(*) AS n FROM corpus WHERE {where} GROUP BY 1 ORDER BY 2 DESC, 1"
    )
    return [(row["v"], row["n"]) for row in queries.run(table, f"{query} LIMIT {count}").read_all().to_pylist()]


def clusters(table: Snapshot, survivors: str) -> list[Quoted]:
    largest = commonest(table, survivors, f"{filters.quote(survivors)} IS NOT NULL", _CLUSTERS)
    text = roles.source_text(table, survivors)
    return [Quoted(str(id), copies + 1, _quote(table, text, filters.with_id(table, id), 1)) for id, copies in largest]


def rejects(table: Snapshot, column: str) -> list[Quoted]:
    text, name = roles.source_text(table, column), filters.quote(column)
    if roles.of(table, column) == "flag":
        count = table.dataset.count_rows(name)
        return [Quoted(column, count, _quote(table, text, name, 2))] if count else []
    return [
        Quoted(f"{column}: {reason}", count, _quote(table, text, f"{name} = {filters.literal(reason)}", 2))
        for reason, count in commonest(table, column, f"{filters.quote(column)} <> 'ok'", _REASONS)
    ]


def along_score(table: Snapshot, column: str, edges: list[float]) -> list[Quoted]:
    """Quotes documents from a few equal ranges of a score's histogram, the highest first."""
    name, text = f"CAST({filters.quote(column)} AS double)", roles.source_text(table, column)
    cuts = edges[: -1 : -(-(len(edges) - 1) // _RANGES)]
    found: list[Quoted] = []
    for low, high in zip(cuts, [*cuts[1:], None], strict=True):
        where = f"{name} >= {low:.17e}" + ("" if high is None else f" AND {name} < {high:.17e}")
        if count := table.dataset.count_rows(where):
            title = f"{column}: {low:.3g} to {edges[-1] if high is None else high:.3g}"
            found.insert(0, Quoted(title, count, _quote(table, text, where, 2)))
    return found


def _thumbnail(stored: Any) -> str | None:
    """Returns an image as a data URI. It is always re-encoded, so none of the table's bytes reach the browser."""
    try:
        (image := upright(bytes_of(stored), _THUMBNAIL)).thumbnail((_THUMBNAIL, _THUMBNAIL))
    except Exception:  # Pillow's decoders raise many kinds
        return None
    image.save(out := io.BytesIO(), "JPEG", quality=75)
    return f"data:image/jpeg;base64,{base64.b64encode(out.getvalue()).decode()}"


def _turns(layout: Conversations, row: dict[str, Any], images: int) -> list[tuple[str, str]]:
    try:
        messages = place_images(layout.of_row(row)[0], images)
    except QuintainError:
        return [("", _excerpt(row[layout.columns[0]]))]
    return [(each["role"], _excerpt(" ".join(filter(None, each["content"])))) for each in messages[:_TURNS]]


def illustrated(table: Snapshot) -> list[Illustrated]:
    names = table.schema.names
    binary = [name for name in ("images", "image") if name in names and "binary" in str(table.field(name).type)]
    if not (images := next(iter(binary), None)):
        return []
    try:
        layout: Conversations | None = find_conversations(table, "text")
    except QuintainError:
        caption = next(iter(roles.last_edits(table, "text")), "text")
        layout = Conversations(((caption,),), None, None, images) if caption in names else None
    total, found = table.dataset.count_rows(), []
    columns = [name for name in ("id", images, *(layout.columns if layout else ())) if name in names]
    for start in np.unique(np.arange(_ILLUSTRATED) * total // _ILLUSTRATED)[:total].tolist():
        # Only a few rows are tried at each place, since finding one with an image means reading it.
        tried = range(start, min(start + min(max(total // _ILLUSTRATED, 1), 16), total))
        for row in table.dataset.take(list(tried), columns).to_pylist():
            if stored := row[images] if isinstance(row[images], list | None) else [row[images]]:
                turns = _turns(layout, row, len(stored)) if layout else []
                found.append(Illustrated(row.get("id"), [_thumbnail(each) for each in stored[:_IMAGES]], turns))
                break
    return found
