"""`chunk`: cuts each text into pieces of a limited number of tokens, at the ends of paragraphs and sentences."""

import re
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from quintain import commands
from quintain.columns.tokens.loading import find_tokenizer
from quintain.columns.tokens.tokenizer import Tokenizer
from quintain.engine.expand.expand import Expanded, expand
from quintain.engine.udfs.udf import udf
from quintain.errors import QuintainError, require_at_least
from quintain.table import corpus
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location

_CLOSING = "[\"')\\]\u201d\u2019\u300d]*"
# The places to cut, the best first: after a paragraph, a sentence or a line, and a word.
_PARAGRAPH = re.compile(r"\n[ \t\r]*\n")
_SENTENCE = re.compile(rf"[.!?\u061f\u0964]{_CLOSING}\s(?![a-z])|[\u3002\uff01\uff1f]{_CLOSING}|\n")
_WORD, _NOT_SPACE = re.compile(r"\s"), re.compile(r"\S")
# One character can take up to four tokens.
_FEWEST_TOKENS = 8


class Chunker:
    def __init__(self, tokenizer: Tokenizer, tokens: int, overlap: int) -> None:
        self._tokenizer, self._tokens, self._overlap = tokenizer, tokens, overlap

    def __call__(self, text: str) -> Iterator[tuple[str, int, int]]:
        """Yields each chunk, without white space at its ends, and the characters at which it starts and ends."""
        ends, start, covered = self._tokenizer.token_ends(text), 0, 0
        while following := _NOT_SPACE.search(text, covered):
            start = _NOT_SPACE.search(text, start).start()  # type: ignore[union-attr]
            if (stop := self._cut(text, ends, start, following.end())) is None:  # the overlap leaves no room
                start = following.start()
                stop = self._cut(text, ends, start, following.end()) or following.end()
            yield text[start:stop], start, stop
            start, covered = self._overlap_start(text, ends, start, stop), stop

    def _cut(self, text: str, ends: np.ndarray, start: int, least: int) -> int | None:
        """Finds where a chunk from `start` ends, at `least` or later. Returns None if that is too many tokens."""
        first, budget = int(np.searchsorted(ends, start, "right")), self._tokens
        while budget > 0:
            limit = len(text) if first + budget >= len(ends) else int(ends[first + budget - 1])
            stop = limit
            if _NOT_SPACE.search(text, limit):
                # A paragraph's end is preferred only if the chunk is then at least half full.
                places = (_PARAGRAPH, max((start + limit) // 2, least - 1)), (_SENTENCE, least - 1), (_WORD, least)
                found = (_last_end(pattern, text, lowest, limit) for pattern, lowest in places)
                stop = next(filter(None, found), limit)
            if (stop := start + len(text[start:stop].rstrip())) < least:
                return None
            # By itself, a chunk may have other tokens at its ends than it has within the text.
            if (over := len(self._tokenizer.encode(text[start:stop])) - self._tokens) <= 0:
                return stop
            budget -= over
        return None

    def _overlap_start(self, text: str, ends: np.ndarray, start: int, stop: int) -> int:
        """Finds where the next chunk starts: at the first sentence within the overlap, or else the first word."""
        if not self._overlap or (last := int(np.searchsorted(ends, stop)) - self._overlap) < 0:
            return stop
        lowest = max(int(ends[last]) - 1, start + 1)
        found = (pattern.search(text, lowest, stop - 1) for pattern in (_SENTENCE, _WORD))
        return next((each.end() for each in found if each), min(lowest + 1, stop))


def _last_end(pattern: re.Pattern[str], text: str, lowest: int, limit: int) -> int | None:
    """Finds the end of the last match that has only white space beyond `limit`."""
    ends = (each.end() for each in pattern.finditer(text, lowest, limit + 3))
    return max((end for end in ends if not text[limit:end].strip()), default=None)


def chunk(
    table: Location,
    out: Location,
    *,
    tokens: int = 512,
    overlap: int = 0,
    tokenizer: Location = "gpt2",
    text_column: str | None = None,
    columns: Sequence[str] = (),
    where: str | None = None,
    keep_flagged: bool = False,
    replace: bool = False,
    workers: int | None = None,
    address: str | None = None,
    wait: float = 600,
) -> Expanded:
    """Cut each text into chunks, in a child table with `text`, `char_start` and `char_end`.

    Args:
        table: The parent table's path or URI.
        out: The child table, which is made if need be.
        tokens: The most tokens in a chunk.
        overlap: About how many tokens from the end of a chunk begin the next one too.
        tokenizer: As in `tokenize`.
        text_column, columns, where, keep_flagged, replace, workers, address, wait: As in `expand`.
    """
    require_at_least(_FEWEST_TOKENS, tokens=tokens)
    if not 0 <= overlap <= tokens // 2:
        raise QuintainError(f"overlap must be from 0 to half of the {tokens} tokens, not {overlap}.")
    snapshot = Snapshot(table)
    snapshot.require_text(corpus.text_column(snapshot, text_column))
    found, sizes = find_tokenizer(str(tokenizer)), {"tokens": tokens, "overlap": overlap}
    outputs = {"text": pa.string(), "char_start": pa.int32(), "char_end": pa.int32()}
    declared = udf(
        outputs, name="chunk", inputs=[corpus.TEXT], version=1, identity={"tokenizer": found.digest, **sizes}
    )
    command = commands.arguments("chunk", **sizes, tokenizer=found.name)
    chunker = declared(Chunker).bind(tokenizer=found, **sizes).for_command(command)
    return expand(
        table,
        chunker,
        out,
        columns=columns,
        where=where,
        keep_flagged=keep_flagged,
        text_column=text_column,
        replace=replace,
        timeout=0,
        workers=workers,
        address=address,
        wait=wait,
    )
