"""A real ``vllm serve`` on loopback, from the environment that ``make test-vllm`` builds."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import time
import urllib.request
from pathlib import Path

from tests.integrations.vllm.layouts import ONE_RANK, wrong_parameters

BIN = Path(__file__).parents[3] / ".venv-vllm" / "bin"
ENVIRONMENT = os.environ | {
    "VLLM_TARGET_DEVICE": "cpu",
    "VLLM_CPU_SIM_MULTI_NUMA": "0",  # Set at all, it lets two engines share a NUMA node.
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    "VLLM_SERVER_DEV_MODE": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "HF_HUB_OFFLINE": "1",
    # vLLM's usage statistics would look for a cloud's metadata service.
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
# SmolLM2's 9 heads do not divide by 2. As 18 heads of half the size, its tensors keep their shapes.
TWO_RANKS = (
    "--tensor-parallel-size=2",
    '--hf-overrides={"num_attention_heads": 18, "num_key_value_heads": 6, "head_dim": 32}',
)


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    def __init__(self, model, log, *options, backend="jaxrefit", port=None, environment=None):
        port = port or free_port()
        self.address, self._log = f"http://127.0.0.1:{port}", log
        command = [
            *(BIN / "vllm", "serve", model, "--served-model-name=model"),
            *("--host=127.0.0.1", f"--port={port}", "--enforce-eager", "--max-model-len=256"),
            *("--kv-cache-memory-bytes=134217728", "--gpu-memory-utilization=0.05"),
            "--enable-prompt-tokens-details",
            '--compilation-config={"custom_ops": ["none"]}',
            f"--weight-transfer-config={json.dumps({'backend': backend})}",
            *options,
        ]
        self._is_stopped = False
        variables = ENVIRONMENT | (environment or {})
        with log.open("w") as output:
            self._process = subprocess.Popen(
                command, env=variables, stdout=output, stderr=output, start_new_session=True
            )

    def __enter__(self):
        try:
            wait_until(self._is_up, 1200)
        except BaseException:
            self.stop()
            raise
        return self

    def __exit__(self, *exception):
        self.stop()

    def stop(self):
        if not self._is_stopped:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
        self._is_stopped = True

    def refusal(self):
        """The log of a server that must end before it takes a request."""
        try:
            assert self._process.wait(1200) != 0
        finally:
            self.stop()
        return self._log.read_text()

    def _is_up(self):
        assert self._process.poll() is None, self._log.read_text()[-20000:]
        with contextlib.suppress(OSError):
            return self.call("/is_paused")

    def call(self, path, body=None):
        data = None if body is None else json.dumps(body).encode()
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self.address + path, data, headers)
        with urllib.request.urlopen(request, timeout=600) as response:
            return json.load(response)

    def status(self):
        return self.call("/collective_rpc", {"method": "jaxrefit_status"})["results"]

    def complete(self, prompt, tokens=4):
        """The text, and how many tokens of the prompt came from the prefix cache."""
        body = {"model": "model", "prompt": prompt, "max_tokens": tokens, "temperature": 0}
        answer = self.call("/v1/completions", body)
        details = answer["usage"]["prompt_tokens_details"] or {"cached_tokens": 0}
        return answer["choices"][0]["text"], details["cached_tokens"]

    def checksums(self):
        """vLLM's own SHA-256 of each parameter, on each rank of each engine."""
        return self.call("/weight_checker", {"action": "checksum"})["checksums"]

    def wrong_parameters(self, weights, layout=ONE_RANK):
        return wrong_parameters(self.checksums(), weights, layout)


def follow_command(store, *arguments):
    return [BIN / "jaxrefit", "follow", store, "--server", *map(str, arguments)]


def follow(store, server, *options, status=0, paused=False):
    """Runs ``jaxrefit follow --once`` in vLLM's environment, and returns what it printed."""
    command = follow_command(store, server.address, "--once", "--timeout=200", *options)
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert server.call("/is_paused") == {"is_paused": paused}
    return done.stdout + done.stderr


@contextlib.contextmanager
def following(store, *arguments, output=None):
    with subprocess.Popen(follow_command(store, *arguments), stdout=output) as process:
        try:
            yield
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM


def parts(store, version):
    return sorted((store / "parts").glob(f"{version:012d}-*"))


def flip_a_bit(file):
    data = bytearray(file.read_bytes())
    data[len(data) * 2 // 3] ^= 1
    file.write_bytes(data)


def wait_until(condition, seconds):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"still waiting after {seconds} seconds"
        time.sleep(0.5)
