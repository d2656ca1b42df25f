"""Gathers what the table has for each section, and fills in the page."""

import base64
import os
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from quintain.engine.maintenance.status import status
from quintain.errors import QuintainError
from quintain.explore.packing import try_packings
from quintain.explore.packing_picture import draw
from quintain.explore.report import charts, funnel, samples, template
from quintain.table import filters, queries, roles
from quintain.table.arrow_types import is_number
from quintain.table.freshness import Freshness
from quintain.table.numeric_text import is_text
from quintain.table.snapshot import Snapshot
from quintain.table.store import Location, absolute

_SOURCES, _SCORES, _SEQ_LEN = 12, 60, 1024


def report(
    table: Location, *, where: str | None = None, run: Location | None = None, version: int | str | None = None
) -> str:
    """Returns the page as HTML that needs no other file, no network and no script."""
    snapshot = Snapshot(table, version)
    where, training = filters.checked(snapshot, where, repeatable=False), None if run is None else _training(run)
    Freshness(snapshot).require_complete([], where)
    tokens, rules = funnel.token_counts(snapshot), funnel.rules(snapshot)
    lengths, scores, measurements = _histograms(snapshot, tokens)
    size = funnel.size_column(snapshot, tokens)
    sections = {
        "name": os.path.basename(snapshot.uri),
        "status": status(table, version=snapshot.version),
        "funnel": funnel.funnel(snapshot, size, rules),
        "unit": "bytes of text" if size == "text" else "tokens",
        "chosen": where and funnel.remaining(snapshot, {where: where}, size)[0],
        "lengths": lengths,
        "scores": scores,
        "scored": [
            quoted
            for each in scores
            if roles.of(snapshot, each.title) == "score"
            for quoted in samples.along_score(snapshot, each.title, each.edges)
        ],
        "measurements": measurements,
        "sources": _sources(snapshot, size),
        "clusters": [each for rule in rules if rule.survivors for each in samples.clusters(snapshot, rule.survivors)],
        "rejects": [each for rule in rules if not rule.survivors for each in samples.rejects(snapshot, rule.column)],
        "packing": _packing(snapshot, tokens, where),
        "illustrated": samples.illustrated(snapshot),
        "training": training,
    }
    return template.fill(__package__, sections)


def _histograms(table: Snapshot, tokens: str | None) -> tuple[list[charts.Histogram], ...]:
    """Returns the histograms of lengths, of scores, and of the measurements behind the quality rules."""
    gaps, kinds = Freshness(table).gaps, {field.name: field.type for field in table.schema}
    role = {name: roles.of(table, name) for name in kinds}
    numbers = [name for name, kind in kinds.items() if is_number(kind) and name != "id" and not gaps(name)]
    numbers = [name for name in numbers if role[name] not in ("duplicate_of", "intermediate")]
    numbers = sorted(numbers, key=lambda name: role[name] != "score")[:_SCORES]
    integers = [name for name in numbers if pa.types.is_integer(kinds[name])]
    passes = (table.dataset.to_batches(numbers, batch_size=16_384) if numbers else [] for _ in range(2))
    found = charts.histograms(next(passes), next(passes), integers)
    lengths = [each for each in found if each.title == tokens or role[each.title] in ("token_count", "length")]
    if not lengths and is_text(table, "text"):
        batches = table.dataset.to_batches(["text"], batch_size=256, fragment_readahead=2)
        counted = [pa.record_batch({"characters": pc.utf8_length(batch[0])}) for batch in batches]
        lengths = charts.histograms(counted, counted, ["characters"])
    behind = [each for each in found if role[each.title] == "measurement"]
    return lengths, [each for each in found if each not in lengths + behind], behind


def _sources(table: Snapshot, size: str | None) -> dict[str, Any] | None:
    names = [name for name in ("source", *funnel.complete(table, "source"), "source_file") if is_text(table, name)]
    if not names:
        return None
    total = "sum(octet_length(text))" if size == "text" else f"sum({filters.quote(size)})" if size else "NULL"
    query = f"SELECT {filters.quote(names[0])} AS name, count(*) AS documents, {total} AS size FROM corpus GROUP BY 1"
    rows = queries.run(table, f"{query} ORDER BY 3 DESC NULLS LAST, 2 DESC, 1 LIMIT {_SOURCES}").read_all().to_pylist()
    return {"column": names[0], "rows": rows}


def _packing(table: Snapshot, tokens: str | None, where: str | None) -> dict[str, Any] | None:
    column = roles.sibling(table, tokens, "tokens") if tokens in table.provenance else tokens and "input_ids"
    if column is None or column not in table.schema.names:
        return None
    only = "concat", "pad", "greedy", "best_fit", "balanced"
    try:
        trials = try_packings(table.uri, version=table.version, where=where, column=column, seq_len=_SEQ_LEN, only=only)
    except QuintainError as error:
        return {"refusal": str(error)}
    picture = base64.b64encode(draw(trials, _SEQ_LEN)).decode()
    return {"refusal": None, "trials": trials, "seq_len": _SEQ_LEN, "picture": picture}


def _training(run: Location) -> dict[str, Any]:
    from quintain.training.runs.folder import RunFolder

    if not (found := RunFolder.existing(absolute(run))):
        raise QuintainError(f"There is no run in {os.fspath(run)}. Give the --out of `quintain train`.")
    metrics = found[0].metrics()
    curves = [
        charts.curve("Loss", metrics, {"loss": "training", "val_loss": "validation"}),
        charts.curve("Tokens a second", metrics[1:], {"tokens_per_second": "tokens a second"}),
    ]
    return {"settings": found[1], "last": metrics[-1] if metrics else None, "curves": [each for each in curves if each]}
