"""Unpacks a release's archive at the place where it was made."""

import fcntl
import json
import os
import shutil
import tarfile
from contextlib import contextmanager
from pathlib import Path

import lance

FOLDER = Path(__file__).parent


@contextmanager
def emptied(home):
    """Keeps other processes away from the folder, and removes it afterwards."""
    with open(f"{home}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        shutil.rmtree(home, ignore_errors=True)
        home.mkdir()
        yield
        shutil.rmtree(home)


@contextmanager
def unpacked(version, home):
    """Gives what the release read from its own fixtures."""
    with emptied(home):
        with tarfile.open(FOLDER / f"{version}.tar.xz") as archive:
            archive.extractall(home, filter="data")
        for name, time in json.loads((home / "times.json").read_text()).items():
            os.utime(home / name, ns=(time, time))
        yield json.loads((home / "expected.json").read_text())


def as_json(value):
    return json.loads(json.dumps(value, default=repr))


def files_in_use(table):
    return {str(file.path) for fragment in lance.dataset(table).get_fragments() for file in fragment.data_files()}
