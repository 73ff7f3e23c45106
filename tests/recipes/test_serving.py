"""Runs whose rollout holds adapters, folded adapters or quantized layers."""

import jax
import numpy as np
import pytest
from flax import nnx

import jaxrefit as jr
from jaxrefit.recipes.decoder import random_decoder
from tests.recipes.llama import ONE_LAYER, SMALLEST, mesh_of


def leaves(model):
    flat = nnx.to_flat_state(nnx.state(model))
    return {".".join(map(str, path)): np.array(variable[...]) for path, variable in flat}


def test_adapters_travel_alone_and_the_base_stays_as_it_was(run_here):
    lora = {"rank": 2, "pattern": "q_proj"}
    run = run_here(**SMALLEST, steps=2, lora=lora, refit={"store": "store"})
    assert [row[-1] for row in run.rows] == ["agrees"] * 3
    assert len({row[-2] for row in run.rows}) == 3

    # A subscriber with nothing but these two leaves can follow the store.
    adapters = jr.split_lora_params(run.rollout.model)
    assert list(adapters["layers"][0]["attn"]) == ["q_proj"]
    pulled = jr.Subscriber("store").pull(
        jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), adapters)
    )
    assert jr.digest(pulled) == jr.digest(adapters)
    assert pulled["layers"][0]["attn"]["q_proj"]["lora"]["lora_b"].any()

    trained = leaves(run.trainer.model)
    start = random_decoder(run.trainer.model.config, mesh_of(data=2))
    for path, values in leaves(start).items():
        np.testing.assert_array_equal(trained[path], values.astype("bfloat16"))


@pytest.mark.large
def test_folded_adapters_feed_a_quantized_rollout(optimized, run_here):
    # Optimized, since fusing the export's arithmetic is what could change a bit.
    run = run_here(
        **SMALLEST,
        steps=2,
        training={"learning_rate": 0.05},
        lora={"rank": 4, "alpha": 8, "pattern": "down_proj", "send": "folded"},
        quantize={"method": "int8", "block_size": 8, "pattern": "(up|down)_proj"},
    )
    assert [row[-1] for row in run.rows] == ["agrees"] * 3
    served, trained = leaves(run.rollout.model), leaves(run.trainer.model)
    assert not any("lora" in path for path in served)

    at = "layers.0.mlp.down_proj"
    update = 2 * trained[f"{at}.lora.lora_a"] @ trained[f"{at}.lora.lora_b"]
    scales = served[f"{at}.kernel.block8_scales"].astype(np.float32).repeat(8, axis=0)
    kernel = served[f"{at}.kernel.int8_codes"].view(np.int8) * scales
    assert (abs(kernel - trained[f"{at}.kernel"] - update) <= 0.51 * scales).all()
    assert abs(update).max() > 10 * scales.max()


@pytest.mark.large
@pytest.mark.parametrize("lora", [{}, {"lora": {"rank": 2, "send": "folded"}}])
def test_a_fake_quantized_trainer_computes_with_the_rollouts_weights(optimized, run_here, lora):
    model = {"random": ONE_LAYER | {"num_local_experts": 4, "num_experts_per_tok": 2}}
    run = run_here(
        **SMALLEST | {"model": model},
        steps=2,
        training={"learning_rate": 0.05},
        **lora,
        quantize={"method": "nvfp4", "fake": True},
        refit={"dtype": "float32"},
    )
    assert [row[-1] for row in run.rows] == ["agrees"] * 3
    assert len({row[-2] for row in run.rows}) == 3
    trained, served = (side.model.layers[0].mlp.down_proj for side in (run.trainer, run.rollout))
    np.testing.assert_array_equal(trained.kernel[...], served.kernel[...])
    assert "kernel.nvfp4_codes" in leaves(served) and "kernel" in leaves(trained)


@pytest.mark.large
def test_adapters_on_a_quantized_mixture_of_experts(run_here):
    model = {"random": ONE_LAYER | {"num_local_experts": 4, "num_experts_per_tok": 2}}
    lora, quantize = {"rank": 2, "pattern": "down_proj"}, {"method": "nf4", "pattern": "down_proj"}
    run = run_here(**SMALLEST | {"model": model}, steps=1, lora=lora, quantize=quantize)
    assert [row[-1] for row in run.rows] == ["agrees"] * 2
    served, trained = leaves(run.rollout.model), leaves(run.trainer.model)
    codes = "layers.0.mlp.down_proj.kernel.nf4_codes"
    np.testing.assert_array_equal(trained[codes], served[codes])
    assert served["layers.0.mlp.down_proj.lora.lora_b"].any()


@pytest.mark.parametrize("section", [{"lora": {"rank": 2}}, {"quantize": {"method": "int8"}}])
def test_a_pattern_that_matches_no_layer_stops_the_run(run_here, section):
    changes = {name: keys | {"pattern": "query"} for name, keys in section.items()}
    with pytest.raises(jr.RefitError, match="query"):
        run_here(**SMALLEST, **changes)
