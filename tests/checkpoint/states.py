"""States and comparisons that the checkpoint tests share."""

import struct

import jax
import numpy as np

from tests.support import assert_same_bits


def assert_same_state(found, expected):
    """The same structure, types and bits, for trees that hold more than arrays."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    for a, b in zip(jax.tree.leaves(found), jax.tree.leaves(expected), strict=True):
        if isinstance(b, jax.Array | np.ndarray):
            assert a.dtype == b.dtype
            if jax.dtypes.issubdtype(b.dtype, jax.dtypes.prng_key):
                a, b = jax.random.key_data(a), jax.random.key_data(b)
            assert_same_bits(a, b)
        else:
            assert type(a) is type(b)
            assert struct.pack("d", a) == struct.pack("d", b) if type(b) is float else a == b


def files_of(directory):
    return {
        str(file.relative_to(directory)): file.read_bytes()
        for file in sorted(directory.rglob("*"))
        if file.is_file()
    }


def names_in(directory):
    return sorted(entry.name for entry in directory.iterdir())
