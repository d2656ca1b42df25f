"""Exports in an order other than the table's, which go through a shuffle."""

import datetime
import decimal

import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quintain as qt
from tests.s3_proxy import Proxy
from tests.streaming.tables import token_table


@pytest.mark.parametrize(
    "options",
    [
        {"shuffle": True},
        {"repeat": "n % 4"},
        {"repeat": "n % 4", "shuffle": True},
        {"tokens": 60},
        {"tokens": 9000},
    ],
    ids=str,
)
def test_the_order_is_the_same_in_many_tasks_and_levels(tmp_path, monkeypatch, options):
    table = token_table(tmp_path / "t", np.random.default_rng(0).integers(1, 20, 300).tolist())
    lance.dataset(table).delete("n % 7 = 0")
    mixture = [qt.Source(table, weight=3), qt.Source(table, where="n < 20", repeat="n % 3")]

    def exported(name):
        source = mixture if "tokens" in options else table
        done = qt.export(source, tmp_path / name, where="n NOT BETWEEN 90 AND 210", shard_size=33, workers=0, **options)
        rows = pq.read_table(done.files)
        assert done.rows == len(rows)
        return rows

    expected = exported("one")
    monkeypatch.setattr("quintain.files.export.sorting._TASK_BYTES", 1500)
    monkeypatch.setattr("quintain.files.export.selection._ROWS_AT_ONCE", 1)
    monkeypatch.setattr("quintain.engine.stages.spills.FAN_OUT", 3)
    assert exported("many") == expected
    assert not (tmp_path / "many/_quintain").exists()


def test_a_mixture_keeps_its_shares_when_many_documents_share_a_bucket(tmp_path, monkeypatch):
    monkeypatch.setattr("quintain.files.export.orders._MOST_BUCKETS", 64)
    table = token_table(tmp_path / "t", np.random.default_rng(0).integers(1, 20, 20_000).tolist())
    sources = [qt.Source(table, where="n < 15000", weight=3), qt.Source(table, where="n >= 15000")]
    rows = pq.read_table(qt.export(sources, tmp_path / "out", tokens=100_000, workers=0).files)
    numbers, sizes = rows["n"].to_numpy(), rows["n_tokens"].to_numpy() + 1
    assert sizes.sum() == pytest.approx(100_000, rel=0.01) and len(set(numbers)) == len(numbers)
    for part in np.array_split(np.arange(len(rows)), 5):
        assert np.average(numbers[part] < 15_000, weights=sizes[part]) == pytest.approx(0.75, abs=0.02)
    assert (np.diff(numbers[numbers < 15_000]) > 0).mean() == pytest.approx(0.5, abs=0.03)


def test_values_of_every_kind_come_through_a_shuffle(tmp_path):
    columns = {
        "key": [1, 2, 3],
        "when": [datetime.datetime(2020, 1, 2, tzinfo=datetime.UTC), None, None],
        "price": [decimal.Decimal("1.50"), None, decimal.Decimal("-2.25")],
        "nested": [{"tags": ["a", None]}, None, {"tags": None}],
        "kind": pa.array(["x", None, "x"]).dictionary_encode(),
        "vector": pa.array([[1, 2], None, [3, 4]], pa.list_(pa.float32(), 2)),
        "pairs": pa.array([[("a", 1)], [], None], pa.map_(pa.string(), pa.int8())),
        "json": pa.array(['{"a":1}', None, "[]"], pa.json_()),
        "jsons": pa.ListArray.from_arrays([0, 1, 1, 2], pa.array(["1", "{}"], pa.json_())),
        "nothing": pa.nulls(3),
    }
    lance.write_dataset(pa.table(columns), table := tmp_path / "t", max_rows_per_file=2, data_storage_version="2.2")
    plain, shuffled = (
        pq.read_table(qt.export(table, tmp_path / str(each), shuffle=each, workers=0).files) for each in (False, True)
    )
    assert shuffled.schema == plain.schema
    assert sorted(shuffled.to_pylist(), key=lambda row: row["key"]) == plain.to_pylist()


def test_a_shuffled_export_does_not_ask_for_each_row(s3, tmp_path, monkeypatch):
    table = token_table(f"{s3}/shuffled-export", np.random.default_rng(0).integers(500, 1500, 6000).tolist())
    with Proxy() as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        assert qt.export(table, f"{s3}/shuffled-out", shuffle=True, shard_size=300, workers=0).rows == 6000
    assert proxy.requests < 600
