"""A second file of scores adds to the first."""

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quintain as qt
from tests.support import append, cli, make_table, read, states


def scores(numbers, factor=1.0, **columns):
    return pa.table({"id": [f"r{n}" for n in numbers], "score": [factor * n for n in numbers], **columns})


def file(path, numbers, factor=1.0, **columns):
    pq.write_table(scores(numbers, factor, **columns), path)
    return path


def attach(table, *sources, **options):
    return qt.attach(table, *sources, workers=0, **options)


def expected(*ranges, rows=40):
    return [n if any(n in numbers for numbers in ranges) else None for n in range(rows)]


def test_a_second_file_adds_to_the_first_unless_it_is_to_replace_it(table, tmp_path):
    first, second = file(tmp_path / "a.parquet", range(10)), file(tmp_path / "b.parquet", range(5, 20))
    attach(table, first)
    done = attach(table, second)
    assert read(table, "score") == expected(range(20)) and (done.matched, done.unmatched) == (15, 20)
    for again in ([first], [second], [first, second]):
        assert attach(table, *again).version == done.version
    cli("attach", table, second, "--replace", "--workers", 0)
    assert read(table, "score") == expected(range(5, 20))


def test_two_values_for_one_key_are_refused(table, tmp_path):
    attach(table, file(tmp_path / "a.parquet", range(10)))
    with pytest.raises(qt.QuintainError, match=r"id = 'r9' would have two values.*--replace.*--prefix"):
        attach(table, file(tmp_path / "b.parquet", range(9, 20), factor=2))
    assert read(table, "score") == expected(range(10))


def test_a_changed_file_is_noticed_and_changes_only_its_own_values(table, tmp_path):
    attach(table, first := file(tmp_path / "a.parquet", range(10)))
    attach(table, file(tmp_path / "b.parquet", range(10, 20)))
    file(first, range(5), factor=-1)
    assert states(table) == {"score": "stale"}
    qt.refresh(table, workers=0)
    assert states(table) == {"score": "complete"}
    assert read(table, "score") == [0, -1, -2, -3, -4, *expected(range(10, 20))[5:]]


def test_refresh_gives_appended_rows_the_values_of_every_file_whatever_its_options(table, tmp_path):
    attach(table, file(tmp_path / "a.parquet", [1, 41], tags=[["a"], ["b"]]))
    (tmp_path / "b.csv").write_text("id,Score\nr2,2\nr42,42\n")
    with pytest.raises(qt.QuintainError, match=r"another type.*--types"):
        attach(table, tmp_path / "b.csv")
    attach(table, tmp_path / "b.csv", types={"score": "float64"})
    append(table, 40, 45)
    qt.refresh(table, workers=0)
    assert read(table, "score") == expected([1, 2, 41, 42], rows=45) and read(table, "tags")[41] == ["b"]
    assert states(table) == {"score": "complete", "tags": "complete"}


def test_the_recipe_attaches_every_file(tmp_path, monkeypatch):
    qt.ingest(table := tmp_path / "t", file(tmp_path / "rows.parquet", range(40)), columns=["id"], workers=0)
    attach(table, file(tmp_path / "a.parquet", range(10)))
    attach(table, file(tmp_path / "b.parquet", range(5, 20)))
    monkeypatch.setattr("sys.argv", ["recipe.py", str(tmp_path / "again")])
    exec(qt.recipe(table), {})
    assert read(tmp_path / "again", "score") == expected(range(20))


def test_the_values_of_a_removed_file_and_of_data_in_memory_are_kept(tmp_path):
    table = make_table(tmp_path / "t", 10_000, 3000)
    attach(table, first := file(tmp_path / "a.parquet", range(1000)))
    first.unlink()
    attach(table, scores(range(500, 2000)))
    lance.dataset(table).delete("n = 0")
    attach(table, last := file(tmp_path / "b.parquet", range(9000, 10_005)))
    assert attach(table, scores(range(500, 2000))).matched is None and attach(table, last).matched is None
    append(table, 10_000, 10_010)
    qt.refresh(table, workers=0)
    assert read(table, "score") == expected(range(2000), range(9000, 10_005), rows=10_010)[1:]


def test_data_in_memory_adds_to_data_in_memory(table):
    attach(table, scores(range(10)))
    attach(table, scores(range(10, 20)))
    assert read(table, "score") == expected(range(20))
    attach(table, scores(range(3), factor=2), replace=True)
    assert read(table, "score")[:4] == [0, 2, 4, None]


def test_the_same_file_with_other_types_takes_the_place_of_its_earlier_reading(table, tmp_path):
    (source := tmp_path / "a.csv").write_text("id,score\nr0,7\n")
    attach(table, source)
    attach(table, source, types={"score": "int64"})
    assert read(table, "score")[0] == 7


def test_a_refresh_does_not_undo_a_replace(table, tmp_path):
    attach(table, file(tmp_path / "a.parquet", range(45)))
    attach(table, file(tmp_path / "b.parquet", range(45), factor=2), replace=True)
    append(table, 40, 45)
    qt.refresh(table, workers=0)
    assert read(table, "score") == list(range(0, 90, 2))


def test_another_key_cannot_add_to_a_column(table):
    attach(table, scores(range(10)))
    with pytest.raises(qt.QuintainError, match="by the key id"):
        attach(table, pa.table({"n": [20], "score": [1.0]}), on="n")


def test_almost_no_match_is_an_error_unless_one_side_is_covered(table, tmp_path):
    few = file(tmp_path / "few.parquet", range(39, 100))
    with pytest.raises(qt.QuintainError, match=r"Almost no key matches: 1 of the sources' 61.*--min-match 0"):
        attach(table, few)
    assert attach(table, scores([3]), prefix="small_").matched == 1
    assert attach(table, scores(range(5000)), prefix="large_").matched == 40
    cli("attach", table, few, "--min-match", 0, "--workers", 0)
    assert read(table, "score") == expected([39])


def test_a_number_too_large_for_its_column_is_an_error(table):
    with pytest.raises(qt.QuintainError, match="too large"):
        attach(table, scores(range(5), factor=1e39), types={"score": "float32"})


def test_keys_of_several_columns_match_only_if_every_part_does(tmp_path):
    lance.write_dataset(pa.table({"a": ["x", "x\x1fy"], "b": ["y\x1fz", "z"]}), tmp_path / "t")
    attach(tmp_path / "t", pa.table({"a": ["x"], "b": ["y\x1fz"], "value": [1]}), on=["a", "b"])
    assert read(tmp_path / "t", "value") == [1, None]


def test_a_repeated_key_is_named_as_the_source_spells_it(tmp_path):
    keys = {"a": ["x\x1f\x1b_"] * 2, "b": ["y"] * 2}
    lance.write_dataset(pa.table(keys), tmp_path / "t")
    with pytest.raises(qt.QuintainError, match=r"a = 'x\\x1f\\x1b_' and b = 'y'"):
        attach(tmp_path / "t", pa.table(keys | {"value": [1, 2]}), on=["a", "b"])
