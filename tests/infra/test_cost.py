import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax
from jax.experimental import pallas, sparse
from jax.extend.core import Primitive
from jax.sharding import AxisType, PartitionSpec

import jaxrefit as jr
from jaxrefit.infra.cost import TraceResult, compare_remat_policies, layer_costs, trace
from jaxrefit.infra.remat import remat_layers
from jaxrefit.recipes.decoder import Decoder, DecoderConfig
from tests.support import compilations, mesh, sharding


def array(*shape, dtype=jnp.float32, placement=None):
    return jax.ShapeDtypeStruct(shape, dtype, sharding=placement)


SQUARE = array(16, 16)
PRODUCT = 2 * 16**3


def square(x):
    return x @ x


class Block(nnx.Module):
    def __init__(self, rngs, width=128):
        self.up = nnx.Linear(width, 4 * width, rngs=rngs)
        self.down = nnx.Linear(4 * width, width, rngs=rngs)

    def __call__(self, x):
        return x + self.down(nnx.relu(self.up(x)))


class Unrolled(nnx.Module):
    def __init__(self, rngs, depth=12, width=128):
        self.layers = nnx.List(Block(rngs, width) for _ in range(depth))

    def __call__(self, x):
        for layer in self.layers:
            x = layer(x)
        return x


class Scanned(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 12))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)


def abstract(cls, **options):
    return nnx.eval_shape(lambda: cls(rngs=nnx.Rngs(0), **options))


def gradient(model, x):
    return nnx.grad(lambda model, x: (model(x) ** 2).sum(), argnums=(0, 1))(model, x)


def test_a_scanned_stack_costs_what_the_unrolled_one_does():
    x, scanned, unrolled = array(32, 128), abstract(Scanned), abstract(Unrolled)
    by_hand = 12 * 2 * (2 * 32 * 128 * 512)
    with compilations() as compiled:
        assert trace(scanned, x).flops == trace(unrolled, x).flops
        assert trace(scanned, x).flops == pytest.approx(by_hand, rel=0.02)
        for model in (scanned, unrolled):
            assert trace(gradient, model, x).flops == pytest.approx(3 * by_hand, rel=0.02)
        # Remat runs `up` again. No gradient needs the result of `down`.
        again = trace(gradient, remat_layers(scanned), x)
        assert again.flops == pytest.approx(3.5 * by_hand, rel=0.02)
    assert not compiled
    assert trace(scanned, x).cost_analysis["flops"] < by_hand / 10


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (lambda a, b: jnp.einsum("bij,bjk->bik", a, b), (array(3, 40, 50), array(3, 50, 60))),
        (lambda a, b: lax.conv(a, b, (2, 1), "VALID"), (array(2, 3, 9, 9), array(5, 3, 3, 3))),
        (
            functools.partial(
                lax.conv_general_dilated,
                window_strides=(1,),
                padding="VALID",
                feature_group_count=4,
            ),
            (array(2, 8, 30), array(12, 2, 5)),
        ),
        (lambda a, b: (a * b + a).sum(), (array(100, 100), array(100, 100))),
    ],
    ids=["dot", "convolution", "grouped", "elementwise"],
)
def test_flops_and_bytes_agree_with_xla_where_there_is_no_loop(function, args):
    result, expected = trace(function, *args), jax.jit(function).lower(*args).cost_analysis()
    assert result.flops == pytest.approx(expected["flops"], rel=0.001)
    assert result.bytes_accessed == pytest.approx(expected["bytes accessed"], rel=0.001)


def with_jvp(x):
    function = jax.custom_jvp(square)
    function.defjvp(lambda primals, tangents: (function(*primals), tangents[0]))
    return function(x)


def with_vjp(x):
    function = jax.custom_vjp(square)
    function.defvjp(lambda x: (x, None), lambda _, g: (g,))
    return function(x)


def repeat(times, body):
    return lambda x: lax.fori_loop(0, times, lambda _, x: body(x), x)


def counted_loop(x):
    return lax.while_loop(lambda c: c[1] <= 9, lambda c: (square(c[0]), c[1] + 2), (x, 1))[0]


def kernel_on_a_grid(x):
    def kernel(source, target):
        target[...] = square(source[...])

    return pallas.pallas_call(kernel, out_shape=SQUARE, grid=(3,), interpret=True)(x)


