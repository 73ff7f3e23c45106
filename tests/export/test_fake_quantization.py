import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxrefit as jr
from jaxrefit import export as ex
from jaxrefit.checkpoint import HFTensor
from tests.compiling import cheaply, quickly
from tests.export.checkpoints import decoded, dequantized, large, write_checkpoint
from tests.infra.zoo import (
    TOKENS,
    Moe,
    Zoo,
    arrays,
    linear,
    logits_of,
    normal,
    relative_error,
    spec_of,
    trained,
)
from tests.support import assert_same_bits, mesh, sharding

KERNEL, X = normal(70, 6), normal(3, 70, seed=1)


@pytest.mark.parametrize(
    "method", ["int8", "mxfp8", "nvfp4", *large("int4", "nf4", "fp8", "mxfp4")]
)
def test_the_forward_pass_has_the_exported_weight_and_the_gradient_goes_straight_through(method):
    layer = jr.fake_quantize_layers(linear(KERNEL), method=method)
    assert_same_bits(arrays(layer), {"kernel": KERNEL})

    @nnx.jit
    def step(layer):
        return layer.kernel[...], nnx.grad(lambda layer: layer(X).sum())(layer)

    kernel, gradients = step(layer)
    assert_same_bits(kernel, ex.quantize(method=method)(layer).kernel[...])
    assert 0 < relative_error(kernel, KERNEL) < 0.15
    np.testing.assert_allclose(gradients["kernel"][...], X.T @ np.ones((3, 6)), atol=1e-6)


@pytest.mark.large
@cheaply()
def test_every_kind_of_layer_computes_as_its_quantized_form_on_a_mesh():
    options = {"method": "nvfp4", "block_size": 4, "quantization_pattern": "."}
    with jax.set_mesh(mesh((2, 2), AxisType.Explicit)):
        model = Zoo(sharded=True)
        fake = jr.remat_layers(jr.fake_quantize_layers(model, **options), pattern=".")
        served = jr.quantize_linear_layers(model, **options)

        def loss(model):
            logits = model(TOKENS)
            return (logits**2).mean(), logits

        gradients, logits = quickly(nnx.grad(loss, has_aux=True), fake)
        assert relative_error(logits, logits_of(served)) < 1e-6
        shapes = nnx.eval_shape(lambda: Zoo(sharded=True))
        assert jr.fake_quantize_layers(shapes, **options).stack.kernel[...].shape == (3, 24, 24)
    assert all(np.asarray(x).any() for x in jax.tree.leaves(gradients))
    assert served.stack.kernel.nvfp4_global_scale.shape == (3, 1, 1)
    assert served.experts.w.nvfp4_global_scale.shape == (2, 1, 1)


@cheaply()
def test_layers_that_are_stacked_on_axis_1_round_as_their_quantized_form():
    layer = linear(KERNEL)
    layer.kernel = nnx.Param(jnp.stack([KERNEL, 9 * KERNEL], 1), param_scan_axis=1)
    fake = jr.fake_quantize_layers(layer, method="nvfp4")
    expected = jr.quantize_linear_layers(layer, method="nvfp4").kernel[...]
    assert_same_bits(fake.kernel[...], expected)
    assert_same_bits(jax.tree.map(lambda x: x[:, 1], fake).kernel[...], expected[:, 1])


@pytest.mark.parametrize("fake_first", [False, True])
@cheaply()
def test_adapters_are_folded_before_the_rounding_and_only_they_train(fake_first):
    def lora(model):
        return trained(jr.apply_lora_to_layers(model, lora_rank=2))

    def fake(model):
        return jr.fake_quantize_layers(model, method="mxfp4", quantization_pattern="proj|gate")

    base = nnx.Dict(proj=linear(KERNEL), moe=Moe())
    model = lora(fake(base)) if fake_first else fake(lora(base))
    quantize = ex.quantize(method="mxfp4", quantization_pattern="proj|gate")
    served = ex.chain(ex.fold_lora(), quantize)(model)
    assert_same_bits(model.proj.kernel[...], served.proj.kernel[...])
    assert type(served.proj) is nnx.Linear and type(served.moe) is Moe

    def loss(model):
        return model.moe(model.proj(X)).sum()

    value, gradients = quickly(nnx.value_and_grad(loss), model)
    np.testing.assert_allclose(value, quickly(loss, served), rtol=1e-5)
    for path, gradient in nnx.to_flat_state(gradients):
        assert gradient[...].any() == isinstance(gradient, nnx.LoRAParam), path


@cheaply()
def test_the_floats_keep_small_updates_and_come_back_when_it_is_taken_off():
    model = nnx.Dict(proj=linear(KERNEL), twin=linear(KERNEL))
    model.twin.kernel = model.proj.kernel
    model = jr.fake_quantize_layers(model, method="mxfp4", quantization_pattern="proj")
    before = model.twin.kernel[...]
    assert relative_error(before, KERNEL) > 0.05  # A tied weight is rounded for all its uses.
    optimizer = nnx.Optimizer(model, optax.sgd(1e-6), wrt=nnx.Param)
    optimizer.update(model, jax.tree.map(jnp.ones_like, nnx.state(model)))
    assert_same_bits(model.proj.kernel[...], before)
    plain = jr.fake_quantize_layers(model, method=None)
    assert type(plain.twin) is nnx.Linear
    assert_same_bits(plain.twin.kernel[...], KERNEL - np.float32(1e-6))

    with pytest.raises(jr.InputError, match="cannot be changed in place"):
        model.proj.kernel[...] *= 2
    for call, message in [
        (lambda: jr.sparsify_layers(model, n_m=(2, 4)), "found a fake-quantized one"),
        (lambda: jr.fake_quantize_layers(jr.quantize_linear_layers(plain)), "already int8"),
        (lambda: jr.fake_quantize_layers(plain, like="x", method="fp8"), "sets the format"),
        (lambda: jr.fake_quantize_layers(plain, names={}), "expected like="),
    ]:
        with pytest.raises(jr.InputError, match=message):
            call()


