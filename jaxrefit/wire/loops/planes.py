"""Loops between integers and their byte planes."""

import numpy as np

from jaxrefit.wire.loops.compiling import Loop, Output, int64
from jaxrefit.wire.loops.intrinsics import BYTES, array_at, bit_length, divide, item_bytes


@Loop
def words_to_planes(words: np.ndarray, planes: Output) -> None:
    """Fills ``planes``, which are ``[bytes of a word, words]``."""
    for n in range(words.size):
        for plane in range(item_bytes(words)):
            planes[plane, n] = words[n] >> 8 * plane


@Loop
def planes_to_words(planes: np.ndarray, words: Output) -> None:
    """The inverse of ``words_to_planes``."""
    for n in range(words.size):
        word = 0
        for plane in range(item_bytes(words)):
            word |= planes[plane, n] << 8 * plane
        words[n] = word


@Loop
def changes_to_planes(
    ends: np.ndarray,
    positions: np.ndarray,
    diffs: np.ndarray,
    gaps: Output,
    data: Output,
    data_ends: Output,
) -> None:
    """Writes the content of ``fast`` tiles end to end, with as few planes of gaps as each needs.

    Args:
        ends: The end of each tile's rising ``positions``, and of its ``diffs``.
        gaps: Scratch for one tile's gaps.
        data_ends: Gets the end of each tile's bytes in ``data``.
    """
    start = written = 0
    sign_bit = 8 * item_bytes(diffs) - 1
    for tile in range(ends.size):
        count = ends[tile] - start
        gaps[0] = all_bits = positions[start]
        for n in range(1, count):
            gaps[n] = positions[np.uint64(start + n)] - positions[np.uint64(start + n - 1)] - 1
            all_bits |= gaps[n]
        for plane in range((bit_length(all_bits) + 7) >> 3):
            for n in range(count):
                data[np.uint64(written + n)] = gaps[n] >> 8 * plane
            written += count
        for plane in range(item_bytes(diffs)):
            for n in range(count):
                diff = int64(diffs[np.uint64(start + n)])
                zigzag = (diff << 1) ^ -(diff >> sign_bit)
                data[np.uint64(written + n)] = zigzag >> 8 * plane
            written += count
        start = ends[tile]
        data_ends[tile] = written


@Loop
def planes_to_changes(
    addresses: np.ndarray,
    sizes: np.ndarray,
    ends: np.ndarray,
    limits: np.ndarray,
    positions: Output,
    diffs: Output,
) -> bool:
    """The inverse of ``changes_to_planes``. It returns False at a position past its tile's limit.

    Each tile's ``sizes`` bytes at ``addresses`` may hold anything, but must be whole planes of its
    changes. A gap has at most 7 planes and a limit is below 2**62, so no position can overflow.
    """
    start = 0
    for tile in range(ends.size):
        data = array_at(addresses[tile], sizes[tile], BYTES)
        count = ends[tile] - start
        gap_planes = divide(data.size, count)[0] - item_bytes(diffs)
        for n in range(count):
            positions[np.uint64(start + n)] = 0
        for plane in range(gap_planes):
            for n in range(count):
                byte = int64(data[np.uint64(plane * count + n)])
                positions[np.uint64(start + n)] |= byte << 8 * plane

        position = -1
        limit = limits[tile]
        for n in range(start, start + count):
            position += positions[np.uint64(n)] + 1
            if position >= limit:
                return False
            positions[np.uint64(n)] = position

        for n in range(count):
            zigzag = 0
            for plane in range(item_bytes(diffs)):
                zigzag |= data[np.uint64((gap_planes + plane) * count + n)] << 8 * plane
            diffs[np.uint64(start + n)] = (zigzag >> 1) ^ -(zigzag & 1)
        start += count
    return True
