"""Reads and writes a training run's folder, on a disk or in object storage.

run.json              the settings, written once
metrics.jsonl         a line for each step
tensorboard/          the same as events
checkpoints/STEP.pt   the model, the optimizers and the stream's state, each written atomically
tokenizer.json        Quintain's record of the tokenizer
_quintain/excluded/   the rows that it leaves out to keep its validation set unseen
"""

import json
import os
import re
import tempfile
from dataclasses import asdict
from typing import Any

import torch

from quintain.columns.tokens.tokenizer import Tokenizer
from quintain.errors import QuintainError, cause, require_format
from quintain.table.store import Store
from quintain.training.runs import exclusions
from quintain.training.runs.settings import Settings

FORMAT = 1
# The settings that each version of run.json has added. A run is written in the earliest version that has all it uses.
# Version 2 also adds staged weights. In version 3, `excluded` may be a path within the run's folder.
ADDED_SETTINGS = {
    2: ("repeat", "validation_where", "excluded", "architecture"),
    3: ("filters_asked", "keep_flagged", "split_keys", "validated"),
}
METRICS = "metrics.jsonl"
_SETTINGS, _TOKENIZER, _CHECKPOINTS = "run.json", "tokenizer.json", "checkpoints"
CHECKPOINT = re.compile(rf"{_CHECKPOINTS}/(\d+)\.pt$")


class RunFolder:
    def __init__(self, uri: str) -> None:
        if os.path.isfile(uri):
            raise QuintainError(f"{uri} is a file, and a run needs a folder. Name another.")
        self.uri, self.store = uri, Store(uri)

    @classmethod
    def existing(cls, uri: str) -> tuple["RunFolder", Settings] | None:
        folder = cls(uri) if "://" in uri or os.path.isdir(uri) else None
        return (folder, settings) if folder and (settings := folder.settings()) else None

    def settings(self) -> Settings | None:
        if (record := self.store.read_json(_SETTINGS)) is None:
            return None
        require_format(record, max(ADDED_SETTINGS), f"{self.uri}/{_SETTINGS}")
        del record["format"]
        if record.get("excluded") == exclusions.FOLDER:
            record["excluded"] = f"{self.uri}/{exclusions.FOLDER}"
        return Settings(**record)

    def require_unused(self) -> None:
        # If an earlier call was interrupted, the only such file that it can have left is Quintain's tokenizer.
        ours = "library" in (self.store.read_json(_TOKENIZER) or {"library": None})
        if self.checkpoints() or self.store.size(METRICS) is not None or not ours:
            raise QuintainError(
                f"{self.uri} holds files that a run would replace, but no run.json. Choose another --out."
            )

    def begin(self, settings: Settings, tokenizer: Tokenizer | None) -> None:
        if tokenizer:
            tokenizer.save(self.store, _TOKENIZER)
        record = asdict(settings)
        is_later = any("repeat" in source or isinstance(source["weight"], list) for source in settings.sources)
        version = 2 if is_later else 1
        for added_in, names in ADDED_SETTINGS.items():
            for name in names:
                if record[name] == getattr(Settings, name):
                    del record[name]
                else:
                    version = added_in
        if settings.excluded == f"{self.uri}/{exclusions.FOLDER}":  # so that the folder can be moved
            record["excluded"] = exclusions.FOLDER
            version = 3
        self.store.write(_SETTINGS, json.dumps({"format": version, **record}, indent=2).encode())

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.store, _TOKENIZER)

    def checkpoints(self) -> list[int]:
        """Lists the steps that have a checkpoint, in ascending order."""
        return sorted(int(found[1]) for path in self.store.list(_CHECKPOINTS) if (found := CHECKPOINT.match(path)))

    def checkpoint(self, step: int) -> dict[str, Any]:
        name = f"{_CHECKPOINTS}/{step}.pt"
        with tempfile.TemporaryDirectory() as scratch:
            self.store.download(name, path := os.path.join(scratch, "checkpoint"))
            try:
                record = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
            except (RuntimeError, OSError) as error:
                raise QuintainError(
                    f"Cannot read {self.uri}/{name}: {cause(error)[:100]}. Delete it to use the checkpoint before."
                ) from None
        require_format(record, FORMAT, f"{self.uri}/{name}")
        return record

    def save_checkpoint(self, record: dict[str, Any], keep: int) -> None:
        with self.store.staged(f"{_CHECKPOINTS}/{record['step']}.pt") as file:
            try:
                torch.save({"format": FORMAT, **record}, file)
            except RuntimeError as error:  # torch's error hides the OSError that caused it
                raise error.__context__ if isinstance(error.__context__, OSError) else error from None
        for step in self.checkpoints()[:-keep]:
            self.store.delete(f"{_CHECKPOINTS}/{step}.pt")

    def metrics(self, last: int | None = None) -> list[dict[str, Any]]:
        *lines, _unfinished = (self.store.read(METRICS) or b"").split(b"\n")
        return [json.loads(line) for line in lines[-(last or 0) :]]
