"""The device programs of the codec. Each runs shard by shard and communicates nothing.

No shape here depends on how much changed. Changes pass through buffers of a fixed capacity, in as
many *rounds* as they need, so a layout compiles once however the density varies.
"""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrefit.core import bits
from jaxrefit.core.batches import Batch
from jaxrefit.core.sharding import Layout, Program, per_shard, shard_words

Leaves = list[jax.Array]

# A block of 32 x 16 words becomes 16 masks: bit r of mask c stands for word 16 r + c. Reducing
# across rows vectorizes, where packing 32 neighbours into a mask takes twice as long.
_LANES = 16
_BLOCK = 32 * _LANES

_cached = functools.lru_cache(maxsize=1024)


def read_capacity(layout: Layout) -> int:
    """Changes that one round finds, or reads, in one shard of one leaf."""
    return _capacity(layout, 512)


def write_capacity(layout: Layout) -> int:
    """Changes that one round writes there. It is larger, as a round may be a pass over the leaf."""
    return _capacity(layout, 64)


def _capacity(layout: Layout, share: int) -> int:
    return min(layout.shard_size, max(layout.shard_size // share, 128), 2**29 // share)


@_cached
def mask_program(layout: Layout) -> Program:
    """``(old, new)`` -> masks ``[leaves, blocks, 16]``, their running counts, and the totals."""
    width = bits.words_per_element(layout.dtype)

    @jax.jit
    def compare(old: jax.Array, new: jax.Array) -> jax.Array:
        differs = (shard_words(old, layout) != shard_words(new, layout)).reshape(-1)
        if width > 1:  # All the words of a changed element count as changed.
            differs = jnp.repeat(differs.reshape(-1, width).any(axis=1), width)
        blocks = jnp.pad(differs, (0, -differs.size % _BLOCK)).reshape(-1, 32, _LANES)
        flags = jnp.where(blocks, (np.uint32(1) << np.arange(32, dtype=np.uint32))[:, None], 0)
        return lax.reduce(flags, np.uint32(0), lax.bitwise_or, [1])

    def mask(leaves: tuple[Leaves, Leaves]) -> tuple[jax.Array, ...]:
        # Without the barrier XLA fuses the stacking into the compare, and loses the vectorization.
        masks = jnp.stack(lax.optimization_barrier(list(map(compare, *leaves))))
        ends = jnp.cumsum(lax.population_count(masks).sum(axis=-1, dtype=np.uint32), axis=-1)
        return masks, ends, ends[:, -1]

    return per_shard(mask, layout)


@_cached
def compact_program(layout: Layout) -> Program:
    """``(old, new), masks, ends, first`` -> one round of changes, from change number ``first``.

    The positions, old words and new words are each ``[leaves, capacity]``. Slots past a leaf's
    last change hold rubbish, and positions within a block are not in order.
    """

    def locate(masks: jax.Array, ends: jax.Array, ranks: jax.Array) -> jax.Array:
        block = jnp.minimum(jnp.searchsorted(ends, ranks, side="right"), ends.size - 1)
        block = block.astype(np.uint32)
        rank = ranks - jnp.where(block > 0, _take(ends, block - 1), 0)
        masks = masks.reshape(-1)

        def skip(_: jax.Array, state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
            index, rank = state
            count = lax.population_count(_take(masks, index))
            return index + (count <= rank), jnp.where(count <= rank, rank - count, rank)

        index, rank = lax.fori_loop(0, _LANES - 1, skip, (block * _LANES, rank))
        mask, row = _take(masks, index), jnp.zeros_like(rank)
        for step in (16, 8, 4, 2, 1):
            below = lax.population_count(mask & ((np.uint32(1) << (row + step)) - 1))
            row = jnp.where(below <= rank, row + step, row)
        return block * _BLOCK + row * _LANES + index % _LANES

    def compact(
        leaves: tuple[Leaves, Leaves], masks: jax.Array, ends: jax.Array, first: jax.Array
    ) -> tuple[jax.Array, ...]:
        ranks = first + jnp.arange(read_capacity(layout), dtype=np.uint32)
        positions = lax.optimization_barrier(jax.vmap(locate, (0, 0, None))(masks, ends, ranks))
        return positions, *(_read(side, positions, layout) for side in leaves)

    return per_shard(compact, layout)


@_cached
def read_program(layout: Layout) -> Program:
    """``leaves, positions [leaves, capacity]`` -> the words there."""

    def read(leaves: Leaves, positions: jax.Array) -> jax.Array:
        return _read(leaves, positions, layout)

    return per_shard(read, layout)


def add_program(batch: Batch) -> Program:
    """``leaves, positions, steps`` -> the leaves with each step added to its word. It donates.

    The leaves may be words or values. A position past the shard's end is padding.
    """
    windows = 1 << (math.ceil(batch.layout.nbytes / batch.budget) - 1).bit_length()
    return _add_program(batch.layout, math.gcd(min(windows, 16), batch.layout.shard_size))


@_cached
def _add_program(layout: Layout, windows: int) -> Program:
    @jax.jit  # Traced once for all the leaves of a batch.
    def add_one(leaf: jax.Array, positions: jax.Array, steps: jax.Array) -> jax.Array:
        if leaf.dtype == layout.word_dtype:
            return _scatter_add(leaf.reshape(-1), positions, steps).reshape(leaf.shape)
        return lax.platform_dependent(
            leaf,
            positions,
            steps,
            cpu=functools.partial(add_by_sweep, layout=layout, windows=windows),
            default=functools.partial(add_by_scatter, layout=layout),
        )

    def add(leaves: Leaves, positions: jax.Array, steps: jax.Array) -> Leaves:
        return list(map(add_one, leaves, positions, steps))

    return per_shard(add, layout, returns_leaves=True, donate=True)


def add_by_scatter(
    leaf: jax.Array, positions: jax.Array, steps: jax.Array, *, layout: Layout
) -> jax.Array:
    """The way for accelerators, where a bitcast costs nothing."""
    return _values(_scatter_add(shard_words(leaf, layout).reshape(-1), positions, steps), layout)


def add_by_sweep(
    leaf: jax.Array, positions: jax.Array, steps: jax.Array, *, layout: Layout, windows: int
) -> jax.Array:
    """The way for CPU, where a scatter through a bitcast copies, and one of floats rewrites NaNs.

    An elementwise sum does neither, so this spreads the steps out, a window of the leaf at a time.
    """
    size = np.uint32(layout.shard_size // windows)

    def add_window(window: jax.Array, leaf: jax.Array) -> jax.Array:
        inside = jnp.minimum(positions - window * size, size)  # The earlier windows wrap.
        dense = _scatter_add(jnp.zeros(int(size), steps.dtype), inside, steps)
        spread = jnp.where((jnp.arange(windows, dtype=np.uint32) == window)[:, None], dense, 0)
        return _values(shard_words(leaf, layout) + spread.reshape(layout.shard_shape), layout)

    if windows == 1:
        return add_window(jnp.uint32(0), leaf)
    return lax.fori_loop(np.uint32(0), np.uint32(windows), add_window, leaf)


@_cached
def words_program(layout: Layout) -> Program:
    """``leaves`` -> their words, in buffers of their own."""

    def words(leaves: Leaves) -> Leaves:
        return [jnp.copy(shard_words(leaf, layout)) for leaf in leaves]

    return per_shard(words, layout, returns_leaves=True)


@_cached
def values_program(layout: Layout) -> Program:
    """Leaves or their words -> the leaves, in buffers of their own."""

    def values(leaves: Leaves) -> Leaves:
        return [_values(jnp.copy(shard_words(leaf, layout)), layout) for leaf in leaves]

    return per_shard(values, layout, returns_leaves=True)


def _values(words: jax.Array, layout: Layout) -> jax.Array:
    return bits.from_words(words.reshape(layout.shard_shape), layout.local_shape, layout.dtype)


def _read(leaves: Leaves, positions: jax.Array, layout: Layout) -> jax.Array:
    flat = (shard_words(leaf, layout).reshape(-1) for leaf in leaves)
    return jnp.stack(list(map(_take, flat, positions)))


# Indexing with brackets would turn uint32 positions into int32, and lose those above 2**31.


def _take(array: jax.Array, positions: jax.Array) -> jax.Array:
    positions = jnp.minimum(positions, np.uint32(array.size - 1))
    numbers = lax.GatherDimensionNumbers((), (0,), (0,))
    return lax.gather(array, positions[:, None], numbers, (1,), mode="promise_in_bounds")


def _scatter_add(array: jax.Array, positions: jax.Array, steps: jax.Array) -> jax.Array:
    numbers = lax.ScatterDimensionNumbers((), (0,), (0,))
    return lax.scatter_add(array, positions[:, None], steps, numbers, mode="drop")
