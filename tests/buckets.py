"""Buckets on loopback: S3 on moto, and under ``make test-gcs``, the Cloud Storage emulator."""

import contextlib
import os
import socket
import subprocess
import sys
import time
import uuid

import pytest

from tests.no_cloud import CLOSED
from tests.sync import servers

# Without these, an S3 client that finds no credentials would ask a metadata service for some.
NO_CLOUD = {
    "AWS_EC2_METADATA_DISABLED": "true",
    "AWS_METADATA_ENDPOINT": f"http://{CLOSED}",
    "AWS_CONFIG_FILE": os.devnull,
    "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
}


def _isolate(patch, variables):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_")):
            patch.delenv(name)
    for name, value in (NO_CLOUD | variables).items():
        patch.setenv(name, value)


@contextlib.contextmanager
def s3_bucket():
    """The URL of an empty bucket, with the environment that leads to it."""
    with servers.moto() as server, pytest.MonkeyPatch.context() as patch:
        endpoint = {"AWS_ENDPOINT_URL": server.options["endpoint"], "AWS_REGION": "us-east-1"}
        _isolate(patch, servers.KEYS | endpoint)
        yield server.place().rsplit("/", 2)[0]


_emulator_port = None  # TensorStore reads the emulator's address once, so it must not change.


@contextlib.contextmanager
def gcs_bucket():
    """The same, on the emulator."""
    global _emulator_port
    if _emulator_port is None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            _emulator_port = probe.getsockname()[1]
    address = f"http://127.0.0.1:{_emulator_port}"
    # Its server answers one request at a time, and by default lets only five more wait.
    start = (
        "import socketserver; socketserver.TCPServer.request_queue_size = 256; "
        "from gcp_storage_emulator.__main__ import main; import sys; main(sys.argv[1:])"
    )
    options = f"start --host=127.0.0.1 --port={_emulator_port} --in-memory --default-bucket=box -q"
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with (
        subprocess.Popen([sys.executable, "-c", start, *options.split()], **quiet) as emulator,
        pytest.MonkeyPatch.context() as patch,
    ):
        try:
            _isolate(patch, {"STORAGE_EMULATOR_HOST": address})
            # Without these two, plain Orbax would ask Google.
            patch.setenv("TENSORSTORE_GCS_HTTP_URL", address)
            patch.setenv("TENSORSTORE_GCS_BACKEND", "gcs")
            while not _is_listening(_emulator_port):
                assert emulator.poll() is None, "The emulator did not start. Use make test-gcs."
                time.sleep(0.05)
            yield "gs://box"
        finally:
            emulator.kill()


def federated_credentials(folder, token_url):
    """The content of a Google credentials file that gets its tokens from ``token_url``."""
    (folder / "token").write_text("dummy")
    return {
        "type": "external_account",
        "audience": "dummy",
        "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
        "token_url": token_url,
        "credential_source": {"file": str(folder / "token")},
    }


def _is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture(scope="module", params=["s3", pytest.param("gs", marks=pytest.mark.gcs)])
def bucket_root(request):
    with {"s3": s3_bucket, "gs": gcs_bucket}[request.param]() as url:
        yield url


@pytest.fixture
def bucket(bucket_root):
    """The URL of an empty folder. Import ``bucket_root`` along with it."""
    return f"{bucket_root}/{uuid.uuid4().hex}"


@pytest.fixture
def no_credentials(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "GOOGLE_", "STORAGE_EMULATOR")):
            monkeypatch.delenv(name)
    for name, value in NO_CLOUD.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("AWS_ENDPOINT_URL", NO_CLOUD["AWS_METADATA_ENDPOINT"])
    monkeypatch.setenv("API_ENDPOINT_OVERRIDE", NO_CLOUD["AWS_METADATA_ENDPOINT"])


@pytest.fixture
def moto(monkeypatch, no_credentials):
    """An S3 server that only the variable for S3's own endpoint leads to."""
    with servers.moto() as server:
        variables = {"AWS_ENDPOINT_URL_S3": server.options["endpoint"], "AWS_REGION": "us-east-1"}
        for name, value in (servers.KEYS | variables).items():
            monkeypatch.setenv(name, value)
        yield server
