import lance
import pytest
from hypothesis import given
from hypothesis import strategies as st

import quintain as qt
from quintain.table import filters
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot
from tests.support import cli, make_table

atoms = st.sampled_from(
    ["n < 20", "n BETWEEN 5 AND 30", "text != 'a AND (b'", "n IN (1, 25)", "`n` % 2 = 0", "id != 'it''s'"]
)
expressions = st.recursive(
    atoms,
    lambda inner: st.builds(
        str.format, st.sampled_from(["{} AND {}", "{} or {}", "({}) and ({})", "NOT {}", "({})"]), inner, inner
    ),
    max_leaves=6,
)


@given(expressions)
def test_a_filter_equals_the_and_of_its_conditions(table, where):
    dataset = lance.dataset(table)
    assert dataset.to_table(["n"], filters.all_of(filters.conditions(where))) == dataset.to_table(["n"], where)


def test_conditions_are_cut_as_finely_as_is_safe():
    assert filters.conditions("(a AND (b OR c)) AND d BETWEEN 1 AND 2") == ["a", "b OR c", "d BETWEEN 1 AND 2"]


def test_columns_are_found_in_any_case_but_not_inside_text():
    assert filters.mentioned("IS_DUP AND `my score` > 1 AND x = 'lang'", ["is_dup", "my score", "lang"]) == [
        "is_dup",
        "my score",
    ]


@pytest.mark.parametrize(
    "where", ["n > 1 n < 5", "n = 1) OR (n = 2", "n > 1; n < 5", "\"text\" != 'a'", "n", "n = 'a'"]
)
def test_what_lance_would_misread_or_refuse_is_a_clear_error(table, where):
    with pytest.raises(qt.QuintainError, match="Cannot use the filter") as error:
        filters.checked(Snapshot(table), where)
    assert ".rs:" not in str(error.value)


def test_a_comment_does_not_swallow_what_is_added_to_a_filter(table):
    where = filters.checked(Snapshot(table), "n < 9 -- small ones")
    assert lance.dataset(table).count_rows(filters.all_of([where, "n > 5"])) == 3


@pytest.mark.parametrize(
    "where", ["random() < 0.25", "n >= 0 AND RAND ( ) <= .25", "uuid() < '4'", "`random`() < 0.25"]
)
def test_a_random_filter_is_refused_with_a_repeatable_one(tmp_path, where):
    qt.tokenize(table := make_table(tmp_path / "t", 4000, 1000), workers=0)
    with pytest.raises(qt.QuintainError, match="each rank and each rerun other rows") as error:
        qt.Stream(table, where=where)
    sample = str(error.value).rpartition("hash of the id: ")[2]
    (count,) = {qt.Stream(table, where=sample, rank=rank, world_size=2).stats.documents for rank in (0, 1)}
    assert count == pytest.approx(2000 if "uuid" in where else 1000, abs=100)


@pytest.mark.parametrize(
    "where", ["random() < 0.5", "now() > timestamp '2020-01-01 00:00:00'", "current_date > date '2020-01-01'"]
)
def test_no_step_takes_a_filter_that_changes_between_runs(table, tmp_path, where):
    for step in (qt.dedup, qt.quality, lambda table, **options: qt.export(table, tmp_path / "out", **options)):
        with pytest.raises(qt.QuintainError, match="each rank and each rerun"):
            step(table, where=where, workers=0)
    assert "document" in cli("show", table, "--where", f"{where} OR n = 1")
    assert qt.dedup(table, where="text <> 'random() now()'", workers=0).rows == 40


def test_a_filter_that_repeats_those_of_its_columns_is_checked_without_reading_a_row(tmp_path, monkeypatch):
    table, counted, count_rows = make_table(tmp_path / "t", 20, 5), [], lance.LanceDataset.count_rows
    qt.derive(table, "a", "n + 1", where="n > 2", workers=0)
    qt.derive(table, "b", "a + 1", where="n > 2 AND a < 15", workers=0)
    monkeypatch.setattr(
        lance.LanceDataset, "count_rows", lambda self, where: counted.append(where) or count_rows(self, where)
    )
    Freshness(Snapshot(table)).require_complete(["b"], "(b > 6 AND a < 15) AND n > 2")
    assert not counted
    Freshness(Snapshot(table)).require_complete(["b"], "n > 3 AND a < 15")
    assert counted
    for where in ["n > 2", "a < 15", "n > 2 OR a < 15", "NOT (n > 2 AND a < 15)"]:
        with pytest.raises(qt.QuintainError, match="computed only where"):
            Freshness(Snapshot(table)).require_complete(["b"], where)
