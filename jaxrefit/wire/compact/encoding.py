"""From a ``fast`` tile to ``compact`` ones, wherever those are smaller."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from jaxrefit.core import boxes, dtypes
from jaxrefit.wire import fast, loops
from jaxrefit.wire.compact.base import Base, ReadBox
from jaxrefit.wire.compact.ranks import Ranked
from jaxrefit.wire.tiles import MAX_TILE_WORDS, PLACE_BITS, Region, Tile

_MOST_CHANGES = 2**15  # About, in one tile, which keeps its temporaries in a core's cache.
_BITS_FOR_A_CLASS = 24  # In each tile: its count, and the settings of its codes.
_ROW_BYTES = 24  # About what a tile takes in the compressed index, beside its leaves' numbers.


def ranking_jobs(tile: Tile, dtype: np.dtype, read: ReadBox) -> Iterator[Callable[[], Tile]]:
    """Jobs that each make one ``compact`` tile, and together cover a ``fast`` tile's changes."""
    if not dtypes.is_float(dtype):
        return
    region = tile.region
    width = dtypes.words_per_element(dtype)
    _, _, positions, diffs = fast.decode([tile], dtypes.word_dtype(dtype))
    density = positions.size / (positions[-1] - positions[0] + 1)
    limit = min(int(_MOST_CHANGES / density) // width * width, MAX_TILE_WORDS)

    # The leaves count as one more axis, so that each piece is a range of the tile's positions.
    stacked = (len(region.leaves), *region.shape)
    for corner, extent in boxes.boxes(stacked, limit):
        first = boxes.ravel(corner, stacked)
        start, end = positions.searchsorted([first, first + math.prod(extent)])
        if start < end:
            leaves = region.leaves[corner[0] : corner[0] + extent[0]]
            origin = tuple(a + b for a, b in zip(region.start, corner[1:], strict=True))
            piece = Region(leaves, origin, extent[1:])
            own_positions = positions[start:end] - first
            yield functools.partial(_rank, piece, dtype, read, own_positions, diffs[start:end])


def smaller(tile: Tile, ranked: Sequence[Tile]) -> Sequence[Tile]:
    """A ``fast`` tile or the results of its ``ranking_jobs``, whichever takes fewer bytes."""
    return ranked if ranked and _cost(ranked) < _cost([tile]) else [tile]


def _cost(tiles: Sequence[Tile]) -> int:
    return sum(tile.size + _ROW_BYTES + len(tile.region.leaves) for tile in tiles)


def _rank(
    region: Region, dtype: np.dtype, read: ReadBox, positions: np.ndarray, diffs: np.ndarray
) -> Tile:
    base = Base(region, dtype, read)
    diffs = diffs.reshape(-1, base.width)
    num_exponents = 2 ** int(base.field[1])
    per_leaf = np.zeros(len(region.leaves), np.int64)
    keys = np.empty(len(diffs), np.uint32)
    low, classes = loops.ranks.classify_changes(
        base.addresses,
        base.order,
        base.field,
        base.width,
        _BITS_FOR_A_CLASS,
        positions,
        base.like,
        np.zeros(num_exponents, np.int64),
        np.zeros(num_exponents, np.float64),
        per_leaf,
        keys,
    )

    exponents = range(low, low + classes)
    counts = np.zeros(classes + 1, np.int64)
    tags = np.zeros(len(diffs), np.int64)
    loops.ranks.rank_changes(keys, *base.candidates(exponents), counts, tags)
    tags.sort()
    ranks = (tags >> 32) & (2**PLACE_BITS - 1)
    ranked_diffs = diffs.take(tags & (2**32 - 1), axis=0)
    return Ranked(exponents, counts, per_leaf, ranks, ranked_diffs).to_tile(region)
