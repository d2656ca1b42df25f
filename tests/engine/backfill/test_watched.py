"""Columns that follow from files outside the table."""

import dataclasses
import os
from pathlib import Path

import lance
import pyarrow as pa
import pytest

import quintain as qt
from quintain.engine.backfill import identify
from quintain.table import watched
from quintain.table.freshness import Freshness, IncompleteColumnError
from quintain.table.snapshot import Snapshot
from quintain.table.store import Store
from tests.support import append, cli, read, states


@qt.udf(pa.int64())
def n_bytes(n: int, *, files=()):
    return sum(len(path.read_bytes()) for place in files for path in [place, *place.glob("*")] if path.is_file())


def logging_udf(**options):
    @qt.udf(pa.int64(), **options)
    def logged(n: int, *, log):
        with log.open("a") as file:
            file.write(f"{n}\n")
        return n

    return logged


@qt.udf(pa.int64(), version=1)
def plain(n: int):
    return n


def run(table, udf, **options):
    return qt.backfill(table, udf, workers=0, **options)


def change(table, column, version=None):
    return Freshness(Snapshot(table, version)).changed_file(column)


@pytest.fixture
def words(tmp_path):
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists" / "words.txt").write_text("abc")
    return tmp_path / "lists" / "words.txt"


def test_a_path_counts_by_its_contents_and_not_by_its_time_or_place(table, words, tmp_path):
    version = run(table, n_bytes.bind(files=[words])).version
    os.utime(words, (1, 1))
    assert run(table, n_bytes.bind(files=[words])).version == version
    (copy := tmp_path / "copy.txt").write_text("abc")
    assert run(table, n_bytes.bind(files=[copy])).rows == 0
    copy.write_text("abcd")
    assert states(table) == {"n_bytes": "stale"} and f"{copy} has changed" in cli("status", table)
    with pytest.raises(IncompleteColumnError, match=r"copy\.txt has changed"):
        Freshness(Snapshot(table)).require_complete(["n_bytes"], None)
    assert change(table, "n_bytes", lance.dataset(table).version) is None
    qt.refresh(table, n_bytes, workers=0)
    assert set(read(table, "n_bytes")) == {4} and states(table) == {"n_bytes": "complete"}
    copy.unlink()
    assert states(table) == {"n_bytes": "complete"} and run(table, n_bytes.bind(files=[copy])).rows == 0
    copy.touch()
    assert run(table, n_bytes.bind(files=[copy])).rows == 40 and run(table, n_bytes.bind(files=[copy])).rows == 0


@pytest.mark.parametrize("place", ["lists", "lists/*.txt", "**/*.txt", "."])
def test_a_file_that_joins_or_leaves_a_folder_or_glob_is_named(table, words, tmp_path, place):
    udf, more = plain.watching([os.path.normpath(tmp_path / place)]), words.with_name("more.txt")
    run(table, udf)
    words.with_name(".swap.txt").write_text("hidden")
    assert change(table, "plain") is None
    more.write_text("x")
    assert change(table, "plain") == f"{more} was added"
    assert run(table, udf).rows == 0 and states(table) == {"plain": "complete"}
    more.unlink()
    assert change(table, "plain") == f"{more} was removed"


def test_a_large_file_is_hashed_once_for_each_size_and_time(table, words, monkeypatch):
    words.write_bytes(bytes(1_000_000))
    run(table, plain.watching([str(words)]))
    hashed, real = [], watched._hash
    monkeypatch.setattr(watched, "_hash", lambda *file: hashed.append(file) or real(*file))
    for expected in (0, 1):
        for _ in range(2):
            watched._hashed.clear()  # as in another process
            assert change(table, "plain") is None and len(hashed) == expected
        os.utime(words, (1, 1))


def test_a_column_from_before_contents_counted_is_kept_and_then_watched(table, words, monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr(identify, "places_by_parameter", lambda udf: {})
        run(table, udf := n_bytes.bind(files=[words]))
    assert run(table, udf).rows == 0
    words.write_text("abcde")
    assert states(table) == {"n_bytes": "stale"}
    assert run(table, udf).rows == 40 and set(read(table, "n_bytes")) == {5}


def test_a_log_that_the_udf_starts_makes_nothing_stale(table, tmp_path):
    run(table, udf := logging_udf().bind(log=tmp_path / "log"))
    append(table, 40, 42)
    assert run(table, udf).rows == 2 and states(table) == {"logged": "complete"}


def test_ignoring_a_log_that_was_there_before_keeps_the_values(table, words, capsys):
    run(table, logging_udf().bind(log=words))
    assert 'ignore="log"' in capsys.readouterr().err and states(table) == {"logged": "stale"}
    udf = logging_udf(ignore="log").bind(log=words)
    assert run(table, udf).rows == 0
    append(table, 40, 42)
    assert run(table, udf).rows == 2 and states(table) == {"logged": "complete"}


def test_refresh_notices_a_changed_blocklist_that_the_column_has_no_record_of(tmp_path, words, monkeypatch):
    lance.write_dataset(pa.table({"url": ["http://a.org", "http://b.org"]}), table := str(tmp_path / "urls"))
    words.write_text("a.org")
    with monkeypatch.context() as earlier:
        earlier.setattr(identify, "_named_places", lambda *arguments: {})
        qt.blocklist(table, words, workers=0)
        assert not qt.refresh(table, workers=0).passes
    words.write_text("b.org")
    assert qt.refresh(table, workers=0).passes and read(table, "is_blocked") == [False, True]


def test_a_place_that_is_neither_local_nor_on_s3_is_not_watched(table):
    run(table, dataclasses.replace(plain, watched=("unknown://place/list", "owner/model")))
    assert Snapshot(table).provenance["plain"].watched == {}


@pytest.mark.slow
def test_files_on_s3_are_watched(table, s3):
    (store := Store(f"{s3}/watched")).write("a.txt", b"one")
    run(table, plain.watching([f"{s3}/watched/*.txt"]))
    store.write("a.txt", b"one")
    assert change(table, "plain") is None
    store.write("a.txt", b"two")
    assert change(table, "plain") == f"{s3}/watched/a.txt has changed"


def test_a_relative_path_is_found_from_another_folder(table, words, monkeypatch):
    monkeypatch.chdir(words.parent)
    run(table, n_bytes.bind(files=(Path("words.txt"),)))
    monkeypatch.chdir(table)
    words.write_text("a")
    qt.refresh(table, n_bytes, workers=0)
    assert set(read(table, "n_bytes")) == {1}
