"""`show`: looks up single documents, with their values, their tokens, and diffs against related texts."""

import difflib
import random
import re
from dataclasses import dataclass
from typing import Any

from quintain.columns.tokens.tokenizer import Tokenizer, stored_path
from quintain.errors import QuintainError, require_at_least
from quintain.table import filters, roles
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location

_TOKENS_SHOWN = 60
# Comparing takes quadratic time at worst.
_WORDS_COMPARED = 20_000

# The segments of a diff between two texts. Each has what the first text and the second say there.
Difference = list[tuple[str, str]]


@dataclass(frozen=True)
class Document:
    text: str | None
    # Its other columns, and those of them that are stale or incomplete.
    values: dict[str, Any]
    outdated: list[str]
    # The columns that are shown only on request.
    measurements: list[str]
    # The first tokens of each token column, as text.
    tokens: dict[str, list[str]]
    # Diffs against its survivor or its cleaned text, by the title to show above them.
    differences: dict[str, Difference]


def compare(first: str, second: str) -> Difference:
    a, b = (re.findall(r"\s*\S+|\s+", text) for text in (first, second))
    a, b = ([*words[:_WORDS_COMPARED], "".join(words[_WORDS_COMPARED:])] for words in (a, b))
    return [("".join(a[i:j]), "".join(b[k:m])) for _, i, j, k, m in difflib.SequenceMatcher(None, a, b).get_opcodes()]


def look_up(
    table: Location, id: str | None, where: str | None, count: int, seed: int | None, text_column: str
) -> list[Document]:
    """Returns the rows with this id, or random rows if there is no id."""
    require_at_least(1, count=count)
    snapshot = Snapshot(table)
    if text_column != "text":
        snapshot.require_text(text_column)
    narrowed = filters.all_of(
        [filters.checked(snapshot, where, repeatable=False), None if id is None else filters.with_id(snapshot, id)]
    )
    with filters.translate_errors(snapshot, where):
        positions: Any = snapshot.positions(narrowed) if narrowed else range(snapshot.dataset.count_rows())
    if not len(positions):
        asked = " and ".join([*[f"has the id {id!r}"] * (id is not None), *[f'matches "{where}"'] * bool(where)])
        raise QuintainError(
            f"No row of {snapshot.name} {asked}. Check that." if asked else f"{snapshot.name} has no rows."
        )
    chosen = sorted(random.Random(seed).sample(range(len(positions)), min(count, len(positions))))
    outdated = list(filter(Freshness(snapshot).gaps, snapshot.provenance))
    rows = snapshot.dataset.take([int(positions[at]) for at in chosen]).to_pylist()
    return [_document(snapshot, row, text_column, outdated) for row in rows]


def _document(table: Snapshot, row: dict[str, Any], text_column: str, outdated: list[str]) -> Document:
    tokens, differences, shown = {}, {}, {text_column}
    for column, provenance in table.provenance.items():
        if row[column] is None:
            continue
        source = roles.source_text(table, column)
        if provenance.role == "tokens" and "tokenizer_digest" in provenance.details:
            tokenizer = Tokenizer.load(table.store, stored_path(provenance.details["tokenizer_digest"]))
            tokens[column] = [tokenizer.spell(token) for token in row[column][:_TOKENS_SHOWN]]
            shown.add(column)
        elif provenance.role == "duplicate_of" and (compared := source if source in row else text_column) in row:
            survivors = table.dataset.to_table([compared], filters.with_id(table, row[column]), limit=1)[0]
            for survivor in survivors.to_pylist():
                differences[f"its survivor {row[column]}"] = compare(str(row[compared] or ""), str(survivor or ""))
        elif provenance.role == "edited_text" and column != text_column:
            differences[column] = compare(str(row.get(source) or ""), row[column])
            shown.add(column)
    text = None if row.get(text_column) is None else str(row[text_column])
    values = {name: value for name, value in row.items() if name not in shown}
    measurements = [name for name in values if roles.of(table, name) == "measurement"]
    return Document(text, values, outdated, measurements, tokens, differences)
