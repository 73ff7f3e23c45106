"""One contract for every caller that runs a function of the weights: it gives what jit gives."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, Mesh, NamedSharding

import jaxrefit as jr
from tests.support import BF16, abstract, assert_same_bits, on_device, sharding


def exporting(url, function):
    publisher = jr.Publisher(url, export=function)
    subscriber = jr.Subscriber(url)

    def refit(source, served):
        publisher.publish(source)
        return subscriber.pull(served, donate=False)  # The trainer's function may read `served`.

    return refit


def transforming(url, function):
    publisher = jr.Publisher(url)
    subscriber = jr.Subscriber(url, transform=function)

    def refit(source, served):
        publisher.publish(source)
        return subscriber.pull(served, donate=True)

    return refit


def copying(url, function):
    return lambda source, served: jr.copy_weights(source, served, export=function, donate=True)


@pytest.fixture(params=[exporting, transforming, copying])
def start(request, tmp_path):
    return lambda function: request.param(tmp_path, function)


def adds_in_place(w):
    kernel = jax.new_ref(w["kernel"])
    before = kernel[...]
    kernel[...] += w["a"] @ w["b"]
    return {"before": before, "after": kernel[...]}


def writes_in_a_loop_and_a_callee(w):
    kernel = jax.new_ref(w["kernel"])

    @jax.jit
    def set_row(ref, row):
        ref[row] = w["b"][0] + row

    jax.lax.fori_loop(0, 3, lambda row, _: set_row(kernel, row), None)
    return {"kernel": jax.freeze(kernel), "a": w["a"]}


def makes_constants(w):
    return {"a": w["a"], "also": w["a"], "ones": jnp.ones(3), "host": np.arange(3, dtype="i")}


@pytest.mark.parametrize(
    "function",
    [adds_in_place, jax.jit(adds_in_place), writes_in_a_loop_and_a_callee, makes_constants],
)
def test_the_results_are_those_of_jit_whichever_input_changes(start, function):
    source = {"kernel": jnp.zeros((4, 4)), "a": jnp.ones((4, 2)), "b": jnp.ones((2, 4))}
    refit = start(function)
    served = abstract(jax.jit(function)(source))
    for name in source:
        source[name] += 1
        served = refit(source, served)
        assert_same_bits(served, jax.jit(function)(source))


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_a_served_leaf_that_the_function_reads_survives_donation(start, wrap):
    tower = jnp.arange(4.0)
    refit = start(wrap(lambda w: {"tower": tower, "text": w["text"] + tower}))
    served = {"text": jnp.zeros(4), "tower": tower}
    for step in range(3):
        served = refit({"text": jnp.full(4, float(step))}, served)
        assert_same_bits(served, {"text": jnp.arange(4.0) + step, "tower": jnp.arange(4.0)})
    assert not tower.is_deleted()


def test_a_ref_from_outside_is_read_each_time_and_may_not_be_written(start):
    offset = jax.new_ref(jnp.zeros(4))
    refit = start(lambda w: w + offset[...])
    served = jnp.zeros(4)
    for step in range(2):
        offset[...] += 1
        served = refit(jnp.ones(4), served)
        assert_same_bits(served, jnp.full(4, step + 2.0))

    def counts(w):
        offset[...] += 1
        return w

    with pytest.raises(jr.InputError, match=r"writes to a jax\.Ref from outside"):
        start(counts)(jnp.ones(4), served)
    assert (offset[0], served[0]) == (2, 3)


def test_a_side_effect_is_not_dropped(start):
    seen = []

    def watched(w):
        jax.debug.callback(seen.append, w["b"].sum())
        return {"a": w["a"]}

    start(watched)({"a": jnp.ones(2), "b": jnp.ones(3)}, {"a": jnp.zeros(2)})
    jax.effects_barrier()
    assert set(map(float, seen)) == {3}


@pytest.mark.parametrize("dtype", [BF16, np.float16, jnp.float8_e5m2])
def test_every_bit_pattern_crosses_between_any_two_meshes(start, dtype):
    words = np.arange(2**16).astype(f"u{np.dtype(dtype).itemsize}").reshape(256, 256)
    devices = np.array(jax.devices())
    source = jax.device_put(words.view(dtype), NamedSharding(Mesh(devices, ("x",)), jax.P("x")))
    refit = start(lambda w: {"renamed": w})
    for some, spec in itertools.product([devices[::-1], devices[:4]], [("x",), (None, "x")]):
        place = NamedSharding(Mesh(some, ("x",)), jax.P(*spec))
        served = refit(source, abstract({"renamed": source}, place))
        assert_same_bits(served, {"renamed": words.view(dtype)})
        assert served["renamed"].sharding == place


def test_an_empty_leaf_crosses_from_an_explicit_mesh(start):
    source = {"empty": np.zeros((0, 8, 8), np.float32), "w": np.ones((2, 8, 8), np.float32)}
    expected = {name: leaf.astype(BF16) for name, leaf in source.items()}
    source = on_device(source, sharding((2,), None, None, "x"))
    served = abstract(expected, sharding((8,), None, "x", axis_type=AxisType.Auto))
    assert_same_bits(jr.copy_weights(source, served, dtype=BF16), expected)
    assert_same_bits(start(lambda w: jr.export.cast(BF16)(w))(source, served), expected)


@pytest.mark.parametrize("caller", [exporting, copying])
def test_an_export_sees_the_trainers_mesh_in_scope(tmp_path, caller):
    place = sharding((4,), "x", axis_type=AxisType.Auto)
    source = on_device(np.arange(16, dtype="f").reshape(4, 4), place)
    refit = caller(tmp_path, lambda w: jax.lax.with_sharding_constraint(w.T, jax.P("x")))
    with jax.set_mesh(place.mesh):
        assert_same_bits(refit(source, abstract(source, place)), np.asarray(source).T)
