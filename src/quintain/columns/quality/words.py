"""Splits text into words and punctuation marks for the quality rules.

The rules' thresholds were tuned on spaCy's English tokens, so this keeps to its conventions: punctuation is split
off a word's ends, and splits a word only between letters or digits; a contraction is two tokens; a URL is one.
"""

import functools

import numpy as np

from quintain.columns.unicode import BASE, LAST_POINT, categories, decode
from quintain.jit import njit

SPACE, LETTER, DIGIT, PUNCTUATION, TERMINAL, BREAK, _LOWER, _UPPER = (1 << bit for bit in range(8))
# Characters that are split off either end of a word (_EDGE) or its start (_LEAD), quotes, and those that may split it.
_EDGE, _LEAD, _QUOTE, _ICON, _DASH, _JOIN, _CUT = (1 << bit for bit in range(8, 15))

_QUOTES = "'\"`\u00b4"
_MEMBERS = {
    SPACE: "\t\n\v\f\r\x1c\x1d\x1e\x1f\x85",
    BREAK: "\n\v\f\r\x85\u2028\u2029",
    PUNCTUATION: "$%+<=>^`|~",
    # With the full stops of Armenian, Arabic, Urdu, Devanagari, Myanmar, Ethiopic, Khmer, Chinese and Japanese.
    TERMINAL: ".!?\u203c\u203d\u0589\u061f\u06d4\u0964\u0965\u104b\u1362\u17d4\u3002\uff01\uff0e\uff1f\uff61",
    _QUOTE: _QUOTES,
    _EDGE: _QUOTES + ",:;!?\u00bf\u00a1<>_#*&\u00b7\u2026\u2013\u2014\u060c\u061f\u0964\u3001\u3002\uff01\uff0c\uff1f",
    _LEAD: "%=+\u00a7",
    _ICON: "\u2026",
    _DASH: "-~\u2013\u2014",
    _JOIN: ":<>=/",
}
_BY_CATEGORY = {
    SPACE: "Zs Zl Zp",
    LETTER: "Lu Ll Lt Lm Lo",
    DIGIT: "Nd",
    PUNCTUATION: "Pc Pd Ps Pe Pi Pf Po Cc",
    _LOWER: "Ll Lo",
    _UPPER: "Lu Lo",
    _EDGE: "Ps Pe Pi Pf So",
    _LEAD: "Sc",
    _QUOTE: "Pi Pf",
    _ICON: "So",
}


def hash_of(word: str) -> int:
    """Returns the hash that `split` gives a token."""
    return functools.reduce(lambda total, each: (total * int(BASE) + ord(each)) % 2**64, word, 1)


_SHORTENED = "Mr Mrs Ms Dr Prof St Mt Jr Gen Gov Rep Rev Sen Inc Ltd Co co Corp Bros vs Calif Fla Mass"
_MONTHS = "Jan Feb Mar Apr Jun Jul Aug Sep Sept Oct Nov Dec"
_ABBREVIATIONS = np.array([hash_of(word) for word in f"{_SHORTENED} {_MONTHS} e.g i.e a.m p.m".split()], np.uint64)
_UNITS = np.array(
    [hash_of(word) for word in ["m", "km", "cm", "mm", "g", "kg", "mg", "ft", "mph", "am", "pm"]], np.uint64
)
_CONTRACTED = np.array([hash_of(word) for word in ["s", "S", "d", "m", "ll", "re", "ve"]], np.uint64)
DOT, _COMMA, _COLON, _SLASH, _PLUS, _MINUS, _STAR, _PERCENT, _N, _T = map(ord, ".,:/+-*%nt")


@functools.cache
def classes() -> np.ndarray:
    """Returns the flags of each code point."""
    names, which = np.unique(categories(), return_inverse=True)
    flags = [sum(flag for flag, wanted in _BY_CATEGORY.items() if name in wanted) for name in names]
    table = np.array(flags, np.uint16)[which]
    for flag, members in _MEMBERS.items():
        table[[ord(each) for each in members]] |= flag
    return table


@njit(forceinline=True)
def _is_among(known: np.ndarray, points: np.ndarray, start: int, stop: int) -> bool:
    word = np.uint64(1)
    for at in range(start, stop):
        word = word * BASE + np.uint64(points[at])
    return word in known


