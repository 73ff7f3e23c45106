"""`jaxrefit run` as a user runs it: three real processes."""

import os
import signal
import sys

import pytest

import jaxrefit as jr
from tests.recipes.llama import random_tensors, write_model, write_tokenizer

pytestmark = pytest.mark.usefixtures("unoptimized")


def faulty_rollout(directory, fault):
    """Settings for a rollout whose interpreter runs `fault` on the model after each pull."""
    (directory / "sitecustomize.py").write_text(
        "import jaxrefit as jr, jax, numpy as np\n"
        "class Faulty(jr.Subscriber):\n"
        "    def pull(self, model, **options):\n"
        "        super().pull(model, **options)\n"
        f"        {fault}\n"
        "jr.Subscriber = Faulty\n"
    )
    return {
        "mesh": {"model": 2},
        "env": {"PYTHONPATH": os.pathsep.join([str(directory), *sys.path])},
    }


def test_the_tiny_config_learns_and_every_step_is_bit_identical(start, monkeypatch):
    monkeypatch.delenv("JAX_DISABLE_MOST_OPTIMIZATIONS")  # As a user runs it.
    run = start()
    assert run.finish() == (0, "")
    rows = run.rows()
    assert [int(row[0]) for row in rows] == [int(row[1]) for row in rows] == list(range(26))
    assert {row[-1] for row in rows} == {"agrees"}
    assert len({row[-2] for row in rows}) == len(rows)  # The weights moved at every step.
    rewards = [float(row[2]) for row in rows[1:]]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.25


def test_a_model_directory_runs_on_a_store_that_is_in_use_and_is_kept(start, tmp_path):
    directory = write_model(tmp_path / "my model", random_tensors(layers=1), num_hidden_layers=1)
    write_tokenizer(directory)
    store = str(tmp_path / "my store")
    jr.Publisher(store).publish(random_tensors(layers=0))
    run = start(
        model={"name": str(directory)},
        task={"name": "addition", "prompt": "{a}+{b}=", "largest": 4},
        steps=2,
        training={"learning_rate": 1e-6},
        refit={"store": store},
        trainer={"mesh": {"data": 2}, "axis_type": "auto"},
        rollout={"mesh": {"model": 3}},
    )
    assert run.finish() == (0, "")
    assert [(row[1], row[-1]) for row in run.rows()] == [(v, "agrees") for v in "123"]
    assert jr.Subscriber(store).latest() == 3


def test_one_wrong_bit_in_the_rollout_fails_the_run(start, tmp_path):
    flip = (
        "old = model.norm.scale[...]; new = np.array(old); new.view(np.uint16)[-1] ^= 1; "
        "model.norm.scale.set_value(jax.device_put(new, old.sharding))"
    )
    run = start(rollout=faulty_rollout(tmp_path, flip))
    status, errors = run.finish()
    assert status == 1 and "the rollout's weights are not the trainer's" in errors
    assert [row[-1] for row in run.rows()] == ["DIFFERS"]


def test_an_exception_in_one_process_stops_the_other(start, tmp_path):
    status, errors = start(rollout=faulty_rollout(tmp_path, "raise KeyError('lost')")).finish()
    assert status == 1 and "Traceback" in errors
    assert "stopped the trainer process, because the rollout process failed: KeyError" in errors


def test_a_platform_that_is_not_there_says_what_to_do(start):
    hidden = {"mesh": {"data": 1}, "platform": "cuda", "env": {"CUDA_VISIBLE_DEVICES": ""}}
    status, errors = start(trainer=hidden).finish()
    assert status == 1 and "trainer.platform: JAX cannot start cuda" in errors


@pytest.mark.parametrize(
    ("victim", "other", "when"), [("trainer", "rollout", "agrees"), ("rollout", "trainer", "Step")]
)
def test_a_killed_process_stops_the_other(start, victim, other, when):
    run = start(steps=10**6)
    run.read_until(when)
    os.kill(run.pid(victim), signal.SIGKILL)
    status, errors = run.finish()
    assert status == 1
    assert f"stopped the {other} process, because the {victim} process was killed by SIG" in errors


def test_ctrl_c_leaves_nothing_behind(start):
    run = start(steps=10**6)
    run.read_until("Step")
    os.killpg(run.process.pid, signal.SIGINT)
    assert run.finish() == (130, "jaxrefit: interrupted\n")


def test_a_killed_driver_leaves_nothing_behind(start):
    run = start(steps=10**6)
    run.read_until("agrees")
    run.process.kill()
    _, errors = run.finish()
    for role in ("trainer", "rollout"):
        assert f"the {role} process stops: its driver is gone" in errors
