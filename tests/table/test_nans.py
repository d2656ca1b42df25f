"""NaN passes no comparison and ranks last. The slow twin of each test is the same SQL on nulls in place of NaN."""

import math

import lance
import numpy as np
import pyarrow as pa
import pytest

import quintain as qt
from quintain.table import filters
from quintain.table.expressions import Expression
from quintain.table.repeats import Repeats
from quintain.table.snapshot import Snapshot
from tests.support import data_files, read, states

SCORES = [0.9, math.nan, 0.1, -math.nan, None, math.inf, 0.5, -2.0]


def write(path, scores, **options):
    columns = {
        "id": [f"r{n}" for n in range(len(scores))],
        "n": range(len(scores)),
        "score": pa.array(scores, pa.float64()),
        "small": pa.array(scores, pa.float32()),
        "end": pa.array(scores, pa.float64()),
        "rating": [{"value": score} for score in scores],
        "spans": [[score] for score in scores],
        "cell": [None if score is None else str(score) for score in scores],
        "language": ["nan"] * len(scores),
    }
    lance.write_dataset(pa.table(columns), path, **options)
    return str(path)


@pytest.fixture
def twins(tmp_path):
    nulls = [None if score != score else score for score in SCORES]
    return write(tmp_path / "nans", SCORES), write(tmp_path / "nulls", nulls)


def matching(table, where):
    return lance.dataset(table).to_table(["n"], where)["n"].to_pylist()


CONDITIONS = [
    *("score > 0.5", "0.5 <= score", "score < 0.5", "score <> 0.5", "score != 0.5", "score = score", "small >= score"),
    *("NOT (score <= 0.5)", "NOT score > 0.5 AND n > 0", "(score > 0.5) IS NOT TRUE", "n = 2 OR score > 0.5 AND n > 0"),
    *("score NOT BETWEEN 0 AND 0.6", "n BETWEEN 0 AND score", "score NOT IN (0.1, 0.9)", "small >= 0.9", "-score > 0"),
    *("rating.value > 5e-1", "spans[1] > 0.5", "2 * abs(score - 1) / n > 0.1", "TRY_CAST(cell AS double) > 0.5"),
    *("language = 'nan' AND score -- why\n > 0.5", "coalesce(score > 0.5, false)", "(score > 0.5) = (n < 4)"),
]


def test_a_filter_treats_nan_like_null(twins):
    table = Snapshot(twins[0])
    for where in [*CONDITIONS, "Score > 0.5", "Rating.value > 0.5", "SMALL * 2 > 1", "`end` - 1 > 0"]:
        checked = filters.checked(table, where)
        assert matching(twins[0], checked) == matching(twins[1], where), where
        assert filters.checked(table, checked) == checked
        assert filters.checked(table, f"({checked}) AND (n > 0)") == f"({checked}) AND (n > 0)"


def test_a_filter_keeps_its_text_unless_a_nan_would_pass(twins):
    with_nans, without = map(Snapshot, twins)
    assert [filters.checked(without, where) for where in CONDITIONS[:12]] == CONDITIONS[:12]
    assert filters.checked(with_nans, "score  <  0.5") == "score  <  0.5"
    assert filters.checked(with_nans, "score > 0.5", nan_passes=True) == "score > 0.5"
    assert filters.repeats_one_of(filters.checked(with_nans, "n > 0 AND score > 0.5"), ["score > 0.5"])


def test_a_column_under_a_filter_is_read_under_that_filter(twins):
    qt.derive(twins[0], "twice", "2 * n", where="score > 0.5", workers=0)
    assert read(twins[0], "twice") == [0, None, None, None, None, 10, None, None]
    assert (
        qt.export(twins[0], f"{twins[0]}.out", where="score > 0.5 AND twice > 1", columns=["id"], workers=0).rows == 1
    )


def test_an_expression_treats_nan_like_null(twins):
    tables = list(map(Snapshot, twins))
    for text in [*CONDITIONS, "CASE WHEN CASE WHEN score > 0.5 THEN score ELSE 0.0 END < 0.3 THEN 2 ELSE 1 END"]:
        text = text.replace("/ n", "/ (n + 1)")
        found = [next(Expression.checked(table, text, None).evaluate(table, None))[1] for table in tables]
        assert found[0] == found[1], text
    repeat, rows = "CASE WHEN score > 0.5 THEN 3 ELSE 1 END", np.arange(4)
    assert Repeats.checked(tables[0], repeat, None, 0).counts(tables[0], rows).tolist() == [3, 1, 1, 1]
    saved = Repeats.checked(tables[0], repeat, None, 0, nan_passes=True)
    assert saved.counts(tables[0], rows).tolist() == [3, 3, 1, 1]


