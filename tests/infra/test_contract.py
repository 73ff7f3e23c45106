"""What every surgery promises."""

import functools

import flax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxrefit as jr
from tests.compiling import (
    cheap_module,  # noqa: F401
    quick_jit,
    quickly,
)
from tests.infra.zoo import (
    TOKENS,
    Zoo,
    arrays,
    linear,
    logits_of,
    normal,
    relative_error,
    spec_of,
    trained,
)
from tests.support import assert_same_bits, mesh


def same(model):
    return model


def lora(model, **options):
    return jr.apply_lora_to_layers(model, lora_rank=4, lora_pattern=".", **options)


def quantized(model, **options):
    return jr.quantize_linear_layers(
        model, method="int4", block_size=8, quantization_pattern=".", **options
    )


def sparse(model, **options):
    return jr.sparsify_layers(model, n_m=(2, 4), **options)


def merge(model, **options):
    return jr.merge_lora_params(model, jr.split_lora_params(model), **options)


FLAX = "heads|mix|stack|shared"
# What to do first, the surgery, and how far it may move the logits.
SURGERIES = {
    "lora": (same, lora, 1e-6),
    "qdora": (quantized, functools.partial(lora, use_dora=True), 1e-6),
    "merge": (lora, merge, 1e-6),
    "fold": (functools.partial(lora, use_dora=True), jr.fold_lora, 1e-6),
    "quantize": (same, quantized, 0.5),
    "dequantize": (quantized, jr.dequantize_linear_layers, 1e-5),
    "sparsify": (same, sparse, 0.9),
    "densify": (sparse, jr.densify_layers, 1e-5),
    "convert": (
        same,
        functools.partial(jr.apply_quantized_dot_general, bits=8, mode="convert", pattern=FLAX),
        0.1,
    ),
    "fp8": (same, functools.partial(jr.apply_fp8_dot_general, pattern=FLAX), 0.3),
    "remat": (lora, functools.partial(jr.remat_layers, pattern=FLAX), 1e-6),
}
every_surgery = pytest.mark.parametrize(
    ("prepare", "surgery", "tolerance"), SURGERIES.values(), ids=SURGERIES
)


def layout(model):
    def spec(variable):
        """In Flax 0.12.4, ``eval_shape`` gives no sharding to what is replicated by default."""
        if flax.__version__ == "0.12.4" and variable.sharding is None:
            return (None,) * variable.ndim
        return spec_of(variable)

    state = nnx.to_flat_state(nnx.state(model))
    return {
        path: (type(v), v.shape, v.dtype, spec(v), v.get_metadata("out_sharding", None))
        for path, v in state
    }


@functools.cache
def zoo_on(axis_type):
    with jax.set_mesh(mesh((2, 2), axis_type)):
        return Zoo(sharded=True)


@functools.cache
def logits_before(prepare):
    """A fresh adapter changes none, and nor does the type of the mesh's axes."""
    if prepare not in (same, quantized, sparse):
        return logits_before(same)
    with jax.set_mesh(mesh((2, 2))):
        return np.asarray(logits_of(prepare(zoo_on(AxisType.Explicit))))


@pytest.mark.parametrize(
    ("name", "axis_type"),
    [
        *((name, AxisType.Explicit) for name in SURGERIES),
        *((name, AxisType.Auto) for name in ("qdora", "sparsify")),
    ],
)
def test_it_keeps_shardings_and_ties_and_runs_under_jit_scan_and_grad(name, axis_type):
    prepare, surgery, tolerance = SURGERIES[name]
    model = prepare(zoo_on(axis_type))
    result = surgery(model)  # With no mesh in scope.

    assert result.shared is result.shared_again
    assert isinstance(result.heads, nnx.LinearGeneral)
    for path, variable in nnx.to_flat_state(nnx.state(result.stack)):
        if path[-1] == "kernel" or str(path[-1]).endswith(("codes", "values")):
            assert spec_of(variable) == variable.out_sharding == (None, "x", "y")

    def loss(model):
        logits = model(TOKENS)
        return (logits**2).mean(), logits

    with jax.set_mesh(mesh((2, 2), axis_type)):
        gradients, logits = quickly(nnx.grad(loss, has_aux=True), result)
    assert relative_error(logits, logits_before(prepare)) <= tolerance
    leaves = [np.asarray(x) for x in jax.tree.leaves(gradients)]
    assert all(np.isfinite(x).all() for x in leaves) and any(x.any() for x in leaves)


