"""Writes rows in each format and compression, with libraries that ingest does not read them with."""

import bz2
import csv
import gzip
import io
import json
import lzma

import lance
import pyarrow as pa
import pyarrow.parquet as pq

import quintain as qt

COMPRESSORS = {
    "": bytes,
    ".gz": lambda data: gzip.compress(data[:99], 1) + gzip.compress(data[99:], 1),  # two members, as `cat` makes
    ".zst": lambda data: pa.compress(data, "zstd", asbytes=True),
    ".bz2": bz2.compress,
    ".xz": lambda data: lzma.compress(data, preset=0),
}
FORMATS = ["parquet", "arrow", "feather", "jsonl", "json", "csv", "tsv"]


def jsonl(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def encode(rows, format):
    if format in ("jsonl", "json"):
        return jsonl(rows) if format == "jsonl" else json.dumps(rows, indent=1).encode()
    if format in ("csv", "tsv"):
        writer = csv.DictWriter(text := io.StringIO(), list(rows[0]), delimiter="," if format == "csv" else "\t")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue().encode()
    table, sink = pa.Table.from_pylist(rows), io.BytesIO()
    if format == "parquet":
        pq.write_table(table, sink, row_group_size=50)
    else:
        with (pa.ipc.new_stream if format == "arrow" else pa.ipc.new_file)(sink, table.schema) as writer:
            writer.write_table(table, 50)
    return sink.getvalue()


def save(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        data = jsonl(content) if isinstance(content, list) else content
        (folder / name).write_bytes(data.encode() if isinstance(data, str) else data)
    return folder


def stored(table):
    return lance.dataset(table).to_table().drop_columns("source_file").to_pylist()


def ingested(folder, files, **options):
    """The rows of a table after ingesting a folder with these files."""
    qt.ingest(folder / "t.lance", save(folder / "in", files), workers=0, **options)
    return stored(folder / "t.lance")
