"""Servers that the backend could not keep exact do not start."""

import subprocess
from pathlib import Path

from tests.integrations.vllm import tiny
from tests.integrations.vllm.serving import BIN, ENVIRONMENT, Server


def test_a_reload_that_changes_parameters_is_refused_with_their_names(tmp_path):
    tiny.save(tmp_path / "model", tiny.MOE)
    server = Server(
        tmp_path / "model", tmp_path / "log", *tiny.OPTIONS, environment={"RIG_FICKLE_PREPACK": "1"}
    )
    _, _, message = server.refusal().partition("Reloading its own checkpoint gave other bits in")
    assert "w13_weight" in message.splitlines()[0]
    assert "qkv_proj" not in message.splitlines()[0]


def test_moving_experts_and_engines_that_cannot_pause_together_are_refused():
    script = Path(__file__).with_name("refused_options.py")
    done = subprocess.run([BIN / "python", script], env=ENVIRONMENT, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-5000:]
    first, second = (line for line in done.stdout.splitlines() if line.startswith("refused:"))
    assert "--enable-eplb" in first and "load balancer" in second
