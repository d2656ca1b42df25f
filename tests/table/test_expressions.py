"""The SQL engine splits more than 8,192 rows among threads, and returns the parts as they finish."""

import hashlib

import lance
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quintain as qt
from quintain.columns.classifier.examples import _labels
from quintain.table.expressions import Evaluator
from quintain.table.snapshot import Snapshot

ROWS = 200_000
NUMBERS = np.arange(ROWS)
REPEAT = "CASE WHEN n < 30000 THEN 2 WHEN n % 7 = 0 THEN 0.5 ELSE 0 END"


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Each row's only token is its number plus 1."""
    ids = pa.ListArray.from_arrays(np.arange(ROWS + 1, dtype=np.int32), (NUMBERS + 1).astype(np.int32))
    rows = pa.table({"id": NUMBERS, "n": NUMBERS, "input_ids": ids})
    lance.write_dataset(rows, path := tmp_path_factory.mktemp("large") / "t", max_rows_per_file=70_000)
    return path


def shares(key):
    return np.array([int(hashlib.md5(f"{key} 0 {n}".encode()).hexdigest()[:8], 16) for n in range(ROWS)]) / 2**32


@pytest.fixture(scope="module")
def copies():
    return np.where(NUMBERS < 30_000, 2, (NUMBERS % 7 == 0) & (shares("repeat") < 0.5))


@settings(max_examples=20)
@given(st.integers(1, ROWS), st.integers(1000, ROWS))
def test_each_value_is_in_its_rows_place(count, chunk):
    rows = pa.table({"n": NUMBERS[:count]})
    rows = pa.Table.from_batches(rows.to_batches(chunk), rows.schema)
    assert np.array_equal(Evaluator("n * 2", pa.int64())(rows), NUMBERS[:count] * 2)


@pytest.mark.parametrize("order", [1, 2])
def test_a_stream_repeats_the_right_rows_of_a_large_table(large, copies, order):
    stream = qt.Stream(large, repeat=REPEAT, seq_len=1024, batch_size=1, eos_id=0, packing="best_fit", order=order)
    ids = np.concatenate([batch["input_ids"].numpy().ravel() for batch in stream])
    assert np.array_equal(np.bincount(ids, minlength=ROWS + 1)[1:], copies)


def test_an_export_repeats_the_right_rows_of_a_large_table(large, copies, tmp_path):
    done = qt.export(large, tmp_path / "out", repeat=REPEAT, workers=0)
    assert np.array_equal(np.bincount(pq.read_table(done.files)["n"], minlength=ROWS), copies)


@pytest.mark.parametrize("most", [ROWS, 5000])
def test_a_classifier_gets_each_rows_own_label_in_a_large_table(large, most):
    table = Snapshot(large)
    addresses, labels = _labels(table, "n * 2", None, most, 0)
    chosen = np.sort(np.argsort(shares("classifier"))[:most])
    assert np.array_equal(table.positions_of(addresses), chosen)
    assert np.array_equal(labels, chosen * 2)
