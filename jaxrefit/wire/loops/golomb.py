"""Groups of integers as bits, each in the code that suits it best. docs/format.md has the layout.

A value is a *head*, in unary, and a *tail* of plain bits. All the heads come before all the tails.
"""

import numpy as np

from jaxrefit.wire.loops.compiling import Loop, Output, helper, int64
from jaxrefit.wire.loops.intrinsics import (
    bit_length,
    larger,
    lowest_bit,
    smaller,
)

_FIXED = 0
_RICE = 1
_GAMMA = 2
_ORDERS = 32
BIT_LENGTHS = 33  # A value has 0 to 32 bits.

# What `decode` returns in place of a size.
UNKNOWN_CODE = -1
ENDS_TOO_SOON = -2
TOO_MANY_HEADS = -3
VALUE_TOO_LARGE = -4
PROBLEMS = {
    UNKNOWN_CODE: "a group has no known code",
    ENDS_TOO_SOON: "it ends too soon",
    TOO_MANY_HEADS: "it has more heads than values",
    VALUE_TOO_LARGE: "a value has over 32 bits",
}


def most_bytes(values: int, groups: int) -> int:
    """The room that ``encode`` needs. It never chooses a code that takes over 66 bits a value."""
    return 9 * values + groups + 2


@Loop
def encode(values: np.ndarray, sizes: np.ndarray, histogram: Output, data: Output) -> int:
    """Codes values from 0 to 2**32 - 1 into ``data``, which is zeros, and returns its bytes.

    The values are groups of ``sizes``, end to end, and no group is empty. ``histogram`` is scratch
    for ``BIT_LENGTHS`` counts.
    """
    start = 0
    bit = 8 * sizes.size
    for group in range(sizes.size):
        own = values[start : start + sizes[group]]
        start += sizes[group]
        floor = 1
        for value in own:
            floor = smaller(floor, value)
        code, order = _choose_code(own, floor, histogram)
        data[group] = floor << 7 | code << 5 | order
        if code != _FIXED:
            for value in own:
                bit += _head(value - floor, code, order)
                data[bit >> 3] |= 1 << (bit & 7)
                bit += 1

    start = 0
    written = (bit + 7) >> 3
    waiting = waiting_bits = 0
    for group in range(sizes.size):
        floor, code, order = _settings(data[group])
        for value in values[start : start + sizes[group]]:
            width = _tail_width(_head(value - floor, code, order), code, order)
            waiting |= ((value - floor) & ((1 << width) - 1)) << waiting_bits
            waiting_bits += width
            while waiting_bits >= 8:
                data[written] = waiting
                written += 1
                waiting >>= 8
                waiting_bits -= 8
        start += sizes[group]
    data[written] = waiting
    return written + (waiting_bits > 0)


@Loop
def decode(data: np.ndarray, sizes: np.ndarray, values: Output) -> int:
    """The inverse of ``encode``. It returns the bytes that it read, or one of ``PROBLEMS``.

    ``data`` may hold anything, and have any length.
    """
    if data.size < sizes.size:
        return ENDS_TOO_SOON
    start = 0
    read = sizes.size
    waiting = waiting_bits = 0  # What is left of the last byte that was read.
    for group in range(sizes.size):
        _, code, _ = _settings(data[group])
        if code > _GAMMA:
            return UNKNOWN_CODE
        for n in range(start, start + sizes[group]):
            head = 0
            if code != _FIXED:
                while not waiting:
                    if read == data.size:
                        return ENDS_TOO_SOON
                    head += waiting_bits
                    waiting = int64(data[read])
                    waiting_bits = 8
                    read += 1
                zeros = lowest_bit(np.uint64(waiting))
                head += zeros
                waiting >>= zeros + 1
                waiting_bits -= zeros + 1
            values[n] = head
        start += sizes[group]
    if waiting:
        return TOO_MANY_HEADS

    start = waiting_bits = 0
    for group in range(sizes.size):
        floor, code, order = _settings(data[group])
        for n in range(start, start + sizes[group]):
            width = _tail_width(values[n], code, order)
            top = smaller(values[n], 1) if code == _GAMMA else values[n]
            if width > 31 or top >> (32 - width):
                return VALUE_TOO_LARGE
            while waiting_bits < width:
                if read == data.size:
                    return ENDS_TOO_SOON
                waiting |= int64(data[read]) << waiting_bits
                waiting_bits += 8
                read += 1
            values[n] = floor + (top << width | waiting & ((1 << width) - 1))
            waiting >>= width
            waiting_bits -= width
            if values[n] >> 32:
                return VALUE_TOO_LARGE
        start += sizes[group]
    return read


@helper
def _settings(byte: int) -> tuple[int, int, int]:
    """A group's floor, code and order."""
    return byte >> 7, byte >> 5 & 3, byte & 31


@helper
def _head(value: int, code: int, order: int) -> int:
    return larger(bit_length(value) - order, 0) if code == _GAMMA else value >> order


@helper
def _tail_width(head: int, code: int, order: int) -> int:
    return order + larger(head - 1, 0) if code == _GAMMA else order


@helper
def _choose_code(values: np.ndarray, floor: int, histogram: np.ndarray) -> tuple[int, int]:
    """The cheapest code and order for a group, from its values' bit lengths and their sum."""
    total = 0
    for length in range(BIT_LENGTHS):
        histogram[length] = 0
    for value in values:
        histogram[bit_length(value - floor)] += 1
        total += value - floor

    fewest_bits = np.inf
    best = (_GAMMA, 0)
    for code in range(_GAMMA + 1):
        for order in range(_ORDERS):
            longer = gamma_bits = 0  # Of the values that have more bits than the order.
            for length in range(order + 1, BIT_LENGTHS):
                longer += histogram[length]
                gamma_bits += histogram[length] * (2 * (length - order) - 1)
            bits = float(values.size * (order + 1))
            if code == _FIXED:
                bits = np.inf if longer else bits - values.size
            elif code == _RICE:  # This is an estimate, which takes the tails to be uniform.
                scale = 1 / (1 << order)
                heads = total * scale - values.size * (1 - scale) / 2
                bits += heads if heads > longer else longer
            else:
                bits += gamma_bits
            if bits < fewest_bits:
                fewest_bits = bits
                best = (code, order)
    return best
