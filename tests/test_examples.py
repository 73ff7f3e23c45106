import contextlib
import difflib
import runpy
from pathlib import Path

import jax
import numpy as np
from flax import nnx

import jaxrefit as jr
from tests.support import BF16, assert_same_bits

PLAIN, REFIT = (Path(__file__).parents[1] / f"examples/flax_{x}.py" for x in ("plain", "refit"))


def arrays(node):
    return jax.tree.map(np.asarray, nnx.to_pure_dict(nnx.state(node)))


def test_refit_lora_and_checkpoints_take_under_15_new_or_changed_lines():
    plain, refit = (file.read_text().splitlines() for file in (PLAIN, REFIT))
    assert not any(line.startswith(("import jaxrefit", "from jaxrefit")) for line in plain)
    assert 0 < sum(line.startswith("+ ") for line in difflib.ndiff(plain, refit)) < 15


def test_the_plain_script_learns():
    script = runpy.run_path(str(PLAIN))
    before, after = (script["loss_of"](m, script["x"]) for m in (script["MLP"](), script["served"]))
    assert after < 0.6 * before


def test_the_refit_script_trains_adapters_alone_serves_them_and_restores_them(tmp_path):
    with contextlib.chdir(tmp_path):
        script = runpy.run_path(str(REFIT))
    model = script["model"]
    start, trained, served = map(arrays, (script["MLP"](), model, script["served"]))

    assert script["subscriber"].version == 2
    assert_same_bits(served, jax.tree.map(lambda x: x.astype(BF16), arrays(jr.fold_lora(model))))
    for name, layer in trained.items():
        adapter = layer.pop("lora")
        assert_same_bits(layer, start[name])
        update = adapter["lora_a"] @ adapter["lora_b"]
        error = served[name]["kernel"].astype(np.float32) - (layer["kernel"] + update)
        assert abs(error).max() < 2**-9 < abs(update).max() / 4  # Half a bfloat16 step below 1.

    # Into a fresh state, so that a load which handed back its target would fail.
    fresh = jr.apply_lora_to_layers(script["MLP"](), lora_rank=4)
    target = fresh, nnx.Optimizer(fresh, script["optimizer"].tx, wrt=nnx.LoRAParam)
    for restored, optimizer in (
        (script["restored"], script["restored_optimizer"]),
        jr.load_checkpoint(tmp_path / "checkpoint", target),
    ):
        assert_same_bits(arrays(restored), arrays(model))
        assert_same_bits(arrays(optimizer), arrays(script["optimizer"]))
        assert optimizer.step[...] == 3
