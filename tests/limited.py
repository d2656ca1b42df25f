"""Runs a command under resource limits, in a fork of a process that has done the slow imports once."""

import multiprocessing
import os
import resource
import sys
import tempfile
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["pytest", "typer._adapters", "quintain.cli.main", "quintain.files.ingest.ingest"])


def _run(arguments, limits, folder, logs):
    from quintain.cli.main import main

    os.chdir(folder)
    os.dup2(os.open(logs / "errors", os.O_WRONLY | os.O_CREAT), 2)
    for name, most in limits.items():
        resource.setrlimit(getattr(resource, f"RLIMIT_{name.upper()}"), (most, most))
    sys.argv = ["quintain", *arguments]
    try:
        main()
    finally:
        (logs / "peak").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))


def run_limited(folder, *arguments, **limits):
    """Returns the exit status, the standard error, and on Linux the peak memory in bytes."""
    with tempfile.TemporaryDirectory() as logs:
        process = _CONTEXT.Process(target=_run, args=(list(map(str, arguments)), limits, folder, Path(logs)))
        process.start()
        process.join()
        errors = Path(logs, "errors").read_text()
        assert process.exitcode >= 0, f"signal {-process.exitcode}: {errors}"
        return process.exitcode, errors, 1024 * int(Path(logs, "peak").read_text())
