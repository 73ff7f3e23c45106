"""Parts of arrays: their indices, what two of them share, and copying one."""

from typing import Any

import numpy as np

from jaxrefit.core.bits import Shape

Box = tuple[range, ...]  # The indices that a part of an array has along each axis.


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
