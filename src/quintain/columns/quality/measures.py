"""Computes all the measurements behind the quality rules, splitting each text only once."""

import numpy as np
import pyarrow as pa

from quintain.columns.buffers import text_buffers
from quintain.columns.clean.lines import C4_NOTICES
from quintain.columns.quality.repeats import repeated, repeated_grams
from quintain.columns.quality.words import BREAK, DOT, LETTER, PUNCTUATION, TERMINAL, classes, hash_of, read, split
from quintain.columns.unicode import BASE, mix
from quintain.jit import njit

_STOP_WORDS = np.array([hash_of(word) for word in ["the", "be", "to", "of", "and", "that", "have", "with"]], np.uint64)
_HASH, _CURLY, _SQUARE, _HYPHEN, _BULLET, _ELLIPSIS, _RETURN, _NEWLINE = map(ord, "#{[-\u2022\u2026\r\n")

# What C4 looks for in a line, as bits.
_LOREM, _SCRIPT, _POLICY, _BRACE = 1, 2, 4, 8
_PHRASES = {"lorem ipsum": _LOREM, "javascript": _SCRIPT, **dict.fromkeys(C4_NOTICES, _POLICY)}
_BACKWARDS = np.array([[*map(ord, phrase[::-1].ljust(16, "\0"))] for phrase in _PHRASES], np.int32)
_MEANINGS = np.array(list(_PHRASES.values()))
# Whether any phrase ends with three given characters, indexed by the low five bits of each.
_ENDINGS = np.zeros(1 << 15, np.bool_)
_ENDINGS[(_BACKWARDS[:, :3] & 31) @ [1, 1 << 5, 1 << 10]] = True


def measure(texts: pa.Array) -> np.ndarray:
    """Returns `[measurements, texts]`, in the order of `quality.MEASUREMENTS`. A null counts as an empty text."""
    return _measure(*text_buffers(texts), classes())


@njit(cache=True, nogil=True)
def _phrases_ending_at(points: np.ndarray, last: int) -> int:
    found = 0
    for phrase in range(len(_BACKWARDS)):
        size = 0
        while size <= last and points[last - size] | 0x20 == _BACKWARDS[phrase, size]:
            size += 1
        found |= 0 if _BACKWARDS[phrase, size] else _MEANINGS[phrase]
    return found


@njit(cache=True, nogil=True)
def _line(points: np.ndarray, flags: np.ndarray, start: int) -> tuple[int, int, int, int]:
    """Returns where a line ends, what C4 finds in it, and its numbers of # and of ellipses."""
    at, found, ending, hashes, ellipses, dots = start, 0, 0, 0, 0, 0
    while not flags[at] & BREAK:
        point = points[at]
        ending = (ending << 5 | point & 31) & 0x7FFF
        if _ENDINGS[ending]:
            found |= _phrases_ending_at(points, at)
        dots = (dots + 1) * (point == DOT)
        if dots == 3:
            ellipses, dots = ellipses + 1, 0
        ellipses, hashes = ellipses + (point == _ELLIPSIS), hashes + (point == _HASH)
        found |= _BRACE * (point == _CURLY)
        at += 1
    return at, found, hashes, ellipses


@njit(cache=True, nogil=True)
def _sentences(points: np.ndarray, flags: np.ndarray, starts: np.ndarray, stops: np.ndarray, kinds: np.ndarray) -> int:
    """Counts a line's sentences. It has none if it has under 3 words, or a word of over 1,000 characters."""
    sentences, words, began, ended = 1, 0, 0, False
    for token in range(len(starts)):
        start, stop = starts[token], stops[token]
        if not token or start > stops[token - 1]:
            words, began = words + 1, start
        if stop - began > 1000:
            return 0
        if stop - start == 1 and flags[start] & TERMINAL:
            ended = True
        elif not kinds[token] & PUNCTUATION:
            sentences, ended = sentences + ended, False
            if not flags[stop - 1] & LETTER:  # a citation after the full stop, as in "the end.[12]"
                for at in range(start + 1, stop):
                    ended = ended or (points[at] == _SQUARE and flags[at - 1] & TERMINAL != 0)
    return sentences if words >= 3 else 0


