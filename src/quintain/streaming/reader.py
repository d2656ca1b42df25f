"""Turns blocks into arrays of tokens, reading well ahead in a few threads.

Each lane keeps the window that it has reached, so a document is read once however many blocks it fills.
That takes about 256 kB a lane, and a rank has its share of some 1,024 lanes.
"""

import itertools
from collections import Counter, defaultdict, deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from quintain.packers.concat import pieces
from quintain.streaming.fetch import fetch
from quintain.streaming.order import Line
from quintain.streaming.schedule import Part
from quintain.streaming.supply import Supply
from quintain.streaming.threads import thread_pool
from quintain.table.snapshot import Snapshot

_TOKENS_A_TAKE = 1_500_000
_TAKES_IN_FLIGHT = 4
# Laying out a line counts as fetching so many tokens and one more a document, or tiny epochs would pile up ahead.
_TOKENS_A_LINE = 30_000


@dataclass(frozen=True)
class _Plan:
    """How to fill a part's rows: the windows to fetch before, and to let go after."""

    part: Part
    held: dict[int, np.ndarray]
    # For each piece of a block that lies in one window: its window, where in it, and its length.
    pieces: Iterable[tuple[int, int, int]]
    fetch: list[int]
    release: list[int]
    # What fetching each window counts as, in tokens.
    costs: list[int]


class _Lanes:
    """Where each lane is on one line, and the windows that they are in."""

    def __init__(self, line: Line) -> None:
        self.line, self._edges = line, line.bounds[line.windows]
        self._held: dict[int, np.ndarray] = {}
        self._reached: dict[int, int] = {}
        self._lanes_in: Counter[int] = Counter()

    def advance(self, part: Part) -> _Plan:
        edges, reached, lanes_in = self._edges, self._reached, self._lanes_in
        owners, windows, lengths = pieces(edges, part.starts, part.stops)
        starts = np.maximum(part.starts[owners] - edges[windows], 0)
        used = dict.fromkeys(windows.tolist())
        new = np.array([window for window in used if window not in lanes_in], np.int64)
        costs = edges[new + 1] - edges[new]
        if not reached:
            costs[0] += _TOKENS_A_LINE + len(self.line.documents)
        for lane, window in dict(zip(part.lanes[owners].tolist(), windows.tolist(), strict=True)).items():
            if lane in reached:
                lanes_in[reached[lane]] -= 1
                used[reached[lane]] = None
            reached[lane] = window
            lanes_in[window] += 1
        release = [window for window in used if not lanes_in[window]]
        for window in release:
            del lanes_in[window]
        cuts = zip(windows.tolist(), starts.tolist(), lengths.tolist(), strict=True)
        return _Plan(part, self._held, cuts, new.tolist(), release, costs.tolist())


def read(
    tables: Mapping[Supply, Snapshot], chunks: Iterable[list[Part]]
) -> Generator[list[tuple[Part, np.ndarray]], None, None]:
    """Each chunk's parts, with their blocks' tokens end to end, as `fetch` gives them. No part may be empty."""
    ahead, behind = itertools.tee(_plan(chunks))
    with thread_pool(_TAKES_IN_FLIGHT, "quintain-stream") as threads:
        fetched = _fetch_ahead(threads, tables, itertools.chain.from_iterable(ahead))
        for plans in behind:
            yield [(plan.part, _fill(plan, fetched)) for plan in plans]


def _plan(chunks: Iterable[list[Part]]) -> Iterator[list[_Plan]]:
    current: dict[Supply, _Lanes] = {}

    def advance(part: Part) -> _Plan:
        if part.supply not in current or current[part.supply].line is not part.line:
            current[part.supply] = _Lanes(part.line)
        return current[part.supply].advance(part)

    return ([advance(part) for part in parts] for parts in chunks)


def _fill(plan: _Plan, fetched: Iterator[np.ndarray]) -> np.ndarray:
    plan.held.update(zip(plan.fetch, fetched, strict=False))
    tokens = np.concatenate([plan.held[window][start : start + length] for window, start, length in plan.pieces])
    for window in plan.release:
        del plan.held[window]
    return tokens


def _fetch_ahead(
    threads: ThreadPoolExecutor, tables: Mapping[Supply, Snapshot], plans: Iterator[_Plan]
) -> Iterator[np.ndarray]:
    flying: deque[Future[list[np.ndarray]]] = deque()
    wanted, tokens = [], 0
    for plan in plans:
        for window, cost in zip(plan.fetch, plan.costs, strict=True):
            wanted.append((plan.part, window))
            if (tokens := tokens + cost) >= _TOKENS_A_TAKE:
                flying.append(threads.submit(_fetch, tables, wanted))
                wanted, tokens = [], 0
                if len(flying) > _TAKES_IN_FLIGHT:
                    yield from flying.popleft().result()
    if wanted:
        flying.append(threads.submit(_fetch, tables, wanted))
    while flying:
        yield from flying.popleft().result()


def _fetch(tables: Mapping[Supply, Snapshot], wanted: list[tuple[Part, int]]) -> list[np.ndarray]:
    by_supply = defaultdict(list)
    for part, window in wanted:
        by_supply[part.supply].append((part.line, window))
    found = {supply: iter(fetch(tables[supply], supply, windows)) for supply, windows in by_supply.items()}
    return [next(found[part.supply]) for part, _ in wanted]
