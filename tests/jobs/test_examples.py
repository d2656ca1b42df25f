"""The jobs that the cluster's test does not submit."""

import runpy
import sys
import zlib
from pathlib import Path

import lance
import pyarrow.parquet as pq
import pytest

from tests.support import read, rows

JOBS = Path(__file__).parents[2] / "jobs"


@pytest.fixture
def job(monkeypatch, capsys, ray_address):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(JOBS / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_backfill_adds_its_columns_once(job, table):
    assert "for 40 rows" in job("backfill.py", table)
    assert "for 0 rows" in job("backfill.py", table)
    assert read(table, "compressibility")[0] == pytest.approx(11 / len(zlib.compress(b"document 0 ", 1)))


def test_pretrain_goes_from_files_to_a_model_and_carries_on(job, tmp_path):
    pq.write_table(rows(0, 300), tmp_path / "a.parquet")
    flags = ["--source", tmp_path / "*.parquet", "--limit", 200, "--model", "tiny", "--steps", 2, "--workers", 0]
    for _ in range(2):
        assert "2 steps done" in job(
            "pretrain.py", tmp_path / "t", "--out", tmp_path / "run", *flags, "--device", "cpu"
        )
    assert lance.dataset(tmp_path / "t").count_rows() == 200
