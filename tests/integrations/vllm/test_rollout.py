"""Two real servers under steady requests take ten versions, and one of them always answers."""

import http.server
import itertools
import json
import socket
import threading
import time
import urllib.request
from concurrent import futures

import pytest

from benchmarks.services import relay_server
from tests.integrations.vllm import serving, tiny
from tests.integrations.vllm.serving import Server, following, wait_until

VERSIONS = 10


class Witness(http.server.ThreadingHTTPServer):
    """Stands between ``follow`` and a server. While that is paused, it asks the other for tokens.

    A paused server would hold the request for as long as the witness holds ``follow``.
    """

    def __init__(self, server, other):
        super().__init__(("127.0.0.1", 0), Forward)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.real = server
        self.other = other
        self.answered_during_pause = []
        threading.Thread(target=self.serve_forever, args=[0.05]).start()

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()


class Forward(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        witness = self.server
        content = self.rfile.read(int(self.headers["Content-Length"] or 0))
        answer = witness.real.call(self.path, json.loads(content) if content else None)
        if self.path.startswith("/pause"):
            is_serving = not witness.other.call("/is_paused")["is_paused"]
            witness.answered_during_pause.append(is_serving and bool(tiny.generate(witness.other)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


def keep_asking(server, stop):
    """The versions that made each span of tokens, in order."""
    versions = []
    while not stop.is_set():
        (choice,) = tiny.generate(server, 8, return_weight_versions=True)["choices"]
        assert choice["finish_reason"] == "length"
        versions += [span["version"] for span in choice["weight_versions"]]
        time.sleep(0.05)
    return [version for version, _ in itertools.groupby(versions)]


@pytest.fixture
def relay():
    with relay_server() as server:
        yield server.url


@pytest.fixture
def run(tmp_path, relay):
    run = tiny.Run(tmp_path / "store", tiny.save(tmp_path / "model", tiny.DENSE), relay)
    with run.publisher:
        yield run


def test_one_of_two_servers_always_answers(tmp_path, run, relay):
    one, other = (Server(tmp_path / "model", tmp_path / x, *tiny.OPTIONS) for x in "ab")
    port = serving.free_port()
    stop = threading.Event()
    options = ["--json", "--metrics", port, "--relay", relay]

    def all_reach(version):
        assert run.publisher.wait_for_servers(2, version, timeout=300)

    def metrics():
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            return response.read().decode().splitlines()

    def count(name):
        return [
            float(x.split()[-1]) for x in metrics() if x.startswith(f"jaxrefit_server_{name}{{")
        ]

    with (
        one,
        other,
        Witness(one, other) as first,
        Witness(other, one) as second,
        futures.ThreadPoolExecutor(2) as pool,
        (tmp_path / "events").open("w") as output,
        following(run.url, first.address, second.address, *options, output=output),
    ):
        all_reach(0)
        clients = [pool.submit(keep_asking, server, stop) for server in (one, other)]
        try:
            for _ in range(VERSIONS):
                all_reach(run.publish())
            wait_until(lambda: count("updates_total") == [VERSIONS + 1] * 2, 60)
        finally:
            stop.set()
        assert count("version") == [VERSIONS] * 2 and count("lag_versions") == [0, 0]
        for client in clients:
            seen = list(map(int, client.result()))
            assert len(seen) > 1 and seen == sorted(seen)
        assert one.wrong_parameters(run.versions[-1]) == []
        assert other.wrong_parameters(run.versions[-1]) == []

        # A server is out of the fleet for as long as it sleeps.
        names = [f"{socket.gethostname()}/127.0.0.1:{x.server_port}" for x in (first, second)]
        one.call("/sleep?level=1", {})
        assert run.publisher.servers() == {names[1]: VERSIONS}
        one.call("/wake_up", {})
        all_reach(VERSIONS)
        assert run.publisher.servers() == dict.fromkeys(names, VERSIONS)

    assert first.answered_during_pause == second.answered_during_pause == [True] * (VERSIONS + 1)
    events = [json.loads(line) for line in (tmp_path / "events").read_text().splitlines()]
    updates = [x for x in events if x["event"] not in ("asleep", "current")]
    assert [x["event"] for x in updates] == ["updated"] * 2 * (VERSIONS + 1)
    assert all(x["bytes"] > 0 for x in updates if x["version"])