@njit(cache=True, nogil=True)
def _by_token(
    starts: np.ndarray, stops: np.ndarray, tokens: np.ndarray, kinds: np.ndarray
) -> tuple[int, int, int, int]:
    """Counts the words, their characters, the tokens that have a letter, and the distinct stop words."""
    words = characters = lettered = 0
    seen = np.zeros(len(_STOP_WORDS), np.bool_)
    for token in range(len(tokens)):
        is_word = not kinds[token] & PUNCTUATION
        words, characters = words + is_word, characters + is_word * (stops[token] - starts[token])
        lettered += kinds[token] & LETTER != 0
        for each in range(len(_STOP_WORDS)):
            seen[each] |= tokens[token] == _STOP_WORDS[each]
    return words, characters, lettered, seen.sum()


@njit(cache=True, nogil=True)
def _text(data: np.ndarray, table: np.ndarray, out: np.ndarray) -> None:
    points, flags = read(data, table)
    starts, stops, tokens, kinds = split(points, flags)
    size = out[0] = len(points) - 1
    if not len(tokens):
        return
    # The hash and the length of each line that is not blank, and of each paragraph.
    line_hashes, line_lengths = np.empty(len(tokens), np.uint64), np.empty(len(tokens), np.int64)
    hashes, lengths = np.empty(len(tokens), np.uint64), np.empty(len(tokens), np.int64)
    lines = paragraphs = breaks = bullets = trailing = closed = short = hash_marks = ellipses = sentences = faults = 0
    at = token = 0
    after_blank = True
    while at <= size:
        end, found, own_hash_marks, own_ellipses = _line(points, flags, at)
        hash_marks, ellipses, first, line = hash_marks + own_hash_marks, ellipses + own_ellipses, token, np.uint64(0)
        while token < len(tokens) and starts[token] < end:
            line = line * BASE * BASE + mix(tokens[token])
            token += 1
        if token > first:
            line_hashes[lines], line_lengths[lines], lines = mix(line), end - at, lines + 1
            if after_blank:
                hashes[paragraphs], lengths[paragraphs], paragraphs = 0, -1, paragraphs + 1
            hashes[paragraphs - 1] = mix(hashes[paragraphs - 1] * BASE + line)
            lengths[paragraphs - 1] += end - at + 1
            last = stops[token - 1] - 1
            bullets += points[starts[first]] in (_HYPHEN, _BULLET)
            trailing += points[last] == _ELLIPSIS or (
                last > 1 and points[last] == points[last - 1] == points[last - 2] == DOT
            )
            closed, short = closed + (flags[last] & TERMINAL != 0), short + (end - at <= 30)
            own = _sentences(points, flags, starts[first:token], stops[first:token], kinds[first:token])
            if own:
                faults |= found & (_LOREM if found & _SCRIPT else _LOREM | _BRACE)
                sentences += 0 if found & (_SCRIPT | _POLICY) else own
        after_blank, breaks = token == first, breaks + (end < size)
        at = end + (2 if points[end] == _RETURN and points[end + 1] == _NEWLINE else 1)

    words, letters, lettered, stop_words = _by_token(starts, stops, tokens, kinds)
    out[1], out[2], out[3], out[4] = words, letters / max(words, 1), hash_marks / len(tokens), ellipses / len(tokens)
    out[5], out[6], out[7], out[8] = bullets / lines, trailing / lines, lettered / len(tokens), stop_words
    count, length = repeated(hashes[:paragraphs], lengths)
    out[9], out[10] = count / paragraphs, length / size
    count, length = repeated(line_hashes[:lines], line_lengths)
    out[11], out[12] = count / lines, length / size
    grams = repeated_grams(starts, stops, tokens)
    for n in range(2, 11):
        out[11 + n] = grams[n] / size
    out[22], out[23], out[24] = closed / lines, short / lines, breaks / len(tokens)
    out[25], out[26], out[27] = faults & _LOREM != 0, faults & _BRACE != 0, sentences


@njit(cache=True, nogil=True)
def _measure(offsets: np.ndarray, data: np.ndarray, table: np.ndarray) -> np.ndarray:
    out = np.zeros((len(offsets) - 1, 28))
    for text in range(len(out)):
        _text(data[offsets[text] : offsets[text + 1]], table, out[text])
    return out.T
