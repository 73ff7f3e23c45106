"""The loop that compares two sets of weights, at the speed at which memory delivers them."""

import numpy as np

from jaxrefit.wire.loops.compiling import Loop, Output, helper, int64
from jaxrefit.wire.loops.intrinsics import (
    MASK_WORDS,
    address_of,
    array_at,
    count_bits,
    item_bytes,
    lowest_bit,
    mask_of_differences,
    mask_of_range,
    prefetch_once,
    round_to_bfloat16,
    smaller,
)

# The words that are compared at once. Their changes are then read from the first-level cache.
BLOCK_WORDS = 512

# `list_bits` may write so many entries past the end of its list.
SPARE_ENTRIES = 4

_WORDS_AHEAD = 1536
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
    are_exact: Output,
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
        counts: Gets the words that differ in each piece.
        are_exact: Gets False for masters that only XLA can cast. Their count is an estimate, and
            their changes are not listed.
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
            size = smaller(BLOCK_WORDS, end - first)
            old = array_at(old_addresses[piece] + first * item_bytes(words), size, words)
            new = array_at(new_addresses[piece] + first * item_bytes(words), size, words)
            masters = array_at(new_addresses[piece] + first * item_bytes(indices), size, indices)
            if are_masters[piece]:
                new = array_at(address_of(rounded), size, words)

            start_of_block = listed
            for start in range(0, size, MASK_WORDS):
                read_ahead(old, start)
                if are_masters[piece]:
                    read_ahead(masters, start)
                    is_castable &= _round_masters(masters, start, new)
                else:
                    read_ahead(new, start)
                listed = list_bits(_differences(old, new, start, width), start, indices, listed)
            for change in range(start_of_block, listed):
                index = indices[change]
                words[change] = new[index]
                diffs[change] = new[index] - old[index]
                indices[change] = first + index

        counts[piece] = listed - start_of_piece
        are_exact[piece] = is_castable
        if counts[piece] > limits[piece] or not is_castable:
            listed = start_of_piece
        ends[piece] = listed
    return sizes.size


@helper
def _differences(old: np.ndarray, new: np.ndarray, start: int, width: int) -> np.uint64:
    """The mask of the words from ``start`` that lie in an element which differs."""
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
    return mask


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
def read_ahead(words: np.ndarray, start: int) -> None:
    """Asks for a mask's worth of words, well ahead. The processor alone stops at each new page."""
    address = address_of(words) + (start + _WORDS_AHEAD) * item_bytes(words)
    for offset in range(0, MASK_WORDS * item_bytes(words), _CACHE_LINE):
        prefetch_once(address + offset)


@helper
def _round_masters(masters: np.ndarray, start: int, rounded: np.ndarray) -> bool:
    """Rounds a mask's worth of float32 to the nearest bfloat16, with ties to even.

    It returns False if it met a NaN or a denormal, which XLA casts differently on each processor.
    """
    end = start + MASK_WORDS
    if end <= masters.size:
        round_to_bfloat16(masters, start, rounded)
        # Those two round to the very smallest or the very largest magnitudes, so this is rare.
        if not ~mask_of_range(rounded, start, 0x7FFF, 0x0081, 0x7F80 - 0x0081):
            return True
    else:
        end = masters.size
    is_castable = True
    for n in range(start, end):
        bits = int64(masters[np.uint64(n)])
        rounded[np.uint64(n)] = (bits + 0x7FFF + (bits >> 16 & 1)) >> 16
        magnitude = bits & 0x7FFF_FFFF
        is_castable &= (magnitude == 0) | ((magnitude >= 0x0080_0000) & (magnitude <= 0x7F80_0000))
    return is_castable
