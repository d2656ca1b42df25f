"""Numbers that are stored as text are ordered as numbers, or refused with the cast to write."""

import re

import lance
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quintain as qt
from quintain.table import filters
from quintain.table.snapshot import Snapshot
from tests.support import read


@pytest.fixture
def scored(tmp_path):
    (tmp_path / "a.csv").write_text("id,text,score,year,Other\na,same,9,2019,10\nb,same,10,2020,9\nc,same,,,\n")
    qt.ingest(tmp_path / "t", tmp_path / "a.csv", workers=0)
    return tmp_path / "t"


def matching(table, where):
    return lance.dataset(table).to_table(["id"], filters.checked(Snapshot(table), where))["id"].to_pylist()


@pytest.mark.parametrize(("keep", "survivor"), [("score DESC", "b"), ("score", "a"), ("year", "a")])
def test_the_survivor_is_chosen_by_number_and_the_cells_stay_text(scored, keep, survivor):
    qt.dedup(scored, keep=keep, workers=0)
    assert matching(scored, "NOT is_dup") == [survivor]
    assert read(scored, "score") == ["9", "10", ""]


@settings(max_examples=15)
@given(st.lists(st.integers(-(2**62), 2**62), min_size=2) | st.lists(st.floats(-1e30, 1e30), min_size=2))
def test_any_numbers_as_text_sort_as_numbers(tmp_path_factory, numbers):
    scores = [*["N/A"] * 4, *map(str, numbers)]
    rows = pa.table({"id": range(len(scores)), "text": ["same"] * len(scores), "score": scores})
    lance.write_dataset(rows, table := tmp_path_factory.mktemp("t"))
    qt.dedup(table, keep="score DESC", workers=0)
    assert matching(table, "NOT is_dup") == [4 + numbers.index(max(numbers))]


@pytest.mark.parametrize(
    "where",
    [
        "score > 5",
        "5.5 < score",
        "score + 1 > 6",
        "score IN (9, 10)",
        "score > '5'",
        "'5' <= score",
        "(score) > '5'",
        "true AND (score) > ('5')",
        "score BETWEEN '5' AND '50'",
        "score > `Other`",
    ],
)
def test_a_filter_is_refused_with_a_cast_that_works(scored, where):
    with pytest.raises(qt.QuintainError, match='column "score" holds') as error:
        matching(scored, where)
    (cast,) = re.findall(r"TRY_CAST\(.*?\)", str(error.value))
    assert matching(scored, f"{cast} > 5") == ["a", "b"]


@pytest.mark.parametrize(
    ("where", "ids"), [("year >= '2020'", ["b"]), ("lower(score) > '5'", ["a"]), ("score <> '9'", ["b", "c"])]
)
def test_text_comparisons_that_are_right_or_meant_go_through(scored, where, ids):
    assert matching(scored, where) == ids


@pytest.mark.parametrize(
    "query",
    [
        "SELECT id FROM corpus ORDER BY score DESC",
        "SELECT score AS best FROM corpus c ORDER BY 1",
        'SELECT id FROM corpus ORDER BY "Other"',
        "SELECT max(score) FROM corpus",
        *(
            f"SELECT id FROM corpus ORDER BY {key}"
            for key in ("nullif(score, '')", "coalesce(score, '0')", "trim(score)")
        ),
        "SELECT rank() OVER (ORDER BY score) FROM corpus",
        "SELECT id FROM corpus WHERE '5' < score",
    ],
)
def test_a_query_is_refused_with_a_cast_that_works(scored, query):
    with pytest.raises(qt.QuintainError, match="holds numbers as text") as error:
        qt.sql(scored, query)
    (cast,) = re.findall(r"TRY_CAST\(.*?\)", str(error.value))
    assert qt.sql(scored, f"SELECT max({cast}) FROM corpus")[0].to_pylist() == [10]


def test_other_queries_go_through_and_derive_follows_the_same_rule(scored):
    for order in ("year", "text, id", "lower(score)", "length(score)", "TRY_CAST(score AS double)"):
        assert len(qt.sql(scored, f"SELECT score FROM corpus ORDER BY {order}")) == 3
    with pytest.raises(qt.QuintainError, match="holds numbers as text"):
        qt.derive(scored, "high", "score > '5'", workers=0)
