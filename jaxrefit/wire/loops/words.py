"""Loops that read and write the words at a table's indices, and that copy its runs."""

import numpy as np

from jaxrefit.wire.loops.compiling import Loop, Output, int64
from jaxrefit.wire.loops.intrinsics import array_at, item_bytes, larger, prefetch, smaller

# Nearly every change misses the cache, so its word is asked for this many changes ahead.
_AHEAD = 32


@Loop
def gather_and_add(
    addresses: np.ndarray,
    sizes: np.ndarray,
    shards: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    indices: np.ndarray,
    diffs: np.ndarray,
    words: Output,
) -> None:
    """Gives the new word of each change in a table. ``addresses`` and ``sizes`` are by shard."""
    for run in range(shards.size):
        address = addresses[shards[run]]
        old = array_at(address, sizes[shards[run]], diffs)
        last = ends[run] - 1
        for change in range(starts[run], ends[run]):
            prefetch(address + indices[smaller(change + _AHEAD, last)] * item_bytes(diffs))
            words[change] = old[indices[change]] + diffs[change]


@Loop
def add_in_place(
    addresses: np.ndarray,
    sizes: np.ndarray,
    shards: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    indices: np.ndarray,
    diffs: np.ndarray,
) -> None:
    """Adds a table's diffs to the shards' words."""
    for run in range(shards.size):
        address = addresses[shards[run]]
        words = array_at(address, sizes[shards[run]], diffs)
        last = ends[run] - 1
        for change in range(starts[run], ends[run]):
            prefetch(address + indices[smaller(change + _AHEAD, last)] * item_bytes(diffs))
            words[indices[change]] += diffs[change]


@Loop
def count_rises(
    starts: np.ndarray,
    ends: np.ndarray,
    diffs: np.ndarray,
    words: np.ndarray,
    mask: int,
    pattern: int,
    number_words: int,
    element_words: int,
    rises: Output,
) -> None:
    """What each run of a table adds to the number of NaN and infinite elements.

    ``words`` are the new ones. The next three arguments are a ``finite.Rule``.
    """
    for run in range(starts.size):
        # Most runs have no NaN or infinity. A first pass, which can be vectorized, rules them out.
        has_special = False
        for change in range(starts[run], ends[run]):
            new = int64(words[np.uint64(change)])
            old = new - int64(diffs[np.uint64(change)])  # The mask drops what is borrowed.
            has_special |= (old & mask == pattern) | (new & mask == pattern)
        if not has_special:
            rises[run] = 0
            continue

        rise = 0
        for first in range(starts[run], ends[run], element_words):
            was_special = False
            is_special = False
            for change in range(first + number_words - 1, first + element_words, number_words):
                new = int64(words[np.uint64(change)])
                old = new - int64(diffs[np.uint64(change)])
                was_special |= old & mask == pattern
                is_special |= new & mask == pattern
            rise += int64(is_special) - int64(was_special)
        rises[run] = rise


@Loop
def fill_round(
    first_runs: np.ndarray,
    counts: np.ndarray,
    index_addresses: np.ndarray,
    value_addresses: np.ndarray,
    skipped: int,
    padding: int,
    indices: Output,
    values: Output,
) -> None:
    """Copies runs into the arrays ``[shards, leaves, slots]`` that a program takes.

    Args:
        first_runs: The first run of each shard of each leaf, and then the end of the last.
        counts: The changes in each run.
        index_addresses: Where each run's indices lie.
        value_addresses: Where its values lie.
        skipped: The changes of each shard that earlier rounds have taken.
        padding: The index for a slot that is not used. Its value is 0.
    """
    num_shards, num_leaves, slots = indices.shape
    for leaf in range(num_leaves):
        for shard in range(num_shards):
            number = leaf * num_shards + shard
            own_indices = indices[shard, leaf]
            own_values = values[shard, leaf]
            slot = -skipped  # Where the run's first change would go.
            for run in range(first_runs[number], first_runs[number + 1]):
                run_indices = array_at(index_addresses[run], counts[run], indices)
                run_values = array_at(value_addresses[run], counts[run], values)
                for change in range(larger(-slot, 0), smaller(counts[run], slots - slot)):
                    own_indices[np.uint64(slot + change)] = run_indices[np.uint64(change)]
                    own_values[np.uint64(slot + change)] = run_values[np.uint64(change)]
                slot += counts[run]
            for unused in range(larger(slot, 0), slots):
                own_indices[np.uint64(unused)] = padding
                own_values[np.uint64(unused)] = 0
