"""A column that Lance's own `merge` added is not read as complete once rows are appended."""

import lance
import pyarrow as pa
import pytest

import quintain as qt
from quintain.engine.maintenance.compaction import compact
from tests.support import append


@pytest.fixture
def merged(table):
    lance.dataset(table).merge(pa.table({"n": range(39), "score": [1.0] * 39}), "n")
    return table


def state(table):
    return next(each["state"] for each in qt.status(table)["columns"] if each["name"] == "score")


def documents(table, where):
    return qt.Stream(table, where=where).stats.documents


@pytest.mark.parametrize("compacted", ["never", "before", "after"])
@pytest.mark.parametrize("by_ingest", [False, True])
def test_readers_refuse_it_after_an_append(merged, tmp_path, by_ingest, compacted):
    if compacted == "before":
        compact(merged, workers=0)
    assert state(merged) == "source"
    qt.ingest(merged, pa.table({"id": ["new"], "n": [40], "text": ["x"]})) if by_ingest else append(merged, 40, 41)
    qt.tokenize(merged, workers=0)
    if compacted == "after":
        compact(merged, workers=0)
    assert state(merged) == "incomplete"
    with pytest.raises(qt.QuintainError, match='"score" is missing for 1 row appended after') as error:
        documents(merged, "score > 0")
    with pytest.raises(qt.QuintainError, match='"score" is missing'):
        qt.export(merged, tmp_path / "out", workers=0)
    with pytest.raises(qt.QuintainError, match='"score" is missing'):
        qt.derive(merged, "twice", "score * 2", workers=0)
    assert documents(merged, f"{str(error.value).split('your filter: ')[1]} AND score > 0") == 39
    assert documents(merged, "n < 40 AND score > 0") == 39


def test_a_column_that_some_ingested_files_lack_is_simply_null(tmp_path):
    for columns in ({"score": [1]}, {}, {"score": [0.5]}):  # the last one widens the column, in a file of its own
        qt.ingest(table := tmp_path / "t", pa.table({"text": ["x"], **columns}))
    qt.tokenize(table, workers=0)
    assert (state(table), documents(table, "score > 0")) == ("source", 2)
