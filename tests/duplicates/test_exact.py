import lance
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import quintain as qt
from quintain.duplicates.matching import Matching
from tests.support import read, states


def write(path, texts, ids=None, **options):
    columns = {"id": ids or list(range(len(texts))), "text": pa.array(texts, pa.string())}
    lance.write_dataset(pa.table(columns), path, max_rows_per_file=3, **options)
    return path


@settings(max_examples=25)
@given(st.lists(st.sampled_from([None, "", "a", "A", "a ", "é", "日本"]), min_size=2, max_size=14), st.booleans())
def test_the_first_row_of_each_text_survives(tmp_path_factory, texts, stable):
    table = write(tmp_path_factory.mktemp("t"), texts, enable_stable_row_ids=stable)
    lance.dataset(table).delete("id = 1")
    first, expected = {}, []
    for id, text in zip(read(table, "id"), read(table, "text"), strict=True):
        expected.append(None if text is None or first.setdefault(text, id) == id else first[text])
    assert qt.dedup(table, workers=0).flagged == sum(id is not None for id in expected)
    assert read(table, "dup_of") == expected
    assert read(table, "is_dup") == [id is not None for id in expected]
    assert read(table, "n_chars") == [None if text is None else len(text) for text in read(table, "text")]


def test_flags_go_stale_when_rows_come_or_go_and_only_new_rows_are_hashed(tmp_path, capsys):
    table = write(tmp_path / "t", ["a", "b", "c", "a"])
    version = qt.dedup(table, workers=0).version
    assert qt.dedup(table, workers=0).version == version
    write(table, ["b", "a"], [4, 5], mode="append")
    capsys.readouterr()
    qt.dedup(table, workers=0)
    assert "n_chars: 2 rows to do" in capsys.readouterr().err
    assert read(table, "dup_of") == [None, None, None, 0, 1, 0]
    lance.dataset(table).delete("id = 0")
    assert states(table) == {"text_hash": "complete", "n_chars": "complete", "is_dup": "stale", "dup_of": "stale"}
    qt.tokenize(table, workers=0)
    with pytest.raises(qt.QuintainError, match=r'"is_dup" is stale .* Run: quintain dedup '):
        list(qt.Stream(table, where="NOT is_dup"))
    qt.dedup(table, workers=0)
    assert read(table, "dup_of") == [None, None, None, 1, 3]


def test_rows_that_change_while_matching_are_matched_again(tmp_path, monkeypatch):
    table, match = write(tmp_path / "t", ["a", "a", "a"]), Matching.run

    def interfere(*arguments):
        monkeypatch.setattr(Matching, "run", match)
        lance.dataset(table).delete("id = 0")
        return match(*arguments)

    monkeypatch.setattr(Matching, "run", interfere)
    qt.dedup(table, workers=0)
    assert read(table, "dup_of") == [None, 1]


def test_two_dedups_stand_side_by_side(tmp_path):
    table = write(tmp_path / "t", ["a", "A"])
    lance.dataset(table).add_columns({"lower": "lower(text)"})
    qt.dedup(table, workers=0)
    qt.dedup(table, text_column="lower", prefix="lower_", workers=0)
    assert (read(table, "is_dup"), read(table, "lower_is_dup")) == ([False, False], [False, True])


@pytest.mark.parametrize("rows_per_partition", [1, 1000])
def test_ids_must_tell_which_text_survived(tmp_path, monkeypatch, rows_per_partition):
    monkeypatch.setattr("quintain.duplicates.ids._ROWS_PER_PARTITION", rows_per_partition)
    assert qt.dedup(write(tmp_path / "same", ["a", "a"], ["x", "x"]), workers=0).flagged == 1
    with pytest.raises(qt.QuintainError, match="different texts share the id 'x'"):
        qt.dedup(write(tmp_path / "other", ["a", "b", "a"], ["x", "x", "y"]), workers=0)
