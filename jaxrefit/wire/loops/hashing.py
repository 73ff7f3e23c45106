"""Loops that compute the digest's sums, as docs/format.md defines them."""

import numpy as np

from jaxrefit.core.boxes import LENGTH, START
from jaxrefit.wire.loops.boxes import move_row
from jaxrefit.wire.loops.compiling import Loop, Output, helper
from jaxrefit.wire.loops.intrinsics import array_at, divide, divide_by, item_bytes, smaller

# Numba widens all arithmetic to 64 bits. Each result is cut back, so that LLVM uses 32-bit lanes.
u32 = np.uint32

_GOLDEN = u32(0x9E3779B9)


@Loop
def sum_words(
    addresses: np.ndarray,
    boxes: np.ndarray,
    frames: np.ndarray,
    leaf_boxes: np.ndarray,
    ranks: np.ndarray,
    shards: np.ndarray,
    firsts: np.ndarray,
    sizes: np.ndarray,
    like: np.ndarray,
    sums: Output,
) -> None:
    """The two sums of each piece, which is ``sizes`` words from ``firsts`` in a shard's box.

    The first five arrays are by shard, as in ``Layout``. ``like`` has the dtype of the words.
    """
    for piece in range(shards.size):
        shard = shards[piece]
        rank = ranks[shard]
        columns = boxes[shard, LENGTH, rank - 1]
        to_leaf = boxes[shard, START, rank - 1]
        to_frame = to_leaf - frames[shard, START, rank - 1]
        row, column = divide(firsts[piece], columns)
        left = sizes[piece]
        first_sum = second_sum = u32(0)
        while left:
            count = smaller(left, columns - column)
            row_in_frame = move_row(row, rank, boxes, shard, frames, shard)
            index = row_in_frame * frames[shard, LENGTH, rank - 1] + to_frame + column
            words = array_at(addresses[shard] + index * item_bytes(like), count, like)
            key = _mix(u32(u32(move_row(row, rank, boxes, shard, leaf_boxes, shard)) + _GOLDEN))
            salt = _mix(key)
            place = u32(key + u32(u32(to_leaf + column) * _GOLDEN))
            for n in range(count):
                first, second = _hashes(u32(place + u32(u32(n) * _GOLDEN)), salt, u32(words[n]))
                first_sum = u32(first_sum + first)
                second_sum = u32(second_sum + second)
            left -= count
            row += 1
            column = 0
        sums[piece, 0] = first_sum
        sums[piece, 1] = second_sum


@Loop
def sum_changes(
    frames: np.ndarray,
    leaf_boxes: np.ndarray,
    ranks: np.ndarray,
    shards: np.ndarray,
    starts: np.ndarray,
    ends: np.ndarray,
    indices: np.ndarray,
    diffs: np.ndarray,
    words: np.ndarray,
    rows: Output,
    columns: Output,
    gains: Output,
) -> None:
    """What each run of a table adds to its shard's two sums. ``words`` are the new ones.

    ``rows`` and ``columns`` are uint32 scratch of one size. The coordinates are found for so many
    changes at a time, which leaves the hashing in a loop that can be vectorized.
    """
    for run in range(shards.size):
        shard = shards[run]
        rank = ranks[shard]
        frame_columns = frames[shard, LENGTH, rank - 1]
        row_to_leaf = frames[shard, START, 0]
        column_to_leaf = frames[shard, START, rank - 1]
        first_gain = second_gain = u32(0)
        for start in range(starts[run], ends[run], rows.size):
            count = smaller(rows.size, ends[run] - start)
            for n in range(count):
                row, column = divide_by(indices[np.uint64(start + n)], frame_columns)
                if rank == 2:
                    rows[n] = row + row_to_leaf
                else:
                    rows[n] = move_row(row, rank, frames, shard, leaf_boxes, shard)
                columns[n] = column + column_to_leaf
            for n in range(count):
                key = _mix(u32(rows[n] + _GOLDEN))
                salt = _mix(key)
                place = u32(key + u32(columns[n] * _GOLDEN))
                new = words[np.uint64(start + n)]
                old = words.dtype.type(new - diffs[np.uint64(start + n)])
                first_before, second_before = _hashes(place, salt, u32(old))
                first_after, second_after = _hashes(place, salt, u32(new))
                first_gain = u32(first_gain + u32(first_after - first_before))
                second_gain = u32(second_gain + u32(second_after - second_before))
        gains[run, 0] = first_gain
        gains[run, 1] = second_gain


@helper
def _hashes(place: np.uint32, salt: np.uint32, word: np.uint32) -> tuple[np.uint32, np.uint32]:
    first = _mix(u32(place ^ word))
    return first, _mix(u32(u32(first ^ salt) + word))


@helper
def _mix(x: np.uint32) -> np.uint32:
    x = u32(u32(x ^ (x >> u32(16))) * u32(0x85EBCA6B))
    x = u32(u32(x ^ (x >> u32(13))) * u32(0xC2B2AE35))
    return u32(x ^ (x >> u32(16)))
