"""Makes a release's fixtures with that release's own code: python -m tests.releases.build COMMIT VERSION

It writes VERSION.tar.xz, which has one of each stored thing and a description of the public surface.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from itertools import islice
from pathlib import Path

import lance

import quintain as qt
from tests.releases import scenario
from tests.releases.scenario import CHATS, HERE, HOME, TABLE
from tests.releases.surface import surface
from tests.support import cli

FOLDER = Path(__file__).parent
# Each step is killed once it has written so many files with such a name.
KILLS = {
    "ingest": (2, r"_quintain/ingest/"),
    "backfill": (2, r"_quintain/checkpoints/"),
    "dedup": (1, r"/candidates/"),
    "export": (2, r"_quintain/\d+\.json"),
    "train": (1, r"checkpoints/\d+\.pt"),
}


def run_until_killed(step):
    from quintain.table import store

    left, pattern = KILLS[step]

    class Session(store.LanceFileSession):
        def upload_file(self, local, path):
            nonlocal left
            super().upload_file(local, path)
            if not (left := left - bool(re.search(pattern, path))):
                os.kill(os.getpid(), signal.SIGKILL)

    store.LanceFileSession = Session
    scenario.KILLED[step]()


def make_tables():
    scenario.write_inputs()
    for start in range(0, 50, 10):
        source = scenario.save(f"{start}.jsonl", scenario.documents(start, start + 10))
        for table in (TABLE, HOME / "killed-backfill.lance", HOME / "killed-dedup.lance"):
            qt.ingest(table, source, **HERE)
    qt.ingest(CHATS, scenario.save("chats.jsonl", scenario.conversations(0, 8)), **HERE)
    lance.dataset(TABLE).delete("n = 5")
    for name, step in scenario.COLUMNS.items():
        if name == "failing":  # compaction would leave a fragment with failed rows alone
            cli("compact", TABLE, "--workers=0")
        step()
    cli("reclaim", TABLE, "--older-than=0")


def make_fixtures():
    make_tables()
    expected = {"streams": {}, "status": qt.status(TABLE), "rows": lance.dataset(TABLE).to_table().to_pylist()}
    for name, stream in scenario.streams().items():
        batches = iter(stream)
        list(islice(batches, 2))
        state = stream.state_dict()
        expected["streams"][name] = [state, [batch["labels"].tolist() for batch in islice(batches, 3)]]
        batches.close()
    scenario.export("export")
    expected["loss"] = scenario.train("run").loss
    for step in KILLS:
        killed = subprocess.run([sys.executable, "-m", "tests.releases.build", "--kill", step])
        assert killed.returncode == -signal.SIGKILL, step
    (HOME / "expected.json").write_text(json.dumps(expected, default=repr))
    (HOME / "surface.json").write_text(json.dumps(surface(), sort_keys=True))


def build(commit, version):
    shutil.rmtree(HOME, ignore_errors=True)
    HOME.mkdir()
    with tempfile.TemporaryDirectory() as checkout:
        archive = subprocess.check_output(["git", "archive", commit, "src"])
        subprocess.run(["tar", "-x", "-C", checkout], input=archive, check=True)
        environment = {**os.environ, "PYTHONPATH": f"{checkout}/src", "PYTHONDONTWRITEBYTECODE": "1"}
        subprocess.run([sys.executable, "-m", "tests.releases.build", "--make", checkout], env=environment, check=True)
    # Ingest knows a file by its time to the nanosecond, which tarfile does not keep.
    times = {str(path.relative_to(HOME)): path.stat().st_mtime_ns for path in HOME.glob("large/*")}
    (HOME / "times.json").write_text(json.dumps(times))
    with tarfile.open(FOLDER / f"{version}.tar.xz", "w:xz") as packed:
        packed.add(HOME, ".", filter=lambda member: member.replace(uid=0, gid=0, uname="", gname="", deep=False))
    shutil.rmtree(HOME)


if __name__ == "__main__":
    first, second = sys.argv[1:]
    if first == "--make":
        assert qt.__file__.startswith(second)
        make_fixtures()
    elif first == "--kill":
        run_until_killed(second)
    else:
        build(first, second)
