"""An export's folder: its plan and finished shards while it runs, and its manifest once it is whole."""

import json
import os
import re
from dataclasses import asdict, dataclass
from typing import Any

from quintain.errors import QuintainError, require_format
from quintain.table.provenance import digest
from quintain.table.store import Location, Store, absolute, in_threads

FORMAT = 1
# Arrow, Spark and their like pass over names that start with an underscore.
MANIFEST, _WORK = "_manifest.json", "_quintain"
_PLAN = f"{_WORK}/plan.json"
_CLAIM = f"{_WORK}/claim-"


@dataclass(frozen=True)
class Shard:
    number: int
    rows: int
    # For Megatron, with the start and end-of-text tokens.
    tokens: int | None
    # The size of each file.
    files: dict[str, int]

    def mark_done(self, store: Store) -> None:
        store.write_json(f"{_WORK}/{self.number}.json", {"format": FORMAT, **asdict(self)})


def _is_draft(path: str) -> bool:
    """What a kill leaves of an atomic write to a local disk."""
    return bool(re.fullmatch(rf"({_WORK}/)?\.tmp[A-Za-z0-9]{{6}}", path))


def _identify(plan: dict[str, Any]) -> str:
    """The same for two exports that write the same shards, wherever their table lies."""
    return digest(plan["asked"], plan["columns"], plan["rows_a_shard"], plan["data"])


class Folder:
    def __init__(self, out: Location) -> None:
        self.name, self.uri = os.fspath(out), absolute(out)
        if os.path.isfile(self.uri):
            raise QuintainError(f"{self.name} is a file. An export needs a new or empty folder.")
        self._store = Store(self.uri)
        # A wrong folder may be huge, so a local one is walked only if it looks like an export.
        top = sorted(os.listdir(self.uri)) if os.path.isdir(self.uri) else []
        self._paths = top if top and not {MANIFEST, _WORK} & set(top) else self._store.list()
        self._manifest = self._record(MANIFEST)
        # What an earlier run set out to write, if there was one.
        self.plan: dict[str, Any] | None = (self._manifest or self._record(_PLAN) or {}).get("export")
        if self.plan is None and (
            others := [path for path in self._paths if not _is_draft(path) and not path.startswith(_CLAIM)]
        ):
            raise QuintainError(
                f"{self.name} holds something other than an export, such as {others[0]}. Name a new or empty folder."
            )

    @property
    def is_whole(self) -> bool:
        return self._manifest is not None

    def _record(self, path: str) -> dict[str, Any] | None:
        try:
            record = self._store.read_json(path) if path in self._paths else None
        except (json.JSONDecodeError, UnicodeDecodeError):
            return None
        if not isinstance(record, dict) or not {"export", "files"} & record.keys():
            return None
        require_format(record, FORMAT, f"{self.name}/{path}")
        return {key: value for key, value in record.items() if key != "format"}

    def finished(self) -> dict[int, Shard]:
        """The shards whose files are all there, at their right sizes."""
        markers = in_threads(self._record, [path for path in self._paths if re.fullmatch(rf"{_WORK}/\d+\.json", path)])
        shards = [Shard(**each) for each in [*(self._manifest or {}).get("shards", []), *markers] if each]
        intact = in_threads(lambda shard: shard.files == {name: self._store.size(name) for name in shard.files}, shards)
        return {shard.number: shard for shard, whole in zip(shards, intact, strict=True) if whole}

    def begin(self, plan: dict[str, Any], finished: list[Shard]) -> None:
        self._claim(plan)
        self._store.write_json(_PLAN, {"format": FORMAT, "export": plan})
        if self._manifest:  # it has lost a shard, so it is whole no longer
            in_threads(lambda shard: shard.mark_done(self._store), finished)
            self._store.delete(MANIFEST)
            self._manifest = None

    def _claim(self, plan: dict[str, Any]) -> None:
        """Each export writes a claim and only then looks for others, so of two at once, at least one sees the other."""
        own = _CLAIM + _identify(plan)
        self._store.write(own, b"")
        # The claims first: an export that ends writes its manifest before it removes its claim.
        rivals = [path for path in self._store.list(_WORK) if path.startswith(_CLAIM) and path != own]
        ended = self._store.read_json(MANIFEST)
        if rivals or (ended and _identify(ended["export"]) != _identify(plan)):
            self._store.delete(own)
            raise QuintainError(f"Another export has begun in {self.name}. Name a new or empty folder.")

    def end(self, plan: dict[str, Any], shards: list[Shard], tokens: int | None) -> None:
        counts = {"rows": sum(shard.rows for shard in shards), "tokens": tokens}
        if not self._manifest:
            manifest = {"format": FORMAT, "export": plan, **counts, "shards": list(map(asdict, shards))}
            self._store.write(MANIFEST, json.dumps(manifest, indent=1).encode())
        in_threads(
            self._store.delete, [path for path in self._store.list() if path.startswith(f"{_WORK}/") or _is_draft(path)]
        )
        if os.path.isdir(work := os.path.join(self.uri, _WORK)) and not os.listdir(work):
            os.rmdir(work)
