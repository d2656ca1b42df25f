"""An export's folder: its plan and checkpoints while it runs, and its manifest once it is complete."""

import json
import os
import shutil
from dataclasses import asdict, dataclass
from typing import Any

from quintain.engine.stages.checkpoints import Checkpoint
from quintain.errors import QuintainError, require_format
from quintain.files.export.public import public_options, public_plan
from quintain.table.layout import TEMPORARY_FILE
from quintain.table.provenance import digest
from quintain.table.store import Location, Store, absolute, in_threads

# In format 1 the filter alone chose the rows. In format 2 the corpus does, and the manifest has nothing private.
FORMAT = 2
# Arrow, Spark and their like pass over names that start with an underscore.
MANIFEST, WORK = "_manifest.json", "_quintain"
_PLAN = f"{WORK}/plan.json"
# Where `datasets` looks for the types of a folder's columns.
_FEATURES = ".huggingface.yaml"
_CLAIM = f"{WORK}/claim-"


@dataclass(frozen=True)
class Shard:
    number: int
    rows: int
    # For Megatron, with the start and end-of-text tokens.
    tokens: int | None
    # The size of each file.
    files: dict[str, int]
    # The checksum of each. Shards from Quintain 0.1 have none.
    sha256: dict[str, str] | None = None


def _is_temporary(path: str) -> bool:
    return bool(TEMPORARY_FILE.fullmatch(path.removeprefix(f"{WORK}/")))


def _identify(plan: dict[str, Any]) -> str:
    """Hashes a plan. Two exports that write the same shards get the same hash, wherever their table lies."""
    return digest(public_options(plan["asked"]), plan["columns"], plan["rows_a_shard"], plan["data"])


class Folder:
    def __init__(self, out: Location) -> None:
        self.name, self.uri = os.fspath(out), absolute(out)
        if os.path.isfile(self.uri):
            raise QuintainError(f"{self.name} is a file. An export needs a new or empty folder.")
        self._store = Store(self.uri)
        # A wrong folder may be huge, so a local one is walked only if it looks like an export.
        top = sorted(os.listdir(self.uri)) if os.path.isdir(self.uri) else []
        self._paths = top if top and not {MANIFEST, WORK} & set(top) else self._store.list()
        self._manifest = self._record(MANIFEST)
        # What an earlier run set out to write, if there was one.
        earlier = self._manifest or self._record(_PLAN) or {}
        self.plan: dict[str, Any] | None = earlier.get("export")
        self.format: int = earlier.get("format", FORMAT)
        if self.plan is None and (
            others := [path for path in self._paths if not _is_temporary(path) and not path.startswith(_CLAIM)]
        ):
            raise QuintainError(
                f"{self.name} holds something other than an export, such as {others[0]}. Name a new or empty folder."
            )

    @property
    def is_complete(self) -> bool:
        return self._manifest is not None

    def _record(self, path: str) -> dict[str, Any] | None:
        try:
            record = self._store.read_json(path) if path in self._paths else None
        except (json.JSONDecodeError, UnicodeDecodeError):
            return None
        if not isinstance(record, dict) or "export" not in record:
            return None
        require_format(record, FORMAT, f"{self.name}/{path}")
        return record

    def _checkpoints(self) -> list[Checkpoint]:
        """Returns the manifest's shards as the checkpoints that it was made from."""
        shards = self._manifest["shards"] if self._manifest else []
        return [Checkpoint(f"{WORK}/{each['number']}.json", each["files"], None, each) for each in shards]

    def shards(self) -> list[Shard] | None:
        """Returns the shards if the export is complete, and all their files are still there."""
        listed = self._checkpoints()
        intact = listed and all(in_threads(lambda each: each.is_intact(self._store), listed))
        return [Shard(**each.result) for each in listed] if intact else None

    def begin(self, plan: dict[str, Any]) -> None:
        self._claim(plan)
        self._store.write_json(_PLAN, {"format": self.format, "export": plan})
        if self._manifest:  # it has lost a shard, so it is no longer complete
            in_threads(lambda each: each.save(self._store), self._checkpoints())
            self._store.delete(MANIFEST)
            self._manifest = None

    def write_features(self, features: dict[str, Any]) -> None:
        self._store.write(_FEATURES, json.dumps(features, ensure_ascii=False).encode())  # JSON is YAML too

    def _claim(self, plan: dict[str, Any]) -> None:
        """Each export writes a claim and only then looks for others, so of two at once, at least one sees the other."""
        own = _CLAIM + _identify(plan)
        self._store.write(own, b"")
        # The claims first: an export that ends writes its manifest before it removes its claim.
        rivals = [path for path in self._store.list(WORK) if path.startswith(_CLAIM) and path != own]
        if self.plan and self.format == 1:  # whose own claim hashed its options as they were typed
            rivals = []
        ended = self._store.read_json(MANIFEST)
        if rivals or (ended and _identify(ended["export"]) != _identify(plan)):
            self._store.delete(own)
            raise QuintainError(f"Another export has begun in {self.name}. Name a new or empty folder.")

    def end(self, plan: dict[str, Any], shards: list[Shard], tokens: int | None, documents: dict[str, str]) -> None:
        """`documents` are the texts of further files, by their names."""
        # A finished export stays as it is, but for a card for the Hub or a recipe that is wanted only now.
        present = {*self._store.list(), *(["_README.md"] if self._manifest else [])}
        for name in documents.keys() - present:
            self._store.write(name, documents[name].encode())
        counts = {"rows": sum(shard.rows for shard in shards), "tokens": tokens}
        if not self._manifest:
            manifest = {
                "format": self.format,
                "export": public_plan(plan),
                **counts,
                "shards": list(map(asdict, shards)),
            }
            self._store.write(MANIFEST, json.dumps(manifest, indent=1).encode())
        self._store.delete_all(
            [path for path in self._store.list() if path.startswith(f"{WORK}/") or _is_temporary(path)]
        )
        shutil.rmtree(os.path.join(self.uri, WORK), ignore_errors=True)  # on a local disk, the empty folders
