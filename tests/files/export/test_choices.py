"""Renamed columns, repeats, mixtures, blobs, and JSON Lines that `datasets` can type."""

import base64
import datetime
import gzip
import json
from collections import Counter
from pathlib import Path

import datasets
import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quintain as qt
from tests.streaming.tables import documents_of, steps_of, token_table
from tests.support import append, cli, read


def test_a_column_can_take_another_name(tmp_path):
    lance.write_dataset(pa.table({"id": [1], "text": ["Write to me@work.org about it."]}), table := tmp_path / "t")
    qt.clean(table, workers=0)
    done = qt.export(table, tmp_path / "safe", columns=["id", "clean_text as text", "id AS again"], workers=0)
    assert pq.read_table(done.files).to_pylist() == [{"id": 1, "text": read(table, "clean_text")[0], "again": 1}]
    with pytest.raises(qt.QuintainError, match='would be written as "text"'):
        qt.export(table, tmp_path / "both", columns=["text", "clean_text AS text"], workers=0)


def test_an_export_repeats_the_same_documents_as_a_stream(table, tmp_path):
    qt.tokenize(table, workers=0)
    arguments = {"where": "n > 4", "repeat": "CASE WHEN n < 20 THEN 2.5 ELSE 0.5 END", "seed": 3}
    streamed = documents_of(steps_of(qt.Stream(table, packing="pad", seq_len=32, **arguments)))
    done = qt.export(table, tmp_path / "out", shard_size=9, workers=0, **arguments)
    written = pq.read_table(done.files)["input_ids"].to_pylist()
    assert Counter(map(tuple, written)) == Counter(tuple(each[:-1]) for each in streamed)
    with pytest.raises(qt.QuintainError, match="holds an export with repeat="):
        qt.export(table, tmp_path / "out", shard_size=9, where="n > 4", workers=0)


def test_a_staged_mixture_has_its_shares_and_resumes(tmp_path):
    lengths = np.random.default_rng(0).integers(1, 20, 400).tolist()
    first, second = token_table(tmp_path / "a", lengths), token_table(tmp_path / "b", lengths[:30], first=10**6)
    flags = [
        "-o",
        out := tmp_path / "out",
        "--mix",
        "3,1@4e3 WHERE n > 9",
        "--mix",
        f"1,4@4e3 {second}",
        "--workers",
        0,
    ]
    cli("export", first, *flags, "--tokens", "8e3", "--shard-size", 100)
    rows = pq.read_table(out).to_pylist()
    sizes, is_second = np.array([(row["n_tokens"] + 1, row["input_ids"][0] >= 10**6) for row in rows]).T
    assert abs(sizes.sum() - 8000) < 20
    for stage, share in enumerate([0.25, 0.8]):
        within = np.cumsum(sizes) // 4000 == stage
        assert np.average(is_second[within], weights=sizes[within]) == pytest.approx(share, abs=0.01)
    own = [row["n"] for row in rows if row["input_ids"][0] >= 10**6]
    assert sorted(own[:30]) == sorted(own[30:60]) == list(range(30)) and own[:30] != own[30:60]
    assert min(row["n"] for row in rows if row["input_ids"][0] < 10**6) == 10
    sorted(out.glob("*.parquet"))[2].unlink()
    cli("export", first, *flags, "--tokens", "8e3", "--shard-size", 100)
    assert pq.read_table(out).to_pylist() == rows
    with pytest.raises(qt.QuintainError, match="needs a size"):
        cli("export", first, *flags)


def test_a_mixture_refuses_stale_tokens_and_two_tokenizers(table, tmp_path, tokens_elsewhere):
    qt.tokenize(table, workers=0)
    with pytest.raises(qt.QuintainError, match="differ in their tokenizer"):
        qt.export([qt.Source(table), qt.Source(tokens_elsewhere)], tmp_path / "out", tokens=99, workers=0)
    append(table, 40, 41)
    with pytest.raises(qt.QuintainError, match='"input_ids" is missing'):
        qt.export([qt.Source(table)], tmp_path / "out", columns=["text"], tokens=99, workers=0)


@pytest.fixture
def tokens_elsewhere(tmp_path):
    return token_table(tmp_path / "elsewhere", [3, 4])


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize("version", ["2.1", "2.2"])
def test_a_blob_column_exports_its_bytes(tmp_path, version, shuffle):
    blobs = [bytes([n]) * 50_000 * n for n in range(1, 6)]
    old = pa.field("blob", pa.large_binary(), metadata={"lance-encoding:blob": "true"})
    field, column = (old, blobs) if version == "2.1" else (lance.blob_field("blob"), lance.blob_array(blobs))
    rows = pa.table([range(5), column], schema=pa.schema([("n", pa.int64()), field]))
    lance.write_dataset(rows, table := tmp_path / "t", data_storage_version=version, max_rows_per_file=2)
    arguments = {"where": "n <> 2", "shuffle": shuffle, "workers": 0}
    expected = {n: blob for n, blob in enumerate(blobs) if n != 2}
    parquet = pq.read_table(qt.export(table, tmp_path / "a", **arguments).files).to_pylist()
    assert {row["n"]: row["blob"] for row in parquet} == expected
    (file,) = qt.export(table, tmp_path / "b", format="jsonl", **arguments).files
    lines = map(json.loads, gzip.decompress(Path(file).read_bytes()).splitlines())
    assert {row["n"]: base64.b64decode(row["blob"]) for row in lines} == expected


def test_json_lines_whose_first_rows_are_null_load_in_datasets(tmp_path):
    last = {"text": "é\x85\n", "ids": [1, 2], "holes": [1, None], "x": 0.5, "on": True, "meta": {"tags": ["a"], "n": 2}}
    rows = [dict.fromkeys(last) | {"day": None}] * 3 + [last | {"day": datetime.time(1, 2)}]
    lance.write_dataset(pa.Table.from_pylist(rows), table := tmp_path / "t")
    qt.export(table, out := tmp_path / "out", format="jsonl", shard_size=2, workers=0)
    loaded = datasets.load_dataset(str(out), split="train", cache_dir=tmp_path / "cache")
    assert loaded.to_list() == [*rows[:3], last | {"day": "01:02:00"}]
