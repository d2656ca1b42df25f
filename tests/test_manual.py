"""The manual's examples run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent


@pytest.mark.slow
def test_the_tutorial_runs_from_a_first_udf_to_a_model(tmp_path, ray_address):
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/udfs.md").read_text(), re.DOTALL)
    assert "transformers" in examples[-1]
    (tmp_path / "tutorial.py").write_text("\n".join(examples))
    environment = {**os.environ, "RAY_ADDRESS": ray_address}
    done = subprocess.run(
        [sys.executable, "tutorial.py"], cwd=tmp_path, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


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
