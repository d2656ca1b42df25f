"""`status`: each column's origin, state and size, and how far uncommitted backfills have come."""

import time
from collections import Counter, defaultdict
from typing import Any

from quintain import private
from quintain.engine.backfill import results
from quintain.engine.stages import saved_calls
from quintain.table import filters
from quintain.table.corpus import parent_state
from quintain.table.freshness import Freshness
from quintain.table.layout import PURGING
from quintain.table.parent import Parent
from quintain.table.provenance import ColumnFile
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location


def status(table: Location, *, version: int | str | None = None) -> dict[str, Any]:
    """Describe the table as JSON: `version`, `rows`, `fragments`, `columns`, `backfills`, `purging` and `parent`."""
    snapshot = Snapshot(table, version)
    freshness, parent = Freshness(snapshot), Parent.of(snapshot)
    return {
        "table": snapshot.uri,
        "version": snapshot.version,
        "rows": sum(fragment.num_rows for fragment in snapshot.fragments),
        "fragments": len(snapshot.fragments),
        "columns": [
            {
                "name": field.name,
                "type": str(field.type),
                "bytes": _own_files(snapshot, field.name) or snapshot.column_bytes[field.name],
                **_origin(freshness, field.name),
            }
            for field in snapshot.schema
        ],
        "backfills": unfinished(snapshot),
        "purging": snapshot.store.size(PURGING) is not None,
        "parent": parent
        and {
            "table": private.scrub_urls(parent.uri),
            "udf": parent.udf,
            "state": parent_state(snapshot),
            "remedy": private.scrub(parent.remedy),
        },
    }


def _own_files(table: Snapshot, column: str) -> int:
    """Returns the size of a column that lies wholly in files of its own, headers included; otherwise 0."""
    ids = set(table.field_ids[column])
    files = [file for each in table.fragments for file in each.files if not ids.isdisjoint(file.fields)]
    return sum(file.file_size_bytes or 0 for file in files) if all(ColumnFile.parse(f.path) for f in files) else 0


def _origin(freshness: Freshness, column: str) -> dict[str, Any]:
    table = freshness.table
    if (provenance := table.provenance.get(column)) is None:
        lacking = set(freshness.unmerged(column))
        if missing := sum(each.num_rows for each in table.fragments if each.id in lacking):
            return {"made_by": None, "state": "incomplete", "missing_rows": missing}
        return {"made_by": None, "state": "source"}
    gaps = freshness.gaps(column)
    rows: Counter[str] = Counter()
    failures: list[dict[str, Any]] = []
    for fragment in table.fragments:
        rows[gaps.get(fragment.id, "current")] += fragment.num_rows
        file = ColumnFile.parse(table.identity(fragment, column))
        if file and file.nonce in provenance.failed:
            live = set(table.offsets(fragment.id).tolist())
            failures += [f for f in results.load_failures(table.store, file.nonce) if f["offset"] in live]
    return {
        "made_by": provenance.udf,
        "fingerprint": provenance.fingerprint,
        "state": "incomplete" if rows["missing"] else "stale" if rows["stale"] else "complete",
        "inputs": provenance.reads,
        "where": filters.any_of(provenance.where),
        "details": provenance.details,
        "missing_rows": rows["missing"],
        "stale_rows": rows["stale"],
        "changed_file": freshness.changed_file(column),
        "failed_rows": len(failures),
        "failures": [{"id": each["id"], "error": private.scrub(each["error"])} for each in failures],
        "remedy": freshness.remedy(column) if gaps else None,
    }


def unfinished(table: Snapshot) -> list[dict[str, Any]]:
    """Returns the backfills, running or interrupted, that have checkpoints which the table does not yet hold."""
    rows = {fragment.id: fragment.physical_rows for fragment in table.fragments}
    held = {path for fragment in table.fragments for path in table.paths(fragment).values()}
    freshness = Freshness(table)
    ranges: dict[str, dict[int, set[tuple[int, int]]]] = defaultdict(lambda: defaultdict(set))
    found: dict[str, dict[str, Any]] = {}
    pending = (each for each in results.load(table.store) if not each.is_superseded(table))
    for checkpoint in sorted(pending, key=lambda each: each.written):
        for result in checkpoint.results:
            if checkpoint.fragment in rows and result.files[0] not in held:
                ranges[result.fingerprint][checkpoint.fragment].add((checkpoint.start, checkpoint.stop))
                found[result.fingerprint] = {
                    "udf": result.udf,
                    "columns": result.columns,
                    "seconds_since_checkpoint": max(0, round(time.time() - checkpoint.written)),
                }
    calls: dict[str, Counter[int]] = defaultdict(Counter)
    for saved in sorted(saved_calls.load(table.store), key=lambda each: each["written"]):
        if saved["fragment"] in rows:
            calls[saved["fingerprint"]][saved["fragment"]] += saved["rows"]
            age = max(0, round(time.time() - saved["written"]))
            age = min(age, found.get(saved["fingerprint"], {}).get("seconds_since_checkpoint", age))
            found[saved["fingerprint"]] = {
                "udf": saved["udf"],
                "columns": saved["columns"],
                "seconds_since_checkpoint": age,
            }
    for fingerprint, backfill in found.items():
        provenance = table.provenance.get(column := backfill["columns"][0])
        wanted = freshness.gaps(column).keys() if provenance and provenance.fingerprint == fingerprint else rows.keys()
        done = calls[fingerprint] | Counter({id: _covered(spans) for id, spans in ranges[fingerprint].items()})
        backfill["rows_done"] = sum(min(count, rows[id]) for id, count in done.items())
        backfill["rows"] = sum(rows[id] for id in wanted | done.keys())
    return list(found.values())


def _covered(ranges: set[tuple[int, int]]) -> int:
    total = reached = 0
    for start, stop in sorted(ranges):
        total += max(0, stop - max(start, reached))
        reached = max(reached, stop)
    return total