@njit(forceinline=True)
def _suffix(points: np.ndarray, flags: np.ndarray, start: int, stop: int) -> int:
    """Returns how many characters come off the end of a word of two or more."""
    last, before = stop - 1, flags[stop - 2]
    if flags[last] & _EDGE or (before & DIGIT and flags[last] & _LEAD):
        return 1
    if points[last] == DOT:
        size = 1
        while size < stop - start and points[last - size] == DOT:
            size += 1
        if size > 1:
            return size
        if (
            before & LETTER
            and stop - start < 7
            and (stop - start == 2 or _is_among(_ABBREVIATIONS, points, start, last))
        ):
            return 0
        after_capitals = stop - start > 2 and before & flags[stop - 3] & _UPPER
        return 1 if after_capitals or before & (_LOWER | DIGIT | _EDGE | _LEAD | _DASH) else 0
    for size in range(1, min(4, stop - start)):
        if not flags[last - size] & LETTER:
            if flags[last - size] & DIGIT:
                return size if _is_among(_UNITS, points, stop - size, stop) else 0
            if not flags[last - size] & _QUOTE or size + 1 == stop - start:
                return 0
            if size == 1 and points[last] == _T and points[last - 2] == _N:
                return 3
            return size + 1 if _is_among(_CONTRACTED, points, stop - size, stop) else 0
    return 0


@njit(forceinline=True)
def _infix(points: np.ndarray, flags: np.ndarray, at: int, stop: int) -> int:
    """Returns how many characters from `at`, within a word, are a token of their own."""
    point, before, size = points[at], flags[at - 1], 1
    if flags[at] & _ICON:
        return 1
    while (point == DOT or flags[at] & _DASH) and at + size < stop and points[at + size] == point:
        size += 1
    after = flags[at + size] if at + size < stop else np.uint16(0)
    if point == DOT:
        return size if size > 1 or (before & (_LOWER | _QUOTE) and after & (_UPPER | _QUOTE)) else 0
    if flags[at] & (_DASH | _JOIN) and before & (LETTER | DIGIT) and after & LETTER:
        return size
    if point == _COMMA:
        return 1 if before & after & LETTER else 0
    return 1 if point in (_PLUS, _MINUS, _STAR) and before & after & DIGIT else 0


@njit(cache=True, nogil=True)
def _cut(points: np.ndarray, flags: np.ndarray, start: int, stop: int) -> None:
    """Marks where tokens begin between two spaces."""
    while stop - start > 1:
        is_signed = points[start] == _PLUS and flags[start + 1] & DIGIT
        if flags[start] & (_EDGE | _LEAD) and not is_signed:
            start += 1
            flags[start] |= _CUT
            continue
        size = _suffix(points, flags, start, stop)
        if size in (0, stop - start):
            break
        stop -= size
        flags[stop] |= _CUT
    at = start + 1
    while at < stop:
        if not flags[at] & (LETTER | DIGIT):
            if points[at] == _COLON and at + 2 < stop and points[at + 1] == points[at + 2] == _SLASH:
                return
            # Within a run of one mark, its first has decided for all.
            size = _infix(points, flags, at, stop) if points[at] != points[at - 1] or flags[at] & _ICON else 0
            if size:
                flags[at] |= _CUT
                at += size - 1
                if at + 1 < stop:
                    flags[at + 1] |= _CUT
        at += 1


@njit(cache=True, nogil=True)
def read(data: np.ndarray, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns a text's code points and their flags, with a line break added at the end."""
    points, flags = np.empty(len(data) + 1, np.int32), np.empty(len(data) + 1, np.uint16)
    count = at = 0
    while at < len(data):
        point, at = decode(data, at)
        points[count], flags[count] = point, table[min(point, LAST_POINT)]
        count += 1
    points[count], flags[count] = 10, SPACE | BREAK
    return points[: count + 1], flags[: count + 1]


@njit(cache=True, nogil=True)
def split(points: np.ndarray, flags: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
    """Returns each token's start, end and hash, and whether it has a `LETTER` and is all `PUNCTUATION`."""
    starts, stops = np.empty(len(points), np.int32), np.empty(len(points), np.int32)
    hashes, kinds = np.empty(len(points), np.uint64), np.empty(len(points), np.uint8)
    count = at = 0
    while at < len(points):
        start, word, shared = at, np.uint64(1), LETTER
        while not flags[at] & SPACE:
            word, shared = word * BASE + np.uint64(points[at]), shared & flags[at]
            at += 1
        if at > start and shared:  # the usual case: letters only
            starts[count], stops[count], hashes[count], kinds[count] = start, at, word, LETTER
            count += 1
        elif at > start:
            _cut(points, flags, start, at)
            word, some, shared = np.uint64(1), 0, PUNCTUATION
            for place in range(start, at):
                word, some, shared = word * BASE + np.uint64(points[place]), some | flags[place], shared & flags[place]
                if flags[place + 1] & (_CUT | SPACE):
                    starts[count], stops[count], hashes[count] = start, place + 1, word
                    kinds[count] = some & LETTER | shared
                    count += 1
                    start, word, some, shared = place + 1, np.uint64(1), 0, PUNCTUATION
        at += 1
    return starts[:count], stops[:count], hashes[:count], kinds[:count]
