"""Incremental work on a table that keeps changing."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import lance
import pyarrow as pa
import pytest

import quintain as qt
from quintain.engine.backfill import spans, task
from quintain.table.freshness import Freshness
from quintain.table.snapshot import Snapshot
from tests.support import Calls, append, data_files, make_table, read, rows, states


@pytest.fixture
def calls(tmp_path):
    return Calls(tmp_path / "calls")


@pytest.fixture
def size(calls):
    @qt.udf(pa.int64())
    def size(id, text, *, extra=0):
        calls.add(id)
        return len(text) + extra

    return size


@qt.udf(pa.int64())
def twice(size):
    return 2 * size


def sizes(table, extra=0):
    return [len(text) + extra for text in read(table, "text")]


def require_complete(table, columns, where=None):
    Freshness(Snapshot(table)).require_complete(columns, where)


def test_only_new_rows_are_computed_and_only_new_bytes_written(table, size, calls):
    before = data_files(table)
    version = qt.backfill(table, size, workers=0).version
    assert len(calls.take()) == 40
    assert qt.backfill(table, size, workers=0).version == version
    append(table, 40, 43)
    assert states(table) == {"size": "incomplete"}
    qt.backfill(table, size, workers=0)
    assert calls.take() == ["r40", "r41", "r42"]
    assert read(table, "size") == sizes(table)
    assert read(table, "size", version) == sizes(table)[:40]
    assert before.items() <= data_files(table).items()


def test_a_changed_udf_says_why_and_makes_what_depends_on_it_stale(table, size, capsys):
    qt.backfill(table, twice, size, workers=0)
    qt.backfill(table, size.bind(extra=1), workers=0)
    assert "Redoing size: its parameter extra changed" in capsys.readouterr().err
    assert states(table) == {"size": "complete", "twice": "stale"}
    with pytest.raises(qt.QuintainError, match=r'"twice" is stale for 40 rows.* quintain.backfill\(.*, twice\)'):
        require_complete(table, [], "twice > 0")
    qt.backfill(table, twice, workers=0)
    assert read(table, "twice") == [2 * each for each in sizes(table, 1)]


def test_readers_keep_the_old_column_until_the_new_one_is_whole(table, size):
    qt.backfill(table, size, workers=0)
    lance.dataset(table).create_scalar_index("size", "BTREE")
    with pytest.raises(qt.QuintainError):
        qt.backfill(table, qt.udf(pa.string(), name="size")(lambda n: str(1 // (n - 35))), workers=0)
    assert (read(table, "size"), states(table)) == (sizes(table), {"size": "complete"})
    (unfinished,) = qt.status(table)["backfills"]
    assert (unfinished["columns"], unfinished["rows_done"], unfinished["rows"]) == (["size"], 35, 40)
    qt.backfill(table, qt.udf(pa.string(), name="size")(lambda n: str(n)), workers=0)
    assert read(table, "size") == [str(n) for n in range(40)]
    assert lance.dataset(table).count_rows("size = '7'") == 1
    assert qt.status(table)["backfills"] == []


def rewrite_in_place(dataset):
    fragment = dataset.get_fragment(1)
    updated, fields = fragment.update_columns(pa.table({"id": ["r12"], "text": ["new"]}), "id")[:2]
    operation = lance.LanceOperation.Update(updated_fragments=[updated], fields_modified=fields)
    lance.LanceDataset.commit(dataset.uri, operation, read_version=dataset.version)


CHANGES = {
    "append": lambda dataset: dataset.insert(rows(100, 103)),
    "delete": lambda dataset: dataset.delete("n % 3 = 0 OR n >= 30"),
    "update": lambda dataset: dataset.update({"text": "'new'"}, "n IN (3, 25)"),
    "merge": lambda dataset: (
        dataset.merge_insert("id").when_matched_update_all().execute(pa.table({"id": ["r5"], "text": ["new"]}))
    ),
    "in_place": rewrite_in_place,
    "compact": lambda dataset: dataset.optimize.compact_files(),
    "overwrite": lambda dataset: lance.write_dataset(rows(7, 47), dataset.uri, mode="overwrite", max_rows_per_file=10),
}


@pytest.mark.parametrize("stable", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_no_change_between_or_during_runs_leaves_a_wrong_value(tmp_path, size, change, stable):
    table = make_table(tmp_path / "between", 40, 10, enable_stable_row_ids=stable)
    qt.backfill(table, size, twice, workers=0)
    CHANGES[change](lance.dataset(table))
    assert (set(states(table).values()) == {"complete"}) == (change == "delete")
    qt.backfill(table, size, twice, workers=0)
    assert read(table, "twice") == [2 * each for each in sizes(table)]

    table, pending = make_table(tmp_path / "during", 40, 10, enable_stable_row_ids=stable), [CHANGES[change]]

    @qt.udf(pa.int64(), name="size", version=1)
    def meddling(n, text):
        if n == 33 and pending:
            pending.pop()(lance.dataset(table))
        return len(text)

    qt.backfill(table, meddling, twice, workers=0)
    assert read(table, "twice") == [2 * each for each in sizes(table)]
    assert states(table) == {"size": "complete", "twice": "complete"}
    lance.dataset(table).validate()


def test_checkpoints_outlive_deletes_but_not_the_return_of_deleted_rows(table, calls, tmp_path):
    @qt.udf(pa.int64())
    def same(n):
        calls.add(n)
        assert n < 25 or (tmp_path / "mended").exists()
        return n

    lance.dataset(table).delete("n IN (1, 11)")
    with pytest.raises(qt.QuintainError):
        qt.backfill(table, same, workers=0)
    lance.dataset(table, version=1).restore()
    lance.dataset(table).delete("n IN (11, 12)")
    (tmp_path / "mended").touch()
    calls.take()
    qt.backfill(table, same, workers=0)
    assert read(table, "same") == read(table, "n")
    assert calls.take() == [str(n) for n in [*range(10), *range(25, 40)]]


def test_dropping_or_renaming_columns_never_passes_for_current(table, size, calls):
    qt.backfill(table, size, twice, workers=0)
    lance.dataset(table).alter_columns({"path": "text", "name": "old"})
    with pytest.raises(qt.QuintainError, match='made from "text", which was dropped or renamed'):
        require_complete(table, ["twice"])
    lance.dataset(table).add_columns({"text": "'x'"})
    assert states(table) == {"size": "stale", "twice": "stale"}
    with pytest.raises(qt.QuintainError, match='"size" is stale'):
        qt.backfill(table, twice, workers=0)
    lance.dataset(table).drop_columns(["size"])
    qt.backfill(table, size, twice, workers=0)
    assert read(table, "twice") == [2] * 40


def test_an_index_on_a_column_does_not_answer_with_its_old_values(table, size):
    qt.backfill(table, size, workers=0)
    lance.dataset(table).create_scalar_index("size", "BTREE")
    rewrite_in_place(lance.dataset(table))
    qt.backfill(table, size, workers=0)
    assert lance.dataset(table).to_table(["id"], "size = 3")["id"].to_pylist() == ["r12"]


def test_backfills_run_side_by_side(tmp_path):
    table = make_table(tmp_path / "t", 200, 10)
    udfs = [
        qt.udf(pa.int64(), name=name)(lambda n, *, k: n * k).bind(k=k)
        for name, k in zip("abcc", range(1, 5), strict=True)
    ]
    with ThreadPoolExecutor(5) as threads:
        list(threads.map(lambda udf: qt.backfill(table, udf, workers=0), [*udfs, udfs[0]]))
    assert states(table) == {"a": "complete", "b": "complete", "c": "complete"}
    assert (read(table, "a"), read(table, "b")) == (list(range(200)), list(range(0, 400, 2)))
    assert read(table, "c") in (list(range(0, 600, 3)), list(range(0, 800, 4)))


def test_a_table_that_never_rests_gets_what_there_is_and_is_called_incomplete(table, capsys):
    @qt.udf(pa.int64())
    def chased(n):
        if n >= 39:
            append(table, n + 1, n + 2)
        return n

    qt.backfill(table, chased, workers=0)
    assert "1 row" in capsys.readouterr().err.splitlines()[-1]
    assert read(table, "chased") == [*range(43), None]
    assert states(table) == {"chased": "incomplete"}


def test_where_computes_matching_rows_and_later_filters_add_to_them(table, size, calls):
    qt.backfill(table, size, where="n < 5", workers=0)
    assert read(table, "size") == sizes(table)[:5] + [None] * 35
    require_complete(table, [], "size > 0 AND (n < 3 AND id != 'r1')")
    for where in (None, "size > 0", "n < 6 AND size > 0", "size > 0 OR n < 3", "size IS NOT NULL"):
        with pytest.raises(qt.QuintainError, match=r"computed only where \(n < 5\)"):
            require_complete(table, ["size"], where)
    calls.take()
    qt.backfill(table, size, twice, where="n BETWEEN 4 AND 6", workers=0)
    assert calls.take() == ["r5", "r6"]
    assert qt.backfill(table, size, where="n < 5", workers=0).rows == 0
    require_complete(table, ["twice"], "n BETWEEN 4 AND 6 AND twice > 0")
    qt.backfill(table, size, twice, workers=0)
    assert len(calls.take()) == 33
    assert qt.backfill(table, size, where="n < 5", workers=0).rows == 0
    assert read(table, "twice") == [2 * each for each in sizes(table)]


def test_a_column_goes_stale_with_the_columns_of_its_filter(table, size):
    qt.backfill(table, size, workers=0)
    qt.backfill(table, qt.udf(pa.int64(), name="same")(lambda n: n), where="size > 20", workers=0)
    qt.backfill(table, size.bind(extra=9), workers=0)
    assert states(table)["same"] == "stale"


def test_a_dry_run_and_a_sample_write_nothing(table, size, calls, capsys):
    qt.backfill(table, size, workers=0)
    append(table, 40, 45)
    files, _ = set(Path(table).rglob("*")), calls.take()
    assert qt.backfill(table, size, dry_run=True).rows == 5
    assert qt.backfill(table, size.bind(extra=1), twice, dry_run=True).rows == 45
    assert calls.take() == []
    sample = qt.backfill(table, size.bind(extra=1), twice, sample=2, where="n >= 7").sample
    assert sample.select(["id", "twice"]).to_pydict() == {"id": ["r7", "r44"], "twice": [24, 46]}
    err = capsys.readouterr().err
    for said in ("size: would go through 5 rows in 1 fragment", "parameter extra changed", "twice (new)", "Estimate"):
        assert said in err
    assert set(Path(table).rglob("*")) == files


@pytest.mark.slow
def test_one_huge_fragment_is_shared_among_the_workers(tmp_path, ray_address):
    table = make_table(tmp_path / "t", 2000, 2000)
    lance.dataset(table).delete("n % 9 = 0 OR n BETWEEN 500 AND 1100")

    @qt.udf({"pid": pa.int64(), "same": pa.int64()})
    def meet(n):
        import os

        from tests.support import wait_until

        (tmp_path / f"{os.getpid()}.pid").touch()
        wait_until(lambda: len(list(tmp_path.glob("*.pid"))) > 1, 30)
        return os.getpid(), n

    qt.backfill(table, meet, workers=2)
    assert read(table, "same") == read(table, "n")
    assert len(set(read(table, "pid"))) > 1


@pytest.mark.parametrize("limit", ["rows", "time"])
def test_one_huge_fragment_checkpoints_as_it_goes(tmp_path, calls, monkeypatch, limit):
    monkeypatch.setattr(*((spans, "TASK_ROWS", 2048) if limit == "rows" else (task, "CHECKPOINT_SECONDS", 0)))
    table = make_table(tmp_path / "t", 8192, 8192)

    @qt.udf(pa.int64())
    def size(n: pa.Array):
        calls.add(len(n))
        assert max(n.to_pylist()) < 5000 or (tmp_path / "mended").exists()
        return n

    with pytest.raises(qt.QuintainError, match="r5000"):
        qt.backfill(table, size, twice, workers=0)
    assert [each["rows_done"] for each in qt.status(table)["backfills"]] == [4096, 4096]
    (tmp_path / "mended").touch()
    calls.take()
    qt.backfill(table, size, twice, workers=0)
    assert calls.take() == [str(6144 - 5000), "2048"]
    assert read(table, "twice") == list(range(0, 16384, 2))
    assert states(table) == {"size": "complete", "twice": "complete"}


def test_batches_are_bounded_in_bytes(tmp_path):
    lance.write_dataset(pa.table({"text": [f"{n:03}" * 333_333 for n in range(60)]}), tmp_path / "t")

    @qt.udf(pa.int64())
    def batch_bytes(text: pa.Array):
        return [text.nbytes] * len(text)

    qt.backfill(tmp_path / "t", batch_bytes, workers=0)
    assert max(read(tmp_path / "t", "batch_bytes")) < 17_000_000
