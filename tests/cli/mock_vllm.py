"""A mock of the routes of ``vllm serve`` with the jaxrefit backend, on loopback."""

import contextlib
import http.server
import json
import threading
import time

from jaxrefit.integrations.vllm.middleware import OLDEST_REQUEST_HEADER
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain

QUIET_STEPS = ("is_paused", "jaxrefit_status", "get_world_size", "v1/models")


class MockServer(http.server.ThreadingHTTPServer):
    """Two engines on two hosts. Failures strike the second, which vLLM alone would not show.

    Args:
        failures: The number of times that each step fails.
    """

    def __init__(self, **failures):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"http://127.0.0.1:{self.server_port}"
        self.failures = failures
        self.steps = []
        self.paused = False
        self.source = None
        self.own_store = None  # What the URL leads to on the server's host, if that differs.
        self.world_size = 2
        self.is_discarded = False
        self.before = lambda step: None
        self.adapters = {}
        self.oldest_request_seconds = 0.0
        rank = dict.fromkeys(["version", "checksum", "staged", "staged_checksum", "error"])
        rank |= dict.fromkeys(["connected", "staging", "updating"], False)
        rank |= {"whole": True, "sees_all_engines": True, "non_finite": 0, "asleep": []}
        rank["last_pull"] = {"store_bytes": 30, "relay_bytes": 20}
        self.ranks = [rank, dict(rank)]

    @property
    def versions(self):
        return {rank["version"] for rank in self.ranks}

    def set(self, **fields):
        for rank in self.ranks:
            rank.update(fields)

    def answer(self, step, body):
        self.before(step)
        if step not in QUIET_STEPS:
            self.steps.append(step)
        fails = self.failures.get(step, 0) > 0
        self.failures[step] = self.failures.get(step, 0) - 1
        if step == "jaxrefit_stage":
            return self._stage(body["kwargs"]["version"], fails)
        if step == "update_weights":
            self._load(self.ranks[0])
            self.ranks[1].update(whole=False, version=None, checksum=None)
        if fails:
            raise RuntimeError(f"{step} broke")
        match step:
            case "update_weights":
                self._load(self.ranks[1])
            case "init_weight_transfer_engine":
                self.source = body["init_info"]
                self.set(connected=True)
            case "pause" | "resume":
                self.paused = step == "pause"
            case "jaxrefit_hold" | "jaxrefit_release":
                self.set(updating=step == "jaxrefit_hold")
            case "jaxrefit_status":
                if body["kwargs"]["verify"] and self.is_discarded:
                    self.ranks[1].update(whole=False, version=None, checksum=None)
                return {"results": self.ranks}
            case "jaxrefit_unknown_tensors":
                return {"results": [[x for x in body["kwargs"]["names"] if "_proj" not in x]]}
            case "v1/load_lora_adapter":
                self.adapters[body["lora_name"]] = body["lora_path"]
            case "v1/unload_lora_adapter":
                del self.adapters[body["lora_name"]]
            case "v1/models":
                return {"data": [{"id": x, "root": path} for x, path in self.adapters.items()]}
        return {"is_paused": self.paused, "world_size": self.world_size}

    def _stage(self, version, fails):
        self.manifest = Chain(Store(self.own_store or self.source["url"])).manifest(version)
        self.set(staged=version, staged_checksum=self.manifest.checksum, error=None)
        if fails:
            self.ranks[1].update(staged=None, error="A part is damaged.")
        return {}

    def _load(self, rank):
        time.sleep(0.02)  # So that two servers' pauses would overlap.
        self.is_discarded = False
        rank.update(whole=True, version=rank["staged"], checksum=rank["staged_checksum"])
        rank["non_finite"] = self.manifest.non_finite


class Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        status = 200
        try:
            answer = self.server.answer(body.get("method", self.path[1:].partition("?")[0]), body)
        except RuntimeError as error:
            status = 500
            answer = {"error": {"message": str(error)}}
        self.send_response(status)
        if self.server.oldest_request_seconds is not None:
            self.send_header(OLDEST_REQUEST_HEADER, str(self.server.oldest_request_seconds))
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_GET = do_POST

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def serving(**failures):
    with MockServer(**failures) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield server
        finally:
            server.shutdown()


@contextlib.contextmanager
def fleet(count, **failures):
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(serving(**failures)) for _ in range(count)]
