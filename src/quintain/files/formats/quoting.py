"""Feeds lines to the CSV reader, and watches for what it would take without a word.

That is a row too large to hold, and a TSV file whose quotes are plain text: many programs write TSV without quoting.
"""

import re
from collections.abc import Iterator
from itertools import islice

from quintain.files.options import MAX_CELLS, MAX_DOCUMENT_BYTES, TOO_LARGE, BadInput, NeedsFlag, Note

_CHOICE = "Pass --no-quotes if the file's quotes are plain text, or --quotes if they enclose cells"


class RecordLines:
    def __init__(self, lines: Iterator[str], delimiter: str, quotes: bool | None, lines_above: int) -> None:
        self._lines, self.delimiter, self._quotes, self._number = lines, delimiter, quotes is not False, lines_above
        mark = re.escape(delimiter)
        self._cell = re.compile(rf'(?:"[^"]*+(?:""[^"]*+)*+"?+)?+[^{mark}]*+(?:({mark})|$)')
        # Whether it is still open how the file uses quotes, and the first line that showed each use.
        self._in_doubt = quotes is None and delimiter == "\t"
        self._enclosing = self._plain = 0
        self.notes: list[Note] = []
        self.begin_record()

    def begin_record(self) -> int:
        """Returns the number of the line that the record starts on."""
        self._first, self._start, self._cells, self._size = "", self._number + 1, 0, 0
        # How many tabs its lines have, blank ones aside.
        self._tabs: set[int] = set()
        return self._start

    def __iter__(self) -> "RecordLines":
        return self

    def __next__(self) -> str:
        line = next(self._lines)
        self._number += 1
        self._size += len(line)
        if self._number == self._start:
            self._first = line
            if len(line) >= MAX_CELLS:
                self._cells = self._count(line)
        elif '"' in line:  # a record goes on only within quotes
            self._cells += self._count('"' + line)
        if self._cells >= MAX_CELLS:
            raise BadInput(f"it is over the limit of {MAX_CELLS:,} cells for one row. Check --delimiter", self._start)
        if self._size > MAX_DOCUMENT_BYTES + MAX_CELLS:
            raise BadInput(f"{TOO_LARGE}, or close its quote", self._start)
        if self._in_doubt and line.strip("\r\n"):
            self._tabs.add(line.count("\t"))
        return line

    def _count(self, line: str) -> int:
        """The delimiters outside quotes, up to the limit."""
        if not self._quotes or '"' not in line:
            return line.count(self.delimiter)
        return sum(cell[1] is not None for cell in islice(self._cell.finditer(line), MAX_CELLS))

    def end_record(self, cells: list[str]) -> None:
        if not self._in_doubt or '"' not in self._first:
            return
        if self._number > self._start:
            self._check_joined_lines(cells)
        elif len(written := self._first.rstrip("\r\n").split("\t")) == len(cells):
            # A program that quotes cells also quotes each cell that has a quote in it.
            if any(raw == cell and '"' in cell for raw, cell in zip(written, cells, strict=True)):
                self._plain = self._plain or self._start
            if written != cells:
                self._enclosing = self._enclosing or self._start
        if self._plain and self._enclosing:
            raise NeedsFlag(
                f"quotes seem to enclose a cell here, but on line {self._plain:,} one is plain text. {_CHOICE}",
                self._enclosing,
            )

    def _check_joined_lines(self, cells: list[str]) -> None:
        self._enclosing = self._enclosing or self._start
        # Quotes do enclose cells if one was doubled, or if the lines could not each be a row.
        if self._tabs != {len(cells) - 1} or any('"' in cell and re.search("[\r\n]", cell) for cell in cells):
            self._in_doubt = False
        elif len(cells) > 1:
            raise NeedsFlag(
                f"a quote joins the lines from here to line {self._number:,} into one row, though each could be a row "
                f"of its own. {_CHOICE}",
                self._start,
            )
        elif not self.notes:  # with one column, every text of several lines looks like this
            self.notes.append(Note(f"In a TSV file, quotes joined several lines into one row. {_CHOICE}."))
