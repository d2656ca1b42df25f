"""Remembers which columns `datasets` declared as images, sounds, videos or documents, since all have one Arrow type.

Like the classes' names, the record is in the schema's metadata, and changes in the same commit as the rows.
"""

import json

from quintain.errors import require_format
from quintain.files.inputs.class_labels import Media
from quintain.table.snapshot import Snapshot

FORMAT = 1
METADATA_KEY = "quintain:media"


def recorded(table: Snapshot) -> Media:
    if not (stored := table.dataset.schema_metadata.get(METADATA_KEY)):
        return {}
    record = json.loads(stored)
    require_format(record, FORMAT, f"The record of the media in {table.name}")
    columns = {name.lower() for name in table.schema.names}
    return {path: feature for path, feature in record["media"].items() if path.partition(".")[0] in columns}


def as_metadata(media: Media) -> str:
    return json.dumps({"format": FORMAT, "media": media})
