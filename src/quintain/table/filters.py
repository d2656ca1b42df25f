"""SQL filters: checking them, and finding the columns and conditions in them. Lance evaluates them."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from quintain.errors import QuintainError, cause, choices
from quintain.table.snapshot import Snapshot

_TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*|/\*.*?\*/)|'(?:[^']|'')*'|"(?:[^"]|"")*"|`(?:[^`]|``)*`|\w+|\S""", re.DOTALL
)
_NESTING = {"(": 1, "[": 1, "CASE": 1, ")": -1, "]": -1, "END": -1}


def _without_comments(where: str) -> str:
    return _TOKEN.sub(lambda token: " " if token["comment"] else token[0], where).strip()


def quote(column: str) -> str:
    return "`" + column.replace("`", "``") + "`"


def name(column: str) -> str:
    """The column for a filter that people read: quoted only if it must be."""
    return column if re.fullmatch(r"[a-z_][a-z0-9_]*", column) else quote(column)


def literal(value: object) -> str:
    return str(value) if isinstance(value, int) else "'" + str(value).replace("'", "''") + "'"


def with_id(table: Snapshot, id: object) -> str:
    """The filter for the rows with this id, which may be a number that was typed as text."""
    kind = table.field("id", "Rows are named by it, and `quintain ingest` adds it.").type
    if not pa.types.is_integer(kind):
        return f"CAST(id AS string) = {literal(str(id))}" if kind != pa.string() else f"id = {literal(str(id))}"
    try:
        return f"id = {pa.scalar(str(id)).cast(kind).as_py()}"
    except pa.ArrowInvalid:
        return "false"


def narrowed(where: str | None, *conditions: str) -> str:
    """`where` with further conditions, none of which has an OR."""
    return " AND ".join([*([f"({where})"] if where else []), *conditions])


def all_of(filters: Iterable[str | None]) -> str | None:
    return " AND ".join(f"({where})" for where in filters if where) or None


def any_of(filters: Iterable[str]) -> str | None:
    return " OR ".join(f"({where})" for where in filters) or None


def mentioned(where: str | None, columns: Iterable[str]) -> list[str]:
    """The columns that `where` may read. Like Lance, it ignores letter case."""
    tokens = (token[0].lower() for token in _TOKEN.finditer(where or ""))
    words = {each[1:-1].replace(each[0] * 2, each[0]) if each[0] in '`"' else each for each in tokens}
    return [column for column in columns if column.lower() in words]


def conditions(where: str | None) -> list[str]:
    """Filters whose AND is `where`, cut as finely as its text allows."""
    if not where:
        return []
    tokens = list(_TOKEN.finditer(where))
    depth, between, wrapped, parts, start = 0, False, tokens[0][0] == "(", [], 0
    for token in tokens:
        word = token[0].upper()
        depth += _NESTING.get(word, 0)
        if depth > 0:
            continue
        wrapped = wrapped and token is tokens[-1]
        if depth < 0 or word == "OR":
            return [where]
        if word == "AND" and not between:
            parts.append(where[start : token.start()])
            start = token.end()
        between = word == "BETWEEN" or (between and word != "AND")
    if wrapped:
        return conditions(where[tokens[0].end() : tokens[-1].start()].strip())
    if not parts:
        return [where]
    return [condition for part in [*parts, where[start:]] for condition in conditions(part.strip())]


@contextmanager
def blaming(table: Snapshot, where: str | None) -> Iterator[None]:
    """Report Lance's complaints about a filter as the user's mistake. Storage errors pass through."""
    try:
        yield
    except (OSError, ValueError) as error:
        if not where or not re.search(r"Invalid user input|applying filter|Not supported", str(error)):
            raise
        if missing := re.search(r'No field named "?([^\n]*?)"?\.(\s|$)', str(error)):
            reason = f'there is no column "{missing[1]}". {choices(missing[1], table.schema.names)}'
        elif syntax := re.search(r"sql parser error: (.*?)( at Line: \d+, Column: \d+)?\)(,|$)", str(error)):
            reason = f"it is not valid SQL ({syntax[1]}). Write it like: NOT is_dup AND source = 'wiki'"
        else:
            reason = f"{cause(error)}."
        raise QuintainError(f'Cannot use the filter "{where}": {reason}') from None


def checked(table: Snapshot, where: str | None) -> str | None:
    """`where` in a form that is safe to put in parentheses, or an error that says what is wrong."""
    if not (where := _without_comments(where or "")):
        return None
    depth = 0
    for token in _TOKEN.finditer(where):
        depth += {"(": 1, ")": -1}.get(token[0], 0)
        if depth < 0:
            raise QuintainError(f'Cannot use the filter "{where}": it has a ")" too many.')
        if token[0][0] == '"' and (name := token[0][1:-1]) in table.schema.names:
            raise QuintainError(
                f"Cannot use the filter {where}: Lance reads {token[0]} as text, not as the column. "
                f"Write {quote(name)} for the column, or '{name}' for the text."
            )
    with blaming(table, where):
        # Without the parentheses, Lance ignores whatever follows the first complete expression.
        table.dataset.scanner(columns=[], filter=f"({where})", with_row_address=True).explain_plan()
    return where
