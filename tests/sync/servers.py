"""S3 servers on loopback: moto, or SeaweedFS if ``WEED`` names its program."""

import contextlib
import logging
import os
import shutil
import socket
import subprocess
import tempfile
import threading
import time
import uuid
from pathlib import Path

import boto3
import botocore.config
import botocore.exceptions

KEYS = {"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy-secret"}
WEED = (
    "server -ip=127.0.0.1 -ip.bind=127.0.0.1 -master.telemetry=false -master.peers=none -s3 "
    "-s3.port=8333 -s3.port.iceberg=0 -volume.max=8 -master.volumeSizeLimitMB=256"
)


class Server:
    """One bucket. ``place`` gives a fresh URL in it, and ``options`` the storage options."""

    def __init__(self, port):
        endpoint, keys = f"http://127.0.0.1:{port}", {k.lower(): v for k, v in KEYS.items()}
        self.options = {
            "endpoint": endpoint,
            "region": "us-east-1",
            "client_options": {"allow_http": True},
            **keys,
        }
        config = botocore.config.Config(retries={"max_attempts": 0}, proxies={})
        client = boto3.client("s3", "us-east-1", endpoint_url=endpoint, config=config, **keys)
        self._bucket = f"refit-{uuid.uuid4().hex}"
        with contextlib.closing(client):
            client.create_bucket(Bucket=self._bucket)

    def place(self):
        return f"s3://{self._bucket}/{uuid.uuid4().hex}/run"


@contextlib.contextmanager
def moto():
    """Its ``filter(environ, respond, app)`` stands between the client and the server."""
    from moto.moto_server.werkzeug_app import create_backend_app
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    app, server = create_backend_app("s3"), None

    def filtered(environ, respond):
        hook = getattr(server, "filter", None)
        return hook(environ, respond, app) if hook else app(environ, respond)

    http = make_server("127.0.0.1", 0, filtered, threaded=True)
    thread = threading.Thread(target=http.serve_forever, args=[0.02])
    thread.start()
    try:
        server = Server(http.server_port)
        yield server
    finally:
        http.shutdown()
        thread.join()


@contextlib.contextmanager
def seaweedfs():
    for port in (8333, 8080, 8888, 9333):
        socket.create_server(("127.0.0.1", port)).close()  # Raises if another program has it.
    with tempfile.TemporaryDirectory() as folder:
        program = shutil.which(os.environ["WEED"])
        assert program, "WEED must name the weed program of SeaweedFS."
        command = [Path(program).absolute(), *WEED.split(), f"-dir={folder}"]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, cwd=folder, env={**os.environ, **KEYS}, **quiet) as weed:
            try:
                yield _when_ready(weed)
            finally:
                weed.kill()


def s3():
    return seaweedfs() if os.environ.get("WEED") else moto()


def _when_ready(weed):
    deadline = time.monotonic() + 180
    while True:
        try:
            return Server(8333)
        except (botocore.exceptions.BotoCoreError, botocore.exceptions.ClientError):
            if weed.poll() is not None or time.monotonic() > deadline:
                raise
            time.sleep(1)
