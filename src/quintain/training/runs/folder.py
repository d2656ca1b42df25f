"""Reads and writes a training run's folder, on a disk or in object storage.

run.json              the settings, written once
metrics.jsonl         a line for each step
tensorboard/          the same as events
checkpoints/STEP.pt   the model, the optimizers and the stream's state, each written atomically
tokenizer.json        Quintain's record of the tokenizer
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
from quintain.training.runs.settings import Settings

FORMAT = 1
# Version 2 of run.json adds these settings, and staged weights. A run that uses none of them is written as version 1.
_SETTINGS_FORMAT, _LATER_SETTINGS = 2, ("repeat", "validation_where", "excluded", "architecture")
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
        require_format(record, _SETTINGS_FORMAT, f"{self.uri}/{_SETTINGS}")
        del record["format"]
        return Settings(**record)

    def begin(self, settings: Settings, tokenizer: Tokenizer | None) -> None:
        # If an earlier call was interrupted, the only file that it can have left is Quintain's tokenizer.
        ours = "library" in (self.store.read_json(_TOKENIZER) or {"library": None})
        if self.checkpoints() or self.store.size(METRICS) is not None or not ours:
            raise QuintainError(
                f"{self.uri} holds files that a run would replace, but no run.json. Choose another --out."
            )
        if tokenizer:
            tokenizer.save(self.store, _TOKENIZER)
        unused = [name for name in _LATER_SETTINGS if getattr(settings, name) == getattr(Settings, name)]
        is_later = any("repeat" in each or isinstance(each["weight"], list) for each in settings.sources)
        record = {name: value for name, value in asdict(settings).items() if name not in unused}
        version = _SETTINGS_FORMAT if is_later or len(unused) < len(_LATER_SETTINGS) else 1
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
