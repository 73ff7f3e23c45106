"""Loops between integers and their byte planes."""

import numpy as np

from jaxrefit.wire.loops.compiling import Loop, Output
from jaxrefit.wire.loops.intrinsics import bit_length


@Loop
def words_to_planes(words: np.ndarray, planes: Output) -> None:
    """Fills ``planes``, which are ``[bytes of a word, words]``."""
    for n in range(words.size):
        for plane in range(words.itemsize):
            planes[plane, n] = words[n] >> 8 * plane


@Loop
def planes_to_words(planes: np.ndarray, words: Output) -> None:
    """The inverse of ``words_to_planes``."""
    for n in range(words.size):
        word = 0
        for plane in range(words.itemsize):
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
    sign_bit = 8 * diffs.itemsize - 1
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
        for plane in range(diffs.itemsize):
            for n in range(count):
                diff = np.int64(diffs[np.uint64(start + n)])
                zigzag = (diff << 1) ^ -(diff >> sign_bit)
                data[np.uint64(written + n)] = zigzag >> 8 * plane
            written += count
        start = ends[tile]
        data_ends[tile] = written


@Loop
def planes_to_changes(
    data: np.ndarray,
    ends: np.ndarray,
    gap_planes: np.ndarray,
    limits: np.ndarray,
    positions: Output,
    diffs: Output,
) -> bool:
    """The inverse of ``changes_to_planes``. It returns False at a position past its tile's limit.

    ``data`` may hold anything, but must be as long as ``ends`` and ``gap_planes`` say. A gap has at
    most 7 planes and a limit is below 2**62, so no position can overflow.
    """
    start = read = 0
    for tile in range(ends.size):
        count = ends[tile] - start
        gaps = positions[start : ends[tile]]
        for n in range(count):
            gaps[n] = 0
        for plane in range(gap_planes[tile]):
            for n in range(count):
                gaps[n] |= np.int64(data[np.uint64(read + n)]) << 8 * plane
            read += count

        position = -1
        limit = limits[tile]
        for n in range(count):
            position += gaps[n] + 1
            if position >= limit:
                return False
            gaps[n] = position

        for n in range(count):
            zigzag = 0
            for plane in range(diffs.itemsize):
                zigzag |= data[np.uint64(read + plane * count + n)] << 8 * plane
            diffs[np.uint64(start + n)] = (zigzag >> 1) ^ -(zigzag & 1)
        read += diffs.itemsize * count
        start = ends[tile]
    return True
