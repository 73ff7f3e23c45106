"""Whole runs. `test_processes.py` has the ways in which one can be cut short."""

import jax
import numpy as np
import pytest

import jaxrefit as jr
from tests.recipes.llama import SMALLEST, random_tensors, write_model, write_tokenizer


def test_the_tiny_config_learns_and_every_step_is_bit_identical(start):
    run = start()
    assert run.finish() == (0, "")
    rows = run.rows()
    assert [int(row[0]) for row in rows] == [int(row[1]) for row in rows] == list(range(26))
    assert {row[-1] for row in rows} == {"agrees"}
    assert len({row[-2] for row in rows}) == len(rows)  # The weights moved at every step.
    rewards = [float(row[2]) for row in rows[1:]]
    assert sum(rewards[-5:]) / 5 > sum(rewards[:5]) / 5 + 0.25


def test_a_model_directory_runs_on_a_store_that_is_in_use_and_is_kept(
    unoptimized, run_here, tmp_path
):
    directory = write_model(tmp_path / "my model", random_tensors(layers=1), num_hidden_layers=1)
    write_tokenizer(directory)
    store = str(tmp_path / "my store")
    jr.Publisher(store).publish(random_tensors(layers=0))
    run = run_here(
        model={"name": str(directory)},
        task={"name": "addition", "prompt": "{a}+{b}=", "largest": 4},
        steps=2,
        training={"learning_rate": 1e-6},
        refit={"store": store},
        trainer={"mesh": {"data": 2}, "axis_type": "auto"},
        rollout={"mesh": {"model": 3}},
    )
    assert [(row[1], row[-1]) for row in run.rows] == [(v, "agrees") for v in "123"]
    assert jr.Subscriber(store).latest() == 3


def test_one_wrong_bit_in_the_rollout_fails_the_run(unoptimized, run_here, monkeypatch, capsys):
    class Faulty(jr.Subscriber):
        def pull(self, model, **options):
            super().pull(model, **options)
            old = model.norm.scale[...]
            new = np.array(old)
            new.view(np.uint16)[-1] ^= 1
            model.norm.scale.set_value(jax.device_put(new, old.sharding))

    monkeypatch.setattr(jr, "Subscriber", Faulty)
    with pytest.raises(jr.RefitError, match=r"step 0, .* weights are not the trainer's"):
        run_here(**SMALLEST)
    assert capsys.readouterr().out.endswith("DIFFERS\n")


def test_the_publisher_gets_the_codec(unoptimized, run_here, monkeypatch):
    def refuse(store, *, codec, **options):
        raise LookupError(codec)

    monkeypatch.setattr(jr, "Publisher", refuse)
    with pytest.raises(LookupError, match="compact"):
        run_here(**SMALLEST, refit={"codec": "compact"})
