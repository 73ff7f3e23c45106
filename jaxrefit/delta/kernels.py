"""The device programs of the codec. Each runs shard by shard and communicates nothing.

No shape here depends on how much changed. Changes pass through buffers of a fixed capacity, in as
many *rounds* as they need, so a layout compiles once however the density varies.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrefit.core import bits
from jaxrefit.core.batches import Batch
from jaxrefit.core.sharding import Layout, Program, own_context, per_shard, shard_words

Leaves = list[jax.Array]
_Pair = tuple[jax.Array, jax.Array]

# A block of 512 words becomes 16 masks of 32 bits, one bit for each word.
_MASKS = 16
_BLOCK = 32 * _MASKS

_cached = functools.lru_cache(maxsize=1024)


def read_capacity(layout: Layout) -> int:
    """Changes that one round finds, or reads, in one shard of one leaf."""
    return _capacity(layout, 512)


def write_capacity(layout: Layout, dtype: np.dtype) -> int:
    """Changes that one round writes to a leaf of ``dtype``: more if it may have to sweep it."""
    return _capacity(layout, 256 if dtype == layout.word_dtype else 64)


def _capacity(layout: Layout, share: int) -> int:
    return min(layout.shard_size, max(layout.shard_size // share, 128), 2**29 // share)


@functools.lru_cache(maxsize=2**14)
def constant(layout: Layout, value: int) -> jax.Array:
    """A table of one number. Keeping it saves a transfer to every device."""
    table, sharding = np.full(layout.shards, value, np.uint32), read_program(layout).table_sharding
    with own_context(layout):
        return jax.device_put(table, sharding)


def members(batch: Batch) -> Leaves:
    """Each leaf's row in a table, as the last arguments of a program.

    Were they built in, each leaf would need a kernel of its own, at thrice the time to compile.
    """
    return [constant(batch.layout, member) for member in range(len(batch.indices))]


def _stride(new: Leaves) -> int:
    """How far apart the words of one mask lie. On CPU the other choice takes twice as long."""
    return _MASKS if all(leaf.dtype.itemsize < 4 for leaf in new) else 1


@_cached
def mask_program(layout: Layout) -> Program:
    """``(old, new)`` -> masks ``[leaves, blocks, 16]``, their running counts, and the totals."""
    width = bits.words_per_element(layout.dtype)

    @functools.partial(jax.jit, static_argnames="stride")
    def compare(old: jax.Array, new: jax.Array, stride: int) -> jax.Array:
        differs = (shard_words(old, layout) != shard_words(new, layout)).reshape(-1)
        if width > 1:  # All the words of a changed element count as changed.
            differs = jnp.repeat(differs.reshape(-1, width).any(axis=1), width)
        blocks = jnp.pad(differs, (0, -differs.size % _BLOCK)).reshape(-1, 32, stride)
        flags = jnp.where(blocks, (np.uint32(1) << np.arange(32, dtype=np.uint32))[:, None], 0)
        return lax.reduce(flags, np.uint32(0), lax.bitwise_or, [1])

    def mask(leaves: tuple[Leaves, Leaves]) -> tuple[jax.Array, ...]:
        each = [compare(old, new, _stride(leaves[1])) for old, new in zip(*leaves, strict=True)]
        # Without the barrier XLA fuses the reshape into the compare, and loses the vectorization.
        masks = lax.optimization_barrier(jnp.stack(each)).reshape(len(each), -1, _MASKS)
        ends = jnp.cumsum(lax.population_count(masks).sum(axis=-1, dtype=np.uint32), axis=-1)
        return masks, ends, ends[:, -1]

    return per_shard(mask, layout)


@_cached
def compact_program(layout: Layout) -> Program:
    """``(old, new), masks, ends, first, *members`` -> a round, from change number ``first``.

    It is ``[leaves, capacity, 3]``: each position, old word and new word. Slots past a leaf's
    last change hold rubbish, and positions within a block may be out of order.
    """

    def locate(masks: jax.Array, ends: jax.Array, ranks: jax.Array, stride: int) -> jax.Array:
        # A change's block is the number of blocks that end at or before its rank.
        ending = _scatter_add(jnp.zeros_like(ranks), ends - ranks[0], jnp.ones_like(ends))
        block = jnp.cumsum(ending) + (ends < ranks[0]).sum(dtype=np.uint32)
        block = jnp.minimum(block, ends.size - 1)
        rank = ranks - jnp.where(block > 0, _take(ends, block - 1), 0)
        masks = masks.reshape(-1)

        def skip(_: jax.Array, state: _Pair) -> _Pair:
            index, rank = state
            count = lax.population_count(_take(masks, index))
            return index + (count <= rank), jnp.where(count <= rank, rank - count, rank)

        index, rank = lax.fori_loop(0, _MASKS - 1, skip, (block * _MASKS, rank))
        mask, row = _take(masks, index), jnp.zeros_like(rank)
        for step in (16, 8, 4, 2, 1):
            below = lax.population_count(mask & ((np.uint32(1) << (row + step)) - 1))
            row = jnp.where(below <= rank, row + step, row)
        return (index // stride * 32 + row) * stride + index % stride

    def compact(
        leaves: tuple[Leaves, Leaves],
        masks: jax.Array,
        ends: jax.Array,
        first: jax.Array,
        *members: jax.Array,
    ) -> jax.Array:
        ranks = first + jnp.arange(read_capacity(layout), dtype=np.uint32)
        find = functools.partial(locate, ranks=ranks, stride=_stride(leaves[1]))
        positions = lax.optimization_barrier(jax.vmap(find)(masks, ends))
        rows = _rows(positions, members)
        words = (_read(side, rows, layout).astype(np.uint32) for side in leaves)
        return jnp.stack([positions, *words], axis=-1)

    return per_shard(compact, layout)


@_cached
def read_program(layout: Layout) -> Program:
    """``leaves, positions [leaves, capacity], *members`` -> the words there."""

    def read(leaves: Leaves, positions: jax.Array, *members: jax.Array) -> jax.Array:
        return _read(leaves, _rows(positions, members), layout)

    return per_shard(read, layout)


def add_program(batch: Batch) -> Program:
    """``leaves, positions, steps, *members`` -> the leaves with each step added to its word.

    It donates them, and they may be words or values. A position past the shard's end is padding.
    """
    windows = 1 << (math.ceil(2 * batch.layout.nbytes / batch.budget) - 1).bit_length()
    return _add_program(batch.layout, math.gcd(min(windows, 16), batch.layout.shard_size))


@_cached
def _add_program(layout: Layout, windows: int) -> Program:
    scatter = functools.partial(add_by_scatter, layout=layout)
    sweep = functools.partial(add_by_sweep, layout=layout, windows=windows)

    def add(leaves: Leaves, positions: jax.Array, steps: jax.Array, *members: jax.Array) -> Leaves:
        rows = _rows(positions, members), _rows(steps, members)
        if leaves[0].dtype == layout.word_dtype:
            return scatter(leaves, *rows)
        return lax.platform_dependent(leaves, *rows, cpu=sweep, default=scatter)

    return per_shard(add, layout, returns_leaves=True, donate=True)


def add_by_scatter(leaves: Leaves, positions: Leaves, steps: Leaves, *, layout: Layout) -> Leaves:
    """The way for words, and for any leaf on an accelerator, where a bitcast costs nothing."""

    @jax.jit  # Traced once for all the leaves of a batch.
    def add(leaf: jax.Array, positions: jax.Array, steps: jax.Array) -> jax.Array:
        words = _scatter_add(shard_words(leaf, layout).reshape(-1), positions, steps)
        return words.reshape(leaf.shape) if leaf.dtype == words.dtype else _values(words, layout)

    return list(map(add, leaves, positions, steps))


def add_by_sweep(
    leaves: Leaves, positions: Leaves, steps: Leaves, *, layout: Layout, windows: int
) -> Leaves:
    """The way for CPU, where a scatter through a bitcast copies, and one of floats rewrites NaNs.

    An elementwise sum does neither. So this spreads the steps out in a buffer of zeros, which small
    leaves hand on to each other, and which is only one window of a large leaf.
    """
    size = np.uint32(layout.shard_size // windows)
    zeros = jnp.zeros(int(size), layout.word_dtype)

    @jax.jit
    def add_whole(zeros: jax.Array, leaf: jax.Array, where: jax.Array, what: jax.Array) -> _Pair:
        dense = _scatter_add(zeros, where, what)
        words = shard_words(leaf, layout) + dense.reshape(layout.shard_shape)
        return _scatter_add(dense, where, -what), _values(words, layout)

    def add_window(
        where: jax.Array, what: jax.Array, window: jax.Array, leaf: jax.Array
    ) -> jax.Array:
        dense = _scatter_add(zeros, jnp.minimum(where - window * size, size), what)  # It may wrap.
        spread = jnp.where((jnp.arange(windows, dtype=np.uint32) == window)[:, None], dense, 0)
        return _values(shard_words(leaf, layout) + spread.reshape(layout.shard_shape), layout)

    results = []
    for leaf, where, what in zip(leaves, positions, steps, strict=True):
        if windows == 1:
            zeros, leaf = add_whole(zeros, leaf, where, what)
        else:
            body = functools.partial(add_window, where, what)
            leaf = lax.fori_loop(np.uint32(0), np.uint32(windows), body, leaf)
        results.append(leaf)
    return results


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


def _rows(table: jax.Array, members: Sequence[jax.Array]) -> Leaves:
    return [lax.dynamic_index_in_dim(table, member, keepdims=False) for member in members]


def _read(leaves: Leaves, positions: Leaves, layout: Layout) -> jax.Array:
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
