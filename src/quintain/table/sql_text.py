"""Finds the comparisons, sort keys and window aggregates in valid SQL, and wraps parts of it in more SQL.

The rest of the text stays exactly as it was written, since filters are stored and compared as text.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

TOKEN = re.compile(
    r"""(?P<comment>--[^\n]*|/\*.*?\*/)|'(?:[^']|'')*'|"(?:[^"]|"")*"|`(?:[^`]|``)*`|\w+"""
    r"|<=>|<>|[<>!=]=|<<|>>|->>?|=>|@>|<@|\S",
    re.DOTALL,
)
_COMPARISONS = {"<", "<=", ">", ">=", "=", "==", "<>", "!="}
_OPENERS = {")": "(", "]": "[", "end": "case"}
# No operand reaches past one of these.
_BOUNDARIES = {
    *_COMPARISONS,
    *("(", ")", "[", "]", ",", ";", "and", "or", "not", "is", "in", "between", "like", "ilike", "as"),
    *("case", "when", "then", "else", "select", "distinct", "from", "on", "where", "by", "having", "qualify"),
}
# After a complete value, any word but these ends the operand, as DESC and LIMIT do.
_CONTINUATIONS = ("over", "filter", "within", "ignore", "respect", "precision")


@dataclass(frozen=True)
class Comparison:
    """Like every `range` in this module, these count tokens."""

    span: range
    operands: list[range]


@dataclass(frozen=True)
class SortKey:
    operand: range
    # The place of its DESC, if that puts nulls first because no NULLS FIRST or NULLS LAST follows.
    bare_desc: int | None


class Sql:
    def __init__(self, text: str) -> None:
        tokens = [token for token in TOKEN.finditer(text) if not token["comment"]]
        self.words = [token[0].lower() for token in tokens]
        self._pieces = [token[0] for token in tokens]
        self._spaces = [" " * (a.end() < b.start()) for a, b in zip(tokens, tokens[1:] + tokens[:1], strict=True)]
        # For each bracket and CASE, where it ends, and the other way round. For each token, the one that encloses it.
        self._partner: dict[int, int] = {}
        self.enclosing: list[int | None] = []
        opened: list[int] = []
        for place, word in enumerate(self.words):
            if opened and self.words[opened[-1]] == _OPENERS.get(word) and self.word(place - 1) != ".":
                self._partner[place] = opened.pop()
                self._partner[self._partner[place]] = place
            self.enclosing.append(opened[-1] if opened else None)
            if word in _OPENERS.values() and self.word(place - 1) != ".":
                opened.append(place)

    def word(self, place: int) -> str:
        return self.words[place] if 0 <= place < len(self.words) else ""

    def text(self, span: range | None = None) -> str:
        """Returns these tokens or else all, with whatever has been wrapped around them so far."""
        places = range(len(self.words)) if span is None else span
        return "".join(self._pieces[place] + self._spaces[place] for place in places).strip()

    def wrap(self, span: range, before: str, after: str) -> None:
        self._pieces[span.start] = before + self._pieces[span.start]
        self._pieces[span.stop - 1] += after

    def replace(self, place: int, text: str) -> None:
        self._pieces[place] = text

    def _is_boundary(self, place: int) -> bool:
        return self.words[place] in _BOUNDARIES and self.word(place - 1) != "."

    def _operand_before(self, stop: int) -> range:
        start = stop
        while start > 0:
            if self._partner.get(start - 1, start) < start - 1:
                start = self._partner[start - 1]
            elif self._is_boundary(start - 1):
                break
            else:
                start -= 1
        return range(start, stop)

    def _operand_from(self, start: int) -> range:
        stop = start
        while stop < len(self.words):
            if self._partner.get(stop, stop) > stop:
                stop = self._partner[stop] + 1
            elif stop in self._partner or self._is_boundary(stop) or (stop > start and self._begins_a_clause(stop)):
                break
            else:
                stop += 1
        return range(start, stop)

    def _begins_a_clause(self, place: int) -> bool:
        word, previous = self.words[place], self.words[place - 1]
        follows_a_value = bool(re.search(r"""[\w)\]'"`]$""", previous)) and previous not in _CONTINUATIONS[:-1]
        return follows_a_value and word.isidentifier() and word not in _CONTINUATIONS

    def _operands_in(self, bracket: int) -> Iterator[range]:
        """Yields what lies between the commas within a bracket."""
        operand = self._operand_from(bracket + 1 + (self.word(bracket + 1) == "distinct"))
        yield operand
        while self.word(operand.stop) == ",":
            operand = self._operand_from(operand.stop + 1)
            yield operand

    def comparisons(self) -> Iterator[Comparison]:
        for place, word in enumerate(self.words):
            if word in _COMPARISONS or word == "between":
                others = [self._operand_from(place + 1)]
                if word == "between":
                    others.append(self._operand_from(others[0].stop + 1))
                stop = others[-1].stop
            elif word == "in" and self.word(place + 1) == "(" and place + 1 in self._partner:
                others, stop = list(self._operands_in(place + 1)), self._partner[place + 1] + 1
            else:
                continue
            left = self._operand_before(place - (self.word(place - 1) == "not"))
            if left and stop <= len(self.words):
                yield Comparison(range(left.start, stop), [operand for operand in (left, *others) if operand])

    def is_plain_condition(self, span: range) -> bool:
        """Whether only AND, OR and parentheses surround it, so that a filter treats its null and its false alike."""
        while self.word(span.start - 1) in ("", "(", "and", "or") and self.word(span.stop) in ("", ")", "and", "or"):
            bracket = self.enclosing[span.start]
            if bracket is None:
                return True
            if self.words[bracket] != "(" or bracket not in self._partner:
                return False
            span = range(bracket, self._partner[bracket] + 1)
        return False

    def sort_keys(self) -> Iterator[SortKey]:
        for place in range(1, len(self.words)):
            goes_on = self.words[place - 1 : place + 1] == ["order", "by"]
            while goes_on:
                operand = self._operand_from(place + 1)
                place = operand.stop
                # A key that is a condition, such as `score IS NULL`, goes on past its first operand.
                while self.word(place) not in ("", ",", ")", ";", "asc", "desc", "nulls", "rows", "range", "limit"):
                    if place == operand.stop and not self._is_boundary(place):
                        break
                    place = max(self._partner.get(place, place), place) + 1
                key = range(operand.start, place)
                place += self.word(place) in ("asc", "desc")
                has_nulls = self.word(place) == "nulls"
                if key:
                    yield SortKey(key, place - 1 if self.word(place - 1) == "desc" and not has_nulls else None)
                place += 2 * has_nulls
                goes_on = self.word(place) == ","

    def window_calls(self) -> Iterator[tuple[str, list[range]]]:
        """Yields the name and the arguments of each function that has an OVER."""
        for place, word in enumerate(self.words):
            if word != "over":
                continue
            end = place - 1 - 2 * (self.word(place - 1) == "nulls")
            if end in self._partner and self.word(self._partner[end] - 1) == "filter":
                end = self._partner[end] - 2
            if self.word(end) == ")" and end in self._partner:
                bracket = self._partner[end]
                yield self.word(bracket - 1), [operand for operand in self._operands_in(bracket) if operand]
