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


@pytest.fixture
def cells(tmp_path):
    scores = ["9", "2.5", " 5.5 ", "1e1", "", "N/A", "nan", str(2**53 + 1)]
    rows = pa.table({"id": list("abcdefgh"), "score": scores, "bar": [5] * 7 + [2**53], "word": ["1"] * 7 + ["many"]})
    lance.write_dataset(rows, tmp_path / "t")
    return tmp_path / "t"


@pytest.mark.parametrize(
    ("condition", "ids"),
    [
        ("score > 5", "acdh"),
        ("5 >= score", "b"),
        ("NOT score > 5", "b"),
        ("score > 2.5", "acdh"),
        ("score BETWEEN 2 AND 9", "abc"),
        ("score IN (9, 10)", "ad"),
        ("trim(score) <> 9 AND id < 'd'", "bc"),
        ("score > bar", "acdh"),
        (f"score = {2**53}", ""),
        ("CASE WHEN score < 3 THEN 'low' END = 'low'", "b"),
    ],
)
def test_text_that_is_compared_with_a_number_may_be_any_number_or_missing(cells, condition, ids):
    qt.derive(cells, "keep", condition, workers=0)
    assert "".join(matching(cells, "keep")) == ids
    assert "".join(qt.sql(cells, f"SELECT id FROM corpus c WHERE {condition} ORDER BY id")[0].to_pylist()) == ids


def test_such_a_comparison_keeps_its_name_and_a_word_is_no_number(cells):
    counts = qt.sql(cells, "SELECT score > 5, count(*) AS n FROM corpus GROUP BY 1 ORDER BY 1;")
    assert counts["n"].to_pylist() == [1, 4, 3] and "CASE" not in counts.column_names[0]
    with pytest.raises(qt.QuintainError, match=r"'many'.*TRY_CAST"):
        qt.derive(cells, "keep", "word > 5", workers=0)
