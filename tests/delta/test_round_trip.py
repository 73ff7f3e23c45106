"""Any tree, dtype, shape, density and pair of meshes comes back bit for bit."""

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import AxisType

import jaxrefit as jr
from jaxrefit.arrays.sharding import jax_holds
from jaxrefit.core.dtypes import DTYPES
from tests.support import BF16, assert_same_bits, mesh, noise, on_device, sharding, step

SHAPES = [(), (0,), (4, 0), (1,), (7,), (3, 5), (8, 16), (24, 40), (2, 4, 6), (1031,), (64, 96)]
DENSITIES = st.sampled_from([0, 0.002, 0.05, 0.3, 0.5, 0.7, 1])
MESHES = st.sampled_from([None, "numpy", (8,), (4, 2), (2, 3), (2,)])


@st.composite
def placer(draw):
    """A function that puts a leaf on one mesh, with a sharding that divides it."""
    shape, rng = draw(MESHES), draw(st.randoms(use_true_random=True))
    options = {
        "axis_type": rng.choice([AxisType.Auto, AxisType.Explicit]),
        "reverse": rng.random() < 0.5,
    }

    def place(leaf):
        if shape == "numpy" or not jax_holds(leaf.dtype):
            return leaf.copy()
        if shape is None:
            return on_device(leaf)
        spec, left = [() for _ in leaf.shape], list(leaf.shape)
        for name, size in zip("xy", shape, strict=False):
            if fits := [axis for axis, length in enumerate(left) if length and length % size == 0]:
                axis = rng.choice(fits)
                spec[axis], left[axis] = (*spec[axis], name), left[axis] // size
        return on_device(leaf, sharding(shape, *(names or None for names in spec), **options))

    return lambda tree: jax.tree.map(place, tree)


LEAVES = st.builds(
    noise, st.sampled_from(SHAPES), st.sampled_from(list(DTYPES.values())), st.integers(0, 9)
)
TREES = st.recursive(
    LEAVES,
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3)
    ),
    max_leaves=3,
)


@settings(max_examples=60)
@given(TREES, DENSITIES, placer(), placer(), placer(), st.booleans())
def test_any_tree(old, density, place_old, place_new, place_receiver, donate):
    new = step(old, density)
    data = jr.encode_delta(place_old(old), place_new(new))
    held = place_receiver(old)
    kinds = [(type(x), getattr(x, "sharding", None)) for x in jax.tree.leaves(held)]
    result = jr.apply_delta(held, data, donate=donate)
    assert_same_bits(result, new)
    assert [(type(x), getattr(x, "sharding", None)) for x in jax.tree.leaves(result)] == kinds
    if not donate:
        assert_same_bits(held, old)


@pytest.mark.parametrize("name", DTYPES)
def test_every_dtype_from_rows_to_columns(name):
    """Small shards are written as one stack, and a larger one in place."""
    shapes = [(16, 24), (16, 24), (16, 24), (130, 96)]
    old = [noise(shape, DTYPES[name], seed) for seed, shape in enumerate(shapes)]
    new = [step(leaf, density) for leaf, density in zip(old, [0.1, 1, 0.02, 0.02], strict=True)]
    with jax.enable_x64(not jax_holds(DTYPES[name])):
        before, after = (on_device(tree, sharding((2,), "x")) for tree in (old, new))
        held = on_device(old, sharding((3,), None, "x"))
    assert_same_bits(jr.apply_delta(held, jr.encode_delta(before, after), donate=True), new)


@pytest.mark.parametrize("old_place", [None, sharding((4, 2), "y", "x", reverse=True)])
@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2"])
def test_nan_payloads_survive_the_move_of_the_old_weights_to_the_new_ones_mesh(name, old_place):
    old = noise((64, 96), DTYPES[name])
    new = step(old, 0.05)
    data = jr.encode_delta(on_device(old, old_place), on_device(new, sharding((4, 2), "x", "y")))
    assert_same_bits(jr.apply_delta(old, data), new)


