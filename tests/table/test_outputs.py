import json
import os

import pytest

import quintain as qt
from quintain.table.outputs import require_no_input
from quintain.table.snapshot import Snapshot
from tests.support import cli


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"id": f"d{n}", "url": f"http://s{n}.org", "text": f"word{n % 2} number{n}"} for n in range(40)]
    (tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "lists").mkdir()
    (tmp_path / "lists/blocked.csv").write_text("s1.org\n")
    qt.ingest("t.lance", "in.jsonl", workers=0)
    qt.blocklist("t.lance", "lists", workers=0)
    return "t.lance"


def test_no_output_replaces_an_input_under_any_spelling(table, tmp_path):
    os.symlink("in.jsonl", "soft.jsonl")
    os.link("in.jsonl", "hard.jsonl")
    os.symlink(table, "linked")
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    sources = ["in.jsonl", "lists/../in.jsonl", "soft.jsonl", "hard.jsonl", "lists/blocked.csv"]
    for out in [*sources, f"{table}/new.csv", "linked/data/new.csv", "linked/data/../new.csv"]:
        for command in (["sql", table, "SELECT id FROM corpus"], ["report", table]):
            with pytest.raises(qt.QuintainError, match="Cannot write"):
                cli(*command, "-o", out)
    with pytest.raises(qt.QuintainError, match="in the table"):
        cli("packing", table, "-o", "linked/blocks.png")
    with pytest.raises(qt.QuintainError, match="in the table"):
        qt.fit_classifier(table, "linked/model", label="text LIKE 'word1%'")
    with pytest.raises(qt.QuintainError, match="in the table"):
        require_no_input(f"file://{tmp_path}/{table}", Snapshot(table))
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_report_does_not_replace_the_files_of_its_run(table, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "run/metrics.jsonl").write_text("")
    with pytest.raises(qt.QuintainError, match="this command reads it"):
        cli("report", table, "--run", "run", "-o", "run/metrics.jsonl")


def test_an_earlier_output_is_replaced(table):
    for _ in range(2):
        assert "Wrote 40 rows" in cli("sql", table, "SELECT id FROM corpus", "-o", "t.lance.csv")
        qt.fit_classifier(table, "model", label="text LIKE 'word1%'")
        qt.classify(table, "model", workers=0)
