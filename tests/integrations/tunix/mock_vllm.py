"""A loopback stand-in for ``vllm serve`` with the jaxrefit backend. It really pulls from the store.

Its samples say where they came from: the first token is 3 plus the step of the weights it holds.
"""

import http.server
import json
import threading
import uuid

import numpy as np

import jaxrefit as jr
from jaxrefit.store.backends import Store
from jaxrefit.store.chain import Chain

FIRST_WORD = 3


class MockServer:
    def __init__(self, tokenizer, model_config, port=0):
        self.tokenizer = tokenizer
        self.model_config = model_config
        self.requests = []
        self.weights = self.version = self.checksum = None
        self.label = "default"
        self.may_stage = threading.Event()
        self.may_stage.set()
        self.staging_error = None
        self.before_answer = lambda request: None  # It may raise, for an answer of 500.
        self.is_frozen = False  # As a process that has been stopped is.
        self._ended = threading.Event()
        self._instance = uuid.uuid4().hex
        self._url = self._subscriber = self._staged = self._error = None
        self._step = 0
        self._is_held = self._is_staging = False
        self._is_running = threading.Event()
        self._is_running.set()
        self._http = _Http(("127.0.0.1", port), _Handler)
        self._http.mock = self
        self.port = self._http.server_port
        self.address = f"http://127.0.0.1:{self.port}"
        threading.Thread(target=self._http.serve_forever, args=[0.01], daemon=True).start()

    def kill(self):
        self._ended.set()
        self.may_stage.set()
        self._http.shutdown()
        self._http.server_close()

    def answer(self, path, body):
        if self.is_frozen:
            self._ended.wait()
        match path.partition("?")[0]:
            case "/collective_rpc":
                method = getattr(self, body["method"].removeprefix("jaxrefit"))
                return {"results": [method(**body["kwargs"])]}
            case "/server_info":
                return {"vllm_config": {"model_config": self.model_config}}
            case "/tokenize":
                return {"tokens": self.tokenizer.EncodeAsIds(body["prompt"])}
            case "/v1/completions":
                return self._complete(body)
            case "/is_paused":
                return {"is_paused": not self._is_running.is_set()}
            case "/init_weight_transfer_engine":
                self._url = body["init_info"]["url"]
                self._subscriber = jr.HostSubscriber(self._url)
            case "/pause":
                self._is_running.clear()
            case "/resume":
                self._is_running.set()
            case "/update_weights":
                self.version, self.checksum, self._step, self.weights = self._staged
                self._staged = None
            case "/finish_weight_update" | "/update_weight_version":
                self.label = body.get("weight_version") or body.get("new_version") or self.label
        return {}

    def _status(self, verify):
        staged = self._staged or (None, None)
        return {
            "connected": self._url is not None,
            "version": self.version,
            "checksum": self.checksum,
            "whole": True,
            "staging": self._is_staging,
            "staged": staged[0],
            "staged_checksum": staged[1],
            "error": self._error,
            "instance": self._instance,
            "updating": self._is_held,
        }

    def _model_settings(self):
        unset = dict.fromkeys(["rms_norm_eps", "num_attention_heads", "num_experts_per_tok"])
        return unset | {"rope_theta": self.model_config.get("rope_theta", 10_000.0)}

    def _stage(self, version):
        def stage():
            self.may_stage.wait()
            try:
                if self.staging_error:
                    raise jr.MismatchError(self.staging_error)
                weights = self._subscriber.pull(version=version)
                checksum = Chain(Store(self._url)).manifest_checksum(version)
                copies = {name: np.array(x) for name, x in weights.items()}
                self._staged = (version, checksum, self._subscriber.metadata["step"], copies)
            except jr.RefitError as error:
                self._error = str(error)
            self._is_staging = False

        if self._url is None:  # It has restarted since the client named the store.
            raise RuntimeError("No store is named yet.")
        self._is_staging = True
        self._staged = self._error = None
        threading.Thread(target=stage, daemon=True).start()

    def _hold(self, serving=True):
        self._is_held = True

    def _release(self, serving):
        self._is_held = False

    def _complete(self, request):
        self._is_running.wait()
        if request.get("min_p", 0) > 1:
            raise ValueError("min_p must be in [0, 1]")
        labels = [self.label]
        rng = np.random.default_rng(request.get("seed"))
        tokens = [FIRST_WORD + self._step, *rng.integers(3, 22, request["max_tokens"] - 1).tolist()]
        if request["max_tokens"] > 1:  # The others are the engine's trials.
            self.requests.append(request)
            self.before_answer(request)
        labels.append(self.label)
        choice = {
            "token_ids": tokens,
            "finish_reason": "length",
            "weight_versions": [{"version": label} for label in dict.fromkeys(labels)],
        }
        if request["logprobs"] is not None:
            choice["logprobs"] = {"token_logprobs": [-token / 8 for token in tokens]}
        return {"choices": [choice]}


class _Http(http.server.ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, request, client_address):
        """A client that has given up is no fault of the test."""


class _Handler(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        try:
            status, answer = 200, self.server.mock.answer(self.path, body)
        except Exception as error:
            status = 400 if isinstance(error, ValueError) else 500
            answer = {"error": {"message": str(error)}}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_GET(self):
        self.do_POST()

    def log_message(self, *arguments):
        pass
