"""The loop that compares two sets of weights, at the speed at which memory delivers them."""

import numpy as np

from jaxrefit.wire.loops.compiling import Loop, Output, helper
from jaxrefit.wire.loops.intrinsics import (
    MASK_WORDS,
    address_of,
    array_at,
    count_bits,
    lowest_bit,
    mask_of_differences,
    prefetch,
)

# The words that are compared at once. Their changes are then read from the first-level cache.
BLOCK_WORDS = 1024

# `list_bits` may write so many entries past the end of its list.
SPARE_ENTRIES = 4

# What `find_changes` gives in place of a count, for masters that only XLA can cast.
UNCASTABLE = -1

_PREFETCH_BYTES = 2048
_CACHE_LINE = 64


@Loop
def find_changes(
    old_addresses: np.ndarray,
    new_addresses: np.ndarray,
    are_masters: np.ndarray,
    firsts: np.ndarray,
    sizes: np.ndarray,
    limits: np.ndarray,
    width: int,
    rounded: Output,
    indices: Output,
    diffs: Output,
    words: Output,
    counts: Output,
    ends: Output,
) -> int:
    """Compares pieces of shards for as long as the outputs have room, and returns how many.

    Args:
        old_addresses: For each piece, the address of its shard's old words.
        new_addresses: That of the new words, or of float32 masters that are served as bfloat16.
        are_masters: Which of the two each of those is.
        firsts: The index at which each piece begins in its shard.
        sizes: The words in each piece.
        limits: The most changes to list for each piece. If it has more, they are only counted.
        width: The words of an element. If one of them differs, all of them are listed.
        rounded: Scratch for a block of words.
        indices: Gets the index in its shard of each change.
        diffs: Gets the new word minus the old.
        words: Gets the new word.
        counts: Gets the words that differ in each piece, or ``UNCASTABLE``.
        ends: Gets the number of changes that are listed up to the end of each piece.
    """
    listed = 0
    for piece in range(sizes.size):
        if listed + sizes[piece] + SPARE_ENTRIES > indices.size:
            return piece
        start_of_piece = listed
        is_castable = True
        end = firsts[piece] + sizes[piece]
        for first in range(firsts[piece], end, BLOCK_WORDS):
            size = min(BLOCK_WORDS, end - first)
            old_address = old_addresses[piece] + first * words.itemsize
            new_address = new_addresses[piece] + first * words.itemsize
            if are_masters[piece]:
                _prefetch_block(old_address, size * words.itemsize)
                is_castable &= _round_masters(new_addresses[piece] + 4 * first, size, rounded)
                new_address = address_of(rounded)
            old = array_at(old_address, size, words)
            new = array_at(new_address, size, words)

            start_of_block = listed
            listed = _list_differences(old, new, width, indices, listed)
            for change in range(start_of_block, listed):
                index = indices[change]
                words[change] = new[index]
                diffs[change] = new[index] - old[index]
                indices[change] = first + index

        counts[piece] = listed - start_of_piece if is_castable else UNCASTABLE
        if not 0 <= counts[piece] <= limits[piece]:
            listed = start_of_piece
        ends[piece] = listed
    return sizes.size


@helper
def _list_differences(
    old: np.ndarray, new: np.ndarray, width: int, indices: np.ndarray, listed: int
) -> int:
    for start in range(0, old.size, MASK_WORDS):
        if start + MASK_WORDS <= old.size:
            mask = mask_of_differences(old, new, start)
        else:
            mask = np.uint64(0)
            for bit in range(old.size - start):
                mask |= np.uint64(old[start + bit] != new[start + bit]) << np.uint64(bit)
        if width > 1:
            mask = _swap_in(mask, np.uint64(1), np.uint64(0x5555_5555_5555_5555))
        if width > 2:
            mask = _swap_in(mask, np.uint64(2), np.uint64(0x3333_3333_3333_3333))
        listed = list_bits(mask, start, indices, listed)
    return listed


@helper
def _swap_in(mask: np.uint64, distance: np.uint64, lower_halves: np.uint64) -> np.uint64:
    """Sets the partner of each bit that is set. Partners lie ``distance`` apart."""
    return mask | (mask & lower_halves) << distance | (mask >> distance) & lower_halves


@helper
def list_bits(mask: np.uint64, start: int, indices: np.ndarray, listed: int) -> int:
    """Appends ``start`` plus the number of each set bit, and returns the list's new length.

    It writes four entries at a time, whether or not there are so many, because a branch for each
    bit would be mispredicted.
    """
    end = listed + count_bits(mask)
    while True:
        for entry in range(SPARE_ENTRIES):
            indices[np.uint64(listed + entry)] = start + lowest_bit(mask)
            mask &= mask - np.uint64(1)
        if not mask:
            return end
        listed += SPARE_ENTRIES


@helper
def _prefetch_block(address: int, nbytes: int) -> None:
    for offset in range(0, nbytes, _CACHE_LINE):
        prefetch(address + offset)


@helper
def _round_masters(address: int, size: int, rounded: np.ndarray) -> bool:
    """Rounds float32 to the nearest bfloat16, with ties to even.

    It returns False if it met a NaN or a denormal, which XLA casts differently on each processor.
    """
    masters = array_at(address, size, _UINT32)
    smallest = np.uint32(0xFFFF_FFFF)
    largest = np.uint32(0)
    for n in range(size):
        bits = masters[n]
        is_odd = np.uint32(bits >> np.uint32(16)) & np.uint32(1)
        rounded[n] = np.uint32(bits + np.uint32(0x7FFF) + is_odd) >> np.uint32(16)
        magnitude = np.uint32(bits & np.uint32(0x7FFF_FFFF))
        smallest = min(smallest, np.uint32(magnitude - np.uint32(1)))  # Zero wraps around.
        largest = max(largest, magnitude)
    return bool(smallest >= 0x007F_FFFF and largest <= 0x7F80_0000)


_UINT32 = np.zeros(0, np.uint32)
