"""Sources on Azure, against Azurite on loopback: `npm install -g azurite`."""

import base64
import gzip
import os
import shutil
import socket
import subprocess
import time

import pyarrow.fs
import pytest

import quintain as qt
from quintain.files.inputs import remote
from tests.files.writing import encode, jsonl
from tests.support import read

ACCOUNT, KEY = "tests", base64.b64encode(b"a made-up key").decode()
ROWS = [{"id": f"r{n}", "text": f"document {n}"} for n in range(200)]


@pytest.fixture(autouse=True)
def no_real_account(monkeypatch):
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def container(tmp_path, monkeypatch, no_real_account):
    if not shutil.which("azurite-blob"):
        pytest.skip("needs `azurite-blob` on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["azurite-blob", "--blobHost", "127.0.0.1", "--blobPort", str(port), "--location", tmp_path, "--silent"]
    command += ["--disableTelemetry", "--skipApiVersionCheck"]
    environment = {**os.environ, "AZURITE_ACCOUNTS": f"{ACCOUNT}:{KEY}"}
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("successfully listens" in line for line in server.stdout)
            monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_NAME", ACCOUNT)
            monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", KEY)
            monkeypatch.setenv("AZURE_STORAGE_ENDPOINT", f"http://127.0.0.1:{port}/{ACCOUNT}")
            monkeypatch.setenv("AZURE_ALLOW_HTTP", "true")
            remote.filesystem_at.cache_clear()
            files: pyarrow.fs.FileSystem = remote.filesystem_at("az://data")
            files.create_dir("data")
            contents = {"a.parquet": encode(ROWS[:100], "parquet"), "b.jsonl.gz": gzip.compress(jsonl(ROWS[100:]))}
            for name, content in contents.items():
                with files.open_output_stream(f"data/raw/{name}", compression=None) as file:
                    file.write(content)
            yield "az://data"
        finally:
            server.kill()


def test_a_source_on_azure_needs_its_account(tmp_path):
    with pytest.raises(qt.QuintainError, match="Set AZURE_STORAGE_ACCOUNT_NAME"):
        qt.ingest(tmp_path / "t", "az://data/raw", workers=0)


@pytest.mark.slow
def test_sources_tables_and_exports_may_be_on_azure(container, tmp_path):
    table = f"{container}/t.lance"
    assert qt.ingest(table, f"{container}/raw/*.parquet", workers=0).rows == 100
    assert qt.ingest(table, f"{container}/raw", workers=0).rows == 100
    qt.export(table, f"{container}/out", workers=0)
    qt.ingest(tmp_path / "t", f"{container}/out", workers=0)
    assert read(tmp_path / "t", "text") == [row["text"] for row in ROWS]
    with pytest.raises(qt.QuintainError, match="There is no file at az://absent/raw"):
        qt.ingest(tmp_path / "t", "az://absent/raw", workers=0)


@pytest.mark.slow
def test_a_wrong_azure_key_is_not_retried(container, tmp_path, monkeypatch):
    monkeypatch.setenv("AZURE_STORAGE_ACCOUNT_KEY", base64.b64encode(b"another key").decode())
    with pytest.raises(qt.QuintainError, match=r"Cannot list az://data/raw.*credentials"):
        qt.ingest(tmp_path / "t", f"{container}/raw", workers=0)
    began = time.monotonic()
    with pytest.raises(qt.QuintainError, match=r"Cannot read az://data/raw/a\.parquet"):
        remote.RemoteFile(f"{container}/raw/a.parquet", 100).read(10)
    assert time.monotonic() - began < 30
