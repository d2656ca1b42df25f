"""The documents of one step of a run."""

import os
from typing import Any

import numpy as np

from quintain.errors import QuintainError
from quintain.packers.concat import pieces
from quintain.streaming.schedule import Part
from quintain.streaming.stream import next_parts
from quintain.table.store import Location, absolute
from quintain.training.data import stream_after
from quintain.training.folder import RunFolder

_EXCERPT = 200


def trace(run: Location, step: int) -> list[dict[str, Any]]:
    """A record for each piece of a document in the step, in the order of the global batch."""
    if not (found := RunFolder.existing(absolute(run))):
        raise QuintainError(f"There is no run in {os.fspath(run)}. Give the --out of `quintain train`.")
    settings = found[1]
    if not settings.first_step < step <= settings.steps:
        earlier = f" The earlier ones are those of {settings.from_run}." if settings.first_step else ""
        raise QuintainError(
            f"The run has steps {settings.first_step + 1:,} to {settings.steps:,}, not {step:,}.{earlier}"
        )
    records = [record for part in next_parts(stream_after(settings, step - 1)) for record in _records(part)]
    return sorted(records, key=lambda record: record["row"])


def _records(part: Part) -> list[dict[str, Any]]:
    line, table = part.line, part.supply.origin.open()
    owners, places, lengths = pieces(line.bounds, part.starts, part.stops)
    starts = np.maximum(part.starts[owners] - line.bounds[places], 0) + (
        0 if line.skips is None else line.skips[places]
    )
    positions = part.supply.documents.positions[line.documents[places]].tolist()
    made = table.provenance.get(part.supply.origin.column)
    text = next((name for name in [*(made.reads if made else []), "text"] if name in table.schema.names), None)
    columns = [name for name in dict.fromkeys(["id", text]) if name and name in table.schema.names]
    rows = table.dataset.take(positions, columns).to_pylist() if columns else [{}] * len(positions)
    return [
        {
            "row": row,
            "table": table.uri,
            "id": values.get("id"),
            "position": position,
            "first_token": start,
            "tokens": length,
            "text": str(values.get(text) or "")[:_EXCERPT],
        }
        for row, values, position, start, length in zip(
            part.rows[owners].tolist(), rows, positions, starts.tolist(), lengths.tolist(), strict=True
        )
    ]
