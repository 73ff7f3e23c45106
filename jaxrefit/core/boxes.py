"""Boxes, which are rectangular parts of arrays: their indices, overlaps and copies."""

import contextlib
import ctypes
import math
import mmap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from jaxrefit.core.dtypes import Shape, Words

Box = tuple[range, ...]  # The indices that a part of an array has along each axis.

# The two rows of a box in `as_array`.
START = 0
LENGTH = 1


def whole(shape: Shape) -> Box:
    return tuple(map(range, shape))


def box_of(index: tuple[slice, ...], shape: Shape) -> Box:
    return tuple(range(n)[s] for s, n in zip(index, shape, strict=True))


def slices(box: Box) -> tuple[Any, ...]:
    """The index of a box. It gives a view even of an array with no axes."""
    return (*(slice(r.start, r.stop, r.step) for r in box), ...)


def overlap(part: Box, shard: Box) -> tuple[tuple[Any, ...], tuple[Any, ...]] | None:
    """What two boxes share, as an index into each, or None. ``shard`` has steps of 1."""
    in_part, in_shard = [], []
    for p, s in zip(part, shard, strict=True):
        first, stop = (len(range(p.start, min(end, p.stop), p.step)) for end in (s.start, s.stop))
        if first >= stop:
            return None
        in_part.append(range(first, stop))
        in_shard.append(range(p[first] - s.start, p[stop - 1] - s.start + 1, p.step))
    return slices(tuple(in_part)), slices(tuple(in_shard))


def copy_bits(destination: np.ndarray, source: np.ndarray) -> None:
    """``destination[...] = source``, as integers, which NumPy moves far faster than bfloat16."""
    size = source.dtype.itemsize
    words = np.dtype(f"u{size}") if size <= 8 else source.dtype
    np.copyto(destination.view(words), source.view(words))


def box_at(start: Shape, shape: Shape) -> Box:
    return tuple(range(first, first + length) for first, length in zip(start, shape, strict=True))


def intersects(first: Box, second: Box) -> bool:
    """Whether two boxes with steps of 1 share an index."""
    return all(intersection(first, second))


def intersection(first: Box, second: Box) -> Box:
    """What two boxes with steps of 1 share. It may be empty."""
    axes = zip(first, second, strict=True)
    return tuple(range(max(a.start, b.start), min(a.stop, b.stop)) for a, b in axes)


def start_of(box: Box) -> Shape:
    return tuple(axis.start for axis in box)


def shape_of(box: Box) -> Shape:
    return tuple(map(len, box))


def as_array(corners: Iterable[tuple[Shape, Shape]], axes: int) -> np.ndarray:
    """The starts and shapes of some boxes, for compiled loops: int64 ``[boxes, 2, axes]``.

    A box with one axis becomes a matrix of one row. Axes beyond a box's own have the length 1.
    """
    numbers: list[int] = []
    for start, shape in corners:
        if len(shape) == 1:
            start = (0, *start)
            shape = (1, *shape)
        spare = axes - len(shape)
        numbers += start + (0,) * spare
        numbers += shape + (1,) * spare
    return np.array(numbers, np.int64).reshape(-1, 2, axes)


def boxes(shape: Shape, limit: int) -> Iterator[tuple[Shape, Shape]]:
    """Cuts ``shape`` along its leading axes into boxes of at most ``limit`` words."""
    rows, *rest = shape
    if math.prod(rest) > limit:
        for row in range(rows):
            for start, inner in boxes(tuple(rest), limit):
                yield (row, *start), (1, *inner)
        return
    step = limit // math.prod(rest)
    for row in range(0, rows, step):
        yield (row, *[0] * len(rest)), (min(step, rows - row), *rest)


def unravel(positions: Words, shape: Shape) -> list[Words]:
    """``unravel_index`` in the dtype of ``positions``, by the fast division by a scalar."""
    rest = positions
    coordinates = []
    for length in map(positions.dtype.type, shape[:0:-1]):
        quotient = rest // length
        coordinates.append(rest - quotient * length)
        rest = quotient
    coordinates.append(rest)
    return coordinates[::-1]


def ravel(coordinates: Sequence[Any], shape: Sequence[Any]) -> Any:
    """The inverse of ``unravel``."""
    positions = coordinates[0]
    for axis, length in zip(coordinates[1:], shape[1:], strict=True):
        positions = positions * length + axis
    return positions


def relative(box: Box, outer: Box) -> tuple[slice, ...]:
    """The index of ``box`` in an array that holds ``outer``."""
    axes = zip(box, outer, strict=True)
    return tuple(slice(a.start - b.start, a.stop - b.start) for a, b in axes)


def host_zeros(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """Zeros that the CPU backend takes uncopied. Large ones go back to the system when freed."""
    size = math.prod(shape) * dtype.itemsize
    if size < 2**20:
        zeros = aligned_empty(shape, dtype)
        zeros.reshape(-1).view(np.uint8).fill(0)
        return zeros
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    # Faults on small pages cost more than a copy.
    with contextlib.suppress(AttributeError, OSError):
        pages.madvise(mmap.MADV_HUGEPAGE)
    return np.frombuffer(pages, dtype).reshape(shape)


def address_of(array: np.ndarray) -> int:
    """Where the items of a C-contiguous array lie. The caller keeps the array alive."""
    assert array.flags.c_contiguous
    return array.ctypes.data


def addresses_of(strings: Sequence[bytes]) -> np.ndarray:
    """Where the content of each of some byte strings lies. The caller keeps them alive."""
    pointers = (ctypes.c_char_p * len(strings))(*strings)
    return np.frombuffer(memoryview(pointers), np.int64)


def aligned_empty(shape: Shape, dtype: np.dtype) -> np.ndarray:
    """``np.empty``, at an address that the CPU backend takes without a copy."""
    size = math.prod(shape) * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(shape)
