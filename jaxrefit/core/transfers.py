"""Leaves from the host or from other devices, placed as a layout says."""

import math
import mmap
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jaxrefit.core import bits
from jaxrefit.core.bits import Array, Shape
from jaxrefit.core.programs import own_context
from jaxrefit.core.sharding import Layout, pinned_sharding


def to_device(leaves: Sequence[Array], layout: Layout) -> list[jax.Array]:
    """Leaves or their words, from anywhere, as arguments for a program of ``layout``.

    On CPU the result may share memory with a NumPy input, whatever ``may_alias`` says.
    """
    placed = []
    for leaf in leaves:
        if layout.on_host and not bits.jax_holds(leaf.dtype):
            leaf = np.asarray(leaf)
        if isinstance(leaf, np.ndarray):
            if leaf.dtype != layout.word_dtype:
                leaf = bits.host_words(leaf.astype(layout.dtype, copy=False))
        elif pinned_sharding(leaf) == layout.sharding:
            placed.append(leaf)
            continue
        elif layout.sharding is None:  # Only a trip through the host frees a committed array.
            placed.extend(to_device([np.asarray(leaf)], layout))
            continue
        with own_context(layout):
            placed.append(jax.device_put(leaf, layout.sharding))
    return placed


def from_shards(shards: Sequence[np.ndarray], layout: Layout) -> Array:
    """The leaf with these words in its shards. It takes ownership of them."""
    values = [bits.host_values(words, layout.local_shape, layout.dtype) for words in shards]
    if layout.on_host:
        return values[0]

    def value_at(index: Any) -> np.ndarray:
        cell = [(s.start or 0) // max(n, 1) for s, n in zip(index, layout.local_shape, strict=True)]
        return values[int(np.ravel_multi_index(cell or [0], layout.grid))]

    with own_context(layout):
        if layout.sharding is None:
            return jax.device_put(values[0])
        return jax.make_array_from_callback(layout.shape, layout.sharding, value_at)


def host_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Zeros that, when large, are page-aligned, so that the CPU backend takes them uncopied."""
    size = math.prod(shape) * dtype.itemsize
    if size < 2**20:
        return np.zeros(shape, dtype)
    return np.frombuffer(mmap.mmap(-1, size, access=mmap.ACCESS_COPY), dtype).reshape(shape)
