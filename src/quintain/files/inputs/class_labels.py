"""The names of a column's classes. `datasets` stores a `ClassLabel` as numbers, and the names in the file's schema."""

import json
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

# Each class column's names, in the order of their numbers. A nested field has a path such as "entities.kind".
Classes = dict[str, list[str]]


def classes_of(schema: pa.Schema) -> Classes:
    try:
        features = json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"]
        return {
            ".".join(path): names for column, feature in features.items() for path, names in _labels(feature, [column])
        }
    except (KeyError, ValueError, TypeError, AttributeError):  # another tool wrote the file
        return {}


def _labels(feature: Any, path: list[str]) -> Iterator[tuple[list[str], list[str]]]:
    """Yields each `ClassLabel` within a feature. A list adds nothing to its items' path."""
    if isinstance(feature, list):
        yield from _labels(feature[0], path)
    elif feature.get("_type") == "ClassLabel":
        yield path, [str(name) for name in feature.get("names") or ()]
    elif not isinstance(feature.get("_type"), str):
        for name, member in feature.items():
            yield from _labels(member, [*path, name])
    elif "feature" in feature:
        yield from _labels(feature["feature"], path)
