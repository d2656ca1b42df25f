"""JSON Lines and JSON arrays: cuts the file into blocks of whole lines for `json_blocks` to parse."""

import codecs
import io
import json
import math
import re
from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, BinaryIO

import pyarrow as pa

from quintain.files.formats.json_blocks import BlockParser
from quintain.files.options import FRAGMENT_BYTES, MAX_DOCUMENT_BYTES, TOO_DEEP, TOO_LARGE, BadInput, Options
from quintain.files.pieces import Piece, open_bytes
from quintain.files.sources import Source

_BLOCK_BYTES = 4_000_000
# An array, or an object that goes on in the next line.
_NOT_LINES = re.compile(rb'(\xef\xbb\xbf)?\s*(\[\s*[{\]]|\{[ \t]*[\r\n]|\{"[^"\r\n]*": ?\[[ \t]*[\r\n])')
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")


def _open(source: Source, options: Options) -> io.BufferedReader:
    file: Any = open_bytes(source)
    if options.encoding != "utf-8":
        file = pa.transcoding_input_stream(pa.PythonFile(file, "r"), options.encoding, "utf-8")
    return file if isinstance(file, io.BufferedReader) else io.BufferedReader(file, 1 << 16)


def split(source: Source, options: Options) -> list[Piece]:
    count = math.ceil(source.size / FRAGMENT_BYTES)
    if count < 2 or options.encoding != "utf-8":
        return []
    with _open(source, options) as file:
        if _NOT_LINES.match(file.peek()):
            return []
    cuts = [source.size * place // count for place in range(count + 1)]
    return [Piece(source, a, b, b - a, share=1 / count, last=b == source.size) for a, b in pairwise(cuts)]


def read(piece: Piece, options: Options) -> Iterator[pa.Table | BadInput]:
    parser = BlockParser(options)
    with _open(piece.source, options) as file:
        if piece.start == 0 and b"\0" in file.peek()[:4]:
            raise UnicodeError
        if piece.stop is None and _NOT_LINES.match(file.peek()):
            for block, numbers in _values(io.TextIOWrapper(file, "utf-8", "surrogateescape", newline="")):
                yield from parser.parse(block, numbers.__getitem__)
        else:
            yield from _lines(file, piece, parser, _LineCounter(piece.source, options))


class _LineCounter:
    """Finds the line at a place in a file. Only errors need that, so it is not kept up while reading."""

    def __init__(self, source: Source, options: Options) -> None:
        self._open = lambda: _open(source, options)
        self._file: BinaryIO | None = None
        self._position, self._line = 0, 1

    def at(self, position: int) -> Callable[[int], int]:
        """The line numbers in a block that starts at `position`. Blocks must be asked about in order."""

        def number(place: int) -> int:
            self._file = self._file or self._open()
            while block := self._file.read(min(_BLOCK_BYTES, position - self._position)):
                self._position += len(block)
                self._line += block.count(b"\n")
            return self._line + place

        return number


def _skip_line(file: BinaryIO, most: float) -> int:
    """Read past the end of this line, or `most` bytes if that is sooner. Returns how many bytes that took."""
    skipped = 0
    while skipped < most and (part := file.readline(_BLOCK_BYTES)):
        skipped += len(part)
        if part.endswith(b"\n"):
            break
    return skipped


def _lines(file: BinaryIO, piece: Piece, parser: BlockParser, lines: _LineCounter) -> Iterator[pa.Table | BadInput]:
    position, stop = piece.start, math.inf if piece.stop is None else piece.stop
    if position:  # the line that crosses the cut belongs to the piece before
        position = file.seek(position - 1)
        position += _skip_line(file, stop - position)
    while position < stop and (block := file.read(int(min(_BLOCK_BYTES, stop - position)))):
        last = block.rfind(b"\n") + 1
        if last < len(block):
            block += file.readline(MAX_DOCUMENT_BYTES + 2 - (len(block) - last))
        numbers, oversized = lines.at(position), len(block) - last > MAX_DOCUMENT_BYTES + 1
        position += len(block)
        ended, block = block.endswith(b"\n"), block[:last] if oversized else block
        yield from parser.parse(block.removeprefix(codecs.BOM_UTF8), numbers)
        if oversized:
            yield BadInput(TOO_LARGE, numbers(block.count(b"\n")))
            position += 0 if ended else _skip_line(file, math.inf)


def _values(file: io.TextIOWrapper) -> Iterator[tuple[bytes, list[int]]]:
    """The items of an array, or objects one after another, as blocks of lines with the lines they came from."""
    decoder = json.JSONDecoder(parse_int=len)  # only the ends of values matter here
    text, at, line = "", 0, 1
    gathered: list[str] = []
    numbers: list[int] = []
    size, expected = 0, "start"

    def refill() -> bool:
        nonlocal text, at
        more = file.read(min(max(_BLOCK_BYTES, len(text) - at), MAX_DOCUMENT_BYTES + 1 - (len(text) - at)))
        text, at = text[at:] + more, 0
        return bool(more)

    while True:
        end = _SPACE.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, end), end
        if at == len(text):
            if refill():
                continue
            break
        if step := _PUNCTUATION.get((expected, text[at])):
            expected, at = step, at + 1
            continue
        if expected == "comma":
            raise BadInput("a comma or a ] is missing. Mend the JSON", line)
        try:
            end = decoder.raw_decode(text, at)[1]
        except RecursionError:
            raise BadInput(TOO_DEEP, line) from None
        except json.JSONDecodeError as error:
            unfinished = error.msg.startswith("Unterminated") or error.pos >= len(text) - 10
            where = line + text.count("\n", at, error.pos)
            if unfinished and len(text) - at > MAX_DOCUMENT_BYTES:
                raise BadInput(TOO_LARGE, line) from None
            if unfinished and refill():
                continue
            raise BadInput(f"it is cut off or not JSON ({error.msg}). Mend it", where) from None
        gathered.append(text[at:end].replace("\n", " "))
        numbers.append(line)
        size, line, at = size + end - at, line + text.count("\n", at, end), end
        expected = "comma" if expected in ("first", "item") else "start"
        if size >= _BLOCK_BYTES:
            yield "\n".join(gathered).encode("utf-8", "surrogateescape"), numbers
            gathered, numbers, size = [], [], 0
    if expected != "start":
        raise BadInput("the array never closes, so the file may be cut off. Fetch it again", line)
    yield "\n".join(gathered).encode("utf-8", "surrogateescape"), numbers


# What may come next within an array, by what was expected and what came.
_PUNCTUATION = {
    ("start", "["): "first",
    ("first", "]"): "start",
    ("comma", ","): "item",
    ("comma", "]"): "start",
}
