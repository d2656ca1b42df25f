"""Keeps a copy of each blocklist beside the table, so that it goes on blocking when its file is gone.

A copy is a compressed Arrow stream, named after its contents. It has a row for each entry, with the entry's hash.
"""

import json

import pyarrow as pa

from quintain.columns.web.lists import Blocklist
from quintain.errors import require_format
from quintain.table.store import Store

FORMAT = 1
FOLDER = "_quintain/blocklists"


def save(store: Store, entries: Blocklist) -> None:
    path = f"{FOLDER}/{entries.digest}.arrows"
    if store.size(path) is not None:
        return
    record = {"format": FORMAT, "hosts": sorted(entries.hosts)}
    rows = pa.table({"hash": entries.hashes, "entry": entries.entries}, metadata={"quintain": json.dumps(record)})
    options = pa.ipc.IpcWriteOptions(compression="zstd")
    with store.staged(path) as file, pa.ipc.new_stream(file, rows.schema, options=options) as writer:
        writer.write_table(rows)


def load(store: Store, digest: str) -> Blocklist | None:
    """Returns the list with this digest, or None if the table has no copy of it."""
    path = f"{FOLDER}/{digest}.arrows"
    data = store.read(path)
    if data is None:
        return None
    rows = pa.ipc.open_stream(data).read_all()
    record = json.loads(rows.schema.metadata[b"quintain"])
    require_format(record, FORMAT, path)
    return Blocklist(rows["hash"].to_numpy(), rows["entry"].combine_chunks(), frozenset(record["hosts"]))