@pytest.mark.parametrize("num_leaves", [1, 64])
@pytest.mark.parametrize("dtype", [BF16, np.float16])
def test_every_16_bit_pattern_survives_as_a_change_and_beside_one(dtype, num_leaves):
    patterns = np.arange(2**16, dtype=np.uint16)
    old = np.hsplit(np.stack([patterns, patterns, patterns]).view(dtype), num_leaves)
    new = np.hsplit(np.stack([patterns, patterns[::-1], patterns]).view(dtype), num_leaves)
    data = jr.encode_delta(on_device(old), on_device(new))
    assert_same_bits(jr.apply_delta(on_device(old), data, donate=True), new)


@pytest.mark.parametrize("density", [0.001, 0.45, 1])
def test_leaves_that_need_many_rounds_tiles_and_windows(density):
    old = {"large": noise((2, 1024, 1024)), "small": [noise((40, 8), seed=n) for n in range(37)]}
    new = step(old, density)
    data = jr.encode_delta(*(on_device(tree, sharding((2,), "x")) for tree in (old, new)))
    assert_same_bits(
        jr.apply_delta(on_device(old, sharding((4,), None, "x")), data, donate=True), new
    )


@pytest.mark.parametrize("dtype", ["bool", "uint8", "bfloat16", "float32"])
@pytest.mark.parametrize("density", [0.49, 1])
def test_a_delta_is_never_larger_than_the_weights_and_a_header(dtype, density):
    old = noise((256, 256), dtype)
    new = np.where(
        np.random.default_rng(0).random(old.shape) < density, noise(old.shape, dtype, 1), old
    )
    assert len(jr.encode_delta(old, new)) < old.nbytes + 600


def test_numpy_views_are_read_in_logical_order():
    old = noise((12, 20))
    new = step(old, 0.1)
    data = jr.encode_delta(np.asfortranarray(old), np.repeat(new, 2, axis=1)[:, ::2])
    assert_same_bits(jr.apply_delta(np.asfortranarray(old), data, donate=True), new)


def test_the_callers_mesh_does_not_matter():
    old = noise((16, 24))
    trees = [[on_device(x, sharding((2,), "x")), on_device(x), x] for x in (old, step(old))]
    with jax.set_mesh(mesh((2, 4))):
        result = jr.apply_delta(trees[0], jr.encode_delta(*trees))
    assert_same_bits(result, trees[1])
    assert not result[1].committed


@pytest.mark.large
@pytest.mark.parametrize("shape", [(2**31 + 2**20 + 1,), (2**15 + 8, 2**16)])
def test_a_leaf_above_2_to_the_31_elements(shape):
    old, new = np.zeros(shape, np.int8), np.zeros(shape, np.int8)
    positions = [0, 2**31 - 1, 2**31, old.size - 1]
    new.reshape(-1)[positions] = [1, -2, 3, -4]
    held = jax.device_put(old)
    result = np.asarray(jr.apply_delta(held, jr.encode_delta(held, new), donate=True)).reshape(-1)
    assert np.flatnonzero(result).tolist() == positions
    assert result[positions].tolist() == [1, -2, 3, -4]


def test_the_callers_strict_settings_and_default_device_do_not_matter():
    old = [noise((40, 24)), noise((40, 24), seed=1)]
    new, held = step(old, 0.1), on_device(old)
    with jax.default_device(jax.devices()[1]):
        held[1] = on_device(old[1])
    with (
        jax.default_device(jax.devices()[2]),
        jax.numpy_dtype_promotion("strict"),
        jax.numpy_rank_promotion("raise"),
        jax.debug_nans(True),
    ):
        result = jr.apply_delta(held, jr.encode_delta(held, new), donate=True)
    assert_same_bits(result, new)
    assert [leaf.device for leaf in result] == jax.devices()[:2]


def test_a_64_bit_jax_base_meets_numpy_with_x64_off():
    old = noise((9,), np.float64)
    with jax.enable_x64(True):
        held = on_device(old)
    assert_same_bits(jr.apply_delta(held, jr.encode_delta(held, step(old, 0.3))), step(old, 0.3))
