import jax
import jax.numpy as jnp
import pytest
from flax import nnx

import jaxrefit as jr
from tests.checkpoint.states import assert_same_state
from tests.compiling import cheap_module  # noqa: F401
from tests.support import assert_same_bits, mesh


def operated_on(seed):
    rngs = nnx.Rngs(seed)
    rows = {"out_sharding": ("x", None)}
    model = nnx.Sequential(*(nnx.Linear(16, 16, rngs=rngs, kernel_metadata=rows) for _ in range(3)))
    model = jr.quantize_linear_layers(model, method="nf4", block_size=8, quantization_pattern="0")
    model = jr.sparsify_layers(model, n_m=(2, 4), pattern="1")
    return jr.apply_lora_to_layers(
        model, lora_rank=2, lora_pattern="[02]", lora_dropout=0.1, rngs=rngs
    )


def test_lora_quantized_and_sparse_layers_come_back_whole_on_another_mesh(tmp_path):
    with jax.set_mesh(mesh((8,), jax.sharding.AxisType.Auto)):
        model = operated_on(0)
        jr.save_checkpoint(tmp_path, model)
    saved = nnx.state(model)
    assert_same_state(jr.load_checkpoint(tmp_path), nnx.to_pure_dict(saved))
    with jax.set_mesh(mesh((2,), jax.sharding.AxisType.Auto)):
        loaded = jr.load_checkpoint(tmp_path, nnx.eval_shape(lambda: operated_on(1)))
        assert_same_state(nnx.state(loaded), saved)
        assert loaded(jnp.eye(16)).sharding.num_devices == 2


@pytest.mark.parametrize("kind", ["bcoo", "bcsr", "coo", "csr"])
def test_sparse_arrays_come_back_as_the_targets_kind(kind, tmp_path):
    dense = jnp.diag(jnp.arange(1.0, 17))
    state = jr.apply_sparsity_to_params({"w": dense}, kind)
    jr.save_checkpoint(tmp_path, state)
    loaded = jr.load_checkpoint(tmp_path, jax.eval_shape(lambda: state))
    assert type(loaded["w"]) is type(state["w"])
    assert_same_bits(loaded["w"].todense(), dense)
