"""SeaweedFS as an S3 server on loopback."""

import json
import shutil
import subprocess
from contextlib import contextmanager

import pyarrow.fs
import pytest

from tests.support import family, free_port, kill, wait_until


@contextmanager
def serve(folder):
    if not (weed := shutil.which("weed")):
        pytest.skip("needs SeaweedFS's `weed` on the PATH")
    identity = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "test"}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = {
        f"{part}.port{kind}": free_port() for part in ("master", "volume", "filer", "s3") for kind in ("", ".grpc")
    }
    flags = {"ip": "127.0.0.1", "ip.bind": "127.0.0.1", "dir": folder, "s3.config": folder / "s3.json", **ports}
    flags |= {"master.telemetry": "false", "master.volumeSizeLimitMB": 64, "volume.max": 50, "s3.port.iceberg": 0}
    with open(folder / "log", "w") as log:
        command = [weed, "server", "-s3", *(f"-{name}={value}" for name, value in flags.items())]
        server = subprocess.Popen(command, cwd=folder, stdout=log, stderr=log)
    endpoint = f"http://127.0.0.1:{ports['s3.port']}"
    variables = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "test"}
    variables |= {"REGION": "us-east-1", "ALLOW_HTTP": "true"}

    def ready():
        assert server.poll() is None, (folder / "log").read_text()
        try:
            files = pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region="us-east-1", allow_bucket_creation=True)
            files.create_dir("bucket")
            files.open_output_stream("bucket/ready").close()
        except OSError:
            return False
        return True

    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in variables.items():
                patch.setenv(f"AWS_{name}", value)
            wait_until(ready)
            yield "s3://bucket"
    finally:
        kill(family(server.pid))
        server.wait()
