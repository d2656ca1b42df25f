"""Checkpoints: one small JSON file for each finished task, which names the files that the task wrote.

A checkpoint is written after those files, and is believed only while it parses and they have the recorded sizes.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from quintain.errors import require_format
from quintain.table.provenance import ColumnFile
from quintain.table.store import Store, in_threads

FORMAT = 3

# The size of each file, by its path.
Files = dict[str, int]


@dataclass(frozen=True)
class Checkpoint:
    path: str
    files: Files
    # The version of the table that the task read, which `reclaim` therefore keeps.
    version: int | None
    # What the task has to tell the driver, as JSON values.
    result: dict[str, Any]

    def save(self, store: Store) -> None:
        record = {"format": FORMAT, "files": self.files, "version": self.version, "result": self.result}
        store.write_json(self.path, record)

    def is_intact(self, store: Store) -> bool:
        return all(store.size(path) == size for path, size in self.files.items())


def load(store: Store, path: str) -> Checkpoint | None:
    """Returns None unless the checkpoint and all its files are intact."""
    try:
        record = store.read_json(path)
    except (json.JSONDecodeError, UnicodeDecodeError):
        return None
    if record is None:
        return None
    require_format(record, FORMAT, f"The checkpoint {path}")
    if record.pop("format") == 1:
        record = {"files": _files_in_format_1(record), "version": record.get("version"), "result": record}
    checkpoint = Checkpoint(path, **record)
    return checkpoint if checkpoint.is_intact(store) else None


def load_all(store: Store, paths: Iterable[str]) -> list[Checkpoint]:
    """Returns the intact checkpoints among these files."""
    found = in_threads(lambda path: load(store, path), [path for path in paths if path.endswith(".json")])
    return [each for each in found if each]


def _files_in_format_1(result: dict[str, Any]) -> Files:
    """Format 1 is the result alone, and each kind of stage listed its files in a way of its own."""
    if "results" in result:  # a backfill
        return {
            f"data/{ColumnFile(each['key'], each['nonce'], place).name}": size
            for each in result["results"]
            for place, size in enumerate(each["sizes"])
        }
    if "fragments" in result:  # an ingest
        return {f"data/{each['file']['path']}": each["file"]["size"] for each in result["fragments"]}
    return {result["path"]: result["size"]} if "bounds" in result else result["files"]  # a shuffle, or an export
