"""Servers that the backend could not keep exact do not start."""

from tests.integrations.vllm import tiny
from tests.integrations.vllm.layouts import Layout
from tests.integrations.vllm.serving import Server


def test_a_reload_that_changes_parameters_is_refused_with_their_names(tmp_path):
    tiny.save(tmp_path / "model", tiny.MOE)
    server = Server(
        tmp_path / "model", tmp_path / "log", *tiny.OPTIONS, environment={"RIG_FICKLE_PREPACK": "1"}
    )
    _, _, message = server.refusal().partition("Reloading its own checkpoint gave other bits in")
    assert "w13_weight" in message.splitlines()[0]
    assert "qkv_proj" not in message.splitlines()[0]


def test_moving_experts_are_refused(tmp_path):
    tiny.save(tmp_path / "model", tiny.MOE)
    options = [*Layout(tensor=2, by_expert=True).options, "--enable-eplb"]
    server = Server(tmp_path / "model", tmp_path / "log", *tiny.OPTIONS, *options)
    assert "cannot be used with --enable-eplb" in server.refusal()
