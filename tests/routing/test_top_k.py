import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxrefit as jr
from jaxrefit.routing import replay_top_k, route_dtype, validate_routes
from tests.routing.moe import random_routes

SCORES = np.array([0.1, 0.4, 0.3, 0.2], np.float32)
BAD_ROWS = {
    "in every slot or in none": [2, -1],
    "below -1": [-2, -2],
    "distinct": [0, 0],
    "below the number of experts": [1, 4],
}
jitted = jax.jit(replay_top_k, static_argnums=1)


def test_without_routes_or_with_fallback_it_is_top_k_ties_included():
    scores = np.random.default_rng(0).integers(0, 3, (20, 6)).astype(np.float32)
    expected = jax.lax.top_k(scores, 3)
    for routes in (None, np.full((20, 3), -1, np.int8)):
        values, indices = jitted(scores, 3, routes)
        np.testing.assert_array_equal(values, expected[0], strict=True)
        np.testing.assert_array_equal(indices, expected[1], strict=True)


@pytest.mark.parametrize(
    ("route", "indices", "gradient"),
    [([3, 0], [3, 0], [1, 0, 0, 1]), ([-1, -1], [1, 2], [0, 1, 1, 0])],
)
def test_gradients_reach_the_replayed_experts_under_remat(route, indices, gradient):
    def total(scores, routes):
        values, used = jax.checkpoint(replay_top_k, static_argnums=1)(scores, 2, routes)
        return values.sum(), (values, used)

    found, (values, used) = jax.jit(jax.grad(total, has_aux=True))(SCORES, np.array(route))
    assert (found.tolist(), used.tolist()) == (gradient, indices)
    np.testing.assert_array_equal(values, SCORES[indices])


def test_under_vmap_and_scan_it_agrees_with_numpy():
    scores = np.random.default_rng(0).normal(size=(4, 5, 8)).astype(np.float32)
    routes = random_routes(4, 5)
    routes[1, 2] = -1
    expected = np.where(routes < 0, np.argsort(-scores)[..., :2], routes)
    rows = jax.vmap(lambda pair: replay_top_k(pair[0], 2, pair[1]))
    values, indices = jax.lax.map(rows, (scores, routes))
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(scores, expected, -1))


@pytest.mark.parametrize("rule", BAD_ROWS)
def test_a_bad_row_raises_when_concrete_and_is_nan_when_traced(rule):
    scores, routes = np.stack([SCORES, SCORES]), np.array([[3, 0], BAD_ROWS[rule]], np.int8)
    with pytest.raises(jr.RefitError, match=rf"routes\[1\]: expected .*{rule}"):
        replay_top_k(scores, 2, jnp.asarray(routes))
    with pytest.raises(jr.RefitError, match=rf"routes\[0, 1\]: expected .*{rule}"):
        validate_routes(routes[None], num_experts=4)
    values, indices = jitted(scores, 2, routes)
    assert np.isnan(values).tolist() == [[False, False], [True, True]]
    assert indices.tolist() == [[3, 0], [1, 2]]


def test_ids_and_the_number_of_experts_never_wrap():
    scores, routes = np.arange(256, dtype=np.float32), np.array([5, 127], np.int8)
    validate_routes(routes, num_experts=256)
    assert jitted(scores, 2, routes)[0].tolist() == [5, 127]
    assert np.isnan(jitted(scores, 2, np.full(2, 2**32 - 1, np.uint32))[0]).all()
    with jax.enable_x64():
        assert np.isnan(jitted(scores, 2, np.array([2**32 + 1, 0]))[0]).all()


@pytest.mark.parametrize("routes", [[3], [[3, 0]], [3.0, 0.0], [True, False], [[3], [0, 1]]])
def test_another_shape_or_dtype_is_refused(routes):
    with pytest.raises(jr.RefitError, match="routes: expected"):
        replay_top_k(SCORES, 2, routes)


def test_validation_needs_a_signed_dtype_and_a_concrete_array():
    with pytest.raises(jr.RefitError, match="signed"):
        validate_routes(np.array([1, 0], np.uint8), num_experts=4)
    with pytest.raises(jr.RefitError, match="found a tracer"):
        jax.jit(validate_routes)(np.array([1, 0]))


def test_the_dtype_is_the_narrowest():
    counts = (1, 128, 129, 32_768, 32_769, None)
    assert [route_dtype(count).itemsize for count in counts] == [1, 1, 2, 2, 4, 2]


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_nan_of_a_bad_row_survives_a_compiled_router(dtype):
    @jax.jit
    def gates(x, weights, routes):
        return jax.nn.softmax(replay_top_k(x @ weights, 2, routes)[0])

    routes = np.tile(np.array([[8, 9], [3, 2], [1, 1], [-1, -1]], np.int8), (2, 1, 1))
    found = np.array(gates(np.ones((2, 4, 16), dtype), np.ones((16, 8), dtype), routes), float)
    np.testing.assert_array_equal(found[..., 0], [[np.nan, 0.5, np.nan, 0.5]] * 2)
