"""The numbers behind the report's charts."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

_BINS, _POINTS = 24, 400


@dataclass(frozen=True)
class Histogram:
    title: str
    edges: list[float]
    counts: list[int]
    logarithmic: bool


@dataclass(frozen=True)
class Curve:
    title: str
    # Each line's name, and its points for an SVG of 100 by 100.
    lines: dict[str, str]
    steps: tuple[int, int]
    values: tuple[float, float]


def _finite(batch: pa.RecordBatch) -> Iterator[tuple[str, np.ndarray]]:
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        values = column.drop_null().to_numpy().astype(np.float64)
        if len(values := values[np.isfinite(values)]):
            yield name, values


def histograms(
    first: Iterable[pa.RecordBatch], again: Iterable[pa.RecordBatch], integers: Sequence[str]
) -> list[Histogram]:
    """Makes a histogram of each column, in two passes over the same batches: for the range, and for the counts."""
    ranges: dict[str, tuple[float, float]] = {}
    for name, values in (each for batch in first for each in _finite(batch)):
        low, high = ranges.get(name, (np.inf, -np.inf))
        ranges[name] = min(low, values.min()), max(high, values.max())
    logarithmic = {name for name, (low, high) in ranges.items() if name in integers and low >= 0 and high > 1000}
    edges = {}
    for name, (low, high) in ranges.items():
        if name in logarithmic:
            edges[name] = np.unique(np.round(np.geomspace(low + 1, high + 2, _BINS + 1) - 1))
        elif name in integers:
            width = np.ceil((high - low + 1) / _BINS)
            edges[name] = low + width * np.arange(np.ceil((high - low + 1) / width) + 1)
        else:  # the ends are halved, since their difference may overflow
            edges[name] = np.linspace(low / 2, high / 2, _BINS + 1 if high > low else 2) * 2
    counts = {name: np.zeros(len(each) - 1, np.int64) for name, each in edges.items()}
    for name, values in (each for batch in again for each in _finite(batch)):
        counts[name] += np.bincount(np.searchsorted(edges[name][1:-1], values, "right"), minlength=len(counts[name]))
    return [Histogram(name, edges[name].tolist(), counts[name].tolist(), name in logarithmic) for name in edges]


def curve(title: str, metrics: list[dict[str, float]], names: dict[str, str]) -> Curve | None:
    """Plots these metrics against the step. Long lines are averaged down to a few hundred points."""
    series = {}
    for key, label in names.items():
        if len(points := np.array([(each["step"], each[key]) for each in metrics if key in each])):
            series[label] = np.array([part.mean(0) for part in np.array_split(points, min(len(points), _POINTS))])
    if not series:
        return None
    low, high = (extreme(np.concatenate(list(series.values())), axis=0) for extreme in (np.min, np.max))
    lines = {}
    for label, points in series.items():
        placed = (points - low) / np.maximum(high - low, 1e-12) * 100
        lines[label] = " ".join(f"{x:.2f},{100 - y:.2f}" for x, y in [placed[0], *placed])  # a lone point shows too
    return Curve(title, lines, (round(low[0]), round(high[0])), (float(low[1]), float(high[1])))
