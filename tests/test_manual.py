"""The manual's examples run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import lance
import pyarrow.parquet as pq
import pytest

from tests import warcs
from tests.support import states

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_the_page_on_udfs_runs_from_a_first_udf_to_a_model(tmp_path, ray_address):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/udfs.md").read_text(), re.DOTALL)
    assert "transformers" in examples[-1]
    (tmp_path / "tutorial.py").write_text("\n".join(examples))
    environment = {**os.environ, "RAY_ADDRESS": ray_address}
    done = subprocess.run(
        [sys.executable, "tutorial.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_the_tutorial_runs_from_a_crawl_to_a_takedown(tmp_path, data, ray_address):
    pages = pq.read_table(next((data / "html").glob("*.parquet")))["html"].to_pylist()
    for folder, numbers in (("crawl", range(150)), ("new-crawl", range(150, len(pages)))):
        (tmp_path / folder).mkdir()
        warcs.write(tmp_path / folder / "pages.warc.gz", [warcs.response(n, pages[n]) for n in numbers])
    (tmp_path / "reference").mkdir()
    pq.write_table(pq.read_table(data / "corpus", columns=["text"])[::400], tmp_path / "reference/good.parquet")
    (tmp_path / "requests.txt").write_text("\n".join(going := [f"https://example.com/{n}" for n in (*range(20), 160)]))
    commands = "".join(re.findall(r"```sh\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "RAY_ADDRESS": ray_address, "PATH": path}
    done = subprocess.run(["bash", "-ec", commands], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert set(states(tmp_path / "corpus.lance").values()) == {"complete"}
    urls = set(lance.dataset(tmp_path / "corpus.lance").to_table(["url"])[0].drop_null().to_pylist())
    assert len(urls) == len(pages) - len(going) and urls.isdisjoint(going)
    assert pq.read_table(tmp_path / "shards").column_names == ["id", "url", "text"]
    assert (tmp_path / "ablation/results.json").exists()
    assert re.findall("UNKNOWN: [^.]*", (tmp_path / "rebuild.py").read_text()) == ["UNKNOWN: documents were taken down"]


def test_links_between_pages_lead_somewhere():
    pages = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
    links = [page.parent / link for page in pages for link in re.findall(r"\]\(([^):#]+)[#)]", page.read_text())]
    assert links
    assert [link for link in links if not link.exists()] == []


@pytest.mark.slow
def test_the_readmes_commands_go_from_real_text_to_a_trained_model(tmp_path, data, ray_address):
    readme = (ROOT / "README.md").read_text()
    (tmp_path / "data").symlink_to(data / "corpus")
    (tmp_path / "evals").symlink_to(data / "evals")
    (commands,) = re.findall(r"```sh\n(quintain prepare.*?)```", readme, re.DOTALL)
    (tmp_path / "own.py").write_text(re.findall(r"```python\n(.*?)```", readme, re.DOTALL)[0])
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "RAY_ADDRESS": ray_address, "PATH": path}
    script = ["bash", "-ec", f"{commands}python own.py"]
    done = subprocess.run(script, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "Flagged 1 contaminated document among 61,908 rows" in done.stdout
    assert "Filter: NOT is_dup AND NOT is_contaminated" in done.stderr
    assert float(re.search(r"200 steps done.* validation loss ([\d.]+\d)", done.stdout)[1]) < 9
    assert "Once upon a time" in done.stdout and "torch.Size([8, 1024])" in done.stdout
