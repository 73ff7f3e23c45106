"""Changed layers among code that was written for plain ones."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import PartitionSpec as P

import jaxrefit as jr
from tests.compiling import (
    cheap_module,  # noqa: F401
    quickly,
)
from tests.infra.zoo import arrays, linear, normal, trained
from tests.support import assert_same_bits, mesh

X, W = normal(4, 8, seed=1), normal(8, 8)
lora = functools.partial(jr.apply_lora_to_layers, lora_rank=2)
sparse = functools.partial(jr.sparsify_layers, n_m=(2, 4))


@pytest.mark.parametrize("surgery", [lambda m: trained(lora(m)), sparse, jr.apply_fp8_dot_general])
def test_gradients_pass_a_partial_shard_map_and_a_vmap_over_a_sharded_batch(surgery):
    def call(model, x):
        return model(x)

    def gradients(model, x):
        by_shard = jax.shard_map(call, in_specs=(P(), P("x")), out_specs=P("x"), axis_names={"x"})
        ways = call, by_shard, jax.vmap(call, (None, 0))
        return [nnx.grad(lambda m, way=way: way(m, x).sum())(model) for way in ways]

    with jax.set_mesh(mesh((2, 2))):
        model = surgery(linear(W, kernel_metadata={"out_sharding": (None, "y")}))
        x = jax.device_put(np.tile(X[0], (4, 1)), P("x"))  # Equal rows have equal fp8 scales.
        expected, *others = map(arrays, quickly(gradients, model, x))
    for found, (path, gradient) in itertools.product(others, expected.items()):
        value = np.asarray(found[path])
        if path.endswith("fp8_amax"):  # The sum over the calls, whose number it ends in.
            value = value / value[:, -1:]
        np.testing.assert_allclose(value, gradient, atol=1e-5)


@pytest.mark.parametrize("surgery", [lora, jr.quantize_linear_layers, sparse])
def test_a_layer_may_use_its_weight_without_indexing_it(surgery):
    class Direct(nnx.Linear):
        def __call__(self, x):
            w = self.kernel
            products = x @ w, w @ x.T, jnp.einsum("bi,io->bo", x, w), jnp.dot(x, w)
            methods = w.astype(jnp.float16), w.reshape(-1), w.transpose(1, 0)
            return products, methods, (w * 2, 2 * w, 1 - w, w + w, w / w.size, -(w**2), -w)

    model = surgery(Direct(8, 8, kernel_init=lambda *_: jnp.asarray(W), rngs=nnx.Rngs(0)))
    plain = Direct(8, 8, kernel_init=lambda *_: np.asarray(model.kernel), rngs=nnx.Rngs(0))
    found, expected = (quickly(lambda m, x: m(x), layer, X) for layer in (model, plain))
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), found, expected)


def test_set_attributes_does_not_reach_a_compressed_weight():
    model = jr.quantize_linear_layers(linear(W))
    expected = model.kernel[...]
    model.set_attributes(dtype=jnp.bfloat16, block_size=2, axis=0, raise_if_not_found=False)
    assert jax.eval_shape(lambda: model(X)).dtype == jnp.bfloat16
    assert_same_bits(jr.dequantize_linear_layers(model).kernel[...], expected)
    assert jr.storage_report(model).dense_bytes == W.nbytes


@pytest.mark.parametrize("wrapper", [nnx.WeightNorm, nnx.SpectralNorm])
def test_a_layer_that_flax_normalizes_is_refused(wrapper):
    model = nnx.eval_shape(lambda: nnx.Dict(a=wrapper(linear(W), rngs=nnx.Rngs(0)), b=linear(W)))
    for surgery in (lora, jr.quantize_linear_layers, sparse, jr.apply_fp8_dot_general):
        with pytest.raises(jr.RefitError, match=rf"a\.layer_instance: .* {wrapper.__name__}"):
            surgery(model)
    assert list(jr.split_lora_params(lora(model, lora_pattern="b"))) == ["b"]


@pytest.mark.parametrize(
    ("key", "names", "of_a", "of_b"),
    [
        ("optimizer_sharding", ("x",), ("x", None), (None, None)),
        ("optimizer_sharding", P(None, "x"), P(None, None), P(None, "x")),
        ("axes", (("data", "fsdp"), "mlp"), (("data", "fsdp"), None), (None, "mlp")),
    ],
)
def test_other_metadata_that_names_axes_follows_them(key, names, of_a, of_b):
    adapter = lora(linear(W, kernel_metadata={key: names})).lora
    assert (adapter.lora_a.get_metadata(key), adapter.lora_b.get_metadata(key)) == (of_a, of_b)


def test_every_order_of_the_surgeries_gives_one_model():
    model = nnx.eval_shape(lambda: nnx.Sequential(nnx.Sequential(linear(W), linear(W))))
    surgeries = lora, jr.quantize_linear_layers, jr.apply_fp8_dot_general, jr.remat_layers
    first, *others = (
        nnx.graphdef(functools.reduce(lambda model, surgery: surgery(model), order, model))
        for order in itertools.permutations(surgeries)
    )
    assert all(other == first for other in others)
