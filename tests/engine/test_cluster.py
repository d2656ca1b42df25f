import ipaddress
import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pyarrow as pa
import pytest

import quintain as qt
from quintain.engine import cluster
from tests.support import alive, family, finish, free_port, kill, quintain, read, start, wait_until

UDFS = """
import os, time, pathlib, pyarrow as pa, quintain as qt

@qt.udf(pa.string())
def home(text):
    pathlib.Path(__file__).with_name("began").touch()
    while pathlib.Path(__file__).with_name("hold").exists():
        time.sleep(0.05)
    return os.environ["HOME"]
"""


@pytest.fixture
def udfs(tmp_path):
    (tmp_path / "udfs.py").write_text(UDFS)
    return tmp_path / "udfs.py"


def addresses(processes):
    """Every address that these processes listen on or talk to."""
    found = set()
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            for each in process.net_connections("inet"):
                found |= {
                    ipaddress.ip_address(end.ip.removeprefix("::ffff:")) for end in (each.laddr, each.raddr) if end
                }
    return found


@pytest.mark.parametrize("interrupt", [False, True])
def test_a_private_ray_stays_on_loopback_and_ends_with_the_command(table, udfs, interrupt):
    udfs.with_name("hold").touch()
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    command = start("backfill", table, udfs, env=environment, start_new_session=True)
    wait_until(udfs.with_name("began").exists)
    processes = family(command.pid)
    try:
        assert (found := addresses(processes))
        assert all(address.is_loopback for address in found), found
        head = next(each for each in processes if any("dashboard.py" in word for word in each.cmdline())).environ()
        assert Path(head["HOME"], "ray_bootstrap_config.yaml").exists()  # so it asks no metadata address
        assert head["RAY_USAGE_STATS_ENABLED"] == "0"
        os.killpg(command.pid, signal.SIGINT) if interrupt else udfs.with_name("hold").unlink()
        err = finish(command, 130 if interrupt else 0).stderr
        assert [line for line in err.splitlines() if line and not line.startswith("home: ")] == []
        wait_until(lambda: not alive(processes), 20)
    finally:
        kill(processes)
    assert interrupt or set(read(table, "home")) == {os.path.expanduser("~")}


def test_a_ray_that_is_running_is_used_and_left_running(table, udfs, ray_address):
    import ray

    @qt.udf(pa.string())
    def node(text):
        return ray.get_runtime_context().get_node_id()

    quintain("backfill", table, udfs, "--address", ray_address)
    qt.backfill(table, node)
    assert set(read(table, "node")) == {ray.get_runtime_context().get_node_id()}
    assert len(read(table, "home")) == 40


def test_inside_a_ray_job_the_jobs_cluster_is_used_and_a_new_node_is_waited_for(table, udfs, tmp_path):
    udfs.write_text(UDFS.replace('os.environ["HOME"]', 'os.environ["NODE"]'))
    ray, port, dashboard = Path(sys.executable).with_name("ray"), free_port(), free_port()
    environment = {**os.environ, "HOME": cluster.quiet_home(), "RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": "test"}
    # Ray allows a second node only with this. It would then swap 127.0.0.1, but no other address, for the outer one.
    environment["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"
    common = ["--block", "--dashboard-agent-listen-port=0"]
    with open(tmp_path / "log", "w") as log:
        flags = [
            "--head",
            "--node-ip-address=127.0.0.2",
            "--num-cpus=0",
            f"--port={port}",
            f"--dashboard-port={dashboard}",
        ]
        flags += [f"--ray-client-server-port={free_port()}", f"--dashboard-agent-listen-port={free_port()}"]
        nodes = [subprocess.Popen([ray, "start", *common, *flags], env=environment, stdout=log, stderr=log)]
        try:
            wait_until(lambda: "Ray runtime started" in (tmp_path / "log").read_text())
            err = quintain(
                "backfill", table, udfs, "--address", f"127.0.0.2:{port}", "--wait", 1, status=2, env=environment
            ).stderr
            assert "No node with 1 CPU joined the cluster within 1.0 s" in err
            submit = [ray, "job", "submit", f"--address=http://127.0.0.1:{dashboard}", "--"]
            job = subprocess.Popen(
                [*submit, sys.executable, "-m", "quintain", "backfill", table, udfs],
                env={**environment, "PYTHONUNBUFFERED": "1"},
                stdout=log,
                stderr=log,
            )
            nodes.append(job)
            wait_until(lambda: "Waiting up to 0:10:00 for a node with 1 CPU" in (tmp_path / "log").read_text())
            joining = [
                ray,
                "start",
                *common,
                "--num-cpus=1",
                "--node-ip-address=127.0.0.3",
                f"--address=127.0.0.2:{port}",
            ]
            nodes.append(subprocess.Popen(joining, env={**environment, "NODE": "late"}, stdout=log, stderr=log))
            assert job.wait(120) == 0, (tmp_path / "log").read_text()
            assert nodes[0].poll() is None
        finally:
            kill([process for node in nodes if node.poll() is None for process in family(node.pid)])
    assert set(read(table, "home")) == {"late"}


def test_what_this_machine_can_never_give_is_refused_at_once(table, ray_address):
    with pytest.raises(qt.QuintainError, match="needs 1 CPU and 64 GPU, which this machine does not have"):
        qt.backfill(table, qt.udf(pa.int32(), name="size", num_gpus=64)(lambda text: len(text)))
