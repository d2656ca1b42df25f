"""Runs that would end well with nothing but nulls, or with infinities."""

import math

import lance
import numpy as np
import pyarrow as pa
import pytest

import quintain as qt
from quintain.engine.calls import values
from tests.support import append, read


@qt.udf(pa.int64())
def picky(text: str, *, below=40):
    if (n := int(text.split()[1])) >= below:
        raise ValueError("too large")
    return n


def run(table, udf):
    return qt.backfill(table, udf, on_error="null", workers=0)


def test_a_run_in_which_every_row_fails_is_an_error_and_keeps_the_old_values(table):
    lance.dataset(table).update({"text": "NULL"}, "n = 39")
    for had_values in (False, True):
        with pytest.raises(qt.QuintainError, match=r"(?s)every row.*39 failures.*too large"):
            run(table, picky.bind(below=0))
        assert not qt.status(table)["backfills"] and ("picky" in lance.dataset(table).schema.names) == had_values
        assert run(table, picky).rows == (0 if had_values else 41)


def test_retries_and_one_bad_new_row_are_no_error_but_many_new_rows_that_all_fail_are(table):
    udf = picky.bind(below=1)
    assert run(table, udf).failed == run(table, udf).failed == 39
    append(table, 40, 41)
    assert run(table, udf).failed == 40
    append(table, 41, 60)
    with pytest.raises(qt.QuintainError, match="every row"):
        run(table, udf)
    assert read(table, "picky")[0] == 0


@pytest.mark.parametrize(
    ("kind", "batch"),
    [
        (pa.float32(), lambda x: [x, None]),
        (pa.float16(), lambda x: [x if math.isinf(x) else x / 1e34, 1.0]),
        (pa.float32(), lambda x: np.array([-x, 1.0])),
        (pa.float16(), lambda x: np.array([x if math.isinf(x) else x / 1e34, 1.0], np.float32)),
        (pa.float32(), lambda x: pa.chunked_array([[x], [None]], pa.float64())),
        (pa.list_(pa.float32(), 2), lambda x: np.full((2, 2), x)),
        (pa.list_(pa.float32()), lambda x: [np.array([x]), [math.inf]]),
        (pa.struct({"a": pa.list_(pa.float32())}), lambda x: [{"a": [x]}, None]),
        (pa.struct({"a": pa.float32()}), lambda x: pa.array([{"a": x}, None])),
        (pa.map_(pa.string(), pa.float32()), lambda x: [[("a", x)], None]),
    ],
)
def test_a_number_too_large_for_its_column_is_an_error_though_infinity_itself_is_not(kind, batch):
    udf = qt.udf(kind, name="value")(lambda n: n)
    assert values.from_batch(udf, batch(math.inf), 2)[0].type == kind
    with pytest.raises(values.WrongValue, match="too large"):
        values.from_batch(udf, batch(1e39), 2)
