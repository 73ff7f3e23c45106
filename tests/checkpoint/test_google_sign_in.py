"""A checkpoint in Cloud Storage has one way to sign in. A gateway guards the emulator."""

import datetime
import http.client
import http.server
import json
import os
import threading
import traceback
import uuid

import pytest

import jaxrefit as jr
from jaxrefit.files import buckets
from tests.buckets import federated_credentials, gcs_bucket
from tests.no_cloud import CLOSED
from tests.support import assert_same_bits, noise

pytestmark = pytest.mark.gcs


class Gateway(http.server.BaseHTTPRequestHandler):
    """It hands out tokens, and passes on the requests that carry one."""

    def answer(self):
        server = self.server
        body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if self.path == "/exchange":
            token = f"secret-{uuid.uuid4().hex}"
            server.valid.add(f"Bearer {token}")
            answer = {"access_token": token, "expires_in": 3600}
            return self.reply(200, {}, json.dumps(answer).encode())
        if self.path.startswith("/box/"):
            server.before_array_read()
        if self.headers["Authorization"] not in server.valid:
            server.refused += 1
            return self.reply(401, {}, b"")
        emulator = http.client.HTTPConnection(server.emulator)
        emulator.request(self.command, self.path, body, dict(self.headers))
        response = emulator.getresponse()
        self.reply(response.status, response.headers, response.read())
        emulator.close()

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def reply(self, status, headers, body):
        self.send_response_only(status)
        for name, value in headers.items():
            if name.lower() != "content-length":
                self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def gateway(tmp_path):
    with (
        gcs_bucket(),
        pytest.MonkeyPatch.context() as patch,
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), Gateway) as server,
    ):
        server.emulator = os.environ["STORAGE_EMULATOR_HOST"].removeprefix("http://")
        server.valid = set()
        server.refused = 0
        server.before_array_read = lambda: None
        address = f"http://127.0.0.1:{server.server_port}"
        federated = federated_credentials(tmp_path, f"{address}/exchange")
        (tmp_path / "credentials.json").write_text(json.dumps(federated))
        patch.delenv("STORAGE_EMULATOR_HOST")
        patch.setenv("https_proxy", f"http://{CLOSED}")  # No other request can leave the machine.
        patch.setenv("API_ENDPOINT_OVERRIDE", address)
        patch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "credentials.json"))
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        buckets._google_client.cache_clear()
        try:
            yield server
        finally:
            buckets._google_client.cache_clear()
            server.shutdown()


STATE = {"a": noise((64, 64), seed=1), "b": noise((64, 64), seed=2)}


def test_federated_credentials_sign_every_request(gateway):
    jr.save_checkpoint("gs://box/run", STATE)
    assert_same_bits(jr.load_checkpoint("gs://box/run"), STATE)
    assert gateway.valid and gateway.refused == 0


def test_a_load_outlasts_its_token(gateway):
    jr.save_checkpoint("gs://box/run", STATE)
    _, credentials = buckets._google_client("box", None, os.getpid())

    def expire():
        gateway.before_array_read = lambda: None
        gateway.valid.clear()
        credentials.expiry = datetime.datetime(2000, 1, 1)

    gateway.before_array_read = expire
    assert_same_bits(jr.load_checkpoint("gs://box/run"), STATE)
    assert gateway.refused > 0


def test_a_refusal_shows_no_token(gateway):
    jr.save_checkpoint("gs://box/run", STATE)
    gateway.before_array_read = gateway.valid.clear
    with pytest.raises(jr.StoreError, match="could not be read") as loading:
        jr.load_checkpoint("gs://box/run")
    with pytest.raises(jr.StoreError, match="was not saved") as saving:
        jr.save_checkpoint("gs://box/other", STATE)
    for caught in (loading, saving):
        assert "secret" not in "".join(traceback.format_exception(caught.value))
