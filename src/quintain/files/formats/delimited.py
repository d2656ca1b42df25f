"""CSV and TSV. Every cell is text, exactly as it stands.

Python's reader is used, not Arrow's, which takes a stray quote or a file cut off within a cell for data,
and does not know the line that it is on.
"""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, TextIO

import pyarrow as pa

from quintain.files.options import MAX_DOCUMENT_BYTES, TOO_LARGE, BadInput, NeedsFlag, Options
from quintain.files.pieces import Piece, open_bytes

_DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}
_BATCH_CHARACTERS = 4_000_000
_LINES_LOOKED_AT = 12
_UNDECODED = re.compile("[\udc80-\udcff]")


def read(piece: Piece, options: Options) -> Iterator[pa.Table | BadInput]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_DOCUMENT_BYTES))
    with io.TextIOWrapper(open_bytes(piece.source), options.encoding, "surrogateescape", newline="") as file:
        lines = itertools.islice(_lines(file), options.skip_lines, None)
        head, above = list(itertools.islice(lines, _LINES_LOOKED_AT)), options.skip_lines
        delimiter = options.delimiter
        if head and (declared := re.fullmatch(r"sep=(.)\s*", head[0])):  # Excel's way to say it
            delimiter, head, above = delimiter or declared[1], head[1:], above + 1
        delimiter = delimiter or _delimiter(head, _DELIMITERS[piece.source.format])
        _require_header_first(head, above, piece.source.format, options)
        quoting: Any = csv.QUOTE_MINIMAL if options.quotes else csv.QUOTE_NONE
        reader = csv.reader(itertools.chain(head, lines), delimiter=delimiter, quoting=quoting, strict=True)
        yield from _tables(_records(reader, above, options), options)


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_DOCUMENT_BYTES + 1), ""), 1):
        if len(line) > MAX_DOCUMENT_BYTES:
            raise BadInput(TOO_LARGE, number)
        if number == 1 and ("\0" in line[:200] or _UNDECODED.search(line)):
            raise UnicodeError
        yield line.removeprefix("\ufeff") if number == 1 else line


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip().lower() for cell in next(csv.reader([line[:10_000]], delimiter=delimiter), []) if cell.strip()]


def _delimiter(lines: list[str], candidates: str) -> str:
    """The one that cuts the header into the most cells."""
    header = next((line for line in lines if line.strip(candidates + ' "\r\n')), "")
    return max(candidates, key=lambda delimiter: len(next(csv.reader([header], delimiter=delimiter), [])))


def _require_header_first(head: list[str], above: int, format: str, options: Options) -> None:
    """Refuse a file whose first line is a title, or a row, which would be misread as the columns' names."""
    candidates = options.delimiter or _DELIMITERS[format]
    rows = [(n, _cells(line, _delimiter([line], candidates))) for n, line in enumerate(head, above)]
    rows = [(number, cells) for number, cells in rows if cells]
    text = (options.text_column or "text").lower()
    if not rows or text in rows[0][1] or options.skip_lines:
        return
    header = next((number for number, cells in rows if text in cells and len(cells) > 1), None)
    if header is None and len(rows[0][1]) == 1:
        wider = (number for number, cells in rows if len(cells) > 1 or cells == [text])
        header = None if " " not in rows[0][1][0] and not options.delimiter else next(wider, None)
    if header is not None:
        raise NeedsFlag(
            f"this looks like a title, with the header on line {header + 1}. Pass --skip-lines {header}",
            rows[0][0] + 1,
        )
    if any(len(cell) > 200 for cell in rows[0][1]):
        raise NeedsFlag("this looks like a row, not a header. Put the columns' names above it", rows[0][0] + 1)


def _records(reader: Any, above: int, options: Options) -> Iterator[tuple[int, list[str]] | BadInput]:
    """Each row that has anything in it, with the line that it starts on."""
    while True:
        line = above + reader.line_num + 1
        try:
            cells = next(reader, None)
        except csv.Error as error:
            if "field limit" in str(error):
                raise BadInput(f"{TOO_LARGE}, or close its quote", line) from None
            fix = "If quotes in this file are plain text, pass --no-quotes"
            if "end of data" in str(error):
                raise BadInput(
                    f"a quote opens here and never closes, so the file may be cut off. {fix}", line
                ) from None
            yield BadInput(f"a quoted cell goes on after its closing quote. {fix}", line)
            continue
        if cells is None:
            return
        # In a file of one column, a pair of quotes is an empty document. Elsewhere it is an empty row.
        if cells == [""] or any(cell and not cell.isspace() for cell in cells):
            undecoded = any(not cell.isascii() and _UNDECODED.search(cell) for cell in cells)
            yield BadInput(options.undecodable, line) if undecoded else (line, cells)


def _tables(records: Iterator[tuple[int, list[str]] | BadInput], options: Options) -> Iterator[pa.Table | BadInput]:
    if (first := next(records, None)) is None:
        return
    if isinstance(first, BadInput):
        raise first
    names, rows, size = [name.strip() for name in first[1]], [], 0
    for record in records:
        if isinstance(record, BadInput):
            yield record
            continue
        line, cells = record
        # Spreadsheets leave delimiters after the last cell.
        if any(cells[len(names) :]) or any(names[len(cells) :]):
            fix = "Quote cells that hold the delimiter, or pass --delimiter or --skip-lines"
            yield BadInput(f"it has {len(cells)} cells and the header has {len(names)}. {fix}", line)
            continue
        rows.append((cells + [""] * len(names))[: len(names)])
        size += sum(map(len, cells)) + 100
        if size >= _BATCH_CHARACTERS:
            yield _table(names, rows)
            rows, size = [], 0
    yield _table(names, rows)


def _table(names: list[str], rows: list[list[str]]) -> pa.Table:
    columns = [[row[place] for row in rows] for place in range(len(names))]
    kept = [(name, column) for name, column in zip(names, columns, strict=True) if name or any(column)]
    return pa.Table.from_arrays([pa.array(column, pa.string()) for _, column in kept], [name for name, _ in kept])
