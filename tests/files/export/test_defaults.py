"""What an export holds when it is given no options, and what it must never hold."""

import json

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import quintain as qt

HERE = {"workers": 0}


@pytest.fixture
def crawl(tmp_path):
    """A table from files in a private folder, with a row that was taken down."""
    (folder := tmp_path / "customer-secret").mkdir()
    pages = [b"<p>ann@mail.org</p>", b"<p>Gone</p>"]
    rows = {"id": ["kept", "taken-down"], "html": pages, "text": ["To ann@mail.org", "Gone"]}
    pq.write_table(pa.table(rows), folder / "pages.parquet")
    qt.ingest(table := folder / "t.lance", folder / "pages.parquet", **HERE)
    qt.derive(table, "wanted", "id <> 'taken-down'", **HERE)
    qt.tokenize(table, text_column="text", prefix="raw_", **HERE)
    qt.delete(table, ids=["taken-down"], purge=True, yes=True, **HERE)
    qt.clean(table, **HERE)
    return table


def everything_in(folder):
    return str(pq.read_table(list(folder.glob("*.parquet"))).to_pylist()) + "".join(
        path.read_text() for path in folder.iterdir() if path.suffix != ".parquet"
    )


def test_nothing_private_leaves_with_the_data(crawl, tmp_path):
    where = f"source_file LIKE '{crawl.parent}/%' AND id <> 'taken-down' AND text <> 'plain'"
    for _ in range(2):
        qt.export(crawl, out := tmp_path / "out", where=where, card=True, **HERE)
    held = everything_in(out)
    assert [word for word in ("customer-secret", "taken-down", "ann@", "qt.ingest") if word in held] == []
    assert {"source_file", "html", "clean_text", "raw_input_ids"}.isdisjoint(
        pq.read_table(out / "train-00000-of-00001.parquet").schema.names
    )
    assert "To email@example.com" in held and "text <> 'plain'" in held
    with pytest.raises(qt.QuintainError, match="holds an export with where="):
        qt.export(crawl, out, where=where.replace("taken-down", "other"), **HERE)


def test_the_recipe_comes_on_request_and_names_no_purged_row(crawl, tmp_path):
    qt.export(crawl, out := tmp_path / "out", **HERE)
    assert not (out / "_recipe.py").exists()
    qt.export(crawl, out, recipe=True, **HERE)
    assert "pages.parquet" in (out / "_recipe.py").read_text()
    assert "taken-down" not in everything_in(out)


def test_named_columns_are_written_as_they_are(crawl, tmp_path, capsys):
    done = qt.export(crawl, tmp_path / "out", columns=["text", "html", "source_file"], **HERE)
    assert pq.read_table(done.files).to_pylist()[0]["text"] == "To ann@mail.org"
    assert "with the text in text, as it was before any edit" in capsys.readouterr().err


def test_a_mixture_writes_each_tables_own_last_edit(crawl, tmp_path):
    qt.ingest(plain := tmp_path / "plain.lance", pa.table({"text": ["Never edited"]}), **HERE)
    for table in (crawl, plain):
        qt.tokenize(table, **HERE)
    done = qt.export([qt.Source(crawl), qt.Source(plain)], tmp_path / "out", tokens=100, **HERE)
    assert set(pq.read_table(done.files)["text"].to_pylist()) == {"To email@example.com", "Never edited"}


@pytest.mark.parametrize("columns", [["kind", "half_input_ids"], ["half_input_ids AS ids", "kind", "text"]])
def test_a_mixture_is_weighed_by_the_tokens_that_it_writes(tmp_path, columns):
    @qt.udf(pa.list_(pa.int32()), role="tokens")
    def half_input_ids(kind: str, input_ids: list) -> list:
        return input_ids[:: 4 if kind == "a" else 1]

    rows = {"kind": ["a", "b"] * 500, "text": [f"row {n}" + " word" * 40 for n in range(1000)]}
    qt.ingest(table := tmp_path / "t.lance", pa.table(rows), **HERE)
    qt.tokenize(table, **HERE)
    qt.backfill(table, half_input_ids, **HERE)
    sources = [qt.Source(table, where=f"kind = '{kind}'") for kind in "ab"]
    written = pq.read_table(qt.export(sources, tmp_path / "out", columns=columns, tokens=8000, **HERE).files)
    ids = written["ids" if "text" in columns else "half_input_ids"]
    for kind in "ab":
        lengths = pc.list_value_length(ids.filter(pc.equal(written["kind"], kind))).to_numpy()
        assert (lengths + 1).sum() == pytest.approx(4000, rel=0.02)
    assert "table" not in json.loads((tmp_path / "out/_manifest.json").read_text())["export"]
