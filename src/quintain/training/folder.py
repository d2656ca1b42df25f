"""A training run's folder, on a disk or in object storage.

run.json         the settings, written once
metrics.jsonl    a line for each step
checkpoint.pt    the model, the optimizer and the stream's state, replaced atomically
tokenizer.json   Quintain's record of the tokenizer
"""

import json
import os
import tempfile
import time
from dataclasses import asdict
from typing import Any

import torch

from quintain.errors import QuintainError, require_format
from quintain.table.store import Store
from quintain.training.settings import Settings

FORMAT = 1
TOKENIZER = "tokenizer.json"
_SETTINGS, _METRICS, _CHECKPOINT = "run.json", "metrics.jsonl", "checkpoint.pt"
_SECONDS_BETWEEN_UPLOADS = 5.0


class RunFolder:
    def __init__(self, uri: str) -> None:
        if os.path.isfile(uri):
            raise QuintainError(f"{uri} is a file, and a run needs a folder. Name another.")
        self.uri, self.store = uri, Store(uri)

    def settings(self) -> Settings | None:
        if (record := self.store.read_json(_SETTINGS)) is None:
            return None
        require_format(record, FORMAT, f"{self.uri}/{_SETTINGS}")
        del record["format"]
        return Settings(**record)

    def save_settings(self, settings: Settings) -> None:
        self.store.write(_SETTINGS, json.dumps({"format": FORMAT, **asdict(settings)}, indent=2).encode())

    def checkpoint(self) -> dict[str, Any] | None:
        if self.store.size(_CHECKPOINT) is None:
            return None
        with tempfile.TemporaryDirectory() as scratch:
            self.store.session.download_file(_CHECKPOINT, path := os.path.join(scratch, _CHECKPOINT))
            record = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
        require_format(record, FORMAT, f"{self.uri}/{_CHECKPOINT}")
        return record

    def save_checkpoint(self, record: dict[str, Any]) -> None:
        with tempfile.NamedTemporaryFile() as scratch:
            torch.save({"format": FORMAT, **record}, scratch.name)
            self.store.session.upload_file(scratch.name, _CHECKPOINT)

    def metrics(self) -> list[dict[str, Any]]:
        *lines, _unfinished = (self.store.read(_METRICS) or b"").split(b"\n")
        return [json.loads(line) for line in lines]

    def rewind_metrics(self, step: int) -> None:
        """Forget the steps after a checkpoint, which will be taken again."""
        self.store.write(_METRICS, "".join(json.dumps(each) + "\n" for each in self.metrics()[:step]).encode())


class MetricsLog:
    """Adds to metrics.jsonl. Object storage cannot append, so there the file is replaced now and then."""

    def __init__(self, folder: RunFolder) -> None:
        self._folder, self._pending, self._flushed = folder, "", time.monotonic()

    def add(self, record: dict[str, Any]) -> None:
        self._pending += json.dumps(record) + "\n"
        if "://" not in self._folder.uri or time.monotonic() - self._flushed > _SECONDS_BETWEEN_UPLOADS:
            self.flush()

    def flush(self) -> None:
        if "://" in self._folder.uri:
            store = self._folder.store
            store.write(_METRICS, (store.read(_METRICS) or b"") + self._pending.encode())
        else:
            with open(os.path.join(self._folder.uri, _METRICS), "a") as file:
                file.write(self._pending)
        self._pending, self._flushed = "", time.monotonic()
