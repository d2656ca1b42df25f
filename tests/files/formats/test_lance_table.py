import shutil

import lance
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import quintain as qt
from quintain.files.formats import lance_table
from tests.support import append, cli, read, rows


def test_ingest_reads_another_table_under_a_filter_once(table, tmp_path, monkeypatch):
    monkeypatch.setattr(lance_table, "FRAGMENT_BYTES", 2000)
    lance.dataset(table).delete("n = 4")
    qt.dedup(table)
    cli("ingest", copy := tmp_path / "copy", table, "--where", "n % 2 = 0 AND NOT is_dup")
    assert read(copy, "n") == [n for n in range(0, 40, 2) if n != 4]
    assert "text_hash" not in lance.dataset(copy).schema.names and not any(
        c["made_by"] for c in qt.status(copy)["columns"]
    )
    shutil.move(table, moved := tmp_path / "moved")
    assert qt.ingest(copy, moved, where="n % 2 = 0 AND NOT is_dup").rows == 0
    with pytest.raises(qt.QuintainError, match="went in with --where"):
        qt.ingest(copy, moved, where="n > 3")
    assert qt.ingest(tmp_path / "few", moved, limit=13, columns=[]).rows == 13
    assert lance.dataset(tmp_path / "few").schema.names == ["id", "text", "source_file"]


def test_a_changed_table_a_stale_column_and_a_misplaced_filter_are_refused(table, tmp_path):
    qt.derive(table, "twice", "2 * n")
    qt.ingest(tmp_path / "copy", table)
    append(table, 40, 41)
    for arguments, options, message in [
        ((tmp_path / "new", table), {}, '"twice" is missing for 1 row'),
        ((tmp_path / "copy", table), {"columns": ["n"]}, "has changed since"),
        ((tmp_path / "new", table), {"where": "m > 1"}, 'no column "m"'),
        ((tmp_path / "new", rows(0, 1)), {"where": "n > 1"}, "--where is for"),
        ((table, table), {}, "its own source"),
    ]:
        with pytest.raises(qt.QuintainError, match=message):
            qt.ingest(*arguments, **options)


def test_a_copy_of_a_curated_table_has_the_same_corpus(tmp_path):
    texts = ["Write to ann@mail.org"] * 2 + ["Plain"]
    qt.ingest(table := tmp_path / "t", pa.table({"text": texts}), workers=0)
    qt.dedup(table, workers=0)
    qt.clean(table, workers=0)
    qt.ingest(copy := tmp_path / "copy", table, workers=0)
    exported = pq.read_table(qt.export(copy, tmp_path / "out", workers=0).files)
    assert exported["text"].to_pylist() == ["Write to email@example.com", "Plain"]
    assert not [name for name in exported.column_names if "source_file" in name]
    qt.ingest(raw := tmp_path / "raw", table, text_column="text", workers=0)
    assert read(raw, "text") == texts
