import jax
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

import jaxrefit as jr
from tests import spec_reader
from tests.support import Tied, noise, on_device, sharding


@pytest.mark.parametrize("dtype", ["bool", "int4", "bfloat16", "float32", "int64", "complex128"])
def test_it_is_the_documented_function(dtype):
    arrays = [noise((2, 3, 5), dtype), noise((), dtype), noise((0, 2), dtype), noise((7,), dtype)]
    leaves = [[[[str(n)]], list(x.shape), dtype] for n, x in enumerate(arrays)]
    assert jr.digest(arrays) == spec_reader.digest(leaves, arrays)


def test_it_is_the_same_on_every_mesh():
    tree = {"w": noise((8, 4, 16))}
    placements = [
        None,
        jax.devices()[3],
        sharding((8,), "x"),
        sharding((4, 2), None, "x", "y"),
        sharding((2, 4), ("y", "x"), axis_type=AxisType.Auto, reverse=True),
        sharding((2, 2)),
    ]
    assert {jr.digest(on_device(tree, where)) for where in placements} == {jr.digest(tree)}


def test_it_sees_paths_shapes_dtypes_and_order():
    x = noise((4, 6))
    trees = [
        {"a": {"b": x}},
        {"a.b": x},
        {"a": {"b": x.reshape(6, 4)}},
        {"a": {"b": x.view(np.float16)}},
        {"a": {"b": x[::-1]}},
        {"a": {"b": x[:, ::-1]}},
        {"a": x, "b": x[::-1]},
        {"a": x[::-1], "b": x},
    ]
    assert len({jr.digest(tree) for tree in trees}) == len(trees)


def test_every_bit_counts():
    base = noise((3, 4)).view(np.uint16)
    flips = [
        np.eye(12, dtype=np.uint16)[n].reshape(3, 4) << b for n in range(12) for b in range(16)
    ]
    assert len({jr.digest(base ^ flip) for flip in [*flips, np.uint16(0)]}) == len(flips) + 1


def test_a_module_its_state_and_a_dict_agree():
    model = Tied()
    linear = model.layers[0]
    plain = {
        "embed": model.embed[...],
        "layers": {"0": {"kernel": linear.kernel[...], "bias": linear.bias[...]}},
    }
    assert jr.digest(model) == jr.digest(nnx.state(model)) == jr.digest(plain)