@pytest.mark.parametrize(
    ("expression", "values"),
    [
        ("rank() OVER (ORDER BY score DESC)", [2, 6, 4, 6, 6, 1, 3, 5]),
        ("rank() OVER (ORDER BY score)", [4, 6, 2, 6, 6, 5, 3, 1]),
        ("rank() OVER (ORDER BY score DESC NULLS FIRST)", [5, 1, 7, 1, 1, 4, 6, 8]),
        ("row_number() OVER (PARTITION BY language ORDER BY n > 9, -small DESC) <= 3", [0, 0, 1, 0, 0, 0, 1, 1]),
        ("sum(n) OVER (ORDER BY rating.value DESC ROWS UNBOUNDED PRECEDING)", [5, 21, 13, 24, 28, 5, 11, 20]),
        ("sum(score) FILTER (WHERE n < 5) OVER (ORDER BY n)", [0.9, 0.9, 1, 1, 1, 1, 1, 1]),
        ("score > min(score) OVER ()", [1, None, 1, None, None, 1, 1, 0]),
    ],
)
def test_in_a_window_nan_and_null_rank_last_and_spoil_no_sum(twins, expression, values):
    for table in twins:
        qt.derive(table, "value", expression, workers=0)
        assert read(table, "value") == values


def test_a_derived_column_is_not_computed_again_when_a_nan_arrives(tmp_path):
    table = write(tmp_path / "t", [0.9, 0.1] * 5000)
    qt.derive(table, "good", "score > 0.5", workers=0)
    before = data_files(table)
    write(table, [math.nan, 0.7], mode="append")
    assert qt.derive(table, "good", "score > 0.5", workers=0).rows == 2
    assert read(table, "good")[-3:] == [False, None, True] and before.items() <= data_files(table).items()
    assert states(table) == {"good": "complete"}


@pytest.mark.parametrize(
    "query",
    [
        "SELECT n, score > 0.5 FROM corpus WHERE NOT score <= 0.5 OR language = 'nan' AND n = 1 ORDER BY n;",
        "SELECT n FROM corpus ORDER BY score DESC, n LIMIT 6",
        "SELECT n FROM corpus ORDER BY score, n",
        "SELECT n, -score AS score FROM corpus ORDER BY score DESC, n LIMIT 5",
        "SELECT n, score * 2 FROM corpus ORDER BY 2 DESC, 1 LIMIT 5",
        "SELECT n, avg(score) AS mean FROM corpus c GROUP BY n HAVING max(c.score) > 0.2 ORDER BY mean DESC",
        "SELECT score > 0.5 good, count(*) FROM corpus GROUP BY score > 0.5 ORDER BY good DESC",
        "WITH t AS (SELECT n, small AS x FROM corpus) SELECT n FROM t WHERE x > (SELECT 0.2) ORDER BY n",
        "SELECT DISTINCT score FROM corpus ORDER BY score DESC LIMIT 3",
    ],
)
def test_a_query_treats_nan_like_null(twins, query):
    found = qt.sql(twins[0], query)
    assert found == qt.sql(twins[1], query)
    nulls_last = query.replace("DESC", "DESC NULLS LAST")
    assert (
        found.to_pylist()
        == lance.dataset(twins[1])
        .sql(nulls_last)
        .table_name("corpus")
        .build()
        .to_stream_reader()
        .read_all()
        .to_pylist()
    )


@pytest.mark.parametrize(
    "where",
    ["\"Language\" <> 'nc'", "lower(\"LANGUAGE\") = 'x'", "\"langauge\" NOT IN ('a')", '"Rating.value" IS NULL'],
)
def test_a_column_in_double_quotes_is_refused_in_any_letter_case(twins, where):
    with pytest.raises(qt.QuintainError, match="as text, not as the column"):
        filters.checked(Snapshot(twins[0]), where)
    with pytest.raises(qt.QuintainError, match="there is no column"):
        qt.derive(twins[0], "value", where, workers=0)
    assert filters.checked(Snapshot(twins[0]), 'language = "nan"')


def test_refresh_computes_no_value_for_a_nan_that_was_appended(tmp_path, capsys):
    table = write(tmp_path / "t", [0.9, 0.1])
    qt.derive(table, "twice", "2 * n", where="score > 0.5", workers=0)
    write(table, [math.nan, 0.7], mode="append")
    qt.refresh(table, workers=0)
    assert read(table, "twice") == [0, None, None, 2] and states(table) == {"twice": "complete"}
    assert "Redoing" not in capsys.readouterr().err
