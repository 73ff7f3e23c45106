"""The programs that run on accelerators. Each runs shard by shard, with no collective.

A publish runs ``mark_program`` once on a batch, and then ``select_program``. A pull runs
``check_program``, and then ``add_program``. The last three take or give a round of changes, as
``rounds`` describes it, so a batch compiles once however the density varies.

A TPU does not hold an array in row-major order, so flattening a shard would copy it. These programs
therefore index shards by coordinates.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxrefit.arrays.digest import add_up, hash_changes, sum_shards
from jaxrefit.arrays.programs import (
    Program,
    from_words,
    per_shard,
    shard_words,
    to_words,
    words_program,
)
from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.core.boxes import ravel, unravel
from jaxrefit.core.dtypes import Words
from jaxrefit.core.finite import can_be_non_finite, non_finite_flags

Leaves = list[jax.Array]

# A *mask* has a bit for each of 32 words in a row. A *block* of masks is gathered as one row.
_MASK_WORDS = 32
BLOCK_MASKS = 16

_cached = functools.lru_cache(maxsize=1024)


def select_slots(spec: ShardedSpec) -> int:
    """The slots of a publish's round for one shard of one leaf.

    Scratch memory grows with the slots, and with the axes for which each holds a coordinate.
    """
    return _slots(spec, words_per_slot=88 * max(len(spec.shard_shape), 2))


def add_slots(spec: ShardedSpec) -> int:
    """The same for a pull, which needs less scratch for a slot."""
    return _slots(spec, words_per_slot=80)


def _slots(spec: ShardedSpec, words_per_slot: int) -> int:
    size = spec.shard_size  # A round has a fixed cost, so a small shard gets a larger share.
    slots = max(size // words_per_slot, min(size // 32, 2048), 1)
    return slots + -slots % 32


# Finding changes.


def first_cursor(spec: ShardedSpec, num_leaves: int) -> jax.Array:
    """What each round hands to the next, for each shard.

    That is the shard's origin in the leaf, the number of the round's first mark, and the gains so
    far. They share an array, since each array costs the host more than its content does.
    """
    return mark_program(spec).origins(zeros=1 + 3 * num_leaves)


def gains_in(cursor: Words, spec: ShardedSpec) -> Words:
    """``[leaves, 3]``: what the rounds so far add to the two sums, and to the non-finite count."""
    return cursor[len(spec.shard_shape) + 1 :].reshape(-1, 3)


@_cached
def mark_program(spec: ShardedSpec) -> Program:
    """``(old, new), cursor`` -> for each leaf, the words that differ and the sums of ``new``.

    The results are the masks ``[leaves, blocks, 16]``, the running count of marks at the end of
    each block ``[leaves, blocks]``, and the two sums followed by the count ``[leaves, 3]``. The
    sums owe nothing to the masks, so they show whether a mark is missing.
    """

    @jax.jit  # It is traced once for all the leaves of a batch.
    def mark_leaf(old: jax.Array, new: jax.Array) -> jax.Array:
        masks = _pack(shard_words(old, spec) != shard_words(new, spec))
        masks = _mark_whole_elements(masks, spec.words_per_element).reshape(-1)
        return jnp.pad(masks, (0, -masks.size % BLOCK_MASKS)).reshape(-1, BLOCK_MASKS)

    def mark(sides: tuple[Leaves, Leaves], cursor: jax.Array) -> tuple[jax.Array, ...]:
        old, new = sides
        masks = jnp.stack(list(map(mark_leaf, old, new)))
        ends = lax.population_count(masks).sum(axis=-1, dtype=np.uint32).cumsum(axis=-1)
        # Without the barrier a GPU would keep the words of `new` in memory, for their two readers.
        sums = sum_shards(lax.optimization_barrier(new), cursor[: len(spec.shard_shape)], spec)
        return masks, ends, jnp.concatenate([sums, ends[:, -1:]], axis=1)

    return per_shard(mark, spec)


def _pack(flags: jax.Array) -> jax.Array:
    """One mask for every 32 columns. A window needs no reshape, which would copy a TPU's tiles."""
    columns = lax.broadcasted_iota(np.uint32, flags.shape, flags.ndim - 1)
    bits = jnp.where(flags, np.uint32(1) << (columns % _MASK_WORDS), 0)
    window = (*[1] * (flags.ndim - 1), _MASK_WORDS)
    padding = [(0, -length % size) for length, size in zip(flags.shape, window, strict=True)]
    return lax.reduce_window(bits, np.uint32(0), lax.add, window, window, padding)


