"""`search`: by words, by meaning or both, and the answer as a column."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa

from quintain import commands
from quintain.engine.backfill.backfill import backfill
from quintain.engine.backfill.targets import require_own_name
from quintain.engine.executors.executor import Executor
from quintain.engine.stages.scratch import Scratch
from quintain.engine.udfs.udf import udf
from quintain.errors import QuintainError, require_at_least
from quintain.explore.search import words
from quintain.explore.search.matches import Query, find, prepared
from quintain.progress import counted, say
from quintain.table import filters
from quintain.table.provenance import ROW_ADDRESS
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


def search(
    table: Location,
    text: str | None = None,
    *,
    vector: bool = False,
    hybrid: bool = False,
    like: Any = None,
    any_word: bool = False,
    where: str | None = None,
    limit: int = 10,
    distance: float | None = None,
    save_as: str | None = None,
    text_column: str = "text",
    vector_column: str = "embedding",
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> pa.Table:
    """The best matches first: their `id`, `score`, a `snippet` and their `text`. An index is built on first use.

    Args:
        table: A Lance table's path or URI.
        text: Words that a document must all have, in any letter case, and phrases in double quotes.
        vector: Search for the text's meaning, in the column that `embed` made. The score is the cosine.
        hybrid: Fuse the ranks by meaning and by any of the words.
        like: In place of a text, the id of a document whose neighbours to find.
        any_word: One of the words or phrases is enough.
        where: A SQL filter for the rows to search.
        limit: The most rows to return.
        distance: For vectors, the most that a match's cosine may be below 1.
        save_as: Also write a column that is true for every match, and false for all other rows. Without
            `distance`, the matches of a search by vector are the best `limit`.
        text_column, vector_column: The columns to search.
        workers, address, wait: As in `backfill`, for `save_as`.
    """
    require_at_least(1, limit=limit)
    require_at_least(0, distance=distance)
    if (text is None) == (like is None) or (hybrid and (vector or like is not None)):
        raise QuintainError("Give either a text or --like ID, and with a text at most one of --vector and --hybrid.")
    mode = "hybrid" if hybrid else "vector" if vector or like is not None else "words"
    if distance is not None and mode != "vector":
        raise QuintainError("--distance is for a search with --vector or --like.")
    snapshot = Snapshot(table)
    where = filters.checked(snapshot, where, repeatable=save_as is not None)
    query = Query(text, like, mode, any_word, where, distance, text_column, vector_column)
    if save_as is not None:
        require_own_name(snapshot, save_as, "search")
    snapshot = prepared(snapshot, query)
    if save_as is not None:
        _save(snapshot, query, save_as, limit, workers, address, wait)
    shown = [name for name in dict.fromkeys(["id", text_column]) if name in snapshot.schema.names]
    rows = find(snapshot, query, shown, limit, exact=save_as is not None)
    texts = rows[text_column] if text_column in shown else pa.nulls(len(rows), pa.string())
    pattern = None if mode == "vector" else words.pattern(text or "")
    snippets = pa.array([words.snippet(each or "", pattern) for each in texts.to_pylist()], pa.string())
    ids = rows["id"] if "id" in shown else pa.nulls(len(rows))
    return pa.table({"id": ids, "score": rows["_score"], "snippet": snippets, "text": texts})


def _is_among(address: pa.Array, *, matches: np.ndarray) -> tuple[np.ndarray]:
    return (np.searchsorted(matches, address, "right") > np.searchsorted(matches, address),)


def _save(
    table: Snapshot, query: Query, name: str, limit: int, workers: int | None, address: str | None, wait: float
) -> None:
    """Writes the matches as a column. It depends on all rows, since any new row can change the best few."""
    top = limit if query.mode != "words" and query.distance is None else None

    def find_matches(scratch: Scratch, executor: Executor) -> dict[str, Any]:
        return {"matches": np.sort(find(scratch.table, query, [], top, exact=True)[ROW_ADDRESS].to_numpy())}

    switches = [*[f"--{query.mode}"] * (query.mode != "words"), *["--any"] * query.any_word]
    options = {name: getattr(query, name) for name in ("like", "where", "distance", "text_column", "vector_column")}
    command = commands.arguments("search", *switches, save_as=name, limit=top, **options)
    identity = {key: str(value) for key, value in {**asdict(query), "limit": top}.items()}
    details = {"search": query.text if query.like is None else f"like {query.like}"}
    flag = udf({name: pa.bool_()}, name="search", inputs=[ROW_ADDRESS], version=1, identity=identity, details=details)
    flags = replace(
        flag(_is_among),
        prepare=find_matches,
        reads_where=query.where,
        whole_table=(*query.columns, *filters.mentioned(query.where, table.schema.names)),
        command=(*command, *([] if query.text is None else ["--", query.text])),
    )
    version = backfill(table.name, flags, timeout=0, workers=workers, address=address, wait=wait).version
    marked = table.at(version).dataset.count_rows(filters.quote(name))
    say(
        f'Marked {counted(marked, "row")} in column "{name}", at version {version}. To leave them out, filter '
        f"with: NOT {filters.name(name)}"
    )