def moved(floats):
    """Some blocks outgrow their scales, and most do not."""
    return {k: x + 0.05 * x.std() * normal(*x.shape) ** 3 for k, x in floats.items()}


def served_floats(directory, floats):
    tensors = jax.jit(ex.quantize_like(directory))(floats)
    return decoded(directory / "served", tensors, like=directory)


@pytest.mark.parametrize("kind", ["fp8", *large("int4", "nvfp4")])
def test_a_scanned_and_fused_kernel_follows_a_checkpoint(tmp_path, kind):
    def name(layer, part):
        return f"layers.{layer}.{part}_proj.weight"

    heads = {"q": np.s_[:4], "k": np.s_[4:]}
    write_checkpoint(tmp_path, kind, {name(n, x): (32, 48) for n in range(2) for x in heads})
    floats = moved(dequantized(tmp_path))

    def kernel(floats):  # (inputs, layers, heads, head size)
        layers = [np.concatenate([floats[name(n, x)] for x in heads]) for n in range(2)]
        return np.stack(layers).transpose(2, 0, 1).reshape(48, 2, 8, 8)

    layer = nnx.LinearGeneral(48, (8, 8), use_bias=False, rngs=nnx.Rngs(0))
    layer.kernel = nnx.Param(jnp.asarray(kernel(floats)), param_scan_axis=1)
    tensors = [
        HFTensor(name(n, x), transpose=True, reshape=(48, -1), leaf_index=np.s_[:, n, own])
        for n in range(2)
        for x, own in heads.items()
    ]
    fake = jr.fake_quantize_layers(layer, like=tmp_path, names={"kernel": tensors})

    @nnx.scan(in_axes=nnx.StateAxes({nnx.Param: 1, ...: 0}), out_axes=1)
    def read(layer):
        return layer.kernel[...]

    expected = kernel(served_floats(tmp_path, floats))
    # The blocks' scales are e4m3, which loses bits near zero when a global scale has to move.
    np.testing.assert_allclose(read(fake), expected, rtol=0, atol=1e-6 * (kind == "nvfp4"))
    with pytest.raises(jr.MismatchError, match=r"layers\.0\.k_proj\.weight: no layer takes it"):
        jr.fake_quantize_layers(layer, like=tmp_path)


def test_interleaved_experts_follow_gpt_oss_and_a_cut_within_a_block_is_refused(tmp_path):
    name = "experts.gate_up_proj"
    write_checkpoint(tmp_path, "mxfp4", {name: (2, 64, 8)})
    floats = moved(dequantized(tmp_path))
    model = Moe()
    model.gate = nnx.Param(jnp.asarray(floats[name][..., ::2]))
    model.up = nnx.Param(jnp.asarray(floats[name][..., 1::2]))
    names = {
        "gate": HFTensor(name, tensor_index=np.s_[..., ::2]),
        "up": HFTensor(name, tensor_index=np.s_[..., 1::2]),
    }
    fake = jr.fake_quantize_layers(model, like=tmp_path, names=names)
    assert_same_bits(fake.up[...], served_floats(tmp_path, floats)[name][..., 1::2])
    assert_same_bits(fake.down[...], model.down[...])

    model.up = nnx.Param(jnp.zeros((2, 40, 4)))
    names["up"] = HFTensor(name, tensor_index=np.s_[:, :40, 1::2])
    with pytest.raises(jr.MismatchError, match="expected whole blocks of 32"):
        jr.fake_quantize_layers(model, like=tmp_path, names=names)


@cheaply()
def test_held_scales_are_sharded_do_not_train_and_stay_out_of_the_export(tmp_path):
    tensors = write_checkpoint(tmp_path, "fp8", {"attn.q_proj.weight": (32, 16)})
    floats = dequantized(tmp_path)
    layers = {name.split(".")[1]: linear(x.T) for name, x in floats.items()}
    layers["q_proj"] = jax.device_put(layers["q_proj"], sharding((2,), None, "x"))
    model = jr.fake_quantize_layers(
        nnx.Dict(attn=nnx.Dict(layers)),
        like=tmp_path,
        names=lambda path: HFTensor(path.replace("kernel", "weight"), transpose=True),
    )
    layer = model.attn.q_proj
    assert spec_of(layer.kernel_rounding.held_block_scales[...]) == ("x", None)
    with jax.set_mesh(mesh((2,))):
        gradients = quickly(nnx.grad(lambda layer: layer.kernel[...].sum()), layer)
    assert_same_bits(jax.tree.leaves(gradients), [np.ones((16, 32), np.float32)])
    to_hf = ex.chain(ex.transpose("*.kernel"), ex.rename({"*.kernel": "*.weight"}))
    found = ex.chain(to_hf, ex.quantize_like(tmp_path), ex.conform(tensors))(model)
    assert_same_bits(found, tensors)
