"""The manual's examples run as they are written."""

import os
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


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
