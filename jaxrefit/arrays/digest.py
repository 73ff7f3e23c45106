"""The digest of weights, computed on their devices. docs/format.md defines its arithmetic."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrefit.arrays.programs import Program, per_shard, shard_words
from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.arrays.shares import held_share, join, placement, processes_of
from jaxrefit.arrays.tree import Tree
from jaxrefit.arrays.weights import flatten
from jaxrefit.core.dtypes import Shape
from jaxrefit.core.group import PLACEMENT, Group
from jaxrefit.wire.digest import combine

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
        group.run_on_leader(
            "digest", placement(weights, group.processes), functools.partial(group.same, PLACEMENT)
        )
        share = held_share(weights, group.processes)
        sums = np.zeros((len(share.specs), 2), np.uint32)
        for batch in share.batches:
            spec = batch.spec
            found = shard_sums(share.load(batch), spec).reshape(-1, spec.shards, 2)
            factors = np.array(spec.factors, np.uint32)[:, None]
            sums[list(batch.indices)] = (found * factors).sum(axis=1, dtype=np.uint32)
        return combine(weights.schema, group.total("sums", sums))


@functools.cache
def _group(processes: tuple[int, ...]) -> Group:
    return join(Group("digest"), processes)


def shard_sums(leaves: Sequence[jax.Array], spec: ShardedSpec) -> np.ndarray:
    """Reads leaves in full, on their devices, and returns their shards' sums, leaf after leaf."""
    program = sums_program(spec)
    return by_shard(*program.fetch(program(list(leaves), program.origins())))


def by_shard(rows: Sequence[np.ndarray]) -> np.ndarray:
    """A program's result ``[leaves, n]`` from each shard, as ``[leaves * shards, n]``."""
    return np.stack(rows, axis=1).reshape(-1, rows[0].shape[1])


def add_up(pair: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
    """Sums both hashes along the last axis in one reduction. Two would read the words twice."""

    def add(left: Any, right: Any) -> tuple[jax.Array, jax.Array]:
        return left[0] + right[0], left[1] + right[1]

    return lax.reduce(pair, (np.uint32(0),) * 2, add, [pair[0].ndim - 1])


@functools.lru_cache(maxsize=1024)
def sums_program(spec: ShardedSpec) -> Program:
    """``leaves, origin`` -> ``sum_shards``."""

    def sums(leaves: list[jax.Array], origin: jax.Array) -> jax.Array:
        return sum_shards(leaves, origin, spec)

    return per_shard(sums, spec)


def sum_shards(leaves: list[jax.Array], origin: jax.Array, spec: ShardedSpec) -> jax.Array:
    """Inside ``per_shard``: the sums ``[leaves, 2]`` of shards that begin at ``origin``."""

    @jax.jit  # It is traced once for all the leaves of a batch.
    def sum_rows(leaf: jax.Array, origin: jax.Array) -> tuple[jax.Array, ...]:
        coordinates = []
        for axis, length in enumerate(spec.shard_shape):
            shape = [1] * len(spec.shard_shape)
            shape[axis] = length
            coordinates.append(lax.broadcasted_iota(np.uint32, shape, axis) + origin[axis])
        keys = _position_keys(coordinates, spec.leaf_word_shape)
        return add_up(_hashes(keys, shard_words(leaf, spec)))

    # Without the barrier the leaves would share their keys, which a GPU then keeps in memory.
    rows = map(sum_rows, leaves, lax.optimization_barrier([origin] * len(leaves)))
    stacked = jnp.stack([row_sums for pair in rows for row_sums in pair])
    return stacked.reshape(len(leaves), 2, -1).sum(axis=-1, dtype=np.uint32)


def hash_changes(
    coordinates: Sequence[jax.Array], leaf_shape: Shape, old: jax.Array, new: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """What each word adds to its leaf's two sums by going from ``old`` to ``new``."""
    keys = _position_keys(coordinates, leaf_shape)
    before = _hashes(keys, old)
    after = _hashes(keys, new)
    return after[0] - before[0], after[1] - before[1]


def _position_keys(coordinates: Sequence[jax.Array], leaf_shape: Shape) -> tuple[jax.Array, ...]:
    """What ``_hashes`` needs to know of uint32 coordinates among a leaf's words."""
    *leading, column = coordinates
    row = jnp.zeros(1, np.uint32)
    for coordinate, length in zip(leading, leaf_shape, strict=False):
        row = row * np.uint32(length % 2**32) + coordinate
    key = _mix(row + _GOLDEN)
    return key + column * _GOLDEN, _mix(key)


def _hashes(keys: tuple[jax.Array, ...], words: jax.Array) -> tuple[jax.Array, jax.Array]:
    words = words.astype(np.uint32)
    first = _mix(keys[0] ^ words)
    return first, _mix((first ^ keys[1]) + words)


def _mix(x: jax.Array) -> jax.Array:
    """MurmurHash3's finalizer. It is a bijection, so changing one word always changes the sums."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)