def _mark_whole_elements(masks: jax.Array, width: int) -> jax.Array:
    """Marks all the words of an element if one of them is marked."""
    for shift, lower_half in [(1, np.uint32(0x55555555)), (2, np.uint32(0x33333333))][: width // 2]:
        masks |= (masks & lower_half) << shift | (masks >> shift) & lower_half
    return masks


@_cached
def select_program(spec: ShardedSpec) -> Program:
    """``(old, new), masks, ends, cursor`` -> one round of changes, and the next round's cursor.

    A round is indices and diffs ``[leaves, slots]``.
    """
    slots = select_slots(spec)
    *leading, columns = spec.shard_shape
    masks_shape = (*leading, -(-columns // _MASK_WORDS))

    def select(
        sides: tuple[Leaves, Leaves], masks: jax.Array, ends: jax.Array, cursor: jax.Array
    ) -> tuple[jax.Array, ...]:
        *origin, first = cursor[: len(spec.shard_shape) + 1]
        marks_left = jnp.maximum(ends[:, -1:], first) - first
        is_change = jnp.arange(slots, dtype=np.uint32) < marks_left
        blocks, ranks = jax.vmap(_find_blocks, (0, None, None))(ends, first, slots)
        mask, bit = _find_bits(jax.vmap(_take_rows)(masks, blocks), ranks)
        coordinates = unravel(blocks * BLOCK_MASKS + mask, masks_shape)
        coordinates[-1] = coordinates[-1] * _MASK_WORDS + bit
        coordinates = [jnp.where(is_change, axis, 0) for axis in coordinates]

        old = _gather(sides[0], coordinates, spec)
        new = _gather(sides[1], coordinates, spec)
        diffs = jnp.where(is_change, new - old, 0)
        indices = ravel(coordinates, tuple(map(np.uint32, spec.shard_shape)))
        gains = _digest_change(spec, origin, coordinates, old, diffs)
        rises = _count_non_finite(old + diffs, spec) - _count_non_finite(old, spec)
        gains = gains_in(cursor, spec) + jnp.concatenate([gains, rises[:, None]], axis=1)
        place = jnp.stack([*origin, first + np.uint32(slots)])
        return indices, diffs, jnp.concatenate([place, gains.reshape(-1)])

    return per_shard(select, spec)


def _count_non_finite(words: jax.Array, spec: ShardedSpec) -> jax.Array:
    if not can_be_non_finite(spec.dtype):
        return jnp.zeros_like(words[:, 0], np.uint32)
    return non_finite_flags(words, spec.dtype).sum(axis=1, dtype=np.uint32)


def _find_blocks(ends: jax.Array, first: jax.Array, slots: int) -> tuple[jax.Array, jax.Array]:
    """For the marks from number ``first`` on: the block of each, and its rank in that block."""
    is_later, numbers = ends > first, jnp.arange(slots, dtype=np.uint32)
    at = jnp.where(is_later, jnp.minimum(ends - first, slots), slots).astype(np.int32)
    # A mark's block is the number of blocks that end before it.
    ending = jnp.zeros_like(numbers).at[at].add(1, mode="drop")
    blocks = ending.cumsum() + (~is_later).sum(dtype=np.uint32)
    block_starts = lax.cummax(jnp.where(ending > 0, numbers, 0))
    already_sent = first - jnp.where(is_later, 0, ends).max()  # Of the round's first block.
    ranks = numbers - block_starts + jnp.where(block_starts == 0, already_sent, 0)
    return jnp.minimum(blocks, ends.size - 1), ranks


def _take_rows(masks: jax.Array, blocks: jax.Array) -> jax.Array:
    numbers = lax.GatherDimensionNumbers((1,), (0,), (0,))
    return lax.gather(masks, blocks[:, None], numbers, (1, BLOCK_MASKS), mode="promise_in_bounds")


def _find_bits(rows: jax.Array, ranks: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Which mask of a block, and which bit of that mask, is the mark of each rank."""
    masks, index = [rows[..., n] for n in range(BLOCK_MASKS)], jnp.zeros_like(ranks)
    while len(masks) > 1:  # A binary search by selects, which needs no further gather.
        half = len(masks) // 2
        below = sum(map(lax.population_count, masks[:half]))
        is_above = below <= ranks
        ranks, index = jnp.where(is_above, ranks - below, ranks), index + is_above * np.uint32(half)
        masks = [jnp.where(is_above, masks[half + n], masks[n]) for n in range(half)]
    bit = jnp.zeros_like(ranks)
    for step in (16, 8, 4, 2, 1):
        below = lax.population_count(masks[0] & ((np.uint32(1) << (bit + step)) - 1))
        bit = jnp.where(below <= ranks, bit + step, bit)
    return index, bit


# Writing changes.


@_cached
def check_program(spec: ShardedSpec) -> Program:
    """``leaves, indices, diffs, origin`` -> what a round would add to the sums ``[leaves, 2]``."""

    def check(leaves: Leaves, indices: jax.Array, diffs: jax.Array, origin: jax.Array) -> jax.Array:
        # An unused slot reads the first word, to which its diff of 0 does nothing.
        coordinates = unravel(jnp.where(diffs == 0, 0, indices), spec.shard_shape)
        old = _gather(leaves, coordinates, spec)
        return _digest_change(spec, list(origin), coordinates, old, diffs)

    return per_shard(check, spec)


@_cached
def add_program(spec: ShardedSpec) -> Program:
    """``leaves, indices, diffs`` -> the leaves, or their words, after a round. It donates them."""
    axes = tuple(range(len(spec.shard_shape)))
    numbers = lax.ScatterDimensionNumbers((), axes, axes)

    @jax.jit  # It is traced once for all the leaves of a batch.
    def add_to_leaf(leaf: jax.Array, indices: jax.Array, diffs: jax.Array) -> jax.Array:
        words = lax.scatter_add(
            shard_words(leaf, spec), indices, diffs, numbers, unique_indices=True, mode="drop"
        )
        if leaf.dtype == words.dtype:
            return words.reshape(leaf.shape)
        return from_words(words, spec.local_shape, spec.dtype)

    def add(leaves: Leaves, indices: jax.Array, diffs: jax.Array) -> Leaves:
        # An unused slot lies past the end of the first axis, where the scatter drops it.
        coordinates = jnp.stack(unravel(indices, spec.shard_shape), axis=-1)
        return list(map(add_to_leaf, leaves, coordinates, diffs))

    return per_shard(add, spec, returns_leaves=True, donate=True)


@_cached
def copy_program(spec: ShardedSpec) -> Program:
    """``words, leaves`` -> the words of ``leaves``, in the donated memory of ``words``."""
    words = words_program(spec)

    def copy(old: Leaves, leaves: tuple[jax.Array, ...]) -> Leaves:
        return words.jitted.__wrapped__(list(leaves), ())

    jitted = jax.jit(copy, donate_argnums=0, keep_unused=True, out_shardings=spec.sharding)
    return dataclasses.replace(words, jitted=jitted)


# Both directions.


def _gather(leaves: Leaves, coordinates: Leaves, spec: ShardedSpec) -> jax.Array:
    """The words at some coordinates. Brackets would turn those to int32, and lose the largest."""
    axes = tuple(range(len(coordinates)))
    numbers = lax.GatherDimensionNumbers((), axes, axes)

    def take(array: jax.Array, indices: jax.Array) -> jax.Array:
        return lax.gather(array, indices, numbers, [1] * len(axes), mode="promise_in_bounds")

    @jax.jit  # It is traced once for all the leaves of a batch.
    def gather_from_leaf(leaf: jax.Array, indices: jax.Array) -> jax.Array:
        if leaf.dtype in (spec.dtype, spec.word_dtype) or spec.words_per_element > 1:
            return take(shard_words(leaf, spec), indices)
        # Of a wider master, only the elements that changed are cast.
        return to_words(take(leaf.reshape(spec.shard_shape), indices).astype(spec.dtype))

    return jnp.stack(list(map(gather_from_leaf, leaves, jnp.stack(coordinates, axis=-1))))


def _digest_change(
    spec: ShardedSpec, origin: Leaves, coordinates: Leaves, old: jax.Array, diffs: jax.Array
) -> jax.Array:
    """What changes add to the two sums, added up along their last axis."""
    in_leaf = [axis + start for axis, start in zip(coordinates, origin, strict=True)]
    gains = hash_changes(in_leaf, spec.leaf_word_shape, old, old + diffs)
    return jnp.stack(add_up(gains), axis=-1)