@pytest.mark.parametrize(
    ("function", "products"),
    [
        (jax.jit(square), 1),
        (jax.checkpoint(square), 1),
        (with_jvp, 1),
        (with_vjp, 1),
        (repeat(3, repeat(5, jax.jit(square))), 15),
        (counted_loop, 5),
        (lambda x: lax.cond(x[0, 0] > 0, square, repeat(4, square), x), 4),
        (lambda x: (square(x), square(x + 1))[0], 1),
        (kernel_on_a_grid, 3),
    ],
    ids=["jit", "remat", "jvp", "vjp", "nested", "while", "cond", "dead", "pallas"],
)
def test_control_flow_is_multiplied_out(function, products):
    result = trace(function, SQUARE)
    assert result.flops == pytest.approx(products * PRODUCT, rel=0.005)
    assert result.uncounted == ()


def test_ragged_and_sparse_products_count_only_what_they_multiply():
    x, experts, sizes = array(64, 16), array(8, 16, 32), array(8, dtype=jnp.int32)
    forward = 2 * 64 * 16 * 32
    assert trace(lax.ragged_dot, x, experts, sizes).flops == forward
    backward = jax.grad(lambda *args: lax.ragged_dot(*args).sum(), argnums=(0, 1))
    assert trace(backward, x, experts, sizes).flops == pytest.approx(2 * forward, rel=0.02)

    def product(values, indices, x):
        return sparse.BCOO((values, indices), shape=(100, 64)) @ x

    assert trace(product, array(10), array(10, 2, dtype=jnp.int32), x).flops == 2 * 10 * 16


@pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto])
def test_flops_are_for_all_devices_and_memory_is_for_one(axis_type):
    rows = PartitionSpec("x")
    x = array(64, 16, placement=sharding((4, 2), "x", axis_type=axis_type))
    with jax.set_mesh(mesh((4, 2), axis_type)):
        result = trace(jnp.dot, x, SQUARE)
        mapped = jax.shard_map(square, in_specs=rows, out_specs=rows, axis_names={"x"})
        assert trace(mapped, x).flops == result.flops == 4 * PRODUCT
    assert result.cost_analysis["flops"] == PRODUCT
    assert result.peak_memory == 3 * 16 * 16 * 4


def test_an_abstract_sharded_model_can_be_compiled_after_its_mesh_is_left():
    with jax.set_mesh(mesh((4, 2))):
        split = {"out_sharding": (None, "y")}
        model = abstract(
            nnx.Linear, in_features=16, out_features=32, use_bias=False, kernel_metadata=split
        )
        result = trace(model, SQUARE)
    assert result.peak_memory == 3 * 16 * 16 * 4


def test_what_cannot_be_counted_is_named():
    mystery = Primitive("mystery")
    mystery.def_abstract_eval(lambda x: x)

    def function(x):
        x = lax.while_loop(lambda x: x[0, 0] < 9, square, mystery.bind(x))
        return jax.pure_callback(np.sin, SQUARE, x)

    result = trace(function, SQUARE)
    assert result.uncounted == ("mystery", "pure_callback", "while")
    assert result.flops == PRODUCT + 1


def test_counting_survives_unusual_primitives_and_types():
    def function(x):
        key, other = jax.random.split(jax.random.key(0))
        ref = jax.new_ref(x)
        ref[0] += 1
        jax.debug.print("{}", x)
        pooled = jax.grad(lambda x: nnx.max_pool(x[..., None], (2, 2)).sum())(x)
        return (
            (ref[...], pooled, other, jax.random.gamma(key, x), lax.create_token()),
            (jnp.linalg.svd(x), jnp.linalg.solve(x, x), jnp.fft.rfft2(x), jnp.argsort(x)),
            (x.at[jnp.arange(2)].max(1), lax.top_k(x, 2), x.astype(jnp.int4), x[:0].sum()),
        )

    result = trace(function, SQUARE)
    assert result.flops > 0 and "svd" in result.uncounted


def test_peak_memory_counts_donation_and_writes_to_variables():
    def update(model):
        model.kernel[...] += 1

    model, size = abstract(nnx.Linear, in_features=64, out_features=64, use_bias=False), 64 * 64 * 4
    result = trace(update, model)
    assert (result.flops, result.peak_memory) == (64 * 64, 2 * size)
    assert trace(nnx.jit(update, donate_argnums=0), model).peak_memory == size
    assert isinstance(model.kernel.get_raw_value(), jax.ShapeDtypeStruct)


def test_flags_stay_python_values_and_state_is_left_alone():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    assert trace(dropout, SQUARE, deterministic=True).flops == 0
    assert trace(functools.partial(dropout.__call__, deterministic=False), SQUARE).flops > 256
    assert dropout.rngs.count[...] == 0


def test_a_result_from_each_stage_of_jit():
    staged = jax.jit(square).trace(SQUARE)
    for stage in (staged, staged.lower(), staged.lower().compile()):
        result = TraceResult(stage)
        assert (result.flops, result.peak_memory) == (PRODUCT, 2 * 1024)
    assert str(result).splitlines()[0].split() == ["flops", "8,192"]
    assert trace(lambda x: x, SQUARE).cost_analysis["flops"] == 0