@every_surgery
def test_the_input_is_unchanged_and_shares_its_arrays_unless_copied(prepare, surgery, tolerance):
    model = prepare(zoo_on(AxisType.Explicit))
    graph, before = nnx.graphdef(model), arrays(model)
    shared, copied = surgery(model), surgery(model, copy=True)

    assert nnx.graphdef(model) == graph
    assert all(array is before[path] for path, array in arrays(model).items())
    assert arrays(shared)["norm.scale"] is before["norm.scale"]
    assert shared.norm.scale is not model.norm.scale
    assert nnx.graphdef(shared) == nnx.graphdef(copied)  # So they share compiled programs.
    assert_same_bits(arrays(copied), arrays(shared))
    for array in arrays(copied).values():
        array.delete()
    assert not any(array.is_deleted() for array in before.values())


@every_surgery
def test_an_abstract_model_gets_the_same_layout(prepare, surgery, tolerance):
    with jax.set_mesh(mesh((2, 2))):
        shapes = surgery(prepare(nnx.eval_shape(lambda: Zoo(sharded=True))))
    assert all(isinstance(x, jax.ShapeDtypeStruct) for x in arrays(shapes).values())
    assert layout(shapes) == layout(surgery(prepare(zoo_on(AxisType.Explicit))))


@every_surgery
def test_a_delta_carries_one_result_to_another(prepare, surgery, tolerance):
    def operated(seed):
        # At the adapters' rank, the kernel and both factors share the delta's programs.
        return surgery(prepare(nnx.Dict(shared=linear(normal(4, 4, seed=seed)))))

    old, new = operated(0), operated(1)
    assert jr.digest(old) != jr.digest(new)
    assert_same_bits(arrays(jr.apply_delta(old, jr.encode_delta(old, new))), arrays(new))


@pytest.mark.parametrize(
    "there_and_back",
    [
        lambda model: jr.fold_lora(lora(model)),
        lambda model: jr.dequantize_linear_layers(quantized(model)),
        lambda model: jr.densify_layers(jr.sparsify_layers(model, sparsity=0.8)),
    ],
)
def test_the_way_back_gives_the_original_structure(there_and_back):
    model = zoo_on(AxisType.Explicit)
    result = there_and_back(model)
    assert layout(result) == layout(model)
    assert jax.tree.structure(result) == jax.tree.structure(model)


def test_an_axis_that_does_not_divide_is_replicated():
    with jax.set_mesh(mesh((8,))):
        layer = linear(normal(576, 8), kernel_metadata={"out_sharding": ("x",)})
        kernel = jr.quantize_linear_layers(layer, block_size=64).kernel
        assert spec_of(kernel.int8_codes) == spec_of(kernel[...]) == ("x", None)
    assert kernel.block64_scales.shape == (9, 8)
    assert spec_of(kernel.block64_scales) == kernel.block64_scales.out_sharding == (None, None)


def test_adapters_are_sharded_and_named_like_their_weight():
    adapter = lora(zoo_on(AxisType.Explicit), use_dora=True).heads.lora
    for variable, spec in [
        (adapter.lora_a, ("x", None)),
        (adapter.lora_b, (None, "y", None)),
        (adapter.magnitude_offset, ("y", None)),
    ]:
        assert spec_of(variable) == variable.out_sharding == spec


def test_a_surgery_inside_vmap_gives_a_stack_that_can_be_undone():
    @nnx.vmap
    def make(key):
        layer = nnx.Linear(24, 8, rngs=(rngs := nnx.Rngs(key)))
        quantized = jr.quantize_linear_layers(layer)
        return layer, jr.apply_lora_to_layers(quantized, lora_rank=2, rngs=rngs)

    plain, stack = quick_jit(lambda: make(jax.random.split(jax.random.key(0), 3)))()
    assert (stack.lora.lora_a[0] != stack.lora.lora_a[1]).all()
    assert 0 < relative_error(jr.fold_lora(stack).kernel[...], plain.kernel[...]) < 0.01


def test_remat_and_lora_commute():
    model = nnx.Sequential(nnx.Linear(3, 4, rngs=nnx.Rngs(0)))
    first = trained(lora(jr.remat_layers(model, pattern="0")))
    second = jr.remat_layers(trained(lora(model)), pattern="0")
    assert type(first.layers[0]) is type(second.layers[0])
    assert_same_bits(first(jnp.ones(3)), second(jnp.ones(3)))
    assert relative_error(jr.fold_lora(first)(jnp.ones(3)), first(jnp.ones(3))) < 1e-6
