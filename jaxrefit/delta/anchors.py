"""Cutting whole leaves into tiles, and the memory into which a reader decodes them again."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from jaxrefit.arrays.host_views import LeafShards
from jaxrefit.arrays.sharding import ShardedSpec
from jaxrefit.arrays.tree import Batch
from jaxrefit.core.boxes import box_at, boxes, host_zeros, relative
from jaxrefit.wire import whole
from jaxrefit.wire.cells import cell_shape, cells
from jaxrefit.wire.tiles import MAX_TILE_WORDS, Region, Tile


def whole_tiles(batch: Batch, leaves: Mapping[int, LeafShards]) -> Iterator[Callable[[], Tile]]:
    """Jobs that make the tiles of some of a batch's leaves. Small cells of leaves share a tile."""
    spec = batch.spec
    limit = min(max(batch.budget // 32, 2**18), MAX_TILE_WORDS)
    cell = cell_shape(spec.leaf_word_shape, spec.shard_shape)
    leaves_of_a_tile = max(limit // math.prod(cell), 1)

    def encode(region: Region, shard: int) -> Tile:
        index = relative(box_at(region.start, region.shape), spec.boxes[shard])
        words = [leaves[i][shard][index] for i in region.leaves]
        if len(words) == 1:  # Stacking would copy it.
            return whole.encode(region, words[0])
        return whole.encode(region, np.stack(words))

    indices = list(leaves)
    for first in range(0, len(indices), leaves_of_a_tile):
        some = tuple(indices[first : first + leaves_of_a_tile])
        for shard, origin in enumerate(spec.origins.tolist()):
            for corner, extent in cells(spec.shard_shape, cell, tuple(origin)):
                for offset, shape in boxes(extent, limit):
                    start = tuple(a + b for a, b in zip(corner, offset, strict=True))
                    yield functools.partial(encode, Region(some, start, shape), shard)


def allocate(
    spec: ShardedSpec, count: int, zeros: Callable[..., np.ndarray] = host_zeros
) -> list[LeafShards]:
    """Zeros for the shards of ``count`` leaves.

    They share one block of memory, which the system can supply in huge pages. NumPy leaves do not,
    since a caller may keep any one of them.
    """
    # The CPU backend takes aligned memory without a copy.
    padded = spec.shard_size + -spec.shard_size % 64
    leaves: list[LeafShards] = []
    for leaves_in_block in [1] * count if spec.on_host else [count]:
        for leaf in zeros((leaves_in_block, spec.shards, padded), spec.word_dtype):
            leaves.append([shard[: spec.shard_size].reshape(spec.shard_shape) for shard in leaf])
    return leaves