def test_each_layer_of_a_tied_decoder():
    config = DecoderConfig(
        vocab_size=100,
        hidden_size=16,
        intermediate_size=48,
        num_hidden_layers=2,
        num_attention_heads=2,
        num_key_value_heads=1,
        head_dim=8,
        tie_word_embeddings=True,
    )
    model, tokens = abstract(Decoder, config=config), array(2, 5, dtype=jnp.int32)
    before = nnx.graphdef(model)
    costs = layer_costs(model, tokens)
    assert costs["layers.1.mlp.up_proj"].flops == 2 * 10 * 16 * 48
    assert costs["layers.1.mlp"].weight_bytes == 3 * 16 * 48 * 4
    assert costs["layers"].flops == 2 * costs["layers.0"].flops
    head = costs["embed"].flops - layer_costs(model.features, tokens)["embed"].flops
    assert head == 2 * 10 * 16 * 100
    whole = trace(model, tokens)
    assert (costs.total.flops, costs.total.bytes_accessed) == (whole.flops, whole.bytes_accessed)
    assert list(costs.select(depth=1)) == ["embed", "layers", "norm"]
    table = str(costs.select("mlp$")).splitlines()
    assert [row.split()[0] for row in table] == ["layer", "layers.0.mlp", "layers.1.mlp", "total"]
    assert nnx.graphdef(model) == before


def test_a_layer_is_charged_for_its_passes_its_gradient_and_its_recomputation():
    x, model, forward = array(32, 128), abstract(Scanned), 12 * 2 * 32 * 128 * 512
    assert layer_costs(model, x)["layers.up"].flops == pytest.approx(forward, rel=0.01)
    costs = layer_costs(gradient, remat_layers(model), x)
    assert costs["layers.up"].flops == pytest.approx(4 * forward, rel=0.01)
    assert costs["layers.down"].flops == pytest.approx(3 * forward, rel=0.01)


def test_layers_that_share_a_jitted_function_are_told_apart():
    class Jitted(Unrolled):
        def __call__(self, x):
            run = nnx.jit(lambda layer, x: layer(x))
            for layer in (*self.layers, self.layers[10]):
                x = run(layer, x)
            return x

    costs = layer_costs(abstract(Jitted, depth=11), array(4, 128)).select(r"layers\.\d+$")
    assert [cost.flops / costs["layers.0"].flops for cost in costs.values()] == [1] * 10 + [2]


def test_the_cheapest_policy_that_fits_is_best():
    model, x = abstract(Scanned), array(4096, 128)
    options = {"policies": ["nothing_saveable", None], "verbose": False}
    report = compare_remat_policies(gradient, model, x, memory_budget=2**40, **options)
    plain, remat = report.results["none"], report.results["nothing_saveable"]
    assert plain.flops < remat.flops and remat.peak_memory < 0.5 * plain.peak_memory
    assert report.memory_budget == 2**40
    assert report.best == dataclasses.replace(report, memory_budget=None).best == "none"

    tight = dataclasses.replace(report, memory_budget=remat.peak_memory)
    assert tight.best == "nothing_saveable"
    assert [row.split()[-1] for row in str(tight).splitlines()] == ["fits", "no", "best"]
    hopeless = dataclasses.replace(report, memory_budget=1000)
    with pytest.raises(jr.RefitError, match=f"{remat.peak_memory:,} bytes that nothing_saveable"):
        _ = hopeless.best


def test_the_cpu_compiler_is_kept_from_undoing_remat():
    model, x = abstract(Unrolled, depth=3, width=8), array(4096, 8)
    plain, remat = trace(gradient, model, x), trace(gradient, remat_layers(model), x)
    assert remat.cost_analysis["flops"] == pytest.approx(remat.flops, rel=0.02)
    assert remat.peak_memory < plain.peak_memory


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: trace(3), "expected a function"),
        (lambda m: TraceResult(square), "use trace"),
        (lambda m: layer_costs(square, SQUARE), "expected an nnx.Module"),
        (lambda m: compare_remat_policies(gradient, m, memory_budget="8GB"), "number of bytes"),
        (lambda m: compare_remat_policies(gradient, m, memory_budget=0), "number of bytes"),
        (lambda m: compare_remat_policies(gradient, m, policies="none"), "expected a list"),
        (lambda m: compare_remat_policies(gradient, m, policies=["none", "x"]), "expected one of"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(jr.RefitError, match=message):
        call(abstract(Block))
