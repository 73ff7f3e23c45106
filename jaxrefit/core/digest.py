"""A digest of weights that is the same on every mesh, and follows from their changes alone.

Each word is mixed with its position into two uint32 lanes, and a leaf's *sums* are those lanes
added up. The digest hashes the schema and every leaf's sums. docs/format.md defines it exactly.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import xxhash
from jax import lax

from jaxrefit.core.batches import Batch
from jaxrefit.core.bits import unravel
from jaxrefit.core.group import Group, processes_of
from jaxrefit.core.programs import Program, per_shard, shard_words
from jaxrefit.core.schema import Schema
from jaxrefit.core.sharding import Layout
from jaxrefit.core.shares import PLACEMENT, held_share, placement
from jaxrefit.core.tree import Tree
from jaxrefit.core.weights import flatten

_GOLDEN = np.uint32(0x9E3779B9)


def digest(tree: Any) -> str:
    """A fingerprint of the paths, shapes, dtypes and bits of some weights.

    It is the same on every mesh, and for a module, its state and the same leaves in a dict. It
    guards against accidents: someone who wants a collision can make one. If the weights span
    processes, each of those must call it.

    >>> digest({"w": jnp.zeros(3)}) == digest({"w": np.zeros(3, np.float32)})
    True
    >>> digest({"w": jnp.zeros(3)}) == digest({"w": -jnp.zeros(3)})
    False
    """
    group = _group(processes_of(tree))
    group.begin()
    with group.reporting():
        weights = Tree.of(flatten(tree), may_span=not group.alone)
        group.decide("digest", placement(weights, group), functools.partial(group.same, PLACEMENT))
        return combine(weights.schema, group.total("sums", tree_sums(held_share(weights, group))))


@functools.cache
def _group(processes: tuple[int, ...]) -> Group:
    return Group("digest", processes=processes)


def combine(schema: Schema, sums: np.ndarray) -> str:
    """The digest of a tree whose leaves have ``sums``: uint32 ``[leaves, 2]``."""
    return xxhash.xxh3_128_hexdigest(schema.canonical + sums.astype("<u4").tobytes())


def tree_sums(tree: Tree, load: Callable[[Batch], list[jax.Array]] | None = None) -> np.ndarray:
    """The sums of a tree's leaves, or of those that ``load`` gives in their place."""
    sums = np.zeros((len(tree.layouts), 2), np.uint32)
    for batch in tree.batches:
        sums[list(batch.indices)] = leaf_sums((load or tree.load)(batch), batch.layout)
    return sums


def leaf_sums(leaves: Sequence[jax.Array], layout: Layout) -> np.ndarray:
    """Reads leaves in full, on their devices, and returns their sums: ``[leaves, 2]``."""
    by_shard = sums_program(layout)(list(leaves), layout.origins.astype(np.uint32))
    return join_shards(np.asarray(by_shard), layout)


def join_shards(by_shard: np.ndarray, layout: Layout) -> np.ndarray:
    """Sums ``[shards, leaves, 2]`` as this process's part of the leaves' own."""
    if layout.window:
        by_shard = by_shard * np.array(layout.window.factors, np.uint32)[:, None, None]
    return by_shard.sum(axis=0, dtype=np.uint32)


def change_sums(layout: Layout, origin: Any, positions: Any, old: Any, new: Any) -> Any:
    """What words add to the sums by going from ``old`` to ``new``: ``[..., n]`` to ``[..., 2]``.

    They lie at uint32 ``positions`` in the shard at ``origin``, and are NumPy or JAX arrays.
    """
    local = unravel(positions, layout.shard_shape)
    keys = _position_keys([axis + origin[n] for n, axis in enumerate(local)], layout)
    pairs = zip(_lanes(keys, old), _lanes(keys, new), strict=True)
    steps = tuple(after - before for before, after in pairs)
    if isinstance(old, np.ndarray):
        return np.stack([lane.sum(axis=-1, dtype=np.uint32) for lane in steps], axis=-1)
    return jnp.stack(_add_up(steps), axis=-1)


def _add_up(lanes: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """Sums both lanes along the last axis in one reduction. Two would read the words twice."""

    def add(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
        return left[0] + right[0], left[1] + right[1]

    return lax.reduce(lanes, (np.uint32(0),) * 2, add, [lanes[0].ndim - 1])


@functools.lru_cache(maxsize=1024)
def sums_program(layout: Layout) -> Program:
    def sums(leaves: list[jax.Array], start: jax.Array) -> jax.Array:
        shape = layout.shard_shape
        coordinates = [
            lax.broadcasted_iota(
                np.uint32, [n if a == axis else 1 for a, n in enumerate(shape)], axis
            )
            + start[axis]
            for axis in range(len(shape))
        ]
        keys = _position_keys(coordinates, layout)
        # Jitted, so that it is traced once for all the leaves.
        rows = map(jax.jit(lambda leaf: _add_up(_lanes(keys, shard_words(leaf, layout)))), leaves)
        stacked = jnp.stack([lane for lanes in rows for lane in lanes])
        return stacked.reshape(len(leaves), 2, -1).sum(axis=-1, dtype=np.uint32)

    return per_shard(sums, layout)


# The functions below take NumPy and JAX arrays alike, and all their arithmetic wraps at 32 bits.


def _position_keys(coordinates: Sequence[Any], layout: Layout) -> tuple[Any, Any]:
    *leading, column = coordinates
    row = np.zeros(1, np.uint32)
    for coordinate, length in zip(leading, layout.leaf_word_shape, strict=False):
        row = row * np.uint32(length % 2**32) + coordinate
    key = _mix(row + _GOLDEN)
    return key + column * _GOLDEN, _mix(key)


def _lanes(keys: tuple[Any, Any], words: Any) -> tuple[Any, Any]:
    words = words.astype(np.uint32)
    first = _mix(keys[0] ^ words)
    return first, _mix((first ^ keys[1]) + words)


def _mix(x: Any) -> Any:
    """MurmurHash3's finalizer: a bijection, so a change to one word always changes the sums."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
