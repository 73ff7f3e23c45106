"""How a writer cuts a shard into *cells*, each of which gets tiles of its own.

A reader downloads only the tiles that touch its shards, so small cells save it bytes. But each tile
has a fixed cost, so cells with few changes are joined.
"""

import functools
import itertools
import math

from jaxrefit.core.dtypes import Shape

_LARGE_LEAF_WORDS = 2**21
_CUTS_OF_AN_AXIS = 16
_COLUMN_STEP = 32  # Cells begin at multiples of this column, so that none splits an element.
# Beside its changes, a tile costs about 100 bytes, and each side some 30 microseconds of the GIL.
_FEWEST_CHANGES_OF_A_NARROW_CELL = 2**16
_FEWEST_CHANGES = 2**10


@functools.lru_cache(maxsize=1024)
def cell_shape(leaf_shape: Shape, shard_shape: Shape) -> Shape:
    """The shape of a shard's finest cells. No tile spans two shards.

    A large leaf is cut along every axis, so that a reader downloads little beyond its own shards,
    whichever axis it splits. The last cell along an axis may be shorter than the others.
    """
    words = math.prod(leaf_shape)
    if words < _LARGE_LEAF_WORDS:
        return shard_shape
    lengths = (*leaf_shape[:-1], -(-leaf_shape[-1] // _COLUMN_STEP))
    cuts = [min(length, _CUTS_OF_AN_AXIS) for length in lengths]
    while math.prod(cuts) > max(512, words // _LARGE_LEAF_WORDS):
        cuts[cuts.index(max(cuts))] = -(-max(cuts) // 2)
    cell = []
    for length, shard_length, count in zip(leaf_shape, shard_shape, cuts, strict=True):
        cuts_of_shard = -(-count * shard_length // length)
        cell.append(-(-shard_length // cuts_of_shard))
    cell[-1] = min(cell[-1] + -cell[-1] % _COLUMN_STEP, shard_shape[-1])
    return tuple(cell)


def cell_shape_for_changes(leaf_shape: Shape, shard_shape: Shape, changes_per_word: float) -> Shape:
    """Joins the cells of ``cell_shape`` until each has enough changes for a tile.

    A cell that spans over an eighth of an axis costs readers more, so it needs a better reason.
    """
    cell = list(cell_shape(leaf_shape, shard_shape))
    while True:
        joinable = [axis for axis, length in enumerate(cell) if length < shard_shape[axis]]
        if not joinable:
            break
        axis = max(joinable, key=lambda axis: leaf_shape[axis] / cell[axis])
        stays_narrow = 16 * cell[axis] <= leaf_shape[axis]
        fewest = _FEWEST_CHANGES_OF_A_NARROW_CELL if stays_narrow else _FEWEST_CHANGES
        if changes_per_word * math.prod(cell) >= fewest:
            break
        cell[axis] = min(2 * cell[axis], shard_shape[axis])
    return tuple(cell)


@functools.lru_cache(maxsize=1024)
def cells(shard_shape: Shape, cell: Shape, origin: Shape) -> list[tuple[Shape, Shape]]:
    """The start in the leaf and the shape of each cell of a shard, in row-major order."""
    starts = []
    lengths = []
    for length, step, first in zip(shard_shape, cell, origin, strict=True):
        offsets = range(0, length, step)
        starts.append([first + offset for offset in offsets])
        lengths.append([min(step, length - offset) for offset in offsets])
    return list(zip(itertools.product(*starts), itertools.product(*lengths), strict=True))
